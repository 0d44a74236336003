"""An op that no design models: a roofline at the rates that the device file gives for such ops."""

from dataclasses import replace
from typing import Any, NoReturn

from kernelbook.design import Block, Engine, FlashAttn, Kernel, Memory, MulMat, MulMatId
from kernelbook.design.plan import FALLBACK
from kernelbook.device.assumed import FEW_TOKENS
from kernelbook.device.roofline import is_narrow
from kernelbook.errors import InputError
from kernelbook.shapes import BLOCKS, F16, Op, Recurrence
from kernelbook.sim.steps import Work


def f32_refusal(op: Op, design: str) -> str | None:
    """Why a design of one plain f32 product does not model `op`, if it does not."""
    if not isinstance(op, MulMat):
        return f"the {design} design models MUL_MAT only"
    if (op.weight_type, op.activation_type) != ("f32", "f32"):
        return f"the {design} design models f32 only, not {op.weight_type} x {op.activation_type}"
    return f"the {design} design does not model batched products" if op.slices > 1 else None


class Fallback(Kernel):
    name = FALLBACK
    batched = True
    ROUGH = "a roofline at the device's rates for such ops"

    op: Op

    def solve(self) -> None:
        """A design's reason for not modelling the op becomes this plan's own."""
        self._cause = self.refused[-1][1] if self.refused else "no kernel of this device is modelled"
        self.refused = ()

    def why(self) -> str:
        return self._cause

    def memories(self) -> list[Memory]:
        return [Memory("no memory", 0)]

    def body(self, block: Block, *operands: Any) -> None:
        op = self.op
        work: Work = {}
        peak = "matrix_rate" if is_narrow(op) and "matrix_rate" in self.device.figures else "peak_rate"
        traffic: Work = {"dram_bandwidth": op.bytes, peak: op.flops}
        if isinstance(op, MulMat | MulMatId):
            work = self._product(op)
            traffic = {**traffic, "fallback_bandwidth": op.bytes}
        elif isinstance(op, FlashAttn):
            traffic = {**traffic, **self._attention(op)}
        elif isinstance(op, Recurrence):
            traffic = {"small_op_bandwidth": op.bytes, "recurrence_rate": op.flops}
        else:
            traffic = {"small_op_bandwidth": op.bytes}
        Engine(block, "chip").step("op", work, traffic=traffic, does=self._refuse_to_run)

    def _product(self, op: MulMat | MulMatId) -> Work:
        if op.tokens <= FEW_TOKENS:
            return {"vector_rate": op.flops}
        # A matrix kernel unpacks a weight and runs a whole tile of tokens past it, however few it has.
        values, size = BLOCKS[op.weight_type]
        work: dict[str, float] = {"fallback_rate" if values > 1 else "float_rate": op.flops}
        work["unpack_bandwidth"] = F16 * op.weight_bytes * values / size
        work["fallback_bandwidth"] = op.bytes - op.weight_bytes  # converting the activations, and storing
        if values == 1 and isinstance(op, MulMatId) and "library_call" in self.device.figures:
            work["library_call"] = op.touched
        return work

    def _attention(self, op: FlashAttn) -> Work:
        tile = self.device.size("attention_tile") if "attention_tile" in self.device.figures else 0
        if op.tokens < tile:  # each token reads the cache for itself
            return {"attention_bandwidth": replace(op, tokens=1).bytes * op.tokens}
        # Threads cut the tokens where they please, which leaves about one tile's worth empty.
        return {"attention_bandwidth": op.bytes, "attention_rate": op.flops * (1 + tile / op.tokens)}

    def _refuse_to_run(self) -> NoReturn:
        raise InputError(f"there is no device kernel to run: {self.reason}")
