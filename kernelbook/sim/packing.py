"""A pipeline as a graph of times, and that as arrays for the simulator. Neither needs JAX.

An op takes as long as the longest chain of waits through its steps. In a long loop, that chain goes round and round
one cycle: from some step to the same step a lap later. So wherever a chain passes the place of the missing laps, it is
lengthened by the longest such cycle through its step, once for each lap.

Every chain in the graph is then a chain of the whole pipeline. Time is never subtracted, so no slower parameter
can make an op faster, and no engine can work for longer than the op takes.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from hashlib import blake2b
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from kernelbook.sim.steps import NO_WORK, Pipeline, Repeat, Work

MOST_WAITS = 4
ZERO = 0  # the time at which all starts, which is also the duration of a step that costs nothing


# (after, adds, copies): the latest of the times that it comes after, and then so many copies of the time that it adds.
# It is a plain tuple because a model makes tens of thousands.
Time = tuple[tuple[int, ...], int, int]
_PADDING = [(ZERO,) * (MOST_WAITS - count) for count in range(MOST_WAITS + 1)]


class Graph:
    """Times are numbered. Those below `first` are durations, and `durations` has the number of each step's."""

    def __init__(self, pipeline: Pipeline, durations: Sequence[int], first: int) -> None:
        self.times: dict[Time, int] = {}  # in the order of their numbers
        self._steps = pipeline.steps
        self._durations = durations
        self._first = first
        # By step, the loops whose missing laps come just after it, each with the time of a lap through some steps.
        self._laps: dict[int, list[tuple[Repeat, dict[int, int]]]] = defaultdict(list)
        for repeat in pipeline.repeats:  # a loop comes after those within it
            if repeat.rounds:
                self._laps[repeat.first - 1].append((repeat, self._cycles(repeat)))
            else:
                last = repeat.stop - 1
                self._laps[last].append((repeat, {last: self._walk(repeat.first, repeat.stop)[last]}))

        ends = self._walk(0, len(self._steps))
        self.ends = list(ends.values())  # of each step
        last_steps = [ends[number] for number in pipeline.last_on.values()]
        self.end = self._time(last_steps, ZERO)  # of the worker

    def _time(self, waits: list[int], adds: int, copies: int = 1) -> int:
        """Equal times are made once, so that equal loops share their cycles."""
        while len(waits) > MOST_WAITS:
            waits = [self._time(waits[:MOST_WAITS], ZERO), *waits[MOST_WAITS:]]
        time = (tuple(sorted(waits)) + _PADDING[len(waits)], adds, copies)
        return self.times.setdefault(time, self._first + len(self.times))

    def _walk(self, first: int, stop: int, source: int | None = None) -> dict[int, int]:
        """When each of the steps first..stop ends, counted from their start.

        With a `source`, only the chains that start at the end of that step count.
        """
        ends = {} if source is None else {source: ZERO}
        for number in range(first, stop):
            waits = [ends[earlier] for earlier in self._steps[number].after if earlier in ends]
            if waits or source is None:
                ends[number] = self._time(waits, self._durations[number])
            for repeat, laps in self._laps.get(number, ()):
                for passed in laps.keys() & ends.keys():
                    ends[passed] = self._time([ends[passed]], laps[passed], repeat.left_out)
        return ends

    def _cycles(self, repeat: Repeat) -> dict[int, int]:
        """For each step that the last lap waits for in the lap before it, the longest cycle through that step."""
        lap = repeat.stop - repeat.first
        period = lap // repeat.rounds
        waits = {earlier for step in self._steps[repeat.first : repeat.stop] for earlier in step.after}
        # All the rounds of a lap are alike, so a step has the cycle of its twin in the last of them.
        twins = {
            number: repeat.first - period + (number - repeat.first) % period
            for number in waits
            if repeat.first - lap <= number < repeat.first
        }
        cycles = {twin: self._walk(twin + 1, twin + lap + 1, source=twin)[twin + lap] for twin in set(twins.values())}
        return {number: cycles[twin] for number, twin in twins.items()}


# Each size costs a compilation, and a large one costs memory traffic in every call.
_SMALL, _LARGE = 512, 6144


class PackedPipes(NamedTuple):
    """`Pipes`, and the steps' use of them."""

    use: np.ndarray  # (durations, figures): of one block
    alone: np.ndarray  # the load of one block in each wave
    together: np.ndarray  # the load of all blocks
    of_a_worker: np.ndarray  # (pipes, figures): 1 where the figure prices work of the pipe
    of_the_chip: np.ndarray
    overlap: np.ndarray  # as `Overlap`
    doubt: tuple[float, float]  # as `Doubt`


