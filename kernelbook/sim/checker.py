"""The checker's rules for one worker's local memory: ranges out of bounds, and accesses that no wait orders.

A new rule goes here if it is for buffers, in `coverage.py` if for operands, or in a kernel's `check` if for one chip.
Call one that needs every step from `_followed` in `design/checking.py`. Every finding fails a plan, so document it and
add a line to `CHANGELOG.md`.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from kernelbook.sim.buffers import REGISTERS, Buffer, Extent, Memory, Part
from kernelbook.sim.steps import Access, Pipeline, Step


class Finding(NamedTuple):
    rule: str
    message: str


class _Fault(NamedTuple):
    rule: str
    buffer: str
    message: str
    step: int = 0
    drifting: int | None = None  # a rival that comes first in each thread, but that no barrier holds the others for


class _Touch(NamedTuple):
    step: int
    private: Extent | None  # the part, if each thread touches only its own values of it


@dataclass(slots=True)
class _Cell:
    """The history of a run of bytes that every part covers wholly or not at all."""

    writer: _Touch | None = None
    written_as: str = ""
    # Since the write: the latest on each engine, and for each private part.
    readers: dict[tuple[str, Extent | None], _Touch] = field(default_factory=dict)


def check(steps: Sequence[Step], buffers: Sequence[Buffer], memories: Sequence[Memory]) -> list[Finding]:
    """The first fault of each rule in each buffer. The steps may lay out further buffers of their own."""
    first: dict[tuple[str, str], Finding] = {}
    uses = first_uses(steps)
    everything = dict.fromkeys([*buffers, *(extent.buffer for extent in uses)])
    for fault in (*_overflows(everything, memories), *_overruns(steps, uses), *_hazards(steps, uses)):
        first.setdefault((fault.rule, fault.buffer), Finding(fault.rule, fault.message))
    return list(first.values())


def unlucky_order(pipeline: Pipeline) -> Iterable[Step]:
    """A legal order in which a fault shows.

    A buffer that is overwritten in the order as issued shows there. Otherwise the first step that lacks a wait
    is hurried ahead of its rival. If it lacks only a barrier, the rival's threads are the ones that lag.
    """
    steps = pipeline.steps
    first = {fault.rule: fault for fault in reversed(_hazards(steps, first_uses(steps)))}
    race = first.get("race")
    if "overlap" in first:
        return steps
    if race and race.drifting is not None:
        late, stop = race.drifting, race.step + 1
        return [*steps[:late], *steps[late + 1 : stop], steps[late], *steps[stop:]]
    return pipeline.legal_order(hurry=race.step if race else None)


def name_of(steps: Sequence[Step], number: int) -> str:
    step = steps[number]
    return f"{step.kind!r} on {step.engine} ({step.origin or f'step {number}'})"


def _local(accesses: Iterable[Access]) -> list[Part]:
    return [access for access in accesses if isinstance(access, Part)]


def _overflows(buffers: Iterable[Buffer], memories: Sequence[Memory]) -> Iterator[_Fault]:
    capacities = {memory.name: memory.size for memory in memories}
    for buffer in buffers:
        end, capacity = buffer.offset + buffer.size, capacities[buffer.memory]
        if buffer.offset < 0 or end > capacity:
            extent = f"{buffer.name} takes bytes {buffer.offset:,} to {end:,}"
            yield _Fault("out-of-bounds", buffer.name, f"{extent}, but {buffer.memory} holds {capacity:,}")


def first_uses(steps: Sequence[Step]) -> dict[Extent, int]:
    uses: dict[Extent, int] = {}
    for number, step in enumerate(steps):
        for access in step.reads + step.writes:
            if isinstance(access, Part):
                uses.setdefault(access.extent, number)
    return uses


def _overruns(steps: Sequence[Step], uses: Mapping[Extent, int]) -> Iterator[_Fault]:
    for (buffer, runs), number in uses.items():
        for start, stop in runs:
            if start < buffer.offset or stop > buffer.offset + buffer.size:
                extent = f"bytes {start - buffer.offset:,} to {stop - buffer.offset:,} of {buffer.name}"
                message = f"{name_of(steps, number)} touches {extent}, which holds {buffer.size:,}"
                yield _Fault("out-of-bounds", buffer.name, message)


def _hazards(steps: Sequence[Step], extents: Iterable[Extent]) -> list[_Fault]:
    cells = _cells(extents)
    engines = [step.engine for step in steps]
    pasts = pasts_of(steps)
    synced = _synced_pasts(steps, pasts)
    faults: list[_Fault] = []

    def report(rule: str, verb: str, buffer: Buffer, fault: str, drifting: int | None = None) -> None:
        message = f"{name_of(steps, number)} {verb} {buffer.name} {fault}"
        faults.append(_Fault(rule, buffer.name, message, number, drifting))

    def require_wait(verb: str, buffer: Buffer, rival: _Touch, its_verb: str) -> None:
        other, engine = rival.step, engines[rival.step]
        if other == number or synced[number].get(engine, -1) >= other:
            return
        if pasts[number].get(engine, -1) < other:
            report(
                "race", verb, buffer, f"without waiting for {name_of(steps, other)}, which {its_verb} the same bytes"
            )
        elif buffer.memory != REGISTERS and not (touch.private and touch.private == rival.private):
            fault = f"with no barrier after {name_of(steps, other)}, in which other threads may still be at those bytes"
            report("race", verb, buffer, fault, other)

    for number, step in enumerate(steps):
        of_all = _Touch(number, None)
        for part in _local(step.reads):
            touch = _Touch(number, part.extent) if part in step.private else of_all
            for cell in cells[part.extent]:
                cell.readers[step.engine, touch.private] = touch
                if cell.writer is None:
                    report("unwritten", "reads", part.buffer, "before anything has written it")
                    continue
                require_wait("reads", part.buffer, cell.writer, "writes")
                if cell.written_as != part.buffer.name:
                    culprit = name_of(steps, cell.writer.step)
                    report("overlap", "reads", part.buffer, f"after {culprit} wrote {cell.written_as} over it")
        for part in _local(step.writes):
            touch = _Touch(number, part.extent) if part in step.private else of_all
            for cell in cells[part.extent]:
                if cell.writer is not None:
                    require_wait("writes", part.buffer, cell.writer, "writes")
                for reader in cell.readers.values():
                    require_wait("writes", part.buffer, reader, "reads")
                cell.writer = touch
                cell.written_as = part.buffer.name
                cell.readers = {}
    return faults


def _synced_pasts(steps: Sequence[Step], pasts: list[dict[str, int]]) -> list[dict[str, int]]:
    """As `pasts_of`, but only what all of a block's threads have finished."""
    if all(step.synced is None for step in steps):
        return pasts
    synced: list[dict[str, int]] = []
    for step in steps:
        waits = step.after if step.synced is None else step.synced
        synced.append(_joined([(pasts if earlier in waits else synced)[earlier] for earlier in step.after]))
    return synced


