"""A worker's local memories, the buffers in them, and the parts of those that steps touch."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from math import prod
from typing import Any, NamedTuple

import numpy as np

from kernelbook.errors import InputError, unknown
from kernelbook.shapes import BLOCKS

LOCAL = "local memory"
REGISTERS = "registers"  # each thread has its own
BANKS = ("plain", "padded", "swizzled")
PADDING = 16  # bytes
BANK_ROW = 128  # bytes: one word of each bank
BYTES = "bytes"  # the type of a buffer that holds whatever is written to it
TYPES = BLOCKS | {BYTES: (1, 1)}  # the values and the bytes of one block
_NEXT = -1
_WHOLE_NUMBER = (int, np.integer)


class Memory(NamedTuple):
    """A local memory of `size` bytes. Each block has its own, unless `count` says how many they share."""

    name: str
    size: int
    count: int | None = None  # type: ignore[assignment]


def is_in_blocks(type: str) -> bool:
    return TYPES[type][0] > 1


def values_in(size: int, type: str) -> int:
    """About so many lie in `size` bytes."""
    values, block = TYPES[type]
    return size * values // block


@lru_cache(maxsize=4096)
def size_of(shape: tuple[int, ...], type: str) -> int:
    """The bytes of an array. A block format packs its last axis."""
    if type not in TYPES:
        raise unknown("type", type, TYPES)
    values, size = TYPES[type]
    if values > 1 and (not shape or shape[-1] % values):
        raise InputError(f"{type} comes in blocks of {values} values, which the last axis of {shape} does not fill")
    return int(prod(shape)) // values * size


class Buffer(NamedTuple):
    """An array in a local memory. Unless it has an `offset`, it is placed after the buffer before it.

    With `copies`, it becomes a ring of that many buffers, which are called "name 0", "name 1" and so on.
    `banks` and `transposed` say where its values lie, which changes what they cost to reach, and not their indices.
    """

    name: str
    shape: tuple[int, ...]
    type: str = "f32"
    copies: int | None = None
    memory: str = LOCAL
    offset: int = _NEXT
    banks: str = "swizzled"
    transposed: bool = False  # its last axis but one is the contiguous one

    @property
    def size(self) -> int:
        size = self.shape[0] if self.type == BYTES else size_of(self.shape, self.type)
        if self.banks == "padded":  # after each row, or each run of short rows that fills the banks
            size += size // max(self.row_bytes, BANK_ROW) * PADDING
        return size

    @property
    def row_bytes(self) -> int:
        """Along its contiguous axis."""
        return size_of(self.shape[-2:-1] if self.transposed else self.shape[-1:], self.type)

    def whole(self) -> "Part":
        return Part(self, self.offset, self.shape, self.type)

    def part(self, start: int, shape: tuple[int, ...], type: str = BYTES) -> "Part":
        """The bytes from `start` on, seen as an array of this shape and type."""
        return Part(self, self.offset + start, shape, type)

    def shares(self, count: int, start: int, shape: tuple[int, ...], type: str = BYTES) -> "Part":
        """The same part of each of `count` equal shares of the buffer, along a new first axis."""
        strides = (self.size // count, *_packed_strides(shape, type))
        return Part(self, self.offset + start, (count, *shape), type, strides)


def placed(buffers: Iterable[Buffer]) -> tuple[Buffer, ...]:
    """Each copy of each buffer, with its offset."""
    ends: dict[str, int] = {}
    found = []
    for buffer in buffers:
        names = [buffer.name] if buffer.copies is None else [f"{buffer.name} {copy}" for copy in range(buffer.copies)]
        offset = ends.get(buffer.memory, 0) if buffer.offset == _NEXT else buffer.offset
        for name in names:
            found.append(buffer._replace(name=name, copies=None, offset=offset))
            offset += buffer.size
        ends[buffer.memory] = offset
    return tuple(found)


def bytes_used(buffers: Iterable[Buffer], memory: Memory) -> int:
    return max((buffer.offset + buffer.size for buffer in buffers if buffer.memory == memory.name), default=0)


def _packed_strides(shape: tuple[int, ...], type: str) -> tuple[int, ...]:
    if not shape:
        return ()
    return (*(size_of(shape[axis:], type) for axis in range(1, len(shape))), TYPES[type][1])


class Extent(NamedTuple):
    """The bytes of a part: where each stretch of memory that it covers starts and stops."""

    buffer: Buffer
    runs: tuple[tuple[int, int], ...]


class AsCodes(NamedTuple):
    """A quantised part or window, of which a function gets the codes and the scales in place of the values."""

    of: Any


def as_codes(access: Any, name: str) -> AsCodes:
    if not is_in_blocks(access.type):
        raise InputError(f"{name} is {access.type}, which has no codes or scales")
    return AsCodes(access)


@dataclass(slots=True, eq=False)
class Part:
    """An array within a buffer, which starts at byte `start` of the buffer's memory. It is sliced as in NumPy."""

    buffer: Buffer
    start: int
    shape: tuple[int, ...]
    type: str
    gaps: tuple[int, ...] | None = None  # its strides, if it is not packed
    _extent: Extent | None = None

    @property
    def size(self) -> int:
        return size_of(self.shape, self.type)

    @property
    def stop(self) -> int:
        """Just past its last byte."""
        return self.extent.runs[-1][1]

    @property
    def strides(self) -> tuple[int, ...]:
        """Bytes from one item to the next along each axis. Along the last, an item is a block of the format."""
        return self.gaps or _packed_strides(self.shape, self.type)

    def coded(self) -> AsCodes:
        """For `compute`, whose function then gets its `codes`, `scales` and `minimums`."""
        return as_codes(self, self.buffer.name)

    def is_same(self, other: object) -> bool:
        return isinstance(other, Part) and (other.buffer, other.start, other.shape) == (
            self.buffer,
            self.start,
            self.shape,
        )

    def __getitem__(self, key: Any) -> "Part":
        if type(key) is int and self.gaps is None and len(self.shape) > 1 and 0 <= key < self.shape[0]:
            return Part(self.buffer, self.start + key * size_of(self.shape[1:], self.type), self.shape[1:], self.type)
        keys = key if isinstance(key, tuple) else (key,)
        if len(keys) > len(self.shape):
            raise InputError(f"{self.buffer.name} has the shape {self.shape}, so it cannot take {len(keys)} indices")
        keys += (slice(None),) * (len(self.shape) - len(keys))
        start = self.start
        shape, strides = [], []
        for axis, (index, stride) in enumerate(zip(keys, self.strides, strict=True)):
            first, stop = self._bounds(axis, index)
            values = TYPES[self.type][0] if axis == len(keys) - 1 else 1
            if first % values or stop % values:
                raise InputError(f"{self.buffer.name} is {self.type}, so it is cut at multiples of {values} values")
            start += first // values * stride
            if isinstance(index, slice):
                shape.append(stop - first)
                strides.append(stride)
        return Part(self.buffer, start, tuple(shape), self.type, tuple(strides))

    def _bounds(self, axis: int, index: Any) -> tuple[int, int]:
        extent = self.shape[axis]
        if isinstance(index, slice):
            first = 0 if index.start is None else index.start
            stop = extent if index.stop is None else index.stop
        else:
            first = index
            stop = index + 1 if isinstance(index, _WHOLE_NUMBER) else index
        if getattr(first, "ndim", 0) or getattr(stop, "ndim", 0) or getattr(index, "step", None):
            raise InputError(f"{self.buffer.name} is a local buffer: every block takes the same slice, with no step")
        if not (isinstance(first, _WHOLE_NUMBER) and isinstance(stop, _WHOLE_NUMBER)):
            raise InputError(f"a buffer is indexed with whole numbers and slices, not with {index!r:.40}")
        if not 0 <= first < stop <= extent:
            raise InputError(f"{first}:{stop} is not within axis {axis} of {self.buffer.name}, which has {extent}")
        return int(first), int(stop)

    @property
    def extent(self) -> Extent:
        if self._extent is None:
            self._extent = Extent(self.buffer, self._runs())
        return self._extent

    def _runs(self) -> tuple[tuple[int, int], ...]:
        if self.gaps is None:
            return ((self.start, self.start + self.size),)
        values, length = TYPES[self.type]
        axes = list(zip((*self.shape[:-1], self.shape[-1] // values), self.gaps, strict=True)) if self.shape else []
        while axes and axes[-1][1] == length:
            length *= axes.pop()[0]
        offsets = product(*(range(0, count * stride, stride) for count, stride in axes))
        return tuple((self.start + offset, self.start + offset + length) for offset in map(sum, offsets))
