"""A pipeline: the steps of one representative worker, which are run, timed and checked alike."""

import heapq
import random
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from math import inf
from typing import Any, NamedTuple

import numpy as np

from kernelbook.errors import InputError, unknown
from kernelbook.sim.buffers import Part
from kernelbook.sim.operands import Operand

# Amounts by device figure: bytes for a bandwidth, operations for a rate, occurrences for a time.
Work = Mapping[str, float]
NO_WORK: Work = {}
AMOUNTS = (int, float, np.number)

MOST_STEPS = 1_000_000
TOO_MANY_STEPS = "this plan has too many steps: try larger tiles, a smaller op, or block.rounds over like rounds"
END_OF_WAVE = "end of wave"  # the kind of the fence between two
IN_FLIGHT = "in flight"  # not an engine but a delay: its steps overlap one another

Access = Part | Operand


class TooLong(InputError):
    """A pipeline has too many steps to build or to follow."""


def require_work(cost: Work, parameters: Collection[str]) -> None:
    if type(cost) is not dict and not isinstance(cost, Mapping):
        raise InputError(f"work and traffic are amounts by parameter, as in {{'launch': 1}}, not {cost!r:.40}")
    for name, amount in cost.items():
        if name not in parameters and not name.startswith("<"):
            raise unknown("parameter", name, parameters, "A kernel's `defaults` can add one.")
        if not (isinstance(amount, AMOUNTS) and 0 <= amount < inf):
            raise bad_amount(f"the amount of {name}", amount)


def bad_amount(name: str, amount: Any) -> InputError:
    return InputError(f"{name} must be one number of at least 0, alike in every block, not {amount!r:.40}")


class Use(NamedTuple):
    """What a step asks of `Pipes`."""

    alone: Work  # one block's, which lengthens the step
    together: Work  # that of all the blocks that share each pipe


class Overlap(NamedTuple):
    """Times that overlap in part are joined by a p-norm, whose power is 1 for their sum and endless for the longest."""

    pipes: float  # of one worker
    blocks: float  # that share a worker
    memory: float  # the workers, and what feeds them


class Doubt(NamedTuple):
    """The model's own error in a kernel's time, as standard deviations of its logarithm."""

    shared: float  # with all other kernels on the device
    own: float
    reason: str  # why it is more than usual, if it is


class Pipes(NamedTuple):
    """Units that work side by side, each with the figures that price its work. Blocks drift apart on them, and fill
    each other's stalls. So the steps are those of one block alone, and the others count as load.
    """

    of_a_worker: Mapping[str, Collection[str]]
    of_the_chip: Mapping[str, Collection[str]]
    load: Work  # of all blocks in all their steps
    overlap: Overlap
    doubt: Doubt


