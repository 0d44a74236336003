"""One checker for all designs: ranges out of bounds, and accesses that no wait orders."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from kernelbook.cost.steps import Buffer, Pipeline, Range, Step


class Finding(NamedTuple):
    rule: str
    message: str


@dataclass
class _Cell:
    """The history of a run of bytes that every range covers wholly or not at all."""

    writer: int | None = None
    written_as: str = ""
    readers: dict[str, int] = field(default_factory=dict)  # the latest on each engine, since the write


def check(steps: Sequence[Step], buffers: Sequence[Buffer], capacities: Mapping[str, int]) -> list[Finding]:
    """The first fault of each rule in each buffer."""
    first: dict[tuple[str, str], Finding] = {}
    for rule, buffer, message in (*_bounds(steps, buffers, capacities), *(f[:3] for f in _hazards(steps))):
        first.setdefault((rule, buffer.name), Finding(rule, message))
    return list(first.values())


def unlucky_order(pipeline: Pipeline) -> Iterable[Step]:
    """A legal order in which a fault shows.

    A buffer that is overwritten in the order as issued shows there. Otherwise the first step that lacks a wait
    is hurried ahead of its rival.
    """
    first = {rule: step for rule, _, _, step in reversed(list(_hazards(pipeline.steps)))}
    return pipeline.steps if "overlap" in first else pipeline.legal_order(hurry=first.get("race"))


_Fault = tuple[str, Buffer, str]


def _name(steps: Sequence[Step], number: int) -> str:
    return f"{steps[number].kind!r} on {steps[number].engine} (step {number})"


def _bounds(steps: Sequence[Step], buffers: Sequence[Buffer], capacities: Mapping[str, int]) -> Iterator[_Fault]:
    for b in buffers:
        if b.offset < 0 or b.offset + b.size > capacities[b.memory]:
            extent = f"{b.name} takes bytes {b.offset:,} to {b.offset + b.size:,}"
            yield "out-of-bounds", b, f"{extent}, but {b.memory} holds {capacities[b.memory]:,}"
    for number, step in enumerate(steps):
        for b, start, stop in step.reads + step.writes:
            if start < b.offset or stop > b.offset + b.size:
                extent = f"bytes {start - b.offset:,} to {stop - b.offset:,} of {b.name}"
                yield "out-of-bounds", b, f"{_name(steps, number)} touches {extent}, which holds {b.size:,}"


def _hazards(steps: Sequence[Step]) -> Iterator[tuple[str, Buffer, str, int]]:
    cells = _cells({part for step in steps for part in step.reads + step.writes})
    # Engines run in order, so a step's whole past is the latest step that it follows on each engine.
    pasts: list[dict[str, int]] = []
    for number, step in enumerate(steps):
        past = {step.engine: number}
        for earlier in step.after:
            for engine, latest in pasts[earlier].items():
                past[engine] = max(past.get(engine, -1), latest)
        pasts.append(past)
        accesses = [("reads", part) for part in step.reads] + [("writes", part) for part in step.writes]
        for verb, part in accesses:
            buffer = part.buffer
            for cell in cells[part]:
                rivals = [("writes", cell.writer)]
                if verb == "writes":
                    rivals += [("reads", reader) for reader in cell.readers.values()]
                faults = [
                    ("race", f"without waiting for {_name(steps, rival)}, which {other} the same bytes")
                    for other, rival in rivals
                    if rival is not None and past.get(steps[rival].engine, -1) < rival
                ]
                if verb == "writes":
                    cell.writer, cell.written_as, cell.readers = number, buffer.name, {}
                else:
                    cell.readers[step.engine] = number
                    if cell.writer is None:
                        faults.append(("unwritten", "before anything has written it"))
                    elif cell.written_as != buffer.name:
                        culprit = _name(steps, cell.writer)
                        faults.append(("overlap", f"after {culprit} wrote {cell.written_as} over it"))
                for rule, fault in faults:
                    yield rule, buffer, f"{_name(steps, number)} {verb} {buffer.name} {fault}", number


def _cells(parts: set[Range]) -> dict[Range, list[_Cell]]:
    edges: dict[str, set[int]] = defaultdict(set)
    for buffer, start, stop in parts:
        edges[buffer.memory] |= {start, stop}
    cuts = {memory: sorted(points) for memory, points in edges.items()}
    cells = {memory: [_Cell() for _ in points] for memory, points in cuts.items()}
    found = {}
    for part in parts:
        memory = part.buffer.memory
        found[part] = cells[memory][bisect_left(cuts[memory], part.start) : bisect_left(cuts[memory], part.stop)]
    return found
