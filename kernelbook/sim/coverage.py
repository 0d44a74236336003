"""The checker's rules for operands, across all workers: what they read, and who writes each part of the result."""

from collections.abc import Iterator, Sequence
from itertools import product
from math import prod

import numpy as np

from kernelbook.shapes import F32
from kernelbook.sim.checker import Finding, name_of, pasts_of
from kernelbook.sim.operands import Operand, Tensor
from kernelbook.sim.steps import Step
from kernelbook.sim.windows import STORES, Boxes, Runs, Windows, boxes, gathered, require_few, runs

_ANYONE = -1  # stands for the writer of an atomic access, which may share its place with others of its kind
_ADDED = STORES.index("added")


def check_operands(steps: Sequence[Step], result: Tensor, line: int, needs: Sequence[Operand] | None) -> list[Finding]:
    """The first fault of each rule. `line` is the bytes of a cache line where caches are incoherent, and else 0.

    `needs` has the windows that must be read. It is None if there are more steps, which may touch what these do not.
    """
    groups = gathered(
        (number, window)
        for number, step in enumerate(steps)
        for window in step.reads + step.writes
        if isinstance(window, Operand) and (needs is not None or window.tensor.is_result or not window.is_masked)
    )
    faults = {windows.like.name: fault for windows in reversed(groups) if (fault := _out_of_range(windows, steps))}
    findings = [Finding("out-of-range", fault) for fault in faults.values()]
    writes = [windows for windows in groups if windows.like.tensor.is_result]
    is_plainly_right = writes and not line and _is_written_once(writes, result)
    if not is_plainly_right:
        findings += _unwritten(result, writes) if needs is not None else ()
        findings += _faults_of_writers(runs(writes), steps, result, line) if writes else ()
    for tensor in {window.name: window.tensor for window in needs or ()}.values():
        wanted = gathered((0, window) for window in needs or () if window.name == tensor.name)
        findings += _missed(tensor, wanted, [windows for windows in groups if windows.like.name == tensor.name])
    return findings


def unwritten(steps: Sequence[Step], result: Tensor) -> list[Finding]:
    """The rule unwritten-output alone, for steps that hold all the stores but not all the loads."""
    writes = gathered((n, one) for n, step in enumerate(steps) for one in step.writes if isinstance(one, Operand))
    return list(_unwritten(result, writes))


def _place(tensor: Tensor, address: int) -> str:
    return f"{tensor.name}{[int(index) for index in np.unravel_index(address, tensor.shape)]}"


def _out_of_range(windows: Windows, steps: Sequence[Step]) -> str | None:
    tensor = windows.like.tensor
    if windows.like.is_masked:
        return None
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


def _is_flat(tensor: Tensor, groups: list[Windows]) -> bool:
    """Whether the windows are no boxes of the operand, and have to be taken as runs."""
    return any(one.like.tensor.shape != tensor.shape or any(a.listed is not None for a in one.axes) for one in groups)


def _edges(*some: Boxes) -> list[np.ndarray]:
    """Along each axis. They cut the operand into cells, each of which a box covers wholly or not at all."""
    corners = [one.T for own in some for one in own]
    edges = [np.unique(np.concatenate(along)) for along in zip(*corners, strict=True)]
    require_few(prod(map(len, edges)))
    return edges


def _is_written_once(writes: list[Windows], result: Tensor) -> bool:
    """The usual case, which is quicker to show by boxes than by runs."""
    if _is_flat(result, writes):
        return False
    written = _as_boxes(writes, is_flat=False)
    values = (written.stop - written.start).prod(axis=1).sum()
    return values == prod(result.shape) and not any(_unwritten(result, writes))


def _unwritten(result: Tensor, writes: list[Windows]) -> Iterator[Finding]:
    return _missed(result, gathered([(0, Operand(result))]), writes)


def _missed(tensor: Tensor, wanted: list[Windows], touched: list[Windows]) -> Iterator[Finding]:
    rule, verb = ("unwritten-output", "writes") if tensor.is_result else ("unread-input", "reads")
    if not touched:
        yield Finding(rule, f"no step {verb} {tensor.name}, which the op needs")
        return
    is_flat = _is_flat(tensor, touched)
    needed, seen = (_as_boxes(groups, is_flat) for groups in (wanted, touched))
    edges = _edges(needed, seen)
    missed = np.argwhere(_covered(needed, edges) & ~_covered(seen, edges))
    if len(missed):
        count = np.prod([np.diff(own)[cells] for own, cells in zip(edges, missed.T, strict=True)], axis=0).sum()
        corner = [own[cell] for own, cell in zip(edges, missed[0], strict=True)]
        example = _place(tensor, corner[0] if is_flat else np.ravel_multi_index(corner, tensor.shape))
        yield Finding(rule, f"no block {verb} {count:,} values of {tensor.name} that the op needs, such as {example}")


