"""The f32 GEMM of notebook 03's pull request, for a 32 x 2048 weight on gfx1151, such as Qwen3.6's delta-net gates.

It replaces hipBLAS above 8 tokens. A block of eight waves puts a tile of a few tokens, which are hot in the cache, into
LDS. The cold weight streams past that tile in a software pipeline. Each wave owns four rows. Each lane loads four
neighbouring values of k at once, and keeps its own sums in registers until a tree of DPP shifts adds the lanes up.
The blocks are persistent: block b takes tiles b, b + grid, and so on.
"""

from collections import deque
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from kernelbook.chips.rdna.gpu import BUTTERFLY, DPP_TREE, Lanes, Load, RdnaKernel, first_touch, reduce_lanes
from kernelbook.chips.rdna.hardware import LANES, LDS, MOST_REGISTERS, REGISTERS, WAVES
from kernelbook.design.block import Block, with_neighbours
from kernelbook.design.engine import Engine
from kernelbook.design.kernel import choice
from kernelbook.errors import InputError
from kernelbook.shapes import F32, ceil_div, pieces
from kernelbook.sim.buffers import Buffer, Part
from kernelbook.sim.operands import Operand
from kernelbook.text import Section

FLOATS_PER_LOAD = 4  # of one lane
ROWS_PER_WAVE = 4
K_STEP = FLOATS_PER_LOAD * LANES  # values of k in one iteration of the loop
ROWS = ROWS_PER_WAVE * WAVES  # that a block covers at once
K = 2048  # with ROWS, the one shape that the pull request validated
_OPS_PER_LOAD = 5  # for four products: a multiply, three multiply-adds and the add, if the compiler fuses as we expect
_SPARE_REGISTERS = 24  # for addresses and counters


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
    # Without either wait the kernel is wrong, which the checker must find.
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
        return [
            Buffer("tile", tile, copies=2 if self.double_buffered else 1, memory=LDS),
            Buffer("weights", (ROWS, K_STEP), copies=self.depth + 1, memory=REGISTERS),
            Buffer("sums", (self.tile_tokens, ROWS, LANES), memory=REGISTERS),
            Buffer("next tile", tile, memory=REGISTERS),
        ]

    def body(self, block: Block, w: Operand, x: Operand, y: Operand) -> None:
        w, x, y = w.masked(), x.masked(), y.masked()
        wgp = Wgp(block, self)
        tiles = block.ring("tile")
        active_blocks = pieces(self.tiles, block.count)  # in each round, the blocks that still have a tile

        def tokens(round: int) -> slice:
            first = (round * block.count + block.index) * self.tile_tokens
            return slice(first, first + self.tile_tokens)

        if self.double_buffered:
            wgp.fetch(x[tokens(0)], active_blocks[0])
        # A round may fetch the next tile too, so it is like another round only if the rounds after them are alike.
        for round in block.steady(with_neighbours(active_blocks, after=1), looks_back=1):
            if not self.double_buffered:
                wgp.fetch(x[tokens(round)], active_blocks[round])
            tile = tiles.next()
            staged = wgp.stage(into=tile)
            if self.double_buffered and round + 1 < len(active_blocks):
                wgp.fetch(x[tokens(round + 1)], active_blocks[round + 1])
            for group in block.steady(ceil_div(self.op.rows, ROWS), looks_back=1):
                rows = slice(group * ROWS, (group + 1) * ROWS)
                if self.wait_staged:
                    wgp.wait(staged)
                self.multiply_rows(wgp, w[rows], tile, self._weight_load(round, active_blocks[round]))
                reduced = wgp.sum_lanes(into=y[tokens(round), rows])
                if self.wait_consumed:
                    wgp.consumed = reduced

    def multiply_rows(self, wgp: "Wgp", w: Operand, tile: Part, cost: Load) -> None:
        """32 rows times one tile. The load for step j + depth of k is issued just before step j is multiplied."""
        k_steps = [slice(first, first + K_STEP) for first in range(0, self.op.k, K_STEP)]
        wgp.clear()
        in_flight = deque(wgp.load_weights(w[:, k], cost) for k in k_steps[: self.depth])
        for number, k in enumerate(k_steps):
            if number + self.depth < len(k_steps):
                in_flight.append(wgp.load_weights(w[:, k_steps[number + self.depth]], cost))
            wgp.multiply(in_flight.popleft(), tile[:, k])

    def _weight_load(self, round: int, blocks: int) -> Load:
        """Blocks start together, so in the first round they want each line at once, and share it in L1."""
        size = ROWS * K_STEP * F32
        if round == 0:
            return first_touch(size, self.missed(self.hot_weights)).through_l1(blocks * size)
        if self.op.weight_bytes > self.device.size("l2_size"):
            return Load({"infinity_latency": 1}, {"infinity_bandwidth": blocks * size})
        return Load({"l2_latency": 1}, {"l2_bandwidth": blocks * size}).through_l1(blocks * size)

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

    @property
    def registers(self) -> int:
        """A lane holds its sums, the tokens' values, the weights in flight, and the next tile on its way to LDS."""
        next_tile = ceil_div(self.tile_tokens * self.op.k, WAVES * LANES) if self.double_buffered else 0
        sums = ROWS_PER_WAVE * self.tile_tokens
        tokens = FLOATS_PER_LOAD * self.tile_tokens
        weights = (self.depth + 1) * ROWS_PER_WAVE * FLOATS_PER_LOAD
        return sums + tokens + weights + next_tile + _SPARE_REGISTERS

    def _misfit(self) -> str | None:
        most = min(self.device.size("lds_per_block"), self.device.size("lds_size"))
        if self.lds_bytes > most:
            return f"a block needs {self.lds_bytes:,} B of LDS, and may have {most:,}"
        if self.registers > MOST_REGISTERS:
            return f"a lane needs about {self.registers} registers, and may have {MOST_REGISTERS}"
        return None

    @property
    def room(self) -> int:
        """The blocks that one WGP can hold at once."""
        device = self.device
        waves_per_simd = min(device.size("waves_per_simd"), device.size("registers") // self.registers)
        by_waves = waves_per_simd * device.size("simds") // WAVES
        by_lds = device.size("lds_size") // self.lds_bytes
        return max(min(by_waves, by_lds), 1)

    def resident(self) -> int:
        return self.room * self.device.size("processors")

    def blocks(self) -> int:
        """Blocks that find no room wait for others to end, which takes as long as further rounds do."""
        return min(self.blocks_with_work, self.resident())

    def remarks(self) -> list[Section]:
        working = self.blocks_with_work
        busiest = min(ceil_div(working, self.device.size("processors")), self.room)
        work = f"{working} of {self.grid} blocks have work, in {ceil_div(self.tiles, working)} round(s)"
        return [("Occupancy", f"{work}. The busiest WGP holds {busiest}, and has room for {self.room}")]


class Arriving(NamedTuple):
    """A load of weights, which is complete once both its steps have ended."""

    registers: Part
    transfer: int
    latency: int


class Wgp(Engine):
    """The SIMDs of a work-group processor and its other engines, with what each step costs on the busiest one."""

    def __init__(self, block: Block, kernel: TallSkinny) -> None:
        super().__init__(block, "SIMDs")
        self.kernel = kernel
        self.token_loads = Engine(block, "token loads")
        self.weight_loads = Engine(block, "weight loads")
        self.lds = Engine(block, "LDS")
        self.next_tile = block.buffer("next tile")
        self.sums = block.buffer("sums")
        self.consumed: int | None = None  # after this step no wave reads the previous tile
        self.blocks_per_wgp = ceil_div(block.count, kernel.device.size("processors"))
        waves_per_simd = self.blocks_per_wgp * WAVES / kernel.device.size("simds")
        self.dots_per_simd = waves_per_simd * ROWS_PER_WAVE * kernel.tile_tokens

    def fetch(self, tokens: Operand, blocks: int) -> None:
        """Load a tile into registers, once the previous one has left them."""
        load = first_touch(blocks * self.next_tile.size, self.kernel.missed(self.kernel.hot_activations))
        self.token_loads.wait(self.lds.last, self.consumed)
        self.token_loads.step(
            "fetch tokens", load.latency, traffic=load.traffic, reads=[tokens], writes=[self.next_tile]
        )

    def stage(self, into: Part) -> int:
        """Move the fetched tile to LDS. A barrier first keeps a fast wave from writing over what a slow one reads."""
        self.lds.wait(self.token_loads.last, self.consumed)
        work = {"lds_bandwidth": self.blocks_per_wgp * into.size, "barrier": 2}
        return self.lds.step("stage", work, reads=[self.next_tile], writes=[into])

    def clear(self) -> None:
        self.weights = self.block.ring("weights")
        self.step("clear", does=lambda: 0, writes=[self.sums])

    def load_weights(self, w: Operand, cost: Load) -> Arriving:
        """Requests queue for bandwidth one after another, but their latencies overlap."""
        registers = self.weights.next()
        in_flight = Engine(self.block, registers.buffer.name.replace("weights", "in flight"))
        self.weight_loads.wait(self.last)
        in_flight.wait(self.last)
        transfer = self.weight_loads.step("load weights", traffic=cost.traffic)
        latency = in_flight.step("wait", cost.latency, reads=[w], writes=[registers])
        return Arriving(registers, transfer, latency)

    def multiply(self, weights: Arriving, tokens: Part) -> None:
        """Every wave reads the tokens' values from LDS for itself."""
        work = {
            "instruction": self.dots_per_simd * _OPS_PER_LOAD,
            "lds_bandwidth": self.blocks_per_wgp * WAVES * tokens.size,
        }
        self.wait(weights.transfer, weights.latency)
        self.step("multiply", work, does=multiply, reads=[self.sums, weights.registers, tokens], writes=[self.sums])

    def sum_lanes(self, into: Operand) -> int:
        work = {"instruction": self.dots_per_simd * (len(DPP_TREE) + 1)}  # the tree, and the store
        does = partial(first_lane, butterfly=self.kernel.butterfly)
        return self.step("reduce", work, does=does, reads=[self.sums], writes=[into])


@jax.jit
def multiply(sums: Lanes, weights: Float[Array, "blocks rows 128"], tokens: Float[Array, "blocks tokens 128"]) -> Lanes:
    """Lane l takes four neighbouring values of k, and adds their products from left to right."""
    products = tokens[:, :, None] * weights[:, None]
    a, b, c, d = jnp.moveaxis(products.reshape(*sums.shape, FLOATS_PER_LOAD), -1, 0)
    return sums + (((a + b) + c) + d)


@partial(jax.jit, static_argnames="butterfly")
def first_lane(sums: Lanes, butterfly: bool) -> jax.Array:
    return reduce_lanes(sums, BUTTERFLY if butterfly else DPP_TREE)[..., 0]
