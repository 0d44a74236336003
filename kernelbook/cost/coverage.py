"""The checker's rules for operands, across all workers: what they read, and who writes each part of the result."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from itertools import pairwise
from math import prod
from typing import Any, NamedTuple

import numpy as np

from kernelbook.cost.checker import Finding, name_of
from kernelbook.cost.operands import Axis, Operand, Tensor, spread
from kernelbook.cost.steps import Gap, Pipeline, Step, TooLong
from kernelbook.shapes import F32

_MOST_RUNS = 2_000_000
_STORES = ("cached", "uncached", "added")
_ANYONE = -1  # stands for the writer of an atomic access, which may share its place with others of its kind


class Runs(NamedTuple):
    """Stretches of the flattened result, each with the worker and the step that write it."""

    start: np.ndarray
    stop: np.ndarray
    worker: np.ndarray
    step: np.ndarray
    store: np.ndarray  # its place in _STORES

    def select(self, which: np.ndarray) -> "Runs":
        return Runs(*(column[which] for column in self))

    def of_steps(self, first: int, stop: int) -> "Runs":
        own = np.flatnonzero((self.step >= first) & (self.step < stop))
        return self.select(own[np.argsort(self.step[own], kind="stable")])


class Uneven(Exception):
    """A loop does not move through the result in equal strides, so its missing laps cannot be filled in."""


class Windows(NamedTuple):
    """Many windows of one shape, which are checked together. Each array has an item for each step and worker."""

    like: Operand
    axes: list[Axis]
    worker: np.ndarray
    step: np.ndarray
    active: np.ndarray


def check_operands(pipeline: Pipeline, result: Tensor, line: int) -> list[Finding]:
    """The first fault of each rule. `line` is the bytes of a cache line where caches are incoherent, and else 0."""
    steps = pipeline.steps
    findings: dict[str, Finding] = {}
    writes = []
    for windows in _gathered(steps):
        fault = None if windows.like.is_masked else _out_of_range(windows, steps)
        if fault:
            findings.setdefault(windows.like.name, Finding("out-of-range", fault))
        if windows.like.tensor.is_result:
            writes.append(windows)
    _require_few(sum(len(one.step) * prod(axis.length for axis in one.axes[:-1]) for one in writes))
    if not writes:
        return [*findings.values(), Finding("unwritten-output", f"no step writes {result.name}")]
    runs = _joined([_runs(windows) for windows in writes])
    for gap in pipeline.gaps or ():  # a loop comes after those within it
        runs = _joined([runs, _missing_laps(runs, gap)])
    runs = runs.select(np.argsort(runs.start, kind="stable"))
    return [*findings.values(), *_faults_of_writers(runs, steps, result, line)]


def _require_few(runs: int) -> None:
    if runs > _MOST_RUNS:
        raise TooLong(f"the result is written in more than {_MOST_RUNS:,} pieces")


def _joined(pieces: Sequence[Runs]) -> Runs:
    return Runs(*map(np.concatenate, zip(*pieces, strict=True)))


def _missing_laps(runs: Runs, gap: Gap) -> Runs:
    """Each run moves on by the stride between the first two laps, if that also leads to the last lap."""
    first, second, last = (runs.of_steps(*steps) for steps in pairwise(gap[:4]))
    if not len(first.step) == len(second.step) == len(last.step):
        raise Uneven
    _require_few(len(runs.step) + len(second.step) * gap.left_out)
    laps = np.arange(1, gap.left_out + 1)[:, None]
    columns = {name: np.tile(getattr(second, name), gap.left_out) for name in ("step", "store")}
    for name in ("start", "stop", "worker"):
        stride = getattr(second, name) - getattr(first, name)
        if not np.array_equal(getattr(second, name) + (gap.left_out + 1) * stride, getattr(last, name)):
            raise Uneven
        columns[name] = (getattr(second, name) + laps * stride).ravel()
    return Runs(**columns)


def _gathered(steps: Sequence[Step]) -> Iterator[Windows]:
    """A masked read cannot be wrong, so it is left out."""
    groups: dict[Hashable, list[tuple[int, Operand, Sequence[Axis]]]] = defaultdict(list)
    for number, step in enumerate(steps):
        for window in step.reads + step.writes:
            if isinstance(window, Operand) and (window.tensor.is_result or not window.is_masked):
                axes = window.axes()
                sizes = tuple((axis.length, axis.listed is None) for axis in axes)
                kind = window.name, window.tensor.shape, window.is_masked, window.store, len(window.workers), sizes
                groups[kind].append((number, window, axes))
    for group in groups.values():
        numbers, windows, all_axes = zip(*group, strict=True)
        count = len(windows[0].workers)
        yield Windows(
            like=windows[0],
            axes=[_stacked_axis(alike, count) for alike in zip(*all_axes, strict=True)],
            worker=_stacked([window.workers for window in windows], count),
            step=np.repeat(numbers, count),
            active=_stacked([window.active for window in windows], count).astype(bool),
        )


def _stacked(values: Sequence[Any], *shape: int) -> np.ndarray:
    """Each value has an item for each worker, or one for all."""
    stack = np.empty((len(values), *shape), np.int64)
    for number, value in enumerate(values):
        stack[number] = value
    return stack.reshape(-1, *shape[1:])


def _stacked_axis(axes: Sequence[Axis], count: int) -> Axis:
    like = axes[0]
    return like._replace(
        first=_stacked([axis.first for axis in axes], count),
        low=_stacked([axis.low for axis in axes], count),
        high=_stacked([axis.high for axis in axes], count),
        listed=None if like.listed is None else _stacked([axis.listed for axis in axes], count, like.length),
    )


def _out_of_range(windows: Windows, steps: Sequence[Step]) -> str | None:
    tensor = windows.like.tensor
    for number, axis in enumerate(windows.axes):
        outside = axis.outside() & windows.active
        if outside.any():
            which = outside.argmax()
            places = axis.first[which] + (np.arange(axis.length) if axis.listed is None else axis.listed[which])
            access = f"{name_of(steps, windows.step[which])} {'writes' if tensor.is_result else 'reads'} {tensor.name}"
            extent = f"{places.min():,} to {places.max():,} along axis {number}"
            bounds = f"only {axis.low[which]:,} to {axis.high[which] - 1:,} are there"
            return f"{access} out of range in block {windows.worker[which]}: {extent}, where {bounds}"
    return None


def _runs(windows: Windows) -> Runs:
    """One for each row of each window, cut to what is in range."""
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
    store = _STORES.index(windows.like.store)
    columns = start, start + length, windows.worker.reshape(column), windows.step.reshape(column), store
    return Runs(*(np.broadcast_to(values, is_real.shape)[is_real] for values in columns))


def _clash(start: np.ndarray, stop: np.ndarray, owner: np.ndarray) -> tuple[int, int] | None:
    """Two runs of different owners that overlap. It is enough to set each against the one that reaches furthest."""
    reach = np.maximum.accumulate(stop)
    furthest = np.maximum.accumulate(np.where(stop == reach, np.arange(len(stop)), 0))
    clashes = np.flatnonzero((start[1:] < reach[:-1]) & (owner[1:] != owner[furthest[:-1]]))
    return (int(furthest[clashes[0]]), int(clashes[0]) + 1) if len(clashes) else None


def _faults_of_writers(runs: Runs, steps: Sequence[Step], result: Tensor, line: int) -> Iterator[Finding]:
    def place(address: int) -> str:
        return f"{result.name}{[int(index) for index in np.unravel_index(address, result.shape)]}"

    def writers(first: int, second: int) -> str:
        return f"blocks {runs.worker[first]} and {runs.worker[second]}, in {name_of(steps, runs.step[second])},"

    reached = np.concatenate([[0], np.maximum.accumulate(runs.stop)])
    gaps = np.maximum(np.append(runs.start, prod(result.shape)) - reached, 0)
    if gaps.any():
        count = f"{gaps.sum():,} of the {prod(result.shape):,} values of {result.name}"
        yield Finding("unwritten-output", f"no block writes {count}, such as {place(reached[gaps.argmax()])}")

    clash = _clash(runs.start, runs.stop, np.where(runs.store == _STORES.index("added"), _ANYONE, runs.worker))
    if clash and runs.worker[clash[0]] == runs.worker[clash[1]]:
        first, second = (name_of(steps, runs.step[run]) for run in clash)
        both = f"{first} and {second} both write {place(runs.start[clash[1]])}, and only one is a reduction"
        yield Finding("two-writers", f"{both}. The result is cleared for a reduction, so let both add")
    elif clash:
        both = f"{writers(*clash)} both write {place(runs.start[clash[1]])}"
        yield Finding("two-writers", f"{both}, and not both with a reduction")
    elif line:
        values = line // F32
        owner = np.where(runs.store == _STORES.index("cached"), runs.worker, _ANYONE)
        clash = _clash(runs.start // values, -(-runs.stop // values), owner)
        if clash:
            both = f"{writers(*clash)} store into the cache line of {place(runs.start[clash[1]])}"
            yield Finding("shared-line", f"{both}. The caches are incoherent, and each writes the whole line back")
