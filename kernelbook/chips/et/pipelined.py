"""The ET-SoC-1's f32 GEMM after the pull request (notebook 01), for more than 2 tokens.

Each minion's two harts are a producer and a consumer. Hart 1 transposes 16 x 16 panels of the weight in software, into
a double buffer in the shire's scratchpad, a window of 16 panels at a time. Hart 0 reuses each window for a group of up
to 32 tiles of tokens. Both operands are prefetched, and two counters hand the windows over and back.
"""

from typing import NamedTuple

from kernelbook.chips.et.chip import row_traffic
from kernelbook.chips.et.gemm import L1, Gemm, MatrixHart, Round, Unit, tensor_work, transposed
from kernelbook.chips.et.hardware import HARTS_PER_MINION, LINE, REGISTERS, TILE, TILE_BYTES, minions
from kernelbook.design.block import Block, with_neighbours
from kernelbook.design.engine import Engine
from kernelbook.design.kernel import choice
from kernelbook.shapes import ceil_div, pieces
from kernelbook.sim.buffers import Buffer, Memory, Part
from kernelbook.sim.operands import Operand

L2 = "the minion's part of the shire's scratchpad"
WINDOW = 16  # panels
_MOVE_SUMS = {"instruction": 32, "l2_latency": LINE}  # an instruction for each register, and a wait for each line


class Window(NamedTuple):
    """Some neighbouring panels, and the places in a buffer that hold them."""

    panels: range
    places: list[Part]