def pasts_of(steps: Sequence[Step]) -> list[dict[str, int]]:
    """Engines run in order, so a step's whole past is the latest step that it follows on each engine."""
    pasts: list[dict[str, int]] = []
    for number, step in enumerate(steps):
        pasts.append(_joined([pasts[earlier] for earlier in step.after]))
        pasts[-1][step.engine] = number
    return pasts


def _joined(pasts: list[dict[str, int]]) -> dict[str, int]:
    joined = pasts[0].copy() if pasts else {}
    for past in pasts[1:]:
        for engine, latest in past.items():
            if latest > joined.get(engine, -1):
                joined[engine] = latest
    return joined


def _cells(extents: Iterable[Extent]) -> dict[Extent, list[_Cell]]:
    found: dict[Extent, list[_Cell]] = {extent: [] for extent in extents}
    edges: dict[str, set[int]] = defaultdict(set)
    for buffer, runs in found:
        edges[buffer.memory].update(*runs)
    cuts = {memory: sorted(points) for memory, points in edges.items()}
    cells = {memory: [_Cell() for _ in points] for memory, points in cuts.items()}
    for (buffer, runs), own in found.items():
        points = cuts[buffer.memory]
        for start, stop in runs:
            own += cells[buffer.memory][bisect_left(points, start) : bisect_left(points, stop)]
    return found
