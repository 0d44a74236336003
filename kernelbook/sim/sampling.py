"""What timing leaves out of a long pipeline. It goes by the steps that it has seen, and takes nobody's word."""

from collections.abc import Hashable, Iterator, Sequence
from itertools import groupby
from math import gcd, lcm
from typing import Any

import numpy as np

from kernelbook.device.device import Device
from kernelbook.sim.operands import Operand
from kernelbook.sim.steps import TOO_MANY_STEPS, Pipeline, Repeat, Step, TooLong

FEW_STEPS = 10_000  # a plan of up to so many keeps all its waves
LONG_WAVE = 20_000  # steps; a shorter wave keeps all its rounds
MOST_IN_A_WAVE = 100_000  # steps; some seconds' worth
_LONG_SAMPLE = 40_000  # steps
_MOST_SAMPLED = 120_000  # steps; about half a minute's worth
_ALWAYS_SAMPLED = 4  # waves. They include the last two, since the last is like no other
_LEAST_SAMPLED = 6  # waves
_DOUBT = 0.002  # of the time: the standard error at which enough waves have been seen
_MOST_DOUBT = 0.01  # the same, in a long sample
_ENOUGH_ROUNDS = 64  # or steps, to have seen what a loop does now and then
_ENOUGH_STEPS = 1_000
_SIMPLE_ROUND = 32  # steps: one of more has a loop within it
_FIRST_ROUNDS = 2
_GOLDEN = (5**0.5 - 1) / 2


class Unsteady(Exception):
    """A loop that looked steady was not so any more after the rounds that were skipped."""


