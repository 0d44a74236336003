"""The pull request's kernel: its four launches, and the steps of the busiest block."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from kernelbook.cost.device import Device
from kernelbook.cost.steps import Buffer, Pipeline, Range, Step, Work
from kernelbook.designs.rdna.baselines import RdnaPlan
from kernelbook.designs.rdna.hardware import LANES, LDS, MOST_REGISTERS, REGISTERS, WAVES, first_touch
from kernelbook.designs.rdna.overrides import Overrides
from kernelbook.display import Section
from kernelbook.shapes import F32, MulMat, ceil_div

WIDE = 4  # floats in one load of a lane, and rows of the weight that a wave owns
STEP = WIDE * LANES  # values of k in a turn of the loop
ROWS = WIDE * WAVES  # that a block covers at once
_OPS_PER_LOAD = 5  # for four products: a multiply, three multiply-adds and the add, if the compiler fuses as we expect
_TREE = 5  # stages
_SPARE_REGISTERS = 24  # for addresses and counters


class Launch(NamedTuple):
    tile_tokens: int
    depth: int  # steps that the weight's loads run ahead
    grid: int
    double_buffered: bool

    def lds_bytes(self, k: int) -> int:
        return (1 + self.double_buffered) * self.tile_tokens * k * F32

    def registers(self, k: int) -> int:
        """For each lane: sums, weights in flight, the tokens' values, and the next tile on its way to LDS."""
        staged = self.double_buffered * ceil_div(self.tile_tokens * k, WAVES * LANES)
        return WIDE * (2 * self.tile_tokens + (self.depth + 1) * WIDE) + staged + _SPARE_REGISTERS


def stock_launch(tokens: int) -> Launch:
    if tokens <= 128:
        return Launch(tile_tokens=2, depth=2, grid=64, double_buffered=True)
    if tokens <= 256:
        return Launch(tile_tokens=4, depth=1, grid=128, double_buffered=False)
    if tokens <= 1024:
        return Launch(tile_tokens=4, depth=1, grid=64, double_buffered=False)
    return Launch(tile_tokens=4, depth=1, grid=40, double_buffered=True)


