"""A pipeline as a graph of times, in which the laps that its loops left out are made up for.

An op takes as long as the longest chain of waits through its steps. In a long loop, that chain goes round and round
one cycle: from some step to the same step a lap later. So wherever a chain passes the place of the missing laps, it is
lengthened by the longest such cycle through its step, once for each lap.

Every chain in the graph is then a chain of the whole pipeline. Time is never subtracted, so no slower parameter
can make an op faster, and no engine can work for longer than the op takes.
"""

from collections import defaultdict
from collections.abc import Sequence

from kernelbook.sim.steps import Pipeline, Repeat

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
