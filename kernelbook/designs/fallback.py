"""An op that no design models: a roofline at the rates that the device file gives for such ops."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from kernelbook.cost.steps import Pipeline, Step
from kernelbook.designs.base import Plan
from kernelbook.errors import InputError
from kernelbook.shapes import FlashAttn, MulMat, MulMatId, Op, Recurrence, SmallOp

KERNEL = "roofline"

# A design that falls back needs these.
FIGURES = {
    "small_op_bandwidth": "bandwidth",
    "attention_rate": "rate",
    "fallback_bandwidth": "bandwidth",
    "fallback_rate": "rate",
}
_LIMITS = {
    MulMat: ("fallback_bandwidth", "fallback_rate"),
    MulMatId: ("fallback_bandwidth", "fallback_rate"),
    Recurrence: ("small_op_bandwidth", "attention_rate"),
    FlashAttn: ("small_op_bandwidth", "attention_rate"),
    SmallOp: ("small_op_bandwidth", "peak_rate"),
}


def f32_refusal(op: Op, design: str) -> str | None:
    """Why a design of one plain f32 product does not model `op`, if it does not."""
    if not isinstance(op, MulMat):
        return f"the {design} design models MUL_MAT only"
    if (op.weight_type, op.activation_type) != ("f32", "f32"):
        return f"the {design} design models f32 only, not {op.weight_type} x {op.activation_type}"
    return f"the {design} design does not model batched products" if op.slices > 1 else None


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class FallbackPlan(Plan):
    kernel: str = KERNEL

    def add_steps(self, pipeline: Pipeline) -> None:
        bandwidth, rate = _LIMITS[type(self.op)]
        traffic = {"dram_bandwidth": self.op.bytes, "peak_rate": self.op.flops}
        pipeline.add("op", "chip", traffic=traffic | {bandwidth: self.op.bytes, rate: self.op.flops})

    def execute(self, steps: Iterable[Step], *arrays: Any) -> Any:
        raise InputError(f"there is no device kernel to run: {self.reason}")
