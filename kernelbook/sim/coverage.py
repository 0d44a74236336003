"""The checker's rules for operands, across all workers: what they read, and who writes each part of a result.

The workspace is followed from pass to pass.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice, product
from math import prod
from typing import Any, NamedTuple

import numpy as np

from kernelbook.sim.buffers import values_in
from kernelbook.sim.checker import Finding, name_of, pasts_of
from kernelbook.sim.operands import Operand, Tensor
from kernelbook.sim.steps import Step
from kernelbook.sim.windows import STORES, Boxes, Runs, Windows, boxes, gathered, require_few, runs

_ANYONE = -1  # stands for the writer of an atomic access, which may share its place with others of its kind
_ADDED = STORES.index("added")


def check_operands(
    passes: Sequence[Sequence[Step]], tensors: Sequence[Tensor], line: int, needs: Sequence[Operand] | None
) -> list[Finding]:
    """The first fault of each rule. `line` is the bytes of a cache line where caches are incoherent, and else 0.

    `needs` has the windows that must be read. It is None if there are more steps, which may touch what these do not.
    """
    read: defaultdict[str, list[Windows]] = defaultdict(list)
    written: defaultdict[str, list[Windows]] = defaultdict(list)
    complete: set[str] = set()  # the results that one pass has plainly written whole
    cleared: set[str] = set()  # by a launch of their own, for a reduction
    findings: list[Finding] = []
    of_writers: list[Finding] = []
    for steps in passes:
        loads = _by_name((n, one) for n, step in enumerate(steps) for one in step.reads if _is_followed(one, needs))
        stores = _stores(steps)
        for name in dict.fromkeys([*loads, *stores]):
            faults = (_out_of_range(windows, steps) for windows in (*loads[name], *stores[name]))
            findings += [Finding("out-of-range", fault) for fault in islice(filter(None, faults), 1)]
        for tensor in (one for one in tensors if one.is_result):
            own_loads, own_stores = loads[tensor.name], stores[tensor.name]
            if own_stores and not line and _is_written_once(own_stores, tensor):
                complete.add(tensor.name)
            elif own_stores:
                of_writers += _faults_of_writers(runs(own_stores), steps, tensor, line)
            if own_loads and own_stores:
                of_writers += _read_while_written(runs(own_loads), runs(own_stores), steps, tensor)
            sums = [windows for windows in own_stores if windows.like.store == "added"]
            if sums and not sums[0].like.tensor.is_from_a_pass:
                cleared.add(tensor.name)
            if needs is not None and not tensor.is_in_place:
                counted_on = own_loads + sums * (tensor.name not in cleared)
                findings += _read_too_early(tensor, counted_on, written[tensor.name], steps)
            written[tensor.name] += own_stores
        for name, own in loads.items():
            read[name] += own
    if needs is not None:
        findings += _unwritten([one for one in tensors if one.name not in complete], written)
    findings += of_writers
    for tensor in {window.name: window.tensor for window in needs or ()}.values():
        wanted = gathered((0, window) for window in needs or () if window.name == tensor.name)
        findings += _missed(tensor, wanted, read[tensor.name])
    return findings


def unwritten(steps: Sequence[Step], tensors: Sequence[Tensor]) -> list[Finding]:
    """The rule unwritten-output alone, for steps that hold all the stores but not all the loads."""
    return list(_unwritten(tensors, _stores(steps)))


def _is_followed(access: Any, needs: Sequence[Operand] | None) -> bool:
    return isinstance(access, Operand) and (needs is not None or not access.is_masked)


def _by_name(touched: Iterable[tuple[int, Any]]) -> defaultdict[str, list[Windows]]:
    found: defaultdict[str, list[Windows]] = defaultdict(list)
    for windows in gathered(touched):
        found[windows.like.name].append(windows)
    return found


def _stores(steps: Sequence[Step]) -> defaultdict[str, list[Windows]]:
    return _by_name((n, one) for n, step in enumerate(steps) for one in step.writes if isinstance(one, Operand))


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
            is_a_store = any(one is windows.like for one in steps[windows.step[0]].writes)
            verb = "writes" if is_a_store else "reads"
            access = f"{name_of(steps, windows.step[which])} {verb} {tensor.name}"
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
    return values == prod(result.shape) and not _uncovered(result, _whole(result), writes)


def _whole(tensor: Tensor) -> list[Windows]:
    return gathered([(0, Operand(tensor))])


def _unwritten(tensors: Sequence[Tensor], written: Mapping[str, list[Windows]]) -> Iterator[Finding]:
    """Which values of an operand an op updates is for `verify` to show."""
    for tensor in tensors:
        if tensor.is_result and not tensor.is_workspace and not (tensor.is_in_place and written[tensor.name]):
            yield from _missed(tensor, _whole(tensor), written[tensor.name])


def _missed(tensor: Tensor, wanted: list[Windows], touched: list[Windows]) -> Iterator[Finding]:
    rule, verb = ("unwritten-output", "writes") if tensor.is_result else ("unread-input", "reads")
    if not touched:
        yield Finding(rule, f"no step {verb} {tensor.name}, which the op needs")
    elif gap := _uncovered(tensor, wanted, touched):
        values = f"{gap.values:,} values of {tensor.name}"
        yield Finding(rule, f"no block {verb} {values} that the op needs, such as {gap.example}")


def _read_too_early(
    tensor: Tensor, loads: list[Windows], earlier: list[Windows], steps: Sequence[Step]
) -> Iterator[Finding]:
    """Only a launch orders one block after another, so only what an earlier pass wrote can be read."""
    for windows in loads:
        reader = name_of(steps, windows.step[0])
        if not earlier:
            yield Finding("unwritten", f"{reader} reads {tensor.name}, which no earlier pass has written")
            return
        if gap := _uncovered(tensor, [windows], earlier):
            values = f"{gap.values:,} values of {tensor.name}"
            yield Finding(
                "unwritten", f"{reader} reads {values} that no earlier pass has written, such as {gap.example}"
            )
            return


class _Gap(NamedTuple):
    values: int
    example: str


def _uncovered(tensor: Tensor, wanted: list[Windows], touched: list[Windows]) -> _Gap | None:
    is_flat = _is_flat(tensor, wanted + touched)
    needed, seen = (_as_boxes(groups, is_flat) for groups in (wanted, touched))
    edges = _edges(needed, seen)
    missed = np.argwhere(_covered(needed, edges) & ~_covered(seen, edges))
    if not len(missed):
        return None
    count = np.prod([np.diff(own)[cells] for own, cells in zip(edges, missed.T, strict=True)], axis=0).sum()
    corner = [own[cell] for own, cell in zip(edges, missed[0], strict=True)]
    return _Gap(count, _place(tensor, corner[0] if is_flat else np.ravel_multi_index(corner, tensor.shape)))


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
        values = values_in(line, result.type)
        owner = np.where(runs.store == STORES.index("cached"), runs.worker, _ANYONE)
        clash = _clash(runs.start // values, -(-runs.stop // values), owner)
        if clash:
            both = f"{writers(*clash)} store into the cache line of {place(runs.start[clash[1]])}"
            yield Finding("shared-line", f"{both}. The caches are incoherent, and each writes the whole line back")


def _read_while_written(loads: Runs, stores: Runs, steps: Sequence[Step], tensor: Tensor) -> Iterator[Finding]:
    """A block may update what it alone reads. Within a pass, nothing orders it with any other block."""
    first = np.searchsorted(np.maximum.accumulate(stores.stop), loads.start, side="right")
    counts = np.maximum(np.searchsorted(stores.start, loads.stop) - first, 0)
    require_few(counts.sum())
    load = np.repeat(np.arange(len(counts)), counts)
    store = np.arange(counts.sum()) + np.repeat(first - (counts.cumsum() - counts), counts)
    clashes = np.flatnonzero((stores.stop[store] > loads.start[load]) & (stores.worker[store] != loads.worker[load]))
    if len(clashes):
        load, store = load[clashes[0]], store[clashes[0]]
        place = _place(tensor, max(loads.start[load], stores.start[store]))
        reader = f"{name_of(steps, loads.step[load])} reads {place} in block {loads.worker[load]}"
        yield Finding("race", f"{reader}, and block {stores.worker[store]} writes it in the same pass")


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
