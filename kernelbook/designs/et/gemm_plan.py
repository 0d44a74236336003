"""Plans of the two matrix-engine kernels.

A unit of work is a strip of 16 weight rows times a group of token tiles, numbered with the strip running
fastest. `k_split` neighbouring minions of one shire share a unit, and each takes one part of k.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from kernelbook.cost.device import Device
from kernelbook.cost.steps import Pipeline, Step
from kernelbook.designs.base import Buffer, Plan
from kernelbook.designs.et import gemm_steps
from kernelbook.designs.et.hardware import HARTS_PER_MINION, LINE, LINE_BYTES, TILE_BYTES
from kernelbook.designs.et.overrides import Overrides
from kernelbook.errors import InputError
from kernelbook.shapes import MulMat, ceil_div

WINDOW = 16  # panels
_L1, _L2 = "the minion's L1 scratchpad", "the minion's part of the shire's scratchpad"


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class GemmPlan(Plan):
    op: MulMat
    group: int  # token tiles that one unit multiplies by its strip
    k_split: int
    window: int  # panels that the producer hands over at once
    options: Overrides

    @property
    def strips(self) -> int:
        return self.op.rows // LINE

    @property
    def token_tiles(self) -> int:
        return ceil_div(self.op.tokens, LINE)

    @property
    def units(self) -> int:
        return self.strips * ceil_div(self.token_tiles, self.group)

    @property
    def panels(self) -> int:
        """Of one minion, in one unit."""
        return self.op.k // LINE // self.k_split

    @property
    def units_at_once(self) -> int:
        return self.device.size("shires") * (self.device.size("minions_per_shire") // self.k_split)

    @property
    def rounds(self) -> int:
        return ceil_div(self.units, self.units_at_once)

    def units_in(self, round: int) -> range:
        return range(round * self.units_at_once, min((round + 1) * self.units_at_once, self.units))

    def occupancy(self) -> np.ndarray:
        """(shires, harts of a shire): the units that each hart works on."""
        shires = self.device.size("shires")
        counts = np.bincount(np.arange(self.units) % self.units_at_once, minlength=self.units_at_once)
        minions = np.repeat(counts.reshape(-1, shires).T, self.k_split, axis=1)
        harts = np.zeros((shires, self.device.size("minions_per_shire"), HARTS_PER_MINION), int)
        harts[:, : minions.shape[1], : 2 if self.kernel == "pipelined" else 1] = minions[..., None]
        return harts.reshape(shires, -1)

    def sizes(self) -> dict[str, Any]:
        return {"k_split": self.k_split} | ({"window": self.window} if self.kernel == "pipelined" else {})

    def switches(self) -> tuple[str, ...]:
        if self.kernel == "serial":
            return ()
        return "buffer_depth", "reuse", "prefetch", "wait_ready", "wait_consumed", "window_stride"

    def add_steps(self, pipeline: Pipeline) -> None:
        pipeline.background = {"dram_bandwidth": self.op.bytes - self.op.weight_bytes, "peak_rate": self.op.flops}
        (gemm_steps.serial if self.kernel == "serial" else gemm_steps.pipelined)(self, pipeline)

    def execute(self, steps: Iterable[Step], *arrays: Any) -> Any:
        from kernelbook.designs.et import gemm_kernel  # needs JAX, which planning does not

        return gemm_kernel.execute(self, steps, *arrays)


def _k_split(op: MulMat, device: Device, kernel: str, units: int, asked: int | None) -> int:
    """The largest power of two that the idle minions allow. The old kernel rounds up, the new one down."""
    per_shire, panels = device.size("minions_per_shire"), op.k // LINE
    if asked is not None:
        if asked > per_shire or panels % asked:
            raise InputError(f"k_split={asked} must divide k/{LINE} = {panels}, and be at most {per_shire}")
        return asked
    minions = device.size("shires") * per_shire
    most = min(ceil_div(minions, units) if kernel == "serial" else minions // units, per_shire)
    split = 1
    while 2 * split <= most and panels % (2 * split) == 0:
        split *= 2
    return split


def _scratchpad(window: int, o: Overrides) -> list[Buffer]:
    """Window buffers, a slot for the sums of each token tile in a group, and the two counters' lines."""
    size = window * TILE_BYTES
    stride = size if o.window_stride is None else o.window_stride
    buffers = [Buffer(f"window {i}", _L2, i * stride, size) for i in range(o.buffer_depth)]
    slots = Buffer("saved sums", _L2, buffers[-1].offset + size, o.reuse * TILE_BYTES)
    return [*buffers, slots, Buffer("counters", _L2, slots.offset + slots.size, 2 * LINE_BYTES)]


def plan(op: MulMat, device: Device, variant: str, kernel: str, reason: str, o: Overrides) -> GemmPlan:
    tiles = ceil_div(op.tokens, LINE)
    buffers = [Buffer("sums", "registers", 0, TILE_BYTES), Buffer("activation 0", _L1, 0, TILE_BYTES)]
    capacities = [(_L1, device.size("l1_scratchpad")), ("registers", TILE_BYTES)]
    if kernel == "serial":
        groups, window = tiles, 1
        buffers.append(Buffer("panel", _L1, TILE_BYTES, TILE_BYTES))
    else:
        groups, window = ceil_div(tiles, o.reuse), o.window or (WINDOW if tiles > 1 else 1)
        buffers += [Buffer("activation 1", _L1, TILE_BYTES, TILE_BYTES), *_scratchpad(window, o)]
        capacities.insert(0, (_L2, device.size("l2_scratchpad") // device.size("minions_per_shire")))
    return GemmPlan(
        op=op,
        device=device,
        variant=variant,
        kernel=kernel,
        reason=reason,
        buffers=tuple(buffers),
        capacities=tuple(capacities),
        group=ceil_div(tiles, groups),
        k_split=_k_split(op, device, kernel, op.rows // LINE * groups, o.k_split),
        window=window,
        options=o,
    )
