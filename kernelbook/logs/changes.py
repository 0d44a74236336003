"""One test's change between two runs, and where a sweep over tokens turns from a loss to a gain.

Whether two sets of timings differ is Welch's test on the logarithm of their ratio, with Holm's correction.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from math import isnan, log, nan
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from scipy.special import ndtri, stdtr, stdtrit

from kernelbook.logs.pairing import Pair
from kernelbook.logs.rows import Call, Row

LEVEL = 0.05
POWER = 0.8
MOST_REPETITIONS = 10_000


class Mean(NamedTuple):
    value: float
    variance: float  # of the mean, relative to its square; NaN if unknown
    freedom: float
    samples: float  # the repetitions or runs behind it
    basis: str


def _rounding(row: Row) -> float:
    """The variance that printing has added: a profile has whole microseconds, and a table two decimals."""
    return (1 if row.format == "profile" else 1e-4 if round(row.value, 2) == row.value else 0) / 12


def mean_of(rows: Sequence[Row], repetitions: int, noise: float | None) -> Mean:
    """Several rows are several runs, whose scatter is better evidence than the spread within any of them."""
    if len(rows) > 1 and rows[0].format != "profile":  # a quoted reply repeats a table, and is no new run
        rows = list({(row.value, row.stddev): row for row in rows}.values())
    if len(rows) > 1:
        return _of_runs(rows, repetitions)
    (row,), value = rows, rows[0].value
    if row.stddev and (count := row.repetitions or repetitions) > 1:
        variance = (row.stddev**2 / count + _rounding(row)) / value**2
        return Mean(value, variance, count - 1, count, "given" if row.repetitions else "assumed")
    return Mean(value, noise**2, 1e9, 1, "noise") if noise else Mean(value, nan, nan, 1, "none")


def _of_runs(rows: Sequence[Row], repetitions: int) -> Mean:
    count = len(rows)
    value = fmean([row.value for row in rows], weights=[row.calls for row in rows])
    variance, freedom = sum((row.value - value) ** 2 for row in rows) / (count - 1) / count, count - 1
    within = sum((row.stddev or nan) ** 2 / (row.repetitions or repetitions) for row in rows) / count**2
    if within > variance:  # the runs agree better than they could, by luck
        variance, freedom = within, max(sum((row.repetitions or repetitions) - 1 for row in rows), freedom)
    return Mean(value, (variance + _rounding(rows[0])) / value**2, freedom, count, "runs")


class Judgement(NamedTuple):
    low: float | None = None
    high: float | None = None
    verdict: str = "unknown"
    repetitions_needed: int | None = None  # of each side, that would probably show a difference of this size


def _judgement(ratio: float, margin: float, is_real: bool, needed: float) -> Judgement:
    if isnan(margin):
        return Judgement()
    low, high = ratio / margin, ratio * margin
    if is_real:
        return Judgement(low, high, "faster" if ratio > 1 else "slower")
    return Judgement(low, high, "within noise", int(needed) if needed <= MOST_REPETITIONS else None)


def judge(ratios: Sequence[float], before: Sequence[Mean], after: Sequence[Mean]) -> list[Judgement]:
    """A verdict allows for the number of rows. Those without a spread get none, and do not count."""
    variance, freedom, count = np.array([[mean[1:4] for mean in side] for side in (before, after)]).transpose(2, 0, 1)
    effect, error = np.abs(np.log(ratios)), np.sqrt(variance.sum(axis=0))
    with np.errstate(divide="ignore", invalid="ignore"):
        welch = error**4 / (variance**2 / freedom).sum(axis=0)
        margin = np.exp(np.minimum(stdtrit(welch, 1 - LEVEL / 2) * error, 50))
        chance = 2 * stdtr(welch, -effect / error)
        tested = int(np.isfinite(chance).sum())
        order, real = np.argsort(chance)[:tested], np.zeros(len(ratios), bool)
        real[order] = np.logical_and.accumulate(chance[order] <= LEVEL / np.arange(tested, 0, -1))
        threshold = ndtri(1 - LEVEL / 2 / max(tested - real.sum(), 1))
        # The last term is Guenther's allowance for having to estimate the spread.
        needed = np.ceil(
            (threshold + ndtri(POWER)) ** 2 * (variance * count).sum(axis=0) / effect**2 + threshold**2 / 4
        )
    needed = np.maximum(needed, count.min(axis=0) + 1)
    return list(map(_judgement, ratios, margin.tolist(), real.tolist(), needed.tolist()))


TIE = 0.02  # without a spread, a smaller change does not place a threshold


@dataclass(slots=True)
class Change:
    """`before` and `after` are in `unit`. `low` and `high` bound the speedup's 95% confidence interval."""

    test: str
    settings: dict[str, Any]
    before: float
    after: float
    unit: str
    speedup: float
    low: float | None
    high: float | None
    verdict: str
    repetitions_needed: int | None
    pair: Pair = field(repr=False)
    roofline: dict[str, Any] | None = None
    model_speedup: float | None = None

    @property
    def label(self) -> str:
        return ", ".join(filter(None, [self.test, *_named(self.settings)])) or "the test"

    @property
    def tokens(self) -> int | None:
        """In one call of the kernel, which for a model is a micro-batch."""
        test, row = self.pair.test, self.pair.after[0]
        if isinstance(test, Call):
            return test.n or int((re.findall(r"\bnb=(\d{1,9})", test.params) or [0])[0]) or None
        limits = [
            limit for name in ("n_ubatch", "n_batch") if isinstance(limit := row.attribute(name), int) and limit > 0
        ]
        return min([test.n_prompt, *limits]) if test.kind == "pp" and test.n_prompt else None

    def is_slower_by(self, percent: float) -> bool:
        """By more than that, in its own unit: as a longer time, or as a lower rate."""
        loss = 1 / self.speedup - 1 if self.pair.row.is_a_time else 1 - self.speedup
        return round(100 * loss, 9) > percent

    def as_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__slots__ if name != "pair"}


