"""The plain roofline: an op takes as long as its bytes or its arithmetic, whichever is slower."""

from dataclasses import dataclass

from kernelbook.cost.device import Device
from kernelbook.shapes import Op


@dataclass(frozen=True)
class Roofline:
    flops_per_s: float
    bytes_per_s: float

    @classmethod
    def of(cls, device: Device) -> "Roofline":
        return cls(1 / device.cost("peak_rate"), 1 / device.cost("dram_bandwidth"))

    @property
    def ridge(self) -> float:
        """The FLOP per byte at which arithmetic takes over from memory."""
        return self.flops_per_s / self.bytes_per_s

    def seconds(self, op: Op) -> float:
        return max(op.flops / self.flops_per_s, op.bytes / self.bytes_per_s)

    def bound(self, op: Op) -> str:
        return "compute" if op.flops > self.ridge * op.bytes else "memory"
