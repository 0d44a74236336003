"""An op's operands in DRAM, and the window of one that each worker touches in a step."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from math import prod
from typing import Any, Literal, NamedTuple, NoReturn

import numpy as np

from kernelbook.errors import InputError
from kernelbook.sim.buffers import TYPES, AsCodes, as_codes, size_of

# How a write reaches the result: through the worker's own cache, past it, or as an atomic sum.
Store = Literal["cached", "uncached", "added"]


class Axis(NamedTuple):
    """The places along one axis that a window covers. A number that differs by worker is an array over the workers."""

    first: Any
    length: int
    low: Any  # places from `low` up to `high` are in range
    high: Any
    is_kept: bool = True  # false if it was indexed with one number
    listed: np.ndarray | None = None  # (1 or workers, length): the offsets from `first`, if they are not 0, 1, 2...

    @property
    def by_worker(self) -> bool:
        is_listed_by_worker = self.listed is not None and len(self.listed) > 1
        return is_listed_by_worker or isinstance(self.first, np.ndarray)

    def places(self) -> np.ndarray:
        """(1 or workers, length)."""
        offsets = np.arange(self.length) if self.listed is None else self.listed
        return np.reshape(self.first, (-1, 1)) + offsets

    def in_range(self, places: np.ndarray) -> np.ndarray:
        return (places >= np.reshape(self.low, (-1, 1))) & (places < np.reshape(self.high, (-1, 1)))

    def count_in_range(self) -> Any:
        """For each worker."""
        if self.listed is None:
            return np.maximum(np.minimum(self.first + self.length, self.high) - np.maximum(self.first, self.low), 0)
        return self.in_range(self.places()).sum(axis=1)

    def outside(self) -> Any:
        """Whether some place is out of range, for each worker."""
        if self.listed is None:
            return (self.first < self.low) | (self.first + self.length > self.high)
        return ~self.in_range(self.places()).all(axis=1)

    def cut(self, index: Any) -> "Axis":
        """A window cannot reach outside the one that it is cut from."""
        first, length, low, high, _, listed = self
        is_slice = type(index) is slice
        if is_slice and index.start is index.stop is index.step is None:
            return self
        if listed is not None:
            raise InputError("an axis that was indexed with a list of places cannot be cut again")
        if isinstance(first, np.ndarray) or isinstance(low, np.ndarray):
            low, high = np.maximum(low, first), np.minimum(high, first + length)
        else:
            low, high = max(low, first), min(high, first + length)
        if not is_slice:
            if isinstance(index, np.ndarray) and index.ndim == 2 and index.dtype.kind in "iu":
                return Axis(first, index.shape[1], low, high, True, index)
            return Axis(first + _whole_number(index), 1, low, high, False)
        if index.step is not None:
            raise InputError("a slice of an operand takes no step")
        start = 0 if index.start is None else _whole_number(index.start)
        stop = length if index.stop is None else _whole_number(index.stop)
        # Windows that start at the same array keep sharing it, which saves memory and time in a wave of many blocks.
        return Axis(start if type(first) is int and not first else first + start, _one_length(stop - start), low, high)


def _whole_number(index: Any) -> Any:
    is_by_worker = isinstance(index, np.ndarray) and index.ndim == 1 and index.dtype.kind in "iu"
    if is_by_worker or isinstance(index, (int, np.integer)):
        return index
    raise InputError(f"an operand is indexed with whole numbers and slices, not with {index!r:.40}")


def _one_length(lengths: Any) -> int:
    length = lengths[0] if isinstance(lengths, np.ndarray) else lengths
    if isinstance(lengths, np.ndarray) and lengths.tobytes() != length.tobytes() * len(lengths):
        raise InputError("every block must take a slice of the same length: use masked() for a ragged edge")
    if length < 1:
        raise InputError(f"a slice of an operand must have something in it, and this one has length {length}")
    return int(length)


@lru_cache(maxsize=64)
def _whole_axes(shape: tuple[int, ...]) -> tuple[Axis, ...]:
    return tuple(Axis(0, extent, 0, extent) for extent in shape)


class Steering:
    """The values of an operand that a kernel may take other steps for. They are made only if it asks."""

    def __init__(self, make: Callable[[], np.ndarray]) -> None:
        self._make = make
        self.was_asked = False

    def values(self) -> np.ndarray:
        self.was_asked = True
        return self._make()

    def unasked(self) -> "Steering":
        return Steering(self._make)


class Tensor(NamedTuple):
    """An operand, a result or an array of the workspace, as a whole."""

    name: str
    shape: tuple[int, ...]
    type: str
    is_result: bool = False  # or else in the workspace: a kernel writes it
    steering: Steering | None = None
    in_use: float = 1  # the share of its values that DRAM holds and the op touches
    shared_axis: int | None = None  # along which it is stored once
    is_transposed: bool = False  # then its last axis but one is the contiguous one
    sizes: tuple[int | str, ...] = ()  # the op's name for each axis
    is_in_place: bool = False  # an operand that the op updates
    is_workspace: bool = False
    is_from_a_pass: bool = False  # an earlier one was given it

    @property
    def size(self) -> float:
        """The bytes that are in use."""
        return size_of(self.shape, self.type) * self.in_use

    @property
    def can_be_read(self) -> bool:
        return not self.is_result or self.is_in_place or self.is_workspace or self.is_from_a_pass

    @property
    def contiguous_axis(self) -> int:
        return len(self.shape) - 1 - self.is_transposed


@dataclass(slots=True, eq=False)
class Operand:
    """An array in DRAM, or a window of one. It is sliced as in NumPy, but a slice is never cut short or wrapped.

    An index that is worked out from `block.index` differs by block. An array with two axes, (1 or blocks, n), lists
    places. Slices are only noted down here, since timing a chip's own engines never needs them.
    """

    tensor: Tensor
    keys: tuple[Any, ...] = ()
    is_masked: bool = False
    workers: Any = 0  # the numbers of the blocks that run at once
    active: Any = True  # which of them take part
    store: Store = "cached"
    is_picked: bool = False  # by `where`
    _axes: tuple[Axis, ...] | None = None

    def __getitem__(self, key: Any) -> "Operand":
        return Operand(
            self.tensor, (*self.keys, key), self.is_masked, self.workers, self.active, self.store, self.is_picked
        )

    def __iter__(self) -> NoReturn:
        """Python would otherwise count through `__getitem__` for ever."""
        raise InputError(f"{self.name} is an operand, not a list or an array: slice it, and give that to an engine")

    def masked(self) -> "Operand":
        """The same, but what lies out of range reads as zero and is not written."""
        return Operand(self.tensor, self.keys, True, self.workers, self.active, self.store, self.is_picked)

    def where(self, active: Any) -> "Operand":
        """The same, for the blocks for which `active` holds. The others read zeros and write nothing."""
        if isinstance(active, np.ndarray) and not (active.ndim <= 1 and self._fits_the_blocks(active)):
            raise InputError(f"where takes one truth value for each block, and not an array of shape {active.shape}")
        taking_part = self.active & (active != 0)
        return Operand(self.tensor, self.keys, self.is_masked, self.workers, taking_part, self.store, True)

    def _fits_the_blocks(self, array: np.ndarray) -> bool:
        """Whether its first axis has an item for each block, or one for all."""
        return array.ndim == 0 or not isinstance(self.workers, np.ndarray) or len(array) in (1, len(self.workers))

    def uncached(self) -> "Operand":
        """The same, but a write goes past the block's cache, so that blocks can share a line of an incoherent one."""
        return self.stored("uncached")

    def coded(self) -> AsCodes:
        """For `compute`, whose function then gets its `codes`, `scales` and `minimums`."""
        return as_codes(self, self.name)

    def stored(self, store: Store) -> "Operand":
        return Operand(self.tensor, self.keys, self.is_masked, self.workers, self.active, store, self.is_picked)

    def seen_by(self, workers: Any, active: Any) -> "Operand":
        return Operand(self.tensor, self.keys, self.is_masked, workers, active, self.store, self.is_picked)

    def reshape(self, *sides: Any) -> "Operand":
        """The whole operand under another shape, which is given as in NumPy."""
        shape = tuple(sides[0]) if len(sides) == 1 and isinstance(sides[0], tuple | list) else sides
        size = prod(self.tensor.shape)
        if shape.count(-1) == 1 and 0 not in shape:
            shape = tuple(size // -prod(shape) if side == -1 else side for side in shape)
        if self.keys or prod(shape) != size or min(shape, default=0) < 1:
            raise InputError(f"only the whole of {self.name}, {self.tensor.shape}, can be reshaped, to an equal size")
        if self.tensor.is_transposed:
            raise InputError(f"{self.name} is transposed, so it cannot be reshaped")
        tensor = self.tensor._replace(shape=shape, shared_axis=None)
        return Operand(tensor, (), self.is_masked, self.workers, self.active, self.store, self.is_picked)

    def axes(self) -> tuple[Axis, ...]:
        """One for each axis of the tensor."""
        if self._axes is not None:
            return self._axes
        axes = list(_whole_axes(self.tensor.shape))
        for key in self.keys:
            indices = key if isinstance(key, tuple) else (key,)
            kept = [number for number, axis in enumerate(axes) if axis.is_kept]
            if len(indices) > len(kept):
                raise InputError(f"{self.name} has {len(kept)} axes here, so it cannot take {len(indices)} indices")
            for number, index in zip(kept, indices, strict=False):
                if isinstance(index, np.ndarray) and not self._fits_the_blocks(index):
                    rule = "an array has an item for each block, and one of shape (1 or blocks, n) lists places"
                    raise InputError(f"{self.name} cannot be indexed with the shape {index.shape} here: {rule}")
                axes[number] = axes[number].cut(index)
        self._axes = tuple(axes)
        return self._axes

    def stored_axes(self) -> tuple[Axis, ...]:
        """As `axes`, but every place along a shared axis is the first."""
        shared = self.tensor.shared_axis
        if shared is None:
            return self.axes()
        return tuple(Axis(0, 1, 0, 1) if number == shared else axis for number, axis in enumerate(self.axes()))

    def require_whole_blocks(self) -> None:
        """Of its format, since a quantised value cannot be read without its block's scale."""
        last = self.axes()[-1]
        values, _ = TYPES[self.type]
        if values > 1 and (last.listed is not None or np.any(last.first % values) or last.length % values):
            raise InputError(f"{self.name} is {self.type}, so it is cut at multiples of {values} values")

    @property
    def name(self) -> str:
        return self.tensor.name

    @property
    def type(self) -> str:
        return self.tensor.type

    @property
    def known(self) -> np.ndarray | None:
        """The values of ids, a mask or the like when the kernel is run, and samples when it is timed or checked."""
        return self.tensor.steering.values() if self.tensor.steering else None

    @property
    def shape(self) -> tuple[int, ...]:
        """Of one block's window."""
        return tuple([axis.length for axis in self.axes() if axis.is_kept])

    @property
    def size(self) -> int:
        return size_of(self.shape, self.type)


def spread(places: np.ndarray, axis: int, count: int) -> np.ndarray:
    """(workers, length), with a 1 for each other of `count` axes, so that the axes broadcast into a grid."""
    return places.reshape(len(places), *(places.shape[1] if other == axis else 1 for other in range(count)))