def _named(settings: dict[str, Any]) -> list[str]:
    return [str(v) if name in ("model", "title") else f"{name}={v}" for name, v in settings.items() if v is not None]


class Crossover(NamedTuple):
    """The run `faster_above` wins from `above` tokens on, and the other up to `below`."""

    sweep: str
    below: int
    above: int
    threshold: int  # interpolated between those
    faster_above: str

    def __str__(self) -> str:
        other = "before" if self.faster_above == "after" else "after"
        text = f"In {self.sweep}, the run {other} the change is faster up to {self.below:,} token(s), "
        text += f"and the run {self.faster_above} it from {self.above:,}."
        guess = "" if self.above == self.below + 1 else ", by interpolation"
        return f"{text} Suggested dispatch threshold: switch at {self.threshold:,} tokens{guess}."


def sweeps(changes: Sequence[Change]) -> dict[str, dict[int, list[Change]]]:
    """The changes that differ only in their tokens."""
    found: dict[str, dict[int, list[Change]]] = {}
    for change in changes:
        if tokens := change.tokens:
            test = change.pair.test
            name = re.sub(r",nb?=\d+", "", change.test) if isinstance(test, Call) else str(test._replace(n_prompt=None))
            rest = {key: value for key, value in change.settings.items() if key not in ("n_ubatch", "n_batch")}
            found.setdefault(", ".join([name, *_named(rest)]), {}).setdefault(tokens, []).append(change)
    return {name: dict(sorted(points.items())) for name, points in found.items() if len(points) > 1}


def _is_clear(change: Change) -> bool:
    return abs(change.speedup - 1) > TIE if change.verdict == "unknown" else change.verdict != "within noise"


def crossovers(changes: Sequence[Change]) -> list[Crossover]:
    """For each sweep, the one switch that wins the most, if it wins more than either run alone."""
    found = []
    if len({change.speedup > 1 for change in changes if _is_clear(change)}) < 2:
        return []
    for name, points in sweeps(changes).items():
        gains = {n: fmean(log(c.speedup) for c in own) for n, own in points.items() if any(map(_is_clear, own))}
        tokens, total = list(gains), sum(gains.values())
        best, first, place = abs(total), 0.0, None
        for n, gain in enumerate(list(gains.values())[:-1]):
            first += gain
            if abs(total - 2 * first) > best + 1e-12:
                best, place = abs(total - 2 * first), n
        if place is not None:
            below, above = tokens[place : place + 2]
            share = gains[below] / (gains[below] - gains[above])
            threshold = min(int(below * (above / below) ** share) + 1, above)
            found.append(Crossover(name, below, above, threshold, "after" if gains[above] > 0 else "before"))
    return found