class Pipelined(Gemm):
    HARTS = HARTS_PER_MINION

    window: int = choice(least=1)  # panels that hart 1 hands over at once
    buffer_depth: int = choice(2, least=1, most=64)
    reuse: int = choice(32, least=1)  # the most token tiles in a group
    prefetch: bool = True
    # These can make the kernel wrong, which the checker must find.
    wait_ready: bool = True
    wait_consumed: bool = True
    window_stride: int | None = choice(least=0, multiple_of=TILE_BYTES)

    def solve(self) -> None:
        groups = ceil_div(self.token_tiles, self.reuse)
        self.group = ceil_div(self.token_tiles, groups)
        if self.window is None:
            self.window = WINDOW if self.token_tiles > 1 else 1
        self.split_k(most=minions(self.device) // (self.strips * groups))

    def memories(self) -> list[Memory]:
        return [
            Memory(L2, self.device.size("l2_scratchpad") // self.device.size("minions_per_shire")),
            Memory(L1, self.device.size("l1_scratchpad")),
            Memory(REGISTERS, TILE_BYTES),
        ]

    def layout(self) -> list[Buffer]:
        stride = self.window * TILE_BYTES if self.window_stride is None else self.window_stride
        window = (self.window, *TILE)
        return [
            Buffer("sums", TILE, memory=REGISTERS),
            Buffer("activation", TILE, copies=2, memory=L1),
            *(Buffer(f"window {slot}", window, memory=L2, offset=slot * stride) for slot in range(self.buffer_depth)),
            Buffer("saved sums", (self.reuse, *TILE), memory=L2),
            Buffer("counters", (2, LINE), memory=L2),
        ]

    def body(self, block: Block, w: Operand, x: Operand, y: Operand) -> None:
        self.charge_activations_and_peak(block)
        hart0, hart1 = Consumer(block, self), Producer(block, self)
        ring = block.ring("window")
        places = {slot: [slot[place] for place in range(self.window)] for slot in ring.slots}
        windows = [range(first, min(first + self.window, self.panels)) for first in range(0, self.panels, self.window)]
        rounds = self.rounds()
        hart0.barrier(hart1.reset_counters())
        for round in block.steady(rounds, looks_back=ceil_div(self.buffer_depth, len(windows))):
            unit = self.unit(block, round, w, x, y)
            tiles = pieces(rounds[round].tokens, LINE)
            arriving = hart1.prefetch(windows[0], rounds[round])
            if self.group == 1:  # a lone tile's loads run on from one window to the next
                hart0.load_activation(unit, 0, 0, is_first=True)
            for number in block.steady(with_neighbours(list(map(len, windows)), after=1), self.buffer_depth):
                window = Window(windows[number], places[ring.next()])
                if self.wait_consumed and ring.released is not None:
                    hart1.poll(ring.released)
                prefetched = arriving
                if number + 1 < len(windows):
                    arriving = hart1.prefetch(windows[number + 1], rounds[round])
                for place, panel in enumerate(window.panels):
                    hart1.transpose(unit.panel(panel), window.places[place], rounds[round], prefetched[place])
                ready = hart1.post()

                hart0.poll(ready if self.wait_ready else None)
                if self.group == 1:
                    self.consume_lone_tile(hart0, unit, window, tiles[0])
                else:
                    for tile in block.steady(tiles, looks_back=0):
                        self.consume_with_reuse(hart0, unit, window, tile, tiles[tile])
                consumed = hart0.post()
                ring.release(consumed)

    def consume_lone_tile(self, hart0: "Consumer", unit: Unit, window: Window, tokens: int) -> None:
        """With only one tile of tokens, its sums stay in the registers from one window to the next."""
        if window.panels.start == 0:
            hart0.clear()
        hart0.multiply_window(unit, window, 0, tokens, load_until=self.panels)
        if window.panels.stop == self.panels:
            hart0.finish(into=unit.result(0))

    def consume_with_reuse(self, hart0: "Consumer", unit: Unit, window: Window, tile: int, tokens: int) -> None:
        """The tiles of a group take turns at the window, so each one's sums wait in the scratchpad in between."""
        if window.panels.start == 0:
            hart0.clear()
        else:
            hart0.reload_sums(tile)
        hart0.load_activation(unit, tile, window.panels.start, is_first=True)
        if tokens == 4:  # only this path avoids an erratum in the silicon, by computing four rows as five
            tokens = 5
        hart0.multiply_window(unit, window, tile, tokens, load_until=window.panels.stop)
        if window.panels.stop == self.panels:
            hart0.finish(into=unit.result(tile))
        else:
            hart0.save_sums(tile)


class Signalling(Engine):
    """The harts signal through counters in the scratchpad. Each access to one costs a trip there."""

    def post(self) -> int:
        return self.step("counter", {"counter": 1})

    def poll(self, posted: int | None) -> None:
        self.wait(posted)
        self.step("counter", {"counter": 1})


class Producer(Signalling):
    def __init__(self, block: Block, kernel: Pipelined) -> None:
        super().__init__(block, "hart 1")
        self.prefetcher = Engine(block, "prefetcher")
        self.prefetches = kernel.prefetch

    def reset_counters(self) -> int:
        return self.step("counter", {"counter": 2})

    def prefetch(self, panels: range, round: Round) -> list[int | None]:
        """Ask for a window's lines, and go on. Gives the step that brings each panel into L2."""
        if not self.prefetches:
            return [None] * len(panels)
        self.prefetcher.wait(self.step("ask", {"instruction": len(panels)}))
        latency = {_far_latency(round): 1}
        traffic = row_traffic(round.from_dram, round.from_l3)
        return [self.prefetcher.step("prefetch", latency, traffic=traffic) for _ in panels]

    def transpose(self, panel: Operand, into: Part, round: Round, prefetch: int | None) -> None:
        """In software, one value at a time. Its cost is fitted."""
        work = {"panel_transpose": 1, _far_latency(round) if prefetch is None else "l2_latency": LINE}
        traffic = row_traffic(round.from_dram, round.from_l3) if prefetch is None else {}
        self.wait(prefetch)
        self.step("transpose", work, traffic=traffic, does=transposed, reads=[panel], writes=[into])


def _far_latency(round: Round) -> str:
    return "dram_latency" if round.from_dram else "l3_latency"


class Consumer(MatrixHart, Signalling):
    def __init__(self, block: Block, kernel: Pipelined) -> None:
        super().__init__(block, kernel.k_split)
        self.activations = block.ring("activation")
        self.loading: Part  # the latest of them
        self.saved = block.buffer("saved sums")
        self.prefetches = kernel.prefetch

    def multiply_window(self, unit: Unit, window: Window, tile: int, tokens: int, load_until: int) -> None:
        """Multiply each panel by one tile of tokens. Only the load of the next activation overlaps a product."""
        work = {**tensor_work(tokens), "panel_load": 1}
        for place, panel in enumerate(window.panels):
            activation, loaded = self.loading, self.load_unit.last
            if panel + 1 < load_until:
                self.load_activation(unit, tile, panel + 1)
            self.wait(loaded)
            self.multiply(activation, window.places[place], work)

    def barrier(self, after: int) -> None:
        self.wait(after)
        self.step("barrier", {"barrier": 1})

    def load_activation(self, unit: Unit, tile: int, panel: int, is_first: bool = False) -> None:
        """Load a tile into the spare buffer. A first load's prefetch has had no time to arrive."""
        latency = {"tile_load_l2" if self.prefetches and not is_first else "tile_load_l3": 1}
        self.loading = self.activations.next()
        self.load_unit.wait(self.last)
        self.load_unit.step("load activation", latency, reads=[unit.activation(tile, panel)], writes=[self.loading])

    def save_sums(self, tile: int) -> None:
        self.step("save", _MOVE_SUMS, reads=[self.sums], writes=[self.saved[tile]])

    def reload_sums(self, tile: int) -> None:
        self.step("reload", _MOVE_SUMS, reads=[self.saved[tile]], writes=[self.sums])
