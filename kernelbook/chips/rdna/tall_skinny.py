"""The f32 GEMM of notebook 03's pull request, for a 32 x 2048 weight on gfx1151, such as Qwen3.6's delta-net gates.

It replaces hipBLAS above 8 tokens. A block of eight waves puts a tile of a few tokens, which are hot in the cache, into
LDS. The cold weight streams past that tile in a software pipeline. Each wave owns four rows. Each lane loads four
neighbouring values of k at once, and keeps its own sums in registers until a tree of DPP shifts adds the lanes up.
The blocks are persistent: block b takes tiles b, b + grid, and so on.
"""

from collections import deque
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from kernelbook.chips.rdna.gpu import BUTTERFLY, DPP_TREE, Lanes, RdnaKernel, reduce_lanes
from kernelbook.chips.rdna.hardware import LANES, LDS, WAVES
from kernelbook.design.block import Block, with_neighbours
from kernelbook.design.engine import Engine
from kernelbook.design.kernel import choice
from kernelbook.errors import InputError
from kernelbook.shapes import F32, ceil_div, pieces
from kernelbook.sim.buffers import REGISTERS, Buffer, Part
from kernelbook.sim.operands import Operand
from kernelbook.text import Section

FLOATS_PER_LOAD = 4  # of one lane
VECTOR = FLOATS_PER_LOAD * F32
ROWS_PER_WAVE = 4
K_STEP = FLOATS_PER_LOAD * LANES  # values of k in one iteration of the loop
ROWS = ROWS_PER_WAVE * WAVES  # that a block covers at once
K = 2048  # with ROWS, the one shape that the pull request validated


class Launch(NamedTuple):
    tile_tokens: int
    depth: int
    grid: int
    double_buffered: bool


def stock_launch(tokens: int) -> Launch:
    if tokens <= 128:
        return Launch(tile_tokens=2, depth=2, grid=64, double_buffered=True)
    if tokens <= 256:
        return Launch(tile_tokens=4, depth=1, grid=128, double_buffered=False)
    if tokens <= 1024:
        return Launch(tile_tokens=4, depth=1, grid=64, double_buffered=False)
    return Launch(tile_tokens=4, depth=1, grid=40, double_buffered=True)


