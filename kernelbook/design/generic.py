"""The generic engines on any device: who takes part in a step, what a load moves, and the costs without warps."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence
from functools import lru_cache
from math import prod
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from kernelbook.device.device import Device
from kernelbook.device.hardware import Hardware
from kernelbook.shapes import ceil_div, round_up
from kernelbook.sim.buffers import TYPES, Part
from kernelbook.sim.operands import Operand, Tensor
from kernelbook.sim.steps import NO_WORK, Access, Pipeline, Use, Work
from kernelbook.sim.windows import first_of_each

if TYPE_CHECKING:
    from kernelbook.design.gpu.products import Tiling
    from kernelbook.design.tracing import Arithmetic

# The working set at which a cache keeps nothing, over its size. gfx1151's 32 MB was measured to run one of 48 MB at
# DRAM's speed, in theninj4/strix-halo-vulkan.
_OVERFLOW = 1.5
_ADDED = ("mask", "sinks")  # a block that reads zeros for these still has all its work to do

Sources = dict[str, Any]  # by operand, the blocks that have real values of it: True for all, or a truth value for each


class Team(NamedTuple):
    """The blocks that take part in a step."""

    active: Any  # True for all, or a truth value for each
    sharing: float  # how many of them take turns on one worker
    presence: float  # the share of the step's delays that the wave waits out


class Price(NamedTuple):
    """Of one step."""

    work: Work = NO_WORK
    traffic: Work = NO_WORK
    latency: Work = NO_WORK  # of its loads, which it waits out first
    use: Use | None = None
    stalls: bool = True  # whether its engine stands still until it has ended
    private: tuple[Part, ...] = ()  # as in `Step`


class _Filled(NamedTuple):
    stop: int
    sources: Sources


class Activity:
    """A block that was left out of a factor of a product is left out of the product, and of what is made from it.

    So each part of a buffer remembers the operands that its values come from. Running sums come from none.
    """

    def __init__(self, count: int, is_last_wave: bool) -> None:
        self._count = count
        self._is_last_wave = is_last_wave
        self._picked = np.zeros(count, bool)  # the blocks that `where` has let into some step
        self._filled: dict[tuple[str, int], _Filled] = {}  # by buffer and first byte
        self._is_mixed = False
        self._unseen: list[tuple[Sequence[Access], Sequence[Access]]] = []

    def team(self, reads: Sequence[Access], writes: Sequence[Access], workers: int) -> Team:
        """Call it once for each step, in order.

        A block that ends early makes room for one of the next wave. So a wave lasts as long as the mean of its blocks
        that have work, and only the last one as its longest.
        """
        self._unseen.append((reads, writes))
        self._is_mixed |= any(type(one) is Operand and one.active is not True for one in (*reads, *writes))
        active = True
        if self._is_mixed:  # until then all take part in everything, and nothing needs following
            *_, active = (self._active(*step) for step in self._unseen)
            self._unseen.clear()
        if active is True:
            return Team(active, ceil_div(self._count, workers), 1)
        taking_part = np.resize(active, self._count)  # without the repeats that fill up a short wave
        self._picked |= taking_part
        count = int(taking_part.sum())
        if self._is_last_wave or not count:
            return Team(active, ceil_div(count, workers), min(count, 1))
        working = int(self._picked.sum())
        return Team(active, ceil_div(working, workers) * count / working, count / working)

    def _active(self, reads: Sequence[Access], writes: Sequence[Access]) -> Any:
        parts = [part for part in writes if isinstance(part, Part)]
        updated = {_key(part) for part in reads if isinstance(part, Part)} & {*map(_key, parts)}
        sources: Sources = {}
        for access in reads:
            if isinstance(access, Part) and _key(access) in updated:
                continue
            for name, active in self._sources(access).items():
                if name not in _ADDED or len(reads) == 1:
                    sources[name] = sources.get(name, False) | active
        for part in parts:
            self._filled[_key(part)] = _Filled(part.stop, {} if _key(part) in updated else sources)

        is_wanted: Any = False
        for access in writes:
            is_wanted = is_wanted | (access.active if isinstance(access, Operand) else True)
        for active in sources.values():
            is_wanted = is_wanted & active
        return is_wanted

    def _sources(self, access: Access) -> Sources:
        if isinstance(access, Operand):
            return {access.name: access.active}
        filled = self._filled.get(_key(access)) or self._filled.get((access.buffer.name, access.buffer.offset))
        return filled.sources if filled and access.stop <= filled.stop else {}


def _key(part: Part) -> tuple[str, int]:
    return part.buffer.name, part.start


class Resources(NamedTuple):
    """Its sizes, and then the names that the device has for its rates and times. `hardware.GENERIC` describes each."""

    workers: int
    blocks_per_worker: int
    local_size: int
    cache_size: int
    line_size: int
    load_size: int
    unpack_ops: int
    copy_bandwidth: str
    cache_bandwidth: str
    compute_rate: str
    worker_bandwidth: str
    local_bandwidth: str
    copy_latency: str
    step_time: str
    barrier: str


@lru_cache(maxsize=64)
def resources_of(device: Device, hardware: Hardware) -> Resources:
    """A parameter that the device has under its generic name comes before any equivalent."""
    equivalents = hardware.generic_equivalents(device)
    values: list[Any] = []
    for name in Resources._fields:
        if name not in device.figures:
            values.append(equivalents[name])
        else:
            values.append(name if name in device.timed else device.size(name))
    return Resources(*values)


def incoherent_line(device: Device, hardware: Hardware) -> int:
    """The bytes of a cache line if the caches are incoherent, and else 0."""
    if "incoherent_line" in device.figures:
        return device.size("incoherent_line")
    return int(hardware.equivalents(device).get("incoherent_line", 0))  # type: ignore[arg-type]


class InRange(NamedTuple):
    rows: Any
    row: Any  # bytes that lie together
    sizes: np.ndarray  # the bytes of each block


def in_range(window: Operand, blocks: int, active: Any) -> InRange:
    """What each of `blocks` blocks moves of a window, if it is `active`."""
    axes = window.stored_axes()
    along = window.tensor.contiguous_axis
    rows = [axis.count_in_range() if window.is_masked else axis.length for axis in axes]
    width = rows.pop(along)
    if not axes[along].is_kept:  # a column, whose values are taken to lie together
        rows, width = [], width * prod(rows)
    values, size = TYPES[window.type]
    row = width // values * size
    return InRange(prod(rows), row, prod(rows) * row * active * np.ones(blocks, int))


def distinct_bytes(window: Operand, sizes: np.ndarray) -> int:
    """Blocks that move the same at the same time count once."""
    moving = np.flatnonzero(sizes)
    starts = [
        axis.first if axis.listed is None else axis.places()[:, 0] for axis in window.stored_axes() if axis.by_worker
    ]
    return int(sizes[moving[first_of_each([start[moving] for start in starts])]].sum()) if len(moving) else 0


def geometry(window: Operand, active: Any) -> Hashable:
    """Equal for two windows of an operand that move as much, as those of a loop's rounds mostly do."""
    key: list[Any] = [window.is_masked, window.tensor.shape, active]
    for first, length, low, high, is_kept, listed in window.stored_axes():
        if listed is None and not any(isinstance(one, np.ndarray) for one in (first, low, high)):
            key += length, is_kept, max(min(first + length, high) - max(first, low), 0)
        else:
            key += length, is_kept, first, low, high, listed
    return tuple([one.tobytes() if isinstance(one, np.ndarray) else one for one in key])


