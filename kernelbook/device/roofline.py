"""The plain roofline: an op takes as long as its bytes or its arithmetic, whichever is slower."""

from collections.abc import Mapping
from dataclasses import dataclass

from kernelbook.device.device import Device
from kernelbook.shapes import AnyOp, BigOp


def is_narrow(op: AnyOp) -> bool:
    return isinstance(op, BigOp) and op.is_narrow


@dataclass(frozen=True)
class Roofline:
    flops_per_s: float
    bytes_per_s: float
    narrow_flops_per_s: float = 0  # with weights narrower than f32, if that is more

    @classmethod
    def of(cls, device: Device) -> "Roofline":
        narrow = 1 / device.cost("matrix_rate") if "matrix_rate" in device.figures else 0
        return cls(1 / device.cost("peak_rate"), 1 / device.cost("dram_bandwidth"), narrow)

    def peak(self, op: AnyOp) -> float:
        return max(self.flops_per_s, self.narrow_flops_per_s * is_narrow(op))

    @property
    def ridge(self) -> float:
        """The FLOP per byte at which arithmetic takes over from memory."""
        return self.flops_per_s / self.bytes_per_s

    def compute_seconds(self, op: AnyOp) -> float:
        return op.flops / self.peak(op)

    def memory_seconds(self, op: AnyOp) -> float:
        return op.bytes / self.bytes_per_s

    def seconds(self, op: AnyOp) -> float:
        return max(self.compute_seconds(op), self.memory_seconds(op))

    def total_seconds(self, calls: Mapping[AnyOp, float]) -> float:
        """For ops that run one after another, each as many times as `calls` says."""
        return sum(count * self.seconds(op) for op, count in calls.items())

    def bound(self, op: AnyOp) -> str:
        return "compute" if self.compute_seconds(op) > self.memory_seconds(op) else "memory"