class TallSkinny(RdnaKernel):
    tile_tokens: int = choice(least=1, most=64)
    depth: int = choice(least=0, most=16)  # the software pipeline loads the weight so many iterations ahead
    grid: int = choice(least=1)
    double_buffered: bool = choice()  # the next tile is fetched while this one is multiplied
    butterfly: bool = False  # sum the lanes as ggml's other kernels do
    any_shape: bool = choice(False, for_dispatch=True)
    # The barriers after a tile is staged, and before. The checker must find where one is needed.
    wait_staged: bool = True
    wait_consumed: bool = True

    def declines(self) -> str | None:
        if self.variant == "before":
            return "it does not exist yet"
        return None if self.any_shape or (self.op.rows, self.op.k) == (ROWS, K) else self.why()

    def why(self) -> str:
        return "any shape is let in" if self.any_shape else f"it takes just {ROWS} x {K}"

    def refusal(self) -> str | None:
        return super().refusal() or (f"k must be a multiple of {K_STEP}" if self.op.k % K_STEP else None)

    def solve(self) -> str | None:
        """What the user left open comes from the stock launch. For a longer k, the tile shrinks until it fits."""
        may_shrink = self.tile_tokens is None
        for name, value in stock_launch(self.op.tokens)._asdict().items():
            if getattr(self, name) is None:
                setattr(self, name, value)
        while may_shrink and self.tile_tokens > 1 and self.lds_bytes > self.device.size("lds_per_block"):
            self.tile_tokens //= 2
        misfit = self._misfit()
        if misfit and not self.any_shape:  # the stock launches fit, so an override is the cause
            raise InputError(f"the tall-skinny kernel cannot take this op: {misfit}")
        return misfit

    def layout(self) -> list[Buffer]:
        tile = (self.tile_tokens, self.op.k)
        buffers = [
            Buffer("tile", tile, copies=2 if self.double_buffered else 1, memory=LDS),
            Buffer("weights", (ROWS, K_STEP), copies=self.depth + 1, memory=REGISTERS),
            Buffer("sums", (self.tile_tokens, ROWS, LANES), memory=REGISTERS),
        ]
        return buffers + [Buffer("next tile", tile, memory=REGISTERS)] * self.double_buffered

    def body(self, block: Block, w: Operand, x: Operand, y: Operand) -> None:
        w, x, y = w.masked(), x.masked(), y.masked()
        waves, tiles, sums = Engine(block, "waves"), block.ring("tile"), block.buffer("sums")
        active_blocks = pieces(self.tiles, block.count)  # in each round, the blocks that still have a tile
        sum_lanes = by_butterfly if self.butterfly else by_shifts

        def tokens(round: int) -> slice:
            first = (round * block.count + block.index) * self.tile_tokens
            return slice(first, first + self.tile_tokens)

        def in_round(operand: Operand, round: int) -> Operand:
            is_full = active_blocks[round] == block.count
            return operand if is_full else operand.where(block.index < active_blocks[round])

        def fetch(round: int, into: Part) -> None:
            waves.copy(in_round(x, round)[tokens(round)], into=into, kind="fetch tokens", vector=VECTOR)

        if self.double_buffered:
            fetch(0, into=block.buffer("next tile"))
        # A round may fetch the next tile too, so it is like another round only if the rounds after them are alike.
        for round in block.steady(with_neighbours(active_blocks, after=1), looks_back=1):
            tile = tiles.next()
            if self.wait_consumed:  # or a fast wave would write over what a slow one reads
                block.barrier()
            if self.double_buffered:
                waves.copy(block.buffer("next tile"), into=tile, kind="stage", vector=VECTOR)
            else:
                fetch(round, into=tile)
            if self.wait_staged:
                block.barrier()
            if self.double_buffered and round + 1 < len(active_blocks):
                fetch(round + 1, into=block.buffer("next tile"))
            for group in block.steady(pieces(self.op.rows, ROWS), looks_back=1):
                rows = slice(group * ROWS, (group + 1) * ROWS)
                self.multiply_rows(block, waves, in_round(w, round)[rows], tile)
                waves.compute(sum_lanes, sums, into=in_round(y, round)[tokens(round), rows], kind="reduce")

    def multiply_rows(self, block: Block, waves: Engine, w: Operand, tile: Part) -> None:
        """32 rows times one tile. The load for step j + depth of k is issued just before step j is multiplied."""
        ring, sums = block.ring("weights"), block.buffer("sums")
        k_steps = [slice(first, first + K_STEP) for first in range(0, self.op.k, K_STEP)]
        of_a_wave = self.tile_tokens, ROWS_PER_WAVE

        def load(k: slice) -> Part:
            registers = ring.next()
            waves.copy(w[:, k], into=registers, kind="load weights", vector=VECTOR)
            return registers

        waves.fill(sums, 0)
        in_flight = deque(map(load, k_steps[: self.depth]))
        for number, k in enumerate(k_steps):
            if number + self.depth < len(k_steps):
                in_flight.append(load(k_steps[number + self.depth]))
            waves.compute(multiply, sums, in_flight.popleft(), tile[:, k], into=sums, thread_tile=of_a_wave, lanes="k")

    # How many blocks the GPU holds.

    @property
    def tiles(self) -> int:
        return ceil_div(self.op.tokens, self.tile_tokens)

    @property
    def blocks_with_work(self) -> int:
        return min(self.tiles, self.grid)

    @property
    def lds_bytes(self) -> int:
        return (2 if self.double_buffered else 1) * self.tile_tokens * self.op.k * F32

    def _misfit(self) -> str | None:
        most = min(self.device.size("lds_per_block"), self.device.size("lds_size"))
        if self.lds_bytes > most:
            return f"a block needs {self.lds_bytes:,} B of LDS, and may have {most:,}"
        return None

    @property
    def room(self) -> int:
        """The blocks that one WGP can hold at once."""
        return self.resident() // self.device.size("processors")

    def blocks(self) -> int:
        """Blocks that find no room wait for others to end, which takes as long as further rounds do."""
        return min(self.blocks_with_work, self.resident())

    def remarks(self) -> list[Section]:
        working = self.blocks_with_work
        return [("Rounds", f"{working} of {self.grid} blocks have work, in {ceil_div(self.tiles, working)} round(s)")]


@jax.jit
def multiply(sums: Lanes, weights: Float[Array, "rows 128"], tokens: Float[Array, "tokens 128"]) -> Lanes:
    """Lane l takes four neighbouring values of k, and adds their products from left to right."""
    products = tokens[:, None] * weights[None]
    a, b, c, d = jnp.moveaxis(products.reshape(*sums.shape, FLOATS_PER_LOAD), -1, 0)
    return sums + (((a + b) + c) + d)


@jax.jit
def by_shifts(sums: Lanes) -> jax.Array:
    return reduce_lanes(sums, DPP_TREE)[..., 0]


@jax.jit
def by_butterfly(sums: Lanes) -> jax.Array:
    return reduce_lanes(sums, BUTTERFLY)[..., 0]
