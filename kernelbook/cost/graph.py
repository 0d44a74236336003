"""A pipeline as a graph of times, in which the laps that its loops left out are made up for.

An op takes as long as the longest chain of waits through its steps. In a long loop, that chain goes round and round
one cycle: from some step to the same step a lap later. So wherever a chain passes the place of the missing laps, it is
lengthened by the longest such cycle through its step, once for each lap.

Every chain in the graph is then a chain of the whole pipeline. Time is never subtracted, so no slower parameter
can make an op faster, and no engine can work for longer than the op takes.
"""

from collections.abc import Sequence

from kernelbook.cost.steps import Pipeline, Repeat

MOST_WAITS = 4
ZERO = 0  # the time at which all starts, which is also the duration of a step that costs nothing

_Ends = dict[int, int]  # for each step that a chain has reached, the time at which it ends


class Graph:
    """Times are numbered, and those below `first` are durations. `durations` has that of each step.

    Each further time is (adds, count, *waits): the latest of its waits, and then `count` times the time `adds`.
    """

    def __init__(self, pipeline: Pipeline, durations: Sequence[int], first: int) -> None:
        self.times: dict[tuple[int, ...], int] = {}
        self._steps = pipeline.steps
        self._durations = durations
        self._first = first
        self._repeats = {repeat.first: repeat for repeat in pipeline.repeats}
        self._cycles: dict[Repeat, dict[int, int]] = {}

        reached: _Ends = {}
        self.ends = []  # of each step
        for number, step in enumerate(self._steps):
            if number in self._repeats:
                self._add_laps(self._repeats[number], reached)
            reached[number] = self._time([reached[earlier] for earlier in step.after], durations[number])
            self.ends.append(reached[number])
        last_steps = [reached[number] for number in pipeline.last_on.values()]
        self.end = self._time(last_steps, ZERO, count=0)  # no other time has that count, so this one comes last

    def _time(self, waits: list[int], adds: int, count: int = 1) -> int:
        """Equal times are made once, so that equal loops share their cycles."""
        while len(waits) > MOST_WAITS:
            waits = [self._time(waits[:MOST_WAITS], ZERO), *waits[MOST_WAITS:]]
        waits.sort()
        time = adds, count, *waits, *[ZERO] * (MOST_WAITS - len(waits))
        return self.times.setdefault(time, self._first + len(self.times))

    def _add_laps(self, repeat: Repeat, reached: _Ends) -> None:
        if repeat not in self._cycles:
            self._cycles[repeat] = self._cycles_of(repeat)
        for number, cycle in self._cycles[repeat].items():
            if number in reached:
                reached[number] = self._time([reached[number]], cycle, repeat.times)

    def _cycles_of(self, repeat: Repeat) -> dict[int, int]:
        """For each step that the last lap waits for in the lap before it, the longest cycle through that step."""
        lap = repeat.stop - repeat.first
        waits = {earlier for step in self._steps[repeat.first : repeat.stop] for earlier in step.after}
        # All the rounds of a lap are alike, so a step has the cycle of its twin in the last of them.
        twins = {
            number: repeat.first - repeat.period + (number - repeat.first) % repeat.period
            for number in sorted(waits)
            if repeat.first - lap <= number < repeat.first
        }
        cycles = {twin: self._longest_chain(twin, twin + lap, repeat) for twin in sorted(set(twins.values()))}
        return {number: cycles[twin] for number, twin in twins.items()}

    def _longest_chain(self, source: int, target: int, within: Repeat) -> int:
        """From the end of one step to the end of a later one on its engine. Inner loops get their laps."""
        reached = {source: ZERO}
        for number in range(source + 1, target + 1):
            if number in self._repeats and number != within.first:
                self._add_laps(self._repeats[number], reached)
            waits = [reached[earlier] for earlier in self._steps[number].after if earlier in reached]
            if waits:
                reached[number] = self._time(waits, self._durations[number])
        return reached[target]