class Sampler:
    """If it `is_hasty`, it skips as soon as a loop has repeated, however short the wave is, and lets the first
    wave stand for all.
    """

    def __init__(
        self,
        pipeline: Pipeline,
        operands: Sequence[Operand],
        device: Device,
        skips_rounds: bool,
        is_hasty: bool = False,
    ) -> None:
        self.pipeline = pipeline
        self.steering = [operand.tensor.steering for operand in operands if operand.tensor.steering]
        self.device = device
        self.skips_rounds = skips_rounds
        self._wave_start = 0
        self._is_hasty = is_hasty
        self._is_long = is_hasty
        self._must_skip = False

    def waves(self, count: int) -> Iterator[int]:
        """All of them, or enough to know their mean time. One that is left out counts as the nearest that is not.

        Waves do not overlap, so their order does not matter.
        """
        steps = self.pipeline.steps
        spans: dict[int, range] = {}
        seconds = []
        for wave in _spread_out(count):
            self._wave_start = len(steps)
            self.pipeline.most_steps = len(steps) + MOST_IN_A_WAVE
            yield wave
            spans[wave] = range(self._wave_start, len(steps))
            if len(spans) == 2 - self._is_hasty < count and self._are_the_same_block(spans[0], spans[wave]):
                self.pipeline.repeats.append(Repeat(spans[0].start, spans[0].stop, count - len(spans), rounds=0))
                return
            if wave < count - 1:  # the last may be short
                seconds.append(self._busy_seconds())
            if self._has_seen_enough(seconds, len(spans), count):
                break
        kept = sorted(spans)
        stops = [(wave + following) // 2 + 1 for wave, following in zip(kept, [*kept[1:], count - 1], strict=True)]
        for wave, stands_for in zip(kept, np.diff([0, *stops]).tolist(), strict=True):
            if stands_for > 1:
                self.pipeline.repeats.append(Repeat(spans[wave].start, spans[wave].stop, stands_for - 1, rounds=0))

    def _are_the_same_block(self, first: range, last: range) -> bool:
        """Steps on pipes are one block's, so those of a short wave can be compared with a full one's.

        If the two ends of the grid are alike and nothing picks among the blocks, so is all between them.
        """
        steps = self.pipeline.steps
        if not any(step.use for step in steps) or len(first) != len(last):
            return False
        windows = (access for step in steps for access in step.reads + step.writes if isinstance(access, Operand))
        if any(steering.was_asked for steering in self.steering) or any(window.is_picked for window in windows):
            return False
        counts = self.pipeline.counts()
        at_the_start, at_the_end = ([(_own_cost(steps[n]), counts[n]) for n in span] for span in (first, last))
        return at_the_start == at_the_end

    def _has_seen_enough(self, seconds: list[float], seen: int, count: int) -> bool:
        """A long sample may leave more doubt. If even that would take too many steps, the plan is refused."""
        steps = len(self.pipeline.steps)
        is_long = steps > _LONG_SAMPLE
        if seen < (_ALWAYS_SAMPLED if is_long else _LEAST_SAMPLED) or steps * count / seen <= FEW_STEPS:
            return False
        spread = np.std(seconds) / np.mean(seconds) if any(seconds) else 0
        doubt = _MOST_DOUBT if is_long else _DOUBT
        needed = count * spread**2 / (count * doubt**2 + spread**2)  # waves, drawn without replacement
        if seen >= needed:
            return True
        if is_long and needed * steps / seen > _MOST_SAMPLED:
            raise TooLong("this plan's waves differ, and are too many to time: try larger tiles, or fewer tokens")
        return False

    def _busy_seconds(self) -> float:
        """Of the latest wave, as if nothing overlapped. An amount that is not yet a parameter's counts as DRAM's."""
        costs = dict(zip(self.device.timed, self.device.costs().tolist(), strict=True))
        dram = costs["dram_bandwidth"]
        total = 0.0
        counts = self.pipeline.counts()[self._wave_start :]
        for step, count in zip(self.pipeline.steps[self._wave_start :], counts, strict=True):
            amounts = (*step.work.items(), *step.traffic.items(), *(step.use.together.items() if step.use else ()))
            total += count * sum(amount * costs.get(name, dram) for name, amount in amounts)
        return total

    def rounds(self, kinds: Sequence[Hashable], looks_back: int) -> Iterator[int]:
        start = 0
        for _, run in groupby(kinds):
            stop = start + sum(1 for _ in run)
            yield from self._like_rounds(range(start, stop), looks_back)
            start = stop

    def _like_rounds(self, numbers: range, looks_back: int) -> Iterator[int]:
        """If the wave would be too long, skip from the steady state to the last two laps."""
        steps = self.pipeline.steps
        firsts = [len(steps)]  # of each round, and of the next
        for number in numbers:
            yield number
            firsts.append(len(steps))
            rest = range(number + 1, numbers.stop)
            has_shown_its_waits = len(firsts) > 2 * looks_back
            lap = self._lap(firsts) if has_shown_its_waits and self._may_skip(firsts, len(rest)) else 0
            left_out = len(rest) // lap - 2 if lap else 0
            if left_out > 0:
                break
        else:
            return
        steady = Repeat(firsts[-1 - lap], len(steps), left_out, rounds=1)
        self.pipeline.repeats.append(steady)
        self.pipeline.first_skip = self.pipeline.first_skip or steady.stop
        rest = rest[left_out * lap :]
        yield from rest[:lap]
        length = steady.stop - steady.first
        if len(steps) != steady.stop + length or self._moving_waits(steady.stop, length) is None:
            raise TooLong(TOO_MANY_STEPS) if self._must_skip else Unsteady
        yield from rest[lap:]

    def _may_skip(self, firsts: list[int], rounds_left: int) -> bool:
        """It looks after 4, 8, 16... rounds. Once a wave is too long, every loop is cut short alike."""
        done = len(firsts) - 1
        taken = firsts[-1] - firsts[0]
        has_seen_enough = self._is_hasty or done >= _ENOUGH_ROUNDS or taken >= _ENOUGH_STEPS
        is_time_to_look = done.bit_count() == 1 or (self._is_hasty and done % 4 == 0 and done < _ENOUGH_ROUNDS)
        if not (self.skips_rounds and done >= 4 and is_time_to_look and has_seen_enough):
            return False
        counts = self.pipeline.counts()
        wave_steps = sum(counts[self._wave_start :]) + rounds_left * sum(counts[firsts[0] :]) / done
        known = self._is_long, self._must_skip
        self._is_long |= wave_steps > LONG_WAVE
        self._must_skip |= wave_steps > MOST_IN_A_WAVE
        is_news = known != (self._is_long, self._must_skip)  # then the loops within this one are about to change
        return self._is_long and not is_news and self._is_foreseeable(firsts)

    def _is_foreseeable(self, firsts: list[int]) -> bool:
        """Rounds that `where` leaves idle say nothing of later ones, nor do those that the ids or the mask may pick."""
        steps = self.pipeline.steps[firsts[len(firsts) // 2] :]
        windows = (access for step in steps for access in step.reads + step.writes if isinstance(access, Operand))
        picked = [window for window in windows if window.is_picked]
        if any(steering.was_asked for steering in self.steering):
            return not picked and firsts[-1] - firsts[-2] <= _SIMPLE_ROUND
        return all(np.all(window.active) for window in picked)

    def _lap(self, firsts: list[int]) -> int:
        """The rounds after which both the steps and their schedule repeat, or 0 if the later half shows none."""
        half = len(firsts) // 2
        for period in range(1, min(half, _ENOUGH_ROUNDS) // 2 + 1):
            length = firsts[-1] - firsts[-1 - period]
            is_possible = 0 < length == firsts[half + period] - firsts[half]
            waits = self._moving_waits(firsts[half + period], length) if is_possible else None
            if waits is not None:
                # The critical path comes round in as many rounds as its waits reach back, singly or together.
                rounds = np.searchsorted(firsts, np.array(waits), side="right").tolist()
                reaches = {later - earlier for earlier, later in rounds} - {0, 1}
                lap = lcm(period, *reaches, sum(reaches) or 1)
                return lap if 2 * lap <= half else 0
        return 0

    def _moving_waits(self, first: int, length: int) -> list[tuple[int, int]] | None:
        """The waits that move on with the loop, if each step from `first` on is like the one `length` before it.

        Ragged edges change a step's traffic. That is let pass only where there are too many steps to keep them all.
        """
        steps = self.pipeline.steps
        waits = []
        for number in range(first, len(steps)):
            step, twin = steps[number], steps[number - length]
            moving = {earlier for earlier in step.after if earlier - length in twin.after}
            waits_alike = len(step.after) == len(twin.after) and {*step.after} - moving <= {*twin.after}
            moves_alike = self._must_skip or self._is_hasty or (step.traffic, step.use) == (twin.traffic, twin.use)
            costs_alike = step.work == twin.work and moves_alike
            if not (step.engine == twin.engine and waits_alike and costs_alike):
                return None
            waits += [(earlier, number) for earlier in moving]
        counts = self.pipeline.counts()[first:]  # of the loops within it
        return waits if counts[length:] == counts[: len(counts) - length] else None


def _own_cost(step: Step) -> tuple[Any, ...]:
    return step.engine, step.work, step.traffic, step.use and step.use.alone


def _spread_out(count: int) -> Iterator[int]:
    """Every wave once: those at the ends, and then each far from those before it, in step with no grid."""
    stride = max(round(count * _GOLDEN), 1)
    while gcd(stride, count) > 1:
        stride += 1
    first = dict.fromkeys([0, count - 1, stride % count, max(count - 2, 0)])  # the last may be short
    yield from first
    yield from (wave for number in range(count) if (wave := number * stride % count) not in first)


def ends_of_loop(pipeline: Pipeline, kinds: Sequence[Hashable], looks_back: int) -> Iterator[int]:
    """Enough rounds to see what a loop writes to the result: all, unless its first rounds write none of it."""
    first, count = len(pipeline.steps), len(kinds)
    yield from range(min(count, _FIRST_ROUNDS))
    writes = any(isinstance(access, Operand) for step in pipeline.steps[first:] for access in step.writes)
    yield from range(_FIRST_ROUNDS if writes else max(_FIRST_ROUNDS, count - _FIRST_ROUNDS), count)
