"""Plans and steps. Their vector work is counted by running the kernels' own code on zeros."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np

from kernelbook.cost.device import Device
from kernelbook.cost.roofline import Roofline
from kernelbook.cost.steps import Pipeline, Step, Work
from kernelbook.designs.base import BaseOverrides, Plan
from kernelbook.designs.hexagon import dispatch, layouts
from kernelbook.designs.hexagon import overrides as later
from kernelbook.designs.hexagon.hardware import SIDE, VECTOR, VTCM
from kernelbook.designs.hexagon.hvx_attention import HvxAttention
from kernelbook.designs.hexagon.others import Minor, OnCpu
from kernelbook.designs.hexagon.program import Caller, HexagonPlan
from kernelbook.designs.hexagon_rx2 import loops
from kernelbook.designs.hexagon_rx2.dots import Version
from kernelbook.designs.hexagon_rx2.hvx import Hvx
from kernelbook.errors import InputError
from kernelbook.shapes import F32, FlashAttn, MulMat, MulMatId, Op, ceil_div, pieces, round_up, row_bytes

TYPES = ("q4_0", "q8_0", "mxfp4")
_DEPTH = 8  # pairs of rows that a thread fetches ahead


class Overrides(BaseOverrides):
    """`docs/hexagon.md` describes each."""

    KERNELS = ("hvx", "cpu")

    attention: Version | None = None
    products: Version | None = None
    f16_queries: bool = False
    wait_dma: bool = True


@cache
def attention_ops(arch: int, keys: int, op: FlashAttn, f16_queries: bool, version: Version) -> int:
    """For one row and one block."""
    hvx, zeros = Hvx(arch), lambda *shape, dtype=np.float32: np.zeros((1, *shape), dtype)
    q, k, v = zeros(op.dk, dtype=np.float16 if f16_queries else np.float32), zeros(keys, op.dk), zeros(keys, op.dv)
    operands = q, k.astype(np.float16), v.astype(np.float16), zeros(keys), zeros(op.dv), zeros(), zeros()
    loops.attend(hvx, operands, np.float32(1), op.logit_softcap, version)
    return hvx.counts.total()


def code_bytes(type: str, k: int) -> int:
    """Of one row in VTCM, padded to whole groups. Its scales follow, as f32."""
    return round_up(k, loops.GROUP) // (1 if type == "q8_0" else 2)


@cache
def product_ops(arch: int, type: str, k: int, version: Version) -> int:
    """For two rows and one token."""
    hvx, k = Hvx(arch), round_up(k, loops.GROUP)
    codes, scales = np.zeros((2, code_bytes(type, k)), np.uint8), np.zeros((2, k // SIDE), np.float32)
    loops.two_rows(hvx, codes, scales, np.zeros(k, np.int8), scales[0], type, version)
    return hvx.counts.total()


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class _OwnMessage(HexagonPlan):
    """There were no batches yet: each op was a message from the CPU."""

    def pipeline(self, whole: bool = False) -> Pipeline:
        return replace(super().pipeline(whole), overhead={"message": 1})


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Small(_OwnMessage, Minor):
    pass


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Attention(_OwnMessage, HvxAttention):
    SWITCHES = ("wait_dma",)
    KEYS = 128

    op: FlashAttn
    version: Version
    f16_queries: bool

    def sizes(self) -> dict[str, Any]:
        return {"attention": self.version, "f16_queries": self.f16_queries}

    def vector_ops(self, keys: int) -> float:
        shape = FlashAttn(1, 1, 1, 1, self.op.dk, self.op.dv, logit_softcap=self.op.logit_softcap)
        return attention_ops(self.device.size("arch"), keys, shape, self.f16_queries, self.version)

    def execute(self, steps: Iterable[Step], *arrays: Any) -> Any:
        from kernelbook.designs.hexagon_rx2 import kernels  # needs JAX, which planning does not

        return kernels.attention(self, steps, *arrays)


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class RowPairs(_OwnMessage):
    """Each thread streams its own rows of the weight, two at a time, past every token."""

    SWITCHES = ("wait_dma",)

    op: MulMat
    version: Version

    def sizes(self) -> dict[str, Any]:
        return {"products": self.version}

    @property
    def share(self) -> int:
        """Thread t takes this many pairs of rows, from t times as many on."""
        return ceil_div(ceil_div(self.op.rows, 2), self.threads)

    def add_steps(self, pipeline: Pipeline) -> None:
        op, caller, inputs = self.op, Caller(self, pipeline), self.buffer("activations").whole()
        size = 2 * vtcm_row(op.weight_type, op.k)
        slots = [self.per_thread(self.buffer("weight ring"), slot * size, size) for slot in range(_DEPTH)]
        active = [ceil_div(ceil_div(op.rows, 2) - pair, self.share) for pair in range(self.share)]

        def fetch(pair: int, slot: int) -> int:
            return caller.fetch(
                "fetch weights", active[pair] * 2 * row_bytes(op.weight_type, op.k), 2, slots[slot], (pair,), _DEPTH
            )

        caller.fork(self.threads)
        work: Work = dict.fromkeys(
            ["load_vector", "quantise_vector"], len(pieces(op.tokens, self.threads)) * op.k / SIDE
        )
        caller.compute("quantise", work, dram=op.activation_bytes, writes=[inputs])
        work = {"vector_op": op.tokens * product_ops(self.device.size("arch"), op.weight_type, op.k, self.version)}
        for pair, slot in caller.stream(active, _DEPTH, fetch):
            caller.compute(
                "dot", work, dram=active[pair] * 2 * op.tokens * F32, reads=[*slots[slot], inputs], at=(pair,)
            )

    def execute(self, steps: Iterable[Step], *arrays: Any) -> Any:
        from kernelbook.designs.hexagon_rx2 import kernels  # needs JAX, which planning does not

        return kernels.product(self, steps, *arrays)


def vtcm_row(type: str, k: int) -> int:
    return code_bytes(type, k) + round_up(round_up(k, loops.GROUP) // SIDE * F32, VECTOR)


def roofline(device: Device) -> Roofline:
    """Without the matrix unit, the peak is one vector of int8 multiply-adds in each thread's cycle."""
    return Roofline(2 * VECTOR * device.size("threads") / device.cost("clock"), 1 / device.cost("dram_bandwidth"))