def pending(operand: str) -> str:
    """The name for the bytes that might come from DRAM, until it is known what the cache keeps."""
    return f"<{operand}>"


def lost(op_bytes: float, cache_size: int) -> float:
    """The share of a hot operand that comes from DRAM. It is pushed out as the op outgrows the cache."""
    return min(max((op_bytes / max(cache_size, 1) - 1) / (_OVERFLOW - 1), 0), 1)


def from_dram(tensor: Tensor, moved: float, cache_size: int, cold: float = 1) -> float:
    """Of the bytes `moved`. What is read again is found in the cache, in so far as the operand fits there."""
    if not moved:
        return 0
    first = min(tensor.size, moved)
    return first * cold + (moved - first) * max(1 - cache_size / tensor.size, 0)


class PlainCosts:
    """On a device without warps, where the blocks on a worker move in step."""

    def __init__(self, chip: Resources, is_timed: bool) -> None:
        self.chip = chip
        self.barrier: Work = {chip.barrier: 1}
        self._is_timed = is_timed

    def copy(self, source: Access, into: Access, team: Team, vector: int | None, asynchronous: bool | None) -> Price:
        work = self._unpacking([source], team) if source.type != into.type else {}
        price = self._price(work, [source], [into], team, trips=int(_loaded([source], team) > 0))
        return price._replace(stalls=not asynchronous)

    def compute(
        self,
        arithmetic: "Arithmetic",
        arguments: Sequence[Any],
        results: Sequence[Access],
        team: Team,
        flops: float | None,
        tiling: "Tiling",
        has_waited: bool,
    ) -> Price:
        chip = self.chip
        reads = [argument for argument in arguments if isinstance(argument, Part | Operand)]
        work = self._unpacking(reads, team)
        work[chip.step_time] += team.presence
        work[tiling.rate or chip.compute_rate] += self._as_whole_chip(
            arithmetic.flops if flops is None else flops, team
        )
        return self._price(work, reads, results, team, trips=ceil_div(_loaded(reads, team), chip.load_size))

    def _as_whole_chip(self, operations: float, team: Team) -> float:
        """A rate is that of all workers together, and the blocks on one worker take turns."""
        return operations * team.sharing * self.chip.workers

    def _unpacking(self, reads: Sequence[Access], team: Team) -> defaultdict[str, float]:
        chip = self.chip
        quantised = sum(prod(access.shape) for access in reads if TYPES[access.type][0] > 1)
        return defaultdict(float, {chip.compute_rate: self._as_whole_chip(quantised * chip.unpack_ops, team)})

    def _price(self, work: Work, reads: Sequence[Access], writes: Sequence[Access], team: Team, trips: int) -> Price:
        moved: defaultdict[str, float] = defaultdict(int)
        for access in (*reads, *writes):
            if isinstance(access, Part):
                moved[self.chip.local_bandwidth] += team.sharing * access.size
            elif self._is_timed and access.tensor.in_use:
                for name, size in self._traffic(access, team).items():
                    moved[name] += size
        return Price(work, dict(moved), {self.chip.copy_latency: trips * team.presence} if trips else NO_WORK)

    def _traffic(self, window: Operand, team: Team) -> dict[str, int]:
        chip, along = self.chip, window.tensor.contiguous_axis
        active = window.active if window.tensor.is_result else window.active & team.active
        rows, row, sizes = in_range(window, np.size(window.workers), active)
        if window.stored_axes()[along].length == window.tensor.shape[along]:
            in_lines = round_up(sizes, chip.line_size)
        else:
            in_lines = rows * round_up(row, chip.line_size) * (sizes > 0)
        if window.store == "added":  # an atomic sum reads the line as well
            in_lines *= 2
        on_a_worker = min(ceil_div(np.count_nonzero(sizes), chip.workers), team.sharing)
        moved = {chip.worker_bandwidth: on_a_worker * in_lines.max(), pending(window.name): sizes.sum()}
        if chip.cache_size:
            moved |= {chip.cache_bandwidth: in_lines.sum(), pending(window.name): distinct_bytes(window, sizes)}
        return {name: int(size) for name, size in moved.items()}

    def settle(self, pipeline: Pipeline, tensors: Sequence[Tensor], hot: Collection[str], op_bytes: int) -> None:
        """Turn the pending traffic into DRAM's. An operand's misses are spread evenly over the steps that touch it."""
        counts = pipeline.counts()
        missed: dict[str, float] = {}
        for tensor in tensors:
            name = pending(tensor.name)
            moved = sum(count * step.traffic.get(name, 0) for step, count in zip(pipeline.steps, counts, strict=True))
            missed[name] = from_dram(tensor, moved, self.chip.cache_size) / (moved or 1)
        for number, step in enumerate(pipeline.steps):
            if missed.keys() & step.traffic.keys():
                settled = {name: size for name, size in step.traffic.items() if name not in missed}
                cold = sum(size * missed[name] for name, size in step.traffic.items() if name in missed)
                settled |= {self.chip.copy_bandwidth: cold, "dram_bandwidth": cold}
                pipeline.steps[number] = step._replace(traffic=settled)


def _loaded(reads: Sequence[Access], team: Team) -> int:
    """The bytes that one block asks for, if any takes part."""
    windows = [access for access in reads if isinstance(access, Operand) and access.tensor.in_use]
    return sum(window.size for window in windows if team.sharing and np.any(window.active))
