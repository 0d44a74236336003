"""What the two vector kernels share: how the outputs are dealt out to harts.

Output number i is row i % rows of token i // rows. In a round, each hart takes a chunk of neighbouring outputs.
"""

from functools import reduce
from operator import add
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np

from kernelbook.chips.et.chip import EtKernel, row_traffic
from kernelbook.chips.et.hardware import HARTS_PER_MINION, REGISTERS, TILE_BYTES, minions
from kernelbook.design.block import Block
from kernelbook.shapes import ceil_div
from kernelbook.sim.buffers import Memory
from kernelbook.sim.steps import Work

SCRATCHPAD = "the shire's scratchpad"


class Round(NamedTuple):
    """What sets the cost of a round."""

    outputs: int  # of all harts
    fresh: float  # the rows among theirs that come from DRAM, and not from L3

    @property
    def latency(self) -> str:
        return "dram_latency" if self.fresh else "l3_latency"

    def traffic(self, size: float) -> Work:
        """When `size` bytes are read of each output's row."""
        return row_traffic(self.fresh * size, self.outputs * size)


class Output(NamedTuple):
    """The one that each hart is working on."""

    token: Any
    row: Any
    exists: Any  # a hart may have none left


class Gemv(EtKernel):
    HARTS: ClassVar[int]  # of each minion, that take work
    CHUNK: ClassVar[int]

    def declines(self) -> str | None:
        return None if self.takes_gemv() else self.why()

    def memories(self) -> list[Memory]:
        # Every shire puts the same bytes into its scratchpad, so one stands for all.
        return [Memory(SCRATCHPAD, self.device.size("l2_scratchpad"), count=1), Memory(REGISTERS, TILE_BYTES)]

    @property
    def harts(self) -> int:
        return minions(self.device) * self.HARTS

    @property
    def outputs(self) -> int:
        return self.op.rows * self.op.tokens

    def blocks(self) -> int:
        return min(self.harts, ceil_div(self.outputs, self.CHUNK))

    def rounds(self) -> list[Round]:
        size = self.harts * self.CHUNK
        counts = ((first, min(size, self.outputs - first)) for first in range(0, self.outputs, size))
        return [Round(count, self.missing_l3(first, count, self.op.rows)) for first, count in counts]

    def output(self, block: Block, round: int, within_chunk: int = 0) -> Output:
        number = (round * self.harts + block.index) * self.CHUNK + within_chunk
        token, row = divmod(number, self.op.rows)
        return Output(token, row, number < self.outputs)

    def occupancy(self) -> np.ndarray:
        """(shires, harts of a shire): the outputs that each hart computes."""
        counts = np.bincount(np.arange(self.outputs) // self.CHUNK % self.harts, minlength=self.harts)
        harts = np.zeros((minions(self.device), HARTS_PER_MINION), int)
        harts[:, : self.HARTS] = counts.reshape(-1, self.HARTS)
        return harts.reshape(self.device.size("shires"), -1)


def add_tail(total: jax.Array, w: jax.Array, x: jax.Array) -> jax.Array:
    """What is left of k after the whole vectors is summed one value at a time."""
    if not w.shape[1]:
        return total
    return total + reduce(add, (w[:, i] * x[:, i] for i in range(w.shape[1])))
