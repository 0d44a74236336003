"""The generic engines on any device: how they see it, which blocks take part in a step, and what a load moves."""

from collections.abc import Hashable, Sequence
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple, Protocol

import numpy as np

from kernelbook.design.tiling import Products
from kernelbook.device.device import Device
from kernelbook.device.hardware import GENERIC, Hardware
from kernelbook.shapes import ceil_div
from kernelbook.sim.buffers import TYPES, Part
from kernelbook.sim.operands import Operand, Tensor
from kernelbook.sim.steps import NO_WORK, Access, Use, Work
from kernelbook.sim.windows import first_of_each

# The working set at which a cache keeps nothing, over its size. gfx1151's 32 MB was measured to run one of 48 MB at
# DRAM's speed, in theninj4/strix-halo-vulkan.
_OVERFLOW = 1.5
CODES_AT_ONCE = 4  # assumed: a word of them is unpacked as one value is decoded
PACKING = 2  # assumed: to quantise a value takes about twice the operations that decode one
_ADDED = ("mask", "sinks")  # a block that reads zeros for these still has all its work to do

Sources = dict[str, Any]  # by operand, the blocks that have real values of it: True for all, or a truth value for each


class Team(NamedTuple):
    """The blocks that take part in a step."""

    active: Any  # True for all, or a truth value for each
    sharing: float  # how many of them take turns on one worker
    presence: float  # the share of the step's delays that the wave waits out


class Arithmetic(Protocol):
    """What is counted of the function of a `compute`."""

    coded: frozenset[int]  # the arguments that it gets as codes and scales

    @property
    def flops(self) -> int: ...

    @property
    def products(self) -> Products: ...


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

    def team(self, reads: Sequence[Access], writes: Sequence[Access], workers: int) -> Team:
        """Call it once for each step, in order.

        A block that ends early makes room for one of the next wave. So a wave lasts as long as the mean of its blocks
        that have work, and only the last one as its longest.
        """
        self._is_mixed = self._is_mixed or any(
            type(one) is Operand and one.active is not True for one in (*reads, *writes)
        )
        # Until then all take part in everything, and nothing needs following.
        active = self._active(reads, writes) if self._is_mixed else True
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


def generic_size(name: str, device: Device, hardware: Hardware) -> int:
    """A device that no user's design has equipped may have it under another name, or leave it out."""
    if name in device.figures:
        return device.size(name)
    known: Any = hardware.equivalents(device).get(name)
    assumed: Any = GENERIC[name]
    return known or int(assumed.base)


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