def launch_for(op: MulMat, device: Device, o: Overrides) -> Launch | str:
    """With the user's choices, or why there is none. For a longer k, the tile shrinks until it fits."""
    if op.k % STEP:
        return f"k must be a multiple of {STEP}"
    launch = stock_launch(op.tokens)._replace(**{n: v for n in Launch._fields if (v := getattr(o, n)) is not None})
    while not o.tile_tokens and launch.tile_tokens > 1 and launch.lds_bytes(op.k) > device.size("lds_per_block"):
        launch = launch._replace(tile_tokens=launch.tile_tokens // 2)
    if launch.lds_bytes(op.k) > (most := min(device.size("lds_per_block"), device.size("lds_size"))):
        return f"a block needs {launch.lds_bytes(op.k):,} B of LDS, and may have {most:,}"
    if launch.registers(op.k) > MOST_REGISTERS:
        return f"a lane needs about {launch.registers(op.k)} registers, and may have {MOST_REGISTERS}"
    return launch


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class TallSkinny(RdnaPlan):
    """Block b takes tiles b, b + grid and so on. A step is `at` (round, first row, turn of the loop)."""

    SWITCHES = (*RdnaPlan.SWITCHES, "butterfly", "wait_staged", "wait_consumed")

    launch: Launch

    def sizes(self) -> dict[str, Any]:
        return self.launch._asdict()

    @property
    def tiles(self) -> int:
        return ceil_div(self.op.tokens, self.launch.tile_tokens)

    @property
    def blocks(self) -> int:
        """That have work."""
        return min(self.tiles, self.launch.grid)

    @property
    def room(self) -> int:
        """The blocks that one WGP can hold at once."""
        d, waves = self.device, self.device.size("registers") // self.launch.registers(self.op.k)
        by_waves = min(d.size("waves_per_simd"), waves) * d.size("simds") // WAVES
        return max(min(d.size("lds_size") // self.launch.lds_bytes(self.op.k), by_waves), 1)

    @property
    def resident(self) -> int:
        """Blocks that find no room wait for others to end, which takes as long as further rounds do."""
        return min(self.blocks, self.room * self.device.size("processors"))

    def remarks(self) -> list[Section]:
        busiest = min(ceil_div(self.blocks, self.device.size("processors")), self.room)
        work = f"{self.blocks} of {self.launch.grid} blocks have work, in {ceil_div(self.tiles, self.blocks)} round(s)"
        return [("Occupancy", f"{work}. The busiest WGP holds {busiest}, and has room for {self.room}")]

    def add_steps(self, pipeline: Pipeline) -> None:
        resident = self.resident
        busy = [min(resident, self.tiles - first) for first in range(0, self.tiles, resident)]
        steps, double = Steps(self, pipeline, resident), self.launch.double_buffered
        fetched = steps.fetch(0, busy[0]) if double else None
        kinds = [(min(i, 1), *busy[i : i + 2]) for i in range(len(busy))]
        for turn, round in enumerate(pipeline.rounds(kinds)):
            tile = self.buffer(f"tile {turn % 2 * double}").whole()
            staged = steps.stage(round, tile, fetched if double else steps.fetch(round, busy[round]))
            if double and round + 1 < len(busy):
                fetched = steps.fetch(round + 1, busy[round + 1], staged)
            for group in pipeline.rounds([0] * ceil_div(self.op.rows, ROWS)):
                steps.rows(round, group * ROWS, busy[round], tile, staged)

    def execute(self, steps: Iterable[Step], *arrays: Any) -> Any:
        from kernelbook.designs.rdna import kernels  # needs JAX, which planning does not

        return kernels.tall_skinny(self, steps, *arrays)


class Steps:
    def __init__(self, plan: TallSkinny, pipeline: Pipeline, resident: int) -> None:
        self.plan, self.p, self.op, self.tokens = plan, pipeline, plan.op, plan.launch.tile_tokens
        self.sharing = ceil_div(resident, plan.device.size("processors"))  # blocks on the busiest WGP
        self.waves = self.sharing * WAVES / plan.device.size("simds")  # that take turns on each SIMD
        self.consumed: int | None = None
        self.staging = plan.buffer("next tile").whole()

    def fetch(self, round: int, blocks: int, after: int | None = None) -> int:
        """A tile of tokens into registers."""
        wait, traffic = first_touch(blocks * self.tokens * self.op.k * F32, self.plan.missed(weights=False))
        waits = after if self.plan.launch.double_buffered else self.p.last_on.get("LDS"), self.consumed
        return self.p.add(
            "fetch tokens", "token loads", wait, traffic=traffic, writes=[self.staging], after=waits, at=(round,)
        )

    def stage(self, round: int, tile: Range, fetched: int | None) -> int:
        """The barrier before it keeps a fast wave from writing over what a slow one still reads."""
        work = {"lds_bandwidth": self.sharing * (tile.stop - tile.start), "barrier": 2}
        return self.p.add(
            "stage", "LDS", work, reads=[self.staging], writes=[tile], after=[fetched, self.consumed], at=(round,)
        )

    def _weights(self, round: int, blocks: int) -> tuple[Work, Work]:
        """Blocks start together, so in the first round they want each line at once, and share it in L1."""
        once, device = ROWS * STEP * F32, self.plan.device
        if round == 0:
            wait, traffic = first_touch(once, self.plan.missed(weights=True))
            return wait, {**traffic, "l1_bandwidth": blocks * once}
        if self.op.weight_bytes > device.size("l2_size"):
            return {"infinity_latency": 1}, {"infinity_bandwidth": blocks * once}
        return {"l2_latency": 1}, {"l1_bandwidth": blocks * once, "l2_bandwidth": blocks * once}

    def rows(self, round: int, first: int, blocks: int, tile: Range, staged: int) -> None:
        """32 rows times one tile. The loads for turn j + depth are issued just before turn j is computed."""
        p, plan, turns, depth = self.p, self.plan, self.op.k // STEP, self.plan.launch.depth
        (wait, traffic), sums = self._weights(round, blocks), plan.buffer("sums").whole()
        work = {"instruction": self.waves * WIDE * self.tokens * _OPS_PER_LOAD}
        work["lds_bandwidth"] = self.sharing * WAVES * self.tokens * STEP * F32
        last = p.add("clear", "SIMDs", writes=[sums], after=[staged] * plan.options.wait_staged)
        arriving: deque[tuple[int, int, Range]] = deque()
        for turn in range(-depth, turns):
            if turn + depth < turns:
                at, slot = (round, first, turn + depth), plan.buffer(f"weights {(turn + depth) % (depth + 1)}").whole()
                # Requests queue for bandwidth one after another, but their latencies overlap.
                sent = p.add("load weights", "weight loads", traffic=traffic, after=[last])
                waited = p.add(
                    "wait", f"in flight {(turn + depth) % (depth + 1)}", wait, writes=[slot], after=[last], at=at
                )
                arriving.append((sent, waited, slot))
            if turn >= 0:
                sent, waited, slot = arriving.popleft()
                last = p.add(
                    "multiply",
                    "SIMDs",
                    work,
                    reads=[slot, tile, sums],
                    writes=[sums],
                    after=[sent, waited],
                    at=(round, first, turn),
                )
        last = p.add(
            "reduce",
            "SIMDs",
            {"instruction": self.waves * WIDE * self.tokens * (_TREE + 1)},
            reads=[sums],
            at=(round, first),
        )
        self.consumed = last if plan.options.wait_consumed else None


def buffers(op: MulMat, launch: Launch) -> tuple[Buffer, ...]:
    """Of one block."""
    tile, loads = launch.tile_tokens * op.k * F32, ROWS * STEP * F32
    made = [Buffer(f"tile {copy}", LDS, copy * tile, tile) for copy in range(1 + launch.double_buffered)]
    made += [Buffer(f"weights {slot}", REGISTERS, slot * loads, loads) for slot in range(launch.depth + 1)]
    made.append(Buffer("sums", REGISTERS, (launch.depth + 1) * loads, launch.tile_tokens * ROWS * LANES * F32))
    return (*made, Buffer("next tile", REGISTERS, made[-1].offset + made[-1].size, tile))