@dataclass(frozen=True, eq=False)
class Packed:
    """A pipeline's graph as arrays, padded so that few sizes are ever compiled. Vectors are over figures.

    The graph's first times are the durations, one for each row of `work` and `traffic`.
    """

    work: np.ndarray  # (durations, figures)
    traffic: np.ndarray  # (durations, resources): a step uses few of them
    resource: np.ndarray  # (durations, resources): the figure of each
    after: np.ndarray  # (times, waits)
    adds: np.ndarray  # (times,)
    copies: np.ndarray  # (times,)
    end: int  # the time at which the worker ends; no step's time comes after it
    overhead: np.ndarray
    load: np.ndarray  # all the traffic on each shared resource
    is_one_step: bool  # apart from one that sets it up. Their durations then come in order, after the first
    pipes: PackedPipes | None

    @cached_property
    def fingerprint(self) -> bytes:
        """Equal for two pipelines that take the same steps."""
        arrays = self.work, self.traffic, self.resource, self.after, self.adds, self.copies, self.overhead, self.load
        of_pipes = (self.pipes.use, self.pipes.together) if self.pipes else ()
        return blake2b(b"".join(array.tobytes() for array in (*arrays, *of_pipes))).digest()


def padded(count: int, least: int) -> int:
    while least < count:
        least *= 4
    return least


def packed_with_graph(pipeline: Pipeline, figures: Sequence[str]) -> tuple[Packed, Graph]:
    column = {name: number for number, name in enumerate(figures)}

    def vector(work: Work) -> np.ndarray:
        amounts = np.zeros(len(figures))
        for name, amount in work.items():
            amounts[column[name]] = amount
        return amounts

    # Steps that cost the same share a row. The first row costs nothing.
    rows: dict[tuple[Any, ...], int] = {((), (), ()): 0}
    costs = ((step.work, step.traffic, step.use.alone if step.use else NO_WORK) for step in pipeline.steps)
    durations = [
        rows.setdefault((tuple(a.items()), tuple(b.items()), tuple(c.items())), len(rows)) for a, b, c in costs
    ]
    counts = pipeline.counts()
    work = np.zeros((padded(len(rows), 16 if pipeline.pipes else 32), len(figures)))
    traffic = np.zeros((len(work), padded(max(len(shared) for _, shared, _ in rows), 5)))
    resource = np.zeros(traffic.shape, np.int32)
    use = np.zeros_like(work)
    for (own, shared, alone), row in rows.items():
        for name, amount in alone:
            use[row, column[name]] = amount
        for name, amount in own:
            work[row, column[name]] = amount
        for place, (name, amount) in enumerate(shared):
            traffic[row, place] = amount
            resource[row, place] = column[name]
    times_taken = np.bincount(durations, counts, len(traffic))
    moved = times_taken[:, None] * traffic
    load = np.bincount(resource.ravel(), moved.ravel(), len(figures)) + vector(pipeline.background)

    pipes = None
    if pipeline.pipes:
        of_a_worker, of_the_chip, together, overlap, doubt = pipeline.pipes
        members = [
            np.array([vector(dict.fromkeys(names, 1)) for names in own.values()]) for own in (of_a_worker, of_the_chip)
        ]
        pipes = PackedPipes(
            use, times_taken @ use, vector(together), members[0], members[1], np.array(overlap), doubt[:2]
        )

    graph = Graph(pipeline, durations, first=len(work))
    length = len(work) + len(graph.times)
    size = _SMALL if length <= _SMALL else padded(length, _LARGE)
    after = np.zeros((size, MOST_WAITS), np.int32)
    adds = np.zeros(size, np.int32)
    copies = np.zeros(size)
    placed = slice(len(work), length)
    waits, adds[placed], copies[placed] = zip(*graph.times, strict=True)
    after[placed] = np.fromiter(chain.from_iterable(waits), np.int32).reshape(-1, MOST_WAITS)
    is_set_up = durations == [1, 2] and pipeline.steps[0].engine == pipeline.steps[1].engine and not traffic[1].any()
    packed = Packed(
        work=work,
        traffic=traffic,
        resource=resource,
        after=after,
        adds=adds,
        copies=copies,
        end=graph.end,
        overhead=vector(pipeline.overhead),
        load=np.maximum(load, vector(pipeline.least)),
        is_one_step=(durations == [1] or is_set_up) and not (pipeline.repeats or pipes),
        pipes=pipes,
    )
    return packed, graph


def pack(pipeline: Pipeline, figures: Sequence[str]) -> Packed:
    return packed_with_graph(pipeline, figures)[0]


def scaled(packed: Packed, factors: Sequence[float]) -> Packed:
    """With so many times the work of each figure."""
    by = np.array(factors)
    pipes = packed.pipes
    return replace(
        packed,
        pipes=pipes and pipes._replace(use=pipes.use * by, alone=pipes.alone * by, together=pipes.together * by),
        work=packed.work * by,
        traffic=packed.traffic * by[packed.resource],
        overhead=packed.overhead * by,
        load=packed.load * by,
    )


def _longer(own: np.ndarray, loads: np.ndarray) -> np.ndarray:
    """All of the first, or else the heaviest of the second."""
    heaviest = loads * (np.arange(loads.shape[-1]) == loads.argmax(axis=-1, keepdims=True))
    return np.where(own.sum(axis=-1, keepdims=True) >= heaviest.sum(axis=-1, keepdims=True), own, heaviest)


def one_step_seconds(packed: Packed, costs: np.ndarray) -> np.ndarray:
    """As the simulator's `seconds_by_figure`, for each row of `costs`."""
    traffic = np.bincount(packed.resource[2], packed.traffic[2], len(packed.load))
    chain = packed.work[1] * costs + _longer(packed.work[2] * costs, traffic * costs)
    return packed.overhead * costs + _longer(chain, packed.load * costs)
