"""What the kernels of the backend of January 2026 share."""

from collections import Counter

from kernelbook.chips.hexagon.npu import HexagonKernel
from kernelbook.chips.hexagon_rx2.dots import Version

TYPES = ("q4_0", "q8_0", "mxfp4")
LAUNCH = "message"  # there were no batches yet, so each op was a message from the CPU


class Rx2Kernel(HexagonKernel):
    MAY_OVERFLOW = False

    def declines(self) -> None:
        return None

    def why(self) -> str:
        return "that backend ran everything on HVX"

    @property
    def stock_version(self) -> Version:
        return "merged" if self.variant == "after" else "single"

    def total(self, counts: Counter[str]) -> int:
        """The vector operations. For a part of the softmax, the device has an estimate of how many it takes."""
        figures = self.device.figures
        return sum(count * (self.device.size(name) if name in figures else 1) for name, count in counts.items())
