"""What the RDNA kernels share: their blocks, what starts in the cache, and sums across the lanes of a wave."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from kernelbook.chips.rdna.hardware import LANES, LDS, WAVES
from kernelbook.design.kernel import Kernel
from kernelbook.formulas.roofline import f32_refusal
from kernelbook.shapes import MulMat
from kernelbook.sim.buffers import Memory

Lanes = Float[Array, "... 32"]
DPP_ROW = 16  # lanes that a DPP shift stays within
# For each stage, the lane that each lane adds to itself. -1 is past the end of its row, and reads as zero.
_OWN = np.arange(LANES)
DPP_TREE = [np.where(_OWN % DPP_ROW + shift < DPP_ROW, _OWN + shift, -1) for shift in (8, 4, 2, 1)] + [_OWN ^ DPP_ROW]
BUTTERFLY = [_OWN ^ distance for distance in (16, 8, 4, 2, 1)]


def reduce_lanes(sums: Lanes, stages: list[np.ndarray]) -> Lanes:
    """Lane 0 ends with the sum of all."""
    for sources in stages:
        sums = sums + jnp.where(sources < 0, 0, sums[..., sources])
    return sums


def hot_operands(told: tuple[str, ...] | None, hot_weights: bool, hot_activations: bool) -> tuple[str, ...]:
    """Those that the plan was `told` of, or else by the design's choices. The result goes where the activation was."""
    return ("w",) * hot_weights + ("x", "y") * hot_activations if told is None else told


class RdnaKernel(Kernel):
    MAY_OVERFLOW = True

    op: MulMat
    # Whether an operand is in the Infinity Cache when the op starts.
    hot_weights: bool = False
    hot_activations: bool = True

    def refusal(self) -> str | None:
        return f32_refusal(self.op, "RDNA")

    def block_threads(self) -> int:
        return WAVES * LANES

    def memories(self) -> list[Memory]:
        return [Memory(LDS, self.device.size("lds_per_block"))]

    def _starts_hot(self) -> tuple[str, ...]:
        return hot_operands(self._told_hot, self.hot_weights, self.hot_activations)
