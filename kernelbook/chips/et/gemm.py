"""What the two matrix kernels share: how the work is dealt out to minions, and the matrix engine.

A unit of work is a strip of 16 weight rows times a group of token tiles, numbered with the strip running fastest.
`k_split` neighbouring minions of one shire share a unit, and each takes one part of k. A panel is 16 x 16 of a strip.
"""

from functools import partial
from typing import ClassVar, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float

from kernelbook.chips.et.chip import EtKernel
from kernelbook.chips.et.hardware import HARTS_PER_MINION, LINE, TILE_BYTES
from kernelbook.design.block import Block
from kernelbook.design.engine import Engine
from kernelbook.design.kernel import choice
from kernelbook.errors import InputError
from kernelbook.shapes import ceil_div
from kernelbook.sim.buffers import Part
from kernelbook.sim.operands import Operand
from kernelbook.sim.steps import Work

L1 = "the minion's L1 scratchpad"

Tiles = Float[Array, "minions 16 16"]


class Round(NamedTuple):
    """What sets the cost of a round. The bytes are those of the whole chip, for one panel on every minion."""

    tokens: int  # in the first minion's group, which is never the smaller
    from_dram: float
    from_l3: int  # minions of one shire that share a strip read it once
    first_reads: int  # the bytes that nothing has read before
    rereads: int  # the bytes that all the other minions load


class Unit(NamedTuple):
    """A minion's share of the operands in one round."""

    w: Operand  # its strip, over its part of k
    x: Operand  # its group of tokens, over its part of k
    y: Operand  # where the sums go, if it is the last of those that share k

    def panel(self, panel: int) -> Operand:
        return self.w[:, panel * LINE : (panel + 1) * LINE]

    def activation(self, tile: int, panel: int) -> Operand:
        return self.x[tile * LINE : (tile + 1) * LINE, panel * LINE : (panel + 1) * LINE]

    def result(self, tile: int) -> Operand:
        return self.y[tile * LINE : (tile + 1) * LINE]


class Gemm(EtKernel):
    HARTS: ClassVar[int]  # of each minion, that work

    k_split: int = choice(least=1)
    group: int  # token tiles that one unit multiplies by its strip

    def refusal(self) -> str | None:
        misfit = f"it needs rows and k in multiples of {LINE}, not {self.op.rows} and {self.op.k}"
        return super().refusal() or (None if self.fits_tiles else misfit)

    def split_k(self, most: int) -> None:
        """Unless the user has set it, `k_split` is the largest power of two up to `most` that divides the panels."""
        per_shire = self.device.size("minions_per_shire")
        panels = self.op.k // LINE
        if self.k_split is None:
            self.k_split = 1
            while 2 * self.k_split <= min(most, per_shire) and panels % (2 * self.k_split) == 0:
                self.k_split *= 2
        elif self.k_split > per_shire or panels % self.k_split:
            raise InputError(f"k_split={self.k_split} must divide k/{LINE} = {panels}, and be at most {per_shire}")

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

    def blocks(self) -> int:
        return min(self.units, self.units_at_once) * self.k_split

    def unit(self, block: Block, round: int, w: Operand, x: Operand, y: Operand) -> Unit:
        place, part = divmod(block.index, self.k_split)
        number = round * self.units_at_once + place
        exists = number < self.units
        group, strip = divmod(number, self.strips)
        rows = slice(strip * LINE, (strip + 1) * LINE)
        tokens = slice(group * self.group * LINE, (group + 1) * self.group * LINE)
        k = slice(part * self.panels * LINE, (part + 1) * self.panels * LINE)
        stores = exists & (part == self.k_split - 1)
        return Unit(w[rows, k].where(exists), x[tokens, k].masked(), y[tokens, rows].masked().where(stores))

    def rounds(self) -> list[Round]:
        shires, at_once, strips = self.device.size("shires"), self.units_at_once, self.strips
        size = self.k_split * TILE_BYTES
        tokens = self.group * LINE
        rounds = []
        for first in range(0, self.units, at_once):
            units = range(first, min(first + at_once, self.units))
            strips_in_one_shire = len({unit % strips for unit in units[::shires]})
            unread = min(len(units), max(strips - first, 0))
            round = Round(
                tokens=min(tokens, self.op.tokens - first // strips * tokens),
                from_dram=self.missing_l3(first, len(units), strips) * size,
                from_l3=min(len(units), strips_in_one_shire * shires) * size,
                first_reads=unread * size,
                rereads=(len(units) - unread) * size,
            )
            rounds.append(round)
        return rounds

    def occupancy(self) -> np.ndarray:
        """(shires, harts of a shire): the units that each hart works on."""
        shires = self.device.size("shires")
        counts = np.bincount(np.arange(self.units) % self.units_at_once, minlength=self.units_at_once)
        minions = np.repeat(counts.reshape(-1, shires).T, self.k_split, axis=1)
        harts = np.zeros((shires, self.device.size("minions_per_shire"), HARTS_PER_MINION), int)
        harts[:, : minions.shape[1], : self.HARTS] = minions[..., None]
        return harts.reshape(shires, -1)


class MatrixHart(Engine):
    """Hart 0 of a minion, which alone can drive the matrix engine and its load unit."""

    def __init__(self, block: Block, k_split: int) -> None:
        super().__init__(block, "hart 0")
        self.load_unit = Engine(block, "load unit")
        self.sums = block.buffer("sums")
        self.k_split = k_split

    def clear(self) -> None:
        self.step("clear", does=lambda: 0, writes=[self.sums])

    def multiply(self, x: Part, panel: Part, work: Work) -> None:
        self.step("multiply", work, does=multiply, reads=[x, panel, self.sums], writes=[self.sums])

    def finish(self, into: Operand) -> None:
        """The parts of k pass their sums along a chain, and the last one stores whole lines."""
        if self.k_split > 1:
            does = partial(chain, parts=self.k_split)
            self.step("chain", {"tile_send": self.k_split - 1}, does=does, reads=[self.sums], writes=[self.sums])
        self.step("store", {"tile_load_l2": 1}, reads=[self.sums], writes=[into])


def tensor_work(tokens: int) -> Work:
    """Of one instruction of the matrix engine."""
    return {"tensor_start": 1, "tensor_row": tokens}


def transposed(panel: np.ndarray) -> np.ndarray:
    """The matrix engine wants a panel with k down its rows, and ggml stores k along them."""
    return panel.swapaxes(1, 2)


@jax.jit
def multiply(x: Tiles, panel: Tiles, sums: Tiles) -> Tiles:
    """One tensor instruction: each output is a chain of multiply-adds in rising k."""
    for k in range(LINE):
        sums = sums + x[:, :, k, None] * panel[:, None, k, :]
    return sums


@partial(jax.jit, static_argnames="parts")
def chain(sums: Tiles, parts: int) -> Tiles:
    """Part 0 sends its sums to part 1, which adds its own and sends them on. The last ends up with all."""
    sums = sums.reshape(-1, parts, LINE, LINE)
    total = jax.lax.fori_loop(1, parts, lambda part, received: received + sums[:, part], sums[:, 0])
    return sums.at[:, -1].set(total).reshape(-1, LINE, LINE)
