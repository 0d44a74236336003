"""The ops around the big three, which are costed and not run, and the CPU's share."""

from functools import partial
from typing import Any

import numpy as np

import kernelbook as kb
from kernelbook.chips.hexagon.hardware import SIDE, VECTOR
from kernelbook.chips.hexagon.npu import Caller, HexagonKernel
from kernelbook.design import Block, Engine, FlashAttn, MulMat, MulMatId, Operand, ceil_div, choice
from kernelbook.design.operands import Softmax
from kernelbook.ops.weights import Weight, from_bytes
from kernelbook.shapes import HostWork, Op, Recurrence, SmallOp


class OnCpu(HexagonKernel):
    name = "cpu"
    ROUGH = "a roofline at the CPU's rates"

    op: MulMat | MulMatId | FlashAttn

    @classmethod
    def unsupported(cls, op: Op, is_named: bool) -> None:
        return None

    def why(self) -> str:
        return "no NPU kernel takes it"

    def body(self, block: Block, *operands: Operand) -> None:
        *inputs, y = operands
        op = self.op
        block.launched_with({"round_trip": 1})
        traffic = {"cpu_bandwidth": op.bytes, "dram_bandwidth": op.bytes, "cpu_rate": op.flops}
        does = partial(_attention, op, block.softmax) if isinstance(op, FlashAttn) else partial(_product, op)
        Engine(block, "CPU").step("op", traffic=traffic, does=does, reads=inputs, writes=[y])


def _weight(stored: np.ndarray, type: str, leading: tuple[int, ...], k: int) -> Weight:
    return from_bytes(np.ascontiguousarray(stored).view(np.uint8), type, (*leading, stored.shape[-2], k))


def _attention(op: FlashAttn, options: Softmax, q: Any, k: Any, v: Any, mask: Any, sinks: Any) -> Any:
    k = _weight(k, op.key_type, k.shape[:2], op.dk)
    v = _weight(v, op.value_type, v.shape[:2], op.dv)
    numbers: dict[str, Any] = {
        "scale": options.scale,
        "max_bias": options.max_bias,
        "logit_softcap": options.logit_softcap,
    }
    return kb.flash_attn_ext(q, k, v, mask, sinks=sinks, **numbers)


def _product(op: MulMat | MulMatId, w: Any, x: Any, *ids: Any) -> Any:
    if isinstance(op, MulMatId):
        return kb.mul_mat_id(_weight(w, op.weight_type, (op.experts,), op.k), x, *ids)
    slices = np.multiply(op.batch, op.repeat)[::-1]
    y = kb.mul_mat(_weight(w, op.weight_type, op.batch[::-1], op.k), x.reshape(*slices, op.tokens, op.k))
    return y.reshape(op.slices, op.tokens, op.rows)


class Streamed(HexagonKernel):
    """A norm, a rotation or the like. Its rows are shared out among the threads, which read and write DRAM."""

    ROUGH = "a roofline at assumed rates"

    op: SmallOp | Recurrence | HostWork

    def body(self, block: Block) -> None:
        op = self.op
        if isinstance(op, HostWork):
            block.launched_with({})
            unmapped = max(op.weights - self.device.size("mapped_size"), 0)
            Engine(block, "CPU").step("host", {"enqueue": op.ops, "remap_bandwidth": unmapped})
            return
        tasks = op.heads if isinstance(op, Recurrence) else op.rows
        own = ceil_div(tasks, self.threads) / tasks  # the busiest thread's share
        work = {"stream_vector": own * op.bytes / VECTOR}
        if isinstance(op, Recurrence):
            work["recurrence_vector"] = own * op.tokens * op.heads * op.size * op.key_size / SIDE
        else:
            work["gelu_vector" if op.gelu else "sigmoid_vector"] = own * op.gated / SIDE
        caller = Caller(block, self)
        caller.fork(min(tasks, self.threads))
        caller.compute("op", work, dram=op.bytes)


class Minor(Streamed):
    name = "hvx"

    workers_poll: bool = choice()

    def solve(self) -> None:
        self.follow_the_variant()

    def why(self) -> str:
        return "it is not one of the three big ops"
