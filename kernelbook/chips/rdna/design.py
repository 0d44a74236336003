"""ggml's chain for an f32 product. It ends in hipBLASLt, which took the tall-skinny ones before the pull request."""

from kernelbook.chips.rdna.gpu import hot_operands
from kernelbook.chips.rdna.hardware import HARDWARE
from kernelbook.chips.rdna.mmvf import Mmvf, MmvfSwapped
from kernelbook.chips.rdna.tall_skinny import TallSkinny
from kernelbook.design.dispatch import Chain, Formula
from kernelbook.design.ops.forms import cold_bytes
from kernelbook.design.plan import Cost
from kernelbook.design.preparing import HOT, Request
from kernelbook.formulas.roofline import ROOFLINE, f32_refusal
from kernelbook.shapes import MulMat

_MEASURED_K = 2048
_MEASURED_ROWS = 32
_GENEROUS_ROWS = 128


def mmf(request: Request) -> str:
    """ggml tries its kernel for matrix units just before the library."""
    return f32_refusal(request.op, "RDNA") or "in f32 it needs matrix units, which this GPU lacks"


def hipblas(
    request: Request, hot_weights: bool = False, hot_activations: bool = True, generous: bool = False
) -> Cost | str | None:
    """hipBLASLt is a black box: a fixed cost and a rate, both fitted on one shape of weight.

    For another shape, `generous` assumes the best of it: that the fixed cost shrinks with k, and that its tile has
    room for 128 rows at the price of 32. Fewer than 32 cost less.
    """
    op, device = request.op, request.device
    refusal = f32_refusal(op, "RDNA")
    if refusal or not isinstance(op, MulMat):
        return refusal
    setup = 1.0
    rows_paid_for = float(max(op.rows, _MEASURED_ROWS))
    if generous:
        setup = min(op.k / _MEASURED_K, 1)
        rows_paid_for = max(min(op.rows, _MEASURED_ROWS), op.rows * _MEASURED_ROWS / _GENEROUS_ROWS)
    hot = hot_operands(request.overrides.get(HOT), hot_weights, hot_activations)
    cold = cold_bytes(op, hot, device.size("infinity_size"))
    return Cost(
        "the library takes all the rest. Its kernels are unknown, so it is a fixed cost and a rate",
        setup={"library_setup": setup},
        work={"library_rate": op.flops * rows_paid_for / op.rows},
        traffic={"dram_read": cold, "peak_rate": op.flops},
        engine="library",
        compulsory_bytes=cold,
        choices={"generous": generous, "hot_weights": hot_weights, "hot_activations": hot_activations},
        runs_as="xla",
    )


DESIGN = Chain(
    "rdna", [Mmvf, MmvfSwapped, TallSkinny, Formula("mmf", mmf), Formula("hipblas", hipblas), ROOFLINE], HARDWARE
)
