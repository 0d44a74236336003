"""What the RDNA kernels share: the memories, where a load comes from, and sums across the lanes of a wave."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from kernelbook.chips.rdna.hardware import LANES, LDS, REGISTERS
from kernelbook.design.kernel import Kernel
from kernelbook.device.device import Device
from kernelbook.formulas.roofline import f32_refusal
from kernelbook.shapes import F32, MulMat
from kernelbook.sim.buffers import Memory
from kernelbook.sim.steps import Work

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


class Load(NamedTuple):
    """What a load costs: the wait for its first byte, and the bytes that it moves through each level."""

    latency: Work
    traffic: Work

    def through_l1(self, size: float) -> "Load":
        return Load(self.latency, {**self.traffic, "l1_bandwidth": size})


def first_touch(size: float, missed: float) -> Load:
    """A load of `size` bytes that are in neither L1 nor L2. The fraction `missed` is not in the Infinity Cache."""
    cold = size * missed
    return Load(
        latency={"dram_latency": missed, "infinity_latency": 1 - missed},
        traffic={"dram_read": cold, "dram_bandwidth": cold, "infinity_bandwidth": size},
    )


def missed(op: MulMat, device: Device, is_hot: bool) -> float:
    """The fraction of an operand that comes from DRAM. A hot one is pushed out as the op outgrows the cache."""
    if not is_hot:
        return 1
    size = device.size("infinity_size")
    excess = (op.bytes - size) / max(device.size("infinity_overflow") - size, 1)
    return min(max(excess, 0), 1)


def from_dram(op: MulMat, device: Device, hot_weights: bool, hot_activations: bool) -> float:
    """The bytes that must cross from or to it. The result goes where the activation came from."""
    others = op.bytes - op.weight_bytes
    return op.weight_bytes * missed(op, device, hot_weights) + others * missed(op, device, hot_activations)


class RdnaKernel(Kernel):
    MAY_OVERFLOW = True

    op: MulMat
    # Whether an operand is in the Infinity Cache when the op starts.
    hot_weights: bool = False
    hot_activations: bool = True

    def refusal(self) -> str | None:
        return f32_refusal(self.op, "RDNA")

    def memories(self) -> list[Memory]:
        registers = self.device.size("registers") * self.device.size("simds") * LANES * F32
        return [Memory(LDS, self.device.size("lds_per_block")), Memory(REGISTERS, registers)]

    def compulsory_bytes(self) -> float:
        return from_dram(self.op, self.device, self.hot_weights, self.hot_activations)

    def missed(self, is_hot: bool) -> float:
        return missed(self.op, self.device, is_hot)
