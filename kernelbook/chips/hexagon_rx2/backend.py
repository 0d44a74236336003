"""What the kernels of the backend of January 2026 share."""

from collections import Counter

from kernelbook.chips.hexagon import support
from kernelbook.chips.hexagon.npu import HexagonKernel
from kernelbook.chips.hexagon.others import Streamed
from kernelbook.chips.hexagon_rx2.dots import Version
from kernelbook.design import FlashAttn, MulMat
from kernelbook.shapes import BIG_OPS, Op

TYPES = ("q4_0", "q8_0", "mxfp4")


class Rx2Kernel(HexagonKernel):
    FAMILY = "hvx"
    MAY_OVERFLOW = False
    LAUNCH = "message"  # there were no batches yet, so each op was a message from the CPU

    @classmethod
    def unsupported(cls, op: Op, is_named: bool) -> str | None:
        if not isinstance(op, BIG_OPS):
            return None
        if isinstance(op, FlashAttn) or (isinstance(op, MulMat) and op.weight_type in TYPES and not op.parts):
            return support.unsupported(op)
        return f"of the products, this design models only MUL_MAT with {', '.join(TYPES)} weights"

    def why(self) -> str:
        return "that backend ran everything on HVX"

    @property
    def stock_version(self) -> Version:
        return "merged" if self.variant == "after" else "single"

    def total(self, counts: Counter[str]) -> int:
        """The vector operations. For a part of the softmax, the device has an estimate of how many it takes."""
        figures = self.device.figures
        return sum(count * (self.device.size(name) if name in figures else 1) for name, count in counts.items())


class Small(Rx2Kernel, Streamed):
    name = "hvx"