class Step(NamedTuple):
    """It starts once `after` has ended, and lasts the longer of its own work and its slowest traffic, plus its use."""

    kind: str
    engine: str
    work: Work  # this worker's, one item after another
    traffic: Work  # what all workers together move in this step, over each resource that they share
    reads: tuple[Access, ...]
    writes: tuple[Access, ...]
    after: tuple[int, ...]  # its waits, and the step before it on its engine
    does: Callable[..., Any] | None = None  # from the values that it reads to those that it writes; None copies them
    updates: int = 0  # so many of its first writes change only some values, so `does` is given the old ones too
    origin: object = ""  # the line of the kernel that added it
    use: Use | None = None
    # If a block's threads drift apart, they all wait only for these. The rest of `after` orders each thread alone.
    synced: tuple[int, ...] | None = None
    private: tuple[Part, ...] = ()  # of which each thread touches only the values that are its own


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
    least: Work = field(default_factory=dict)  # the shared traffic that the op needs, whatever its steps are charged
    steps: list[Step] = field(default_factory=list)
    repeats: list[Repeat] = field(default_factory=list)
    last_on: dict[str, int] = field(default_factory=dict)
    is_timed: bool = True  # if not, it is whole, and the generic engines leave out their traffic
    is_run: bool = False
    most_steps: int = MOST_STEPS
    first_skip: int | None = None  # the step before which a loop first skipped rounds that its body may count on
    is_promised: bool = False  # some loop was cut short on its author's word
    depth: int = 0  # of the steady loops that are now within one another
    deepest: int = 0
    unrolled: int = 0  # the depth at which they keep every round all the same
    fenced: int | None = None  # the last step that every later one follows
    queues: set[str] = field(default_factory=set)  # engines of asynchronous steps, which a barrier does not wait for
    pipes: Pipes | None = None

    def add(
        self,
        kind: str,
        engine: str,
        work: Work = NO_WORK,
        *,
        traffic: Work = NO_WORK,
        reads: Iterable[Access] = (),
        writes: Iterable[Access] = (),
        after: Iterable[int | None] = (),
        does: Callable[..., Any] | None = None,
        updates: int = 0,
        origin: object = "",
        use: Use | None = None,
        synced: tuple[int, ...] | None = None,
        private: tuple[Part, ...] = (),
    ) -> int:
        """Append a step, and return its number for later steps to wait on."""
        number = len(self.steps)
        if number >= self.most_steps:
            raise TooLong(TOO_MANY_STEPS)
        waits = {*after, self.last_on.get(engine, self.fenced)}
        waits.discard(None)
        if engine != IN_FLIGHT:
            self.last_on[engine] = number
        touched = tuple(reads), tuple(writes)
        self.steps.append(
            Step(kind, engine, work, traffic, *touched, tuple(waits), does, updates, origin, use, synced, private)  # type: ignore[arg-type]
        )
        return number

    def fence(self, kind: str, engine: str, work: Work = NO_WORK) -> int:
        """Append a step that follows all before it, and that all later ones follow."""
        self.fenced = self.add(kind, engine, work, after=self.last_on.values())
        self.last_on = {engine: self.fenced}
        return self.fenced

    def barrier(self, engine: str, work: Work, waits: Iterable[int | None]) -> int:
        """A fence that leaves the queues running, but for the steps that it `waits` for.

        It is on the engine that was last to start, or else on this one.
        """
        queued = {name: self.last_on.pop(name) for name in self.queues if name in self.last_on}
        engine = next(reversed(self.last_on), engine)
        self.fenced = self.add("barrier", engine, work, after=[*self.last_on.values(), *waits])
        self.last_on = queued | {engine: self.fenced}
        return self.fenced

    def steady(self, kinds: Sequence[Hashable], looks_back: int) -> Iterator[int]:
        """The rounds of a loop to add steps for. Neighbours of equal kind take equal steps.

        A step may wait for one that is up to `looks_back` rounds earlier, and that many rounds make a lap. Once two
        laps of a kind are alike, the further ones are left out, and the simulator makes up for them.

        `looks_back=0` says that the rounds do not overlap: a round's last step follows all of its others, and the
        next round follows that step. One round of each kind is then enough.
        """
        self.depth += 1
        self.deepest = max(self.deepest, self.depth)
        try:
            is_whole = self.whole or self.depth == self.unrolled
            yield from range(len(kinds)) if is_whole else self._until_settled(kinds, looks_back)
        finally:
            self.depth -= 1

    def _until_settled(self, kinds: Sequence[Hashable], looks_back: int) -> Iterator[int]:
        lap = max(looks_back, 1)
        start = 0
        for _, run in groupby(kinds):
            stop = start + sum(1 for _ in run)
            firsts: list[int] = []  # the first step of each round
            for number in range(start, stop):
                laps_left, odd_rounds = divmod(stop - number, lap)
                if not odd_rounds and self._settled(firsts, looks_back):
                    if firsts[-lap] < len(self.steps):
                        self.repeats.append(Repeat(firsts[-lap], len(self.steps), laps_left, looks_back))
                    self.is_promised = True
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
        costs = [(step.engine, step.work, step.traffic, step.use) for step in self.steps[firsts[-count] :]]
        return len(costs) == count * period and costs[period:] == costs[: len(costs) - period]

    def counts(self) -> list[int]:
        """How many steps of the whole pipeline each step stands for."""
        counts = [1] * len(self.steps)
        for first, stop, left_out, _ in self.repeats:
            counts[first:stop] = [count * (1 + left_out) for count in counts[first:stop]]
        return counts

    def together(self) -> Work:
        """The whole use of the pipes by all blocks."""
        total: defaultdict[str, float] = defaultdict(float)
        for step, count in zip(self.steps, self.counts(), strict=True):
            for name, amount in step.use.together.items() if step.use else ():
                total[name] += count * amount
        return total

    def first_wave(self) -> list[tuple[Step, int]]:
        """Its steps, each with how many it stands for within the wave."""
        stop = next((number for number, step in enumerate(self.steps) if step.kind == END_OF_WAVE), len(self.steps))
        loops = Pipeline(steps=self.steps[:stop], repeats=[repeat for repeat in self.repeats if repeat.stop <= stop])
        return list(zip(loops.steps, loops.counts(), strict=True))

    def stores(self) -> int:
        """The steps in which a block of the first wave writes the result."""
        return sum(times for step, times in self.first_wave() if any(isinstance(one, Operand) for one in step.writes))

    def whole_length(self) -> int:
        """The steps of the whole pipeline."""
        return sum(self.counts())

    def require_room_for_the_whole(self) -> None:
        if self.whole_length() > MOST_STEPS:
            raise TooLong(f"this plan takes {self.whole_length():,} steps, too many to run or draw; try a smaller op")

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