def _as_boxes(groups: list[Windows], is_flat: bool) -> Boxes:
    groups = [windows.as_stored() for windows in groups]
    if is_flat:
        flat = runs(groups)
        return Boxes(flat.start[:, None], flat.stop[:, None])
    return Boxes(*map(np.concatenate, zip(*map(boxes, groups), strict=True)))


def _covered(some: Boxes, edges: list[np.ndarray]) -> np.ndarray:
    """For each cell. A box marks its corners with signs, such that the sums along every axis count it within itself."""
    shape = tuple(map(len, edges))
    sides = [[np.searchsorted(own, corners[:, axis]) for corners in some] for axis, own in enumerate(edges)]
    counts = np.zeros(prod(shape), np.int64)
    for corner in product((0, 1), repeat=len(edges)):
        cells = np.ravel_multi_index([side[end] for side, end in zip(sides, corner, strict=True)], shape)
        counts += (-1) ** sum(corner) * np.bincount(cells, minlength=len(counts))
    counts = counts.reshape(shape)
    for axis in range(len(shape)):
        counts = counts.cumsum(axis)
    return counts > 0


def _clash(start: np.ndarray, stop: np.ndarray, owner: np.ndarray) -> tuple[int, int] | None:
    """Two runs of different owners that overlap. It is enough to set each against the one that reaches furthest."""
    reach = np.maximum.accumulate(stop)
    furthest = np.maximum.accumulate(np.where(stop == reach, np.arange(len(stop)), 0))
    clashes = np.flatnonzero((start[1:] < reach[:-1]) & (owner[1:] != owner[furthest[:-1]]))
    return (int(furthest[clashes[0]]), int(clashes[0]) + 1) if len(clashes) else None


def _faults_of_writers(runs: Runs, steps: Sequence[Step], result: Tensor, line: int) -> Iterator[Finding]:
    def place(address: int) -> str:
        return _place(result, address)

    def writers(first: int, second: int) -> str:
        return f"blocks {runs.worker[first]} and {runs.worker[second]}, in {name_of(steps, runs.step[second])},"

    clash = _clash(runs.start, runs.stop, np.where(runs.store == _ADDED, _ANYONE, runs.worker))
    if clash and runs.worker[clash[0]] == runs.worker[clash[1]]:
        first, second = (name_of(steps, runs.step[run]) for run in clash)
        both = f"{first} and {second} both write {place(runs.start[clash[1]])}, and only one is a reduction"
        yield Finding("two-writers", f"{both}. The result is cleared for a reduction, so let both add")
    elif clash:
        both = f"{writers(*clash)} both write {place(runs.start[clash[1]])}"
        yield Finding("two-writers", f"{both}, and not both with a reduction")
    else:
        yield from _unordered(runs.select(runs.store != _ADDED), steps, result)
    if line and not clash:
        values = line // F32
        owner = np.where(runs.store == STORES.index("cached"), runs.worker, _ANYONE)
        clash = _clash(runs.start // values, -(-runs.stop // values), owner)
        if clash:
            both = f"{writers(*clash)} store into the cache line of {place(runs.start[clash[1]])}"
            yield Finding("shared-line", f"{both}. The caches are incoherent, and each writes the whole line back")


def _unordered(runs: Runs, steps: Sequence[Step], result: Tensor) -> Iterator[Finding]:
    """Runs that overlap are one worker's. It is enough that each writer of a value follows the one before it."""
    if len({steps[number].engine for number in np.unique(runs.step)}) < 2:
        return
    edges = np.unique([runs.start, runs.stop])
    first, stop = np.searchsorted(edges, [runs.start, runs.stop])
    lengths = stop - first
    require_few(lengths.sum())
    cell = np.arange(lengths.sum()) + np.repeat(stop - lengths.cumsum(), lengths)
    step = np.repeat(runs.step, lengths)
    order = np.lexsort((step, cell))
    cell, step = cell[order], step[order]
    again = np.flatnonzero(cell[1:] == cell[:-1])
    _, distinct = np.unique(step[again] * len(steps) + step[again + 1], return_index=True)
    pasts = pasts_of(steps)
    for place in again[distinct]:
        earlier, later = step[place], step[place + 1]
        if pasts[later].get(steps[earlier].engine, -1) < earlier:
            write = f"{name_of(steps, later)} writes {_place(result, edges[cell[place]])}"
            yield Finding("race", f"{write} without waiting for {name_of(steps, earlier)}, which writes it too")
            return
