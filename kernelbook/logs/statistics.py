"""Whether two sets of timings differ: Welch's test on the logarithm of their ratio, with Holm's correction."""

from collections.abc import Sequence
from math import isnan, nan
from statistics import fmean
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri, stdtr, stdtrit

from kernelbook.logs.rows import Row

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
