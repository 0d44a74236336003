"""The generic engines' costs: how they see a device, which blocks take part in a step, and what a load moves."""

from collections.abc import Sequence
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

import numpy as np

from kernelbook.device.device import Device
from kernelbook.device.hardware import Hardware
from kernelbook.shapes import ceil_div, round_up
from kernelbook.sim.buffers import TYPES, Part, size_of
from kernelbook.sim.operands import Operand, Tensor
from kernelbook.sim.steps import Access, Pipeline
from kernelbook.sim.windows import first_of_each

_ADDED = ("mask", "sinks")  # a block that reads zeros for these still has all its work to do

Sources = dict[str, Any]  # by operand, the blocks that have real values of it: True for all, or a truth value for each


class Team(NamedTuple):
    """The blocks that take part in a step."""

    active: Any  # True for all, or a truth value for each
    sharing: float  # how many of them take turns on one worker
    presence: float  # the share of the step's delays that the wave waits out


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

    def team(self, reads: Sequence[Access], writes: Sequence[Access], workers: int) -> Team:
        """Call it once for each step, in order.

        A block that ends early makes room for one of the next wave. So a wave lasts as long as the mean of its blocks
        that have work, and only the last one as its longest.
        """
        active = self._active(reads, writes)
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


def traffic(chip: Resources, window: Operand, blocks: int, active: Any, sharing: float) -> dict[str, int]:
    """Of `blocks` blocks, of which those that are `active` each move what is in range of a window.

    At most `sharing` of them are on one worker. The bytes that might come from DRAM stand under the operand's name,
    until `settle` knows what the cache keeps.
    """
    axes = window.stored_axes()
    along = window.tensor.contiguous_axis
    rows = [axis.count_in_range() if window.is_masked else axis.length for axis in axes]
    width = rows.pop(along)
    is_contiguous = axes[along].length == window.tensor.shape[along]
    if not axes[along].is_kept:  # a column, whose values are taken to lie together
        rows, width = [], width * prod(rows)
    values, size = TYPES[window.type]
    row = width // values * size
    sizes = prod(rows) * row * active * np.ones(blocks, int)
    if is_contiguous:
        in_lines = round_up(sizes, chip.line_size)
    else:
        in_lines = prod(rows) * round_up(row, chip.line_size) * (sizes > 0)
    if window.store == "added":  # an atomic sum reads the line as well
        in_lines *= 2
    moving = np.flatnonzero(sizes)
    moved = {chip.worker_bandwidth: min(ceil_div(len(moving), chip.workers), sharing) * in_lines.max()}
    if chip.cache_size:
        moved[chip.cache_bandwidth] = in_lines.sum()
        starts = [axis.first if axis.listed is None else axis.places()[:, 0] for axis in axes if axis.by_worker]
        moving = moving[first_of_each([start[moving] for start in starts])] if len(moving) else moving
    moved[_pending(window.tensor)] = sizes[moving].sum()
    return {name: int(size) for name, size in moved.items()}


def _pending(tensor: Tensor) -> str:
    return f"<{tensor.name}>"


def settle(pipeline: Pipeline, chip: Resources, tensors: list[Tensor]) -> None:
    """Turn the traffic that stands under an operand's name into DRAM's.

    An operand starts cold. What is read again is found in the cache, in so far as the operand fits there. The misses
    are spread evenly over the steps that touch it.
    """
    counts = pipeline.counts()
    missed: dict[str, float] = {}
    for tensor in tensors:
        name = _pending(tensor)
        moved = sum(count * step.traffic.get(name, 0) for step, count in zip(pipeline.steps, counts, strict=True))
        missed[name] = 0.0
        if moved:
            size = size_of(tensor.shape, tensor.type) * tensor.in_use
            cold = min(size, moved)
            missed[name] = (cold + (moved - cold) * max(1 - chip.cache_size / size, 0)) / moved
    for number, step in enumerate(pipeline.steps):
        if missed.keys() & step.traffic.keys():
            settled = {name: size for name, size in step.traffic.items() if name not in missed}
            from_dram = sum(size * missed[name] for name, size in step.traffic.items() if name in missed)
            settled |= {chip.copy_bandwidth: from_dram, "dram_bandwidth": from_dram}
            pipeline.steps[number] = step._replace(traffic=settled)
