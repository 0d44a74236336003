"""What the kernels of the backend of January 2026 share, and what its other ops cost."""

from collections import Counter

from kernelbook.chips.hexagon import others
from kernelbook.chips.hexagon.npu import HexagonKernel
from kernelbook.chips.hexagon_rx2.dots import Version
from kernelbook.design.plan import Cost
from kernelbook.design.preparing import Request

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


def streamed(request: Request) -> Cost | None:
    """A norm, a rotation or the like. The threads did not poll yet."""
    cost = others.streamed(request, workers_poll=False)
    if cost is None:
        return None
    launch = {LAUNCH if name == "launch" else name: count for name, count in cost.launch.items()}
    return cost._replace(launch=launch, choices={})
