"""The arithmetic of the matrix kernels' steps, for all minions at once and in the device's order of sums."""

from collections.abc import Iterable
from functools import cache, partial
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from kernelbook.cost.steps import Step
from kernelbook.designs.base import Range
from kernelbook.designs.et.gemm_plan import GemmPlan
from kernelbook.designs.et.hardware import LINE, TILE_BYTES
from kernelbook.ops.weights import Weight, dequantize

Tiles = Float[Array, "minions 16 16"]


@jax.jit
def multiply(x: Tiles, panel: Tiles, sums: Tiles) -> Tiles:
    """One tensor instruction: each output is a chain of multiply-adds in rising k."""
    for k in range(LINE):
        sums = sums + x[:, :, k, None] * panel[:, None, k, :]
    return sums


@partial(jax.jit, static_argnums=1)
def chain(sums: Tiles, parts: int) -> Tiles:
    """Part 0 sends its sums to part 1, which adds its own and sends them on. The last ends up with all."""
    sums = sums.reshape(-1, parts, LINE, LINE)
    total = jax.lax.fori_loop(1, parts, lambda part, received: received + sums[:, part], sums[:, 0])
    return sums.at[:, -1].set(total).reshape(-1, LINE, LINE)


def _tiled(matrix: Any, transpose: bool) -> Float[Array, "tiles 16 16"]:
    """DRAM as a list of tiles, k running fastest, so that a load is one gather on this machine."""
    matrix = np.asarray(matrix, np.float32)
    if len(matrix) % LINE:
        matrix = np.pad(matrix, ((0, -len(matrix) % LINE), (0, 0)))
    tiles = matrix.reshape(len(matrix) // LINE, LINE, -1, LINE)
    return jax.device_put(tiles.transpose((0, 2, 3, 1) if transpose else (0, 2, 1, 3)).reshape(-1, LINE, LINE))


@jax.jit
def _load(tiles: Float[Array, "tiles 16 16"], first: Int[Array, " minions"], offset: int) -> Tiles:
    return tiles.at[first + offset].get(mode="clip")


class _Memory:
    """Every minion's memories, addressed by tile. What nothing has written, or is not there, reads as NaN."""

    def __init__(self, plan: GemmPlan, minions: int) -> None:
        self.capacities = dict(plan.capacities)
        self.unwritten = jax.device_put(np.full((minions, LINE, LINE), np.nan, np.float32))
        self.tiles: dict[tuple[str, int], Tiles] = {}

    def __getitem__(self, part: Range) -> Tiles:
        return self.tiles.get((part.buffer.memory, part.start // TILE_BYTES), self.unwritten)

    def __setitem__(self, part: Range, value: Tiles) -> None:
        if part.stop <= self.capacities[part.buffer.memory]:
            self.tiles[part.buffer.memory, part.start // TILE_BYTES] = value


def execute(plan: GemmPlan, steps: Iterable[Step], w: Weight, x: Any) -> jax.Array:
    split, across = plan.k_split, plan.op.k // LINE
    slot, part = np.divmod(np.arange(len(plan.units_in(0)) * split, dtype=np.int32), split)
    panels, activations = _tiled(dequantize(w), True), _tiled(x, False)
    memory, zeros = _Memory(plan, len(slot)), jax.device_put(np.zeros((len(slot), LINE, LINE), np.float32))
    y = np.full((plan.token_tiles, LINE, plan.strips, LINE), np.nan, np.float32)

    @cache
    def first_tiles(round: int) -> tuple[jax.Array, jax.Array]:
        """Where each minion's part of k starts, in the activation and in the weight."""
        group, strip = np.divmod(plan.units_in(round).start + slot, plan.strips)
        x_first, w_first = (row * across + part * plan.panels for row in (group * plan.group, strip))
        return jax.device_put(x_first), jax.device_put(w_first)

    def load_activation(round: int, tile: int, panel: int) -> Tiles:
        return _load(activations, first_tiles(round)[0], tile * across + panel)

    def load_panel(round: int, _: int, panel: int) -> Tiles:
        return _load(panels, first_tiles(round)[1], panel)

    for step in steps:
        match step.kind:
            case "clear":
                memory[step.writes[0]] = zeros
            case "load activation":
                memory[step.writes[0]] = load_activation(*step.at)
            case "transpose":
                memory[step.writes[0]] = load_panel(*step.at)
            case "load tiles":
                memory[step.writes[0]], memory[step.writes[1]] = (load_activation(*step.at), load_panel(*step.at))
            case "multiply":
                memory[step.writes[0]] = multiply(*(memory[operand] for operand in step.reads))
            case "save" | "reload":
                memory[step.writes[0]] = memory[step.reads[0]]
            case "chain":
                memory[step.writes[0]] = chain(memory[step.reads[0]], split)
            case "store":
                group, strip = np.divmod(plan.units_in(step.at[0]), plan.strips)
                tile = group * plan.group + step.at[1]
                real = tile < plan.token_tiles  # the last group may be short
                sums = np.asarray(memory[step.reads[0]])[split - 1 :: split][: len(tile)]
                y[tile[real], :, strip[real]] = sums[real]
    return jax.device_put(y.reshape(-1, plan.op.rows)[: plan.op.tokens])
