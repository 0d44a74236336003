"""A pipeline: the steps of one representative worker, which are run, timed and checked alike."""

import heapq
import random
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

from kernelbook.errors import InputError

# Amounts by device figure: bytes for a bandwidth, operations for a rate, occurrences for a time.
Work = Mapping[str, float]
NO_WORK: Work = {}

MOST_STEPS = 1_000_000


class Buffer(NamedTuple):
    name: str
    memory: str
    offset: int
    size: int

    def part(self, start: int, size: int) -> "Range":
        return Range(self, self.offset + start, self.offset + start + size)

    def whole(self) -> "Range":
        return self.part(0, self.size)


class Range(NamedTuple):
    """Bytes start..stop of a memory, reached through one of its buffers."""

    buffer: Buffer
    start: int
    stop: int


class Step(NamedTuple):
    """It starts once `after` has ended, and lasts the longer of its own work and its slowest traffic."""

    kind: str
    engine: str
    work: Work  # this worker's, one item after another
    traffic: Work  # what all workers together move in this step, over each resource that they share
    reads: tuple[Range, ...]
    writes: tuple[Range, ...]
    after: tuple[int, ...]  # its waits, and the step before it on its engine
    at: tuple[int, ...]  # where in the op it is, for its arithmetic


class Repeat(NamedTuple):
    """Steps first..stop are one lap of a loop in steady state, and stand for more laps that were left out."""

    first: int
    stop: int
    left_out: int  # laps
    rounds: int  # in the lap, if they overlap those of the lap before it; 0 for a round that overlaps nothing


@dataclass
class Pipeline:
    """Built step by step. Unless `whole` is set, long loops keep only enough rounds to reach steady state."""

    whole: bool = True
    overhead: Work = field(default_factory=dict)  # paid once, before the first step
    background: Work = field(default_factory=dict)  # shared traffic that no step waits for
    steps: list[Step] = field(default_factory=list)
    repeats: list[Repeat] = field(default_factory=list)
    last_on: dict[str, int] = field(default_factory=dict)

    def add(
        self,
        kind: str,
        engine: str,
        work: Work = NO_WORK,
        *,
        traffic: Work = NO_WORK,
        reads: Iterable[Range] = (),
        writes: Iterable[Range] = (),
        after: Iterable[int | None] = (),
        at: tuple[int, ...] = (),
    ) -> int:
        """Append a step, and return its number for later steps to wait on."""
        if len(self.steps) >= MOST_STEPS:
            raise InputError(f"this plan takes more than {MOST_STEPS:,} steps on one worker; try a smaller op")
        waits = tuple({step for step in (*after, self.last_on.get(engine)) if step is not None})
        self.last_on[engine] = len(self.steps)
        self.steps.append(Step(kind, engine, work, traffic, tuple(reads), tuple(writes), waits, at))
        return len(self.steps) - 1

    def append(self, other: "Pipeline", at: int) -> None:
        """Run another op once all of this one has ended. Its steps get `at` in front of their own places."""
        launched = self.add("launch", "host", other.overhead, after=self.last_on.values())
        shift = len(self.steps)
        for step in other.steps:
            waits = [earlier + shift for earlier in step.after] or [launched]
            self.last_on[step.engine] = len(self.steps)
            self.steps.append(step._replace(after=tuple(waits), at=(at, *step.at)))
        for repeat in other.repeats:
            self.repeats.append(repeat._replace(first=repeat.first + shift, stop=repeat.stop + shift))

    def rounds(self, kinds: Sequence[Hashable], looks_back: int = 1) -> Iterator[int]:
        """The rounds of a loop to add steps for. Neighbours of equal kind take equal steps.

        A step may wait for one that is up to `looks_back` rounds earlier, and that many rounds make a lap. Once two
        laps of a kind are alike, the further ones are left out, and the simulator makes up for them.

        `looks_back=0` says that the rounds do not overlap: a round's last step follows all of its others, and the
        next round follows that step. One round of each kind is then enough.
        """
        lap = max(looks_back, 1)
        start = 0
        for _, run in groupby(kinds):
            stop = start + sum(1 for _ in run)
            firsts: list[int] = []  # the first step of each round
            for number in range(start, stop):
                laps_left, odd_rounds = divmod(stop - number, lap)
                if not self.whole and not odd_rounds and self._settled(firsts, looks_back):
                    if firsts[-lap] < len(self.steps):
                        self.repeats.append(Repeat(firsts[-lap], len(self.steps), laps_left, looks_back))
                    break
                firsts.append(len(self.steps))
                yield number
            start = stop

    def _settled(self, firsts: list[int], looks_back: int) -> bool:
        """Whether the rounds of the last two laps put the same work on the same engines.

        One more round must come before them, so that a delay from before the loop has reached every engine.
        """
        count = 2 * looks_back
        if len(firsts) <= count:
            return False
        if not looks_back:
            return True
        period = len(self.steps) - firsts[-1]
        costs = [(step.engine, step.work, step.traffic) for step in self.steps[firsts[-count] :]]
        return len(costs) == count * period and costs[period:] == costs[: len(costs) - period]

    def counts(self) -> list[int]:
        """How many steps of the whole pipeline each step stands for."""
        counts = [1] * len(self.steps)
        for first, stop, left_out, _ in self.repeats:
            counts[first:stop] = [count * (1 + left_out) for count in counts[first:stop]]
        return counts

    def legal_order(self, hurry: int | None = None, seed: int | None = None) -> Iterator[Step]:
        """The steps in an order that honours every wait and nothing else.

        Step `hurry` runs as soon as its waits allow. Otherwise the latest step that may run goes first,
        unless a seed picks an order at random.
        """
        rank = list(range(len(self.steps), 0, -1))
        if seed is not None:
            random.Random(seed).shuffle(rank)
        needed = {hurry}
        for number in reversed(range(len(self.steps))):
            if number in needed:
                rank[number] = 0
                needed.update(self.steps[number].after)
        waiting = [len(step.after) for step in self.steps]
        followers: list[list[int]] = [[] for _ in self.steps]
        for number, step in enumerate(self.steps):
            for earlier in step.after:
                followers[earlier].append(number)
        ready = sorted((rank[number], number) for number, count in enumerate(waiting) if not count)
        while ready:
            _, number = heapq.heappop(ready)
            yield self.steps[number]
            for later in followers[number]:
                waiting[later] -= 1
                if not waiting[later]:
                    heapq.heappush(ready, (rank[later], later))
