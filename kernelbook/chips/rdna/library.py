"""The end of ggml's chain: hipBLASLt, which took the tall-skinny products before the pull request."""

from typing import Any

import kernelbook as kb
from kernelbook.chips.rdna.gpu import RdnaKernel, first_touch
from kernelbook.design import Block, Engine, Operand

_MEASURED_K = 2048
_MEASURED_ROWS = 32
_GENEROUS_ROWS = 128


class Mmf(RdnaKernel):
    """ggml tries its kernel for matrix units just before the library."""

    def refusal(self) -> str:
        return "in f32 it needs matrix units, which this GPU lacks"


class Library(RdnaKernel):
    """hipBLASLt is a black box: a fixed cost and a rate, both fitted on one shape of weight.

    For another shape, `generous` assumes the best of it: that the fixed cost shrinks with k, and that its tile has
    room for 128 rows at the price of 32.
    """

    name = "hipblas"
    ROUGH = "a fixed cost and a rate that stand for a library whose kernels are unknown"

    generous: bool = False

    def why(self) -> str:
        return "the library takes all the rest"

    def body(self, block: Block, w: Operand, x: Operand, y: Operand) -> None:
        op = self.op
        setup = 1.0
        rows_paid_for = float(max(op.rows, _MEASURED_ROWS))
        if self.generous:
            setup = min(op.k / _MEASURED_K, 1)
            rows_paid_for = max(min(op.rows, _MEASURED_ROWS), op.rows * _MEASURED_ROWS / _GENEROUS_ROWS)
        from_dram = op.weight_bytes * self.missed(self.hot_weights)
        from_dram += op.activation_bytes * self.missed(self.hot_activations)
        traffic = {**first_touch(op.bytes, from_dram / op.bytes).traffic, "peak_rate": op.flops}
        work = {"library_rate": op.flops * rows_paid_for / op.rows}
        library = Engine(block, "library")
        library.step("set up", {"library_setup": setup})
        library.step("multiply", work, traffic=traffic, does=_product, reads=[w, x], writes=[y])


def _product(w: Any, x: Any) -> Any:
    return kb.mul_mat(w, x, implementation="xla")
