"""The windows of an operand that many steps and workers touch, as arrays: boxes, or runs of the flattened operand."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np

from kernelbook.sim.operands import Axis, Operand, spread
from kernelbook.sim.steps import TooLong

MOST = 5_000_000  # windows, runs or cells: about a second's worth
_FEW_WORKERS = 32  # it is quicker to keep so many than to look for those that read the same
STORES = ("cached", "uncached", "added")


class Windows(NamedTuple):
    """Many windows of one shape, which are checked together. Each array has an item for each step and worker."""

    like: Operand
    axes: list[Axis]
    worker: np.ndarray
    step: np.ndarray
    active: np.ndarray

    def as_stored(self) -> "Windows":
        """With every place along a shared axis as the first."""
        first = np.zeros(len(self.step), int)
        shared = self.like.tensor.shared_axis
        return self._replace(axes=[Axis(first, 1, 0, 1) if n == shared else axis for n, axis in enumerate(self.axes)])


class Boxes(NamedTuple):
    """Each array is (boxes, axes)."""

    start: np.ndarray
    stop: np.ndarray


class Runs(NamedTuple):
    """Stretches of the flattened operand, each with the worker and the step that touch it."""

    start: np.ndarray
    stop: np.ndarray
    worker: np.ndarray
    step: np.ndarray
    store: np.ndarray  # its place in STORES

    def select(self, which: np.ndarray) -> "Runs":
        return Runs(*(column[which] for column in self))


def require_few(count: int) -> None:
    if count > MOST:
        raise TooLong("the operands are touched in too many pieces to follow")


def gathered(touched: Iterable[tuple[int, Operand]]) -> list[Windows]:
    """From windows with the numbers of their steps. Of many workers that read the same, the first stands for all."""
    groups: dict[Hashable, list[tuple[int, Operand, np.ndarray]]] = defaultdict(list)
    distinct: dict[Hashable, np.ndarray] = {}  # by the arrays that tell workers apart, which many windows share
    for number, window in touched:
        axes = window.axes()
        values = [*(one for axis in axes for one in (axis.first, axis.low, axis.high)), window.active]
        arrays = [one for one in values if isinstance(one, np.ndarray)]
        width = max([one.size for one in arrays], default=1)
        if window.tensor.is_result or any(axis.listed is not None for axis in axes):
            workers = np.arange(_width(window))
        elif width <= _FEW_WORKERS:
            workers = np.arange(width)
        else:
            key = tuple(map(id, arrays))
            if key not in distinct:
                distinct[key] = first_of_each(arrays)
            workers = distinct[key]
        sizes = tuple([(axis.length, axis.listed is None) for axis in axes])
        kind = window.name, window.tensor.shape, window.is_masked, window.store, sizes
        groups[kind].append((number, window, workers))
    require_few(sum(len(workers) for group in groups.values() for _, _, workers in group))
    return [_together(*zip(*group, strict=True)) for group in groups.values()]


def first_of_each(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """The first place of each distinct combination of the arrays' items."""
    numbers = np.zeros(1, np.int64)
    for array in arrays:
        numbers = numbers * (int(array.max()) - int(array.min()) + 1) + array
    return np.unique(numbers, return_index=True)[1]


def _together(numbers: Sequence[int], windows: Sequence[Operand], workers: Sequence[np.ndarray]) -> Windows:
    counts = np.array(list(map(len, workers)))
    kept = np.concatenate(workers)

    def stacked(values: Sequence[Any]) -> np.ndarray:
        """Each value has an item for each worker, or one for all."""
        if np.ndarray not in map(type, values):
            return np.repeat(values, counts)
        own = [np.array(value, ndmin=1, copy=None) for value in values]
        lengths = np.array(list(map(len, own)))
        firsts = np.repeat(lengths.cumsum() - lengths, counts)
        return np.concatenate(own)[firsts + kept * np.repeat(lengths > 1, counts)]

    axes = []
    for alike in zip(*(window.axes() for window in windows), strict=True):
        like = alike[0]
        if like.listed is not None:
            require_few(sum(counts) * like.length)
            like = like._replace(listed=stacked([axis.listed for axis in alike]))
        first, low, high = (stacked([getattr(axis, name) for axis in alike]) for name in ("first", "low", "high"))
        axes.append(like._replace(first=first, low=low, high=high))
    worker, active = stacked([one.workers for one in windows]), stacked([one.active for one in windows])
    return Windows(windows[0], axes, worker, np.repeat(numbers, counts), active.astype(bool))


def _width(window: Operand) -> int:
    """The workers. A kernel of one block may index by its threads instead."""
    widths = (len(axis.places()) if axis.listed is not None else np.size(axis.first) for axis in window.axes())
    return max(np.size(window.workers) if window.tensor.is_result else 1, np.size(window.active), *widths)


def boxes(windows: Windows) -> Boxes:
    """Cut to what is in range. No axis may be listed."""
    start = np.stack([np.maximum(axis.first, axis.low) for axis in windows.axes], axis=1)
    stop = np.stack([np.minimum(axis.first + axis.length, axis.high) for axis in windows.axes], axis=1)
    is_real = windows.active & (stop > start).all(axis=1)
    return Boxes(start[is_real], stop[is_real])


def runs(groups: Sequence[Windows]) -> Runs:
    """One for each row of each window, cut to what is in range, in the order of their starts."""
    require_few(sum(len(windows.step) * _rows(windows) for windows in groups))
    found = Runs(*map(np.concatenate, zip(*map(_runs, groups), strict=True)))
    return found.select(np.argsort(found.start, kind="stable"))


def _rows(windows: Windows) -> int:
    *outer, last = windows.axes
    return prod(axis.length for axis in outer) * (1 if last.listed is None else last.length)


def _runs(windows: Windows) -> Runs:
    shape = windows.like.tensor.shape
    *outer, last = windows.axes
    if last.listed is not None:  # then each place is a run of its own
        outer.append(last)
        last = Axis(0, 1, 0, 1)
    column = (-1,) + (1,) * len(outer)
    start = np.maximum(last.first, last.low).reshape(column)
    length = np.minimum(last.first + last.length, last.high).reshape(column) - start
    is_real = windows.active.reshape(column) & (length > 0)
    for number, axis in enumerate(outer):
        places = axis.places()
        start = start + spread(places, number, len(outer)) * prod(shape[number + 1 :])
        is_real = is_real & spread(axis.in_range(places), number, len(outer))
    store = STORES.index(windows.like.store)
    columns = start, start + length, windows.worker.reshape(column), windows.step.reshape(column), store
    return Runs(*(np.broadcast_to(values, is_real.shape)[is_real] for values in columns))