def _refusal(op: MulMat | MulMatId | FlashAttn) -> str | None:
    if isinstance(op, FlashAttn) or (isinstance(op, MulMat) and op.weight_type in TYPES and not op.parts):
        return dispatch.unsupported(op)
    return f"of the products, this design models only MUL_MAT with {', '.join(TYPES)} weights"


def plan(op: Op, device: Device, variant: str, o: Overrides) -> Plan:
    threads, vtcm = device.size("threads"), dispatch.vtcm_size(device)
    stock: Version = "merged" if variant == "after" else "single"
    options = later.Overrides(wait_dma=o.wait_dma).filled("before", 0)
    fields: dict[str, Any] = {"op": op, "device": device, "variant": variant, "options": options}
    fields |= {"kernel": "hvx", "reason": "that backend ran everything on HVX", "capacities": ((VTCM, vtcm),)}
    made: Plan
    if not isinstance(op, MulMat | MulMatId | FlashAttn):
        return Small(**fields)
    if not (refusal := _refusal(op)):
        if isinstance(op, FlashAttn):
            buffers = layouts.hvx_attention(op, threads, Attention.KEYS)
            made = Attention(**fields, buffers=buffers, version=o.attention or stock, f16_queries=o.f16_queries)
        else:
            ring = threads * _DEPTH * 2 * vtcm_row(op.weight_type, op.k)
            buffers = layouts.stack([("activations", op.tokens * vtcm_row("q8_0", op.k)), ("weight ring", ring)])
            made = RowPairs(**fields, buffers=buffers, version=o.products or stock)
        refusal = f"it needs {made.local_bytes:,} B, and VTCM holds {vtcm:,}" if made.local_bytes > vtcm else None
    if refusal and o.kernel == "hvx":
        raise InputError(f"the hvx kernel cannot take this op: {refusal}")
    if refusal or o.kernel == "cpu":
        fields |= {"kernel": "cpu", "reason": "no NPU kernel takes it" if refusal else "chosen by an override"}
        made = OnCpu(**fields, refused=(("hvx", refusal),) if refusal else ())
    return made
