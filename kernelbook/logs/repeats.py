"""How far the measurements of one test are from agreeing."""

from collections.abc import Sequence
from math import log, sqrt
from statistics import fmean, median, stdev

from kernelbook.logs.rows import Row

_LISTED = 6  # rows that a message names


def scatter(rows: Sequence[Row]) -> float:
    """The standard deviation of a run's logarithm: between these runs, or within one if that is more."""
    within = max((row.stddev or 0) / row.value for row in rows)
    if len(rows) == 1:
        return within
    values = [row.value for row in rows]
    if all(row.format == "profile" for row in rows):  # they are calls, and a run's time is their mean
        return stdev(values) / fmean(values) / sqrt(len(values))
    return max(within, stdev(map(log, values)))


def _described(row: Row) -> str:
    spread = f" ± {row.stddev:.4g}" if row.stddev else ""
    return f"{row.value:.6g}{spread} {row.unit} in line {row.line}"


def disagreement(test: str, rows: Sequence[Row]) -> str:
    """A clause with the rows' values and lines. Of many rows, it has the most typical and the oddest."""
    if len(rows) == 1:
        return f"the repetitions of {test} disagree: {_described(rows[0])}"
    usual = median(row.value for row in rows)
    oddest_first = sorted(rows, key=lambda row: -abs(log(row.value / usual)) - (row.stddev or 0) / row.value)
    shown = rows if len(rows) <= _LISTED else [*oddest_first[: _LISTED - 1], oddest_first[-1]]
    listed = ", ".join(_described(row) for row in sorted(shown, key=lambda row: row.line))
    if len(shown) < len(rows):
        listed += f", and {len(rows) - len(shown):,} more"
    return f"the runs of {test} disagree: {listed}"


def how_to_pick(rows: Sequence[Row]) -> str:
    """A sentence on keeping only some of them."""
    if len(rows) == 1:
        return "Measure it again on a quiet machine, or delete its line."
    if len({row.table for row in rows}) > 1:
        return f"Delete the lines that are wrong, or pick one table, as with --where table={rows[0].table}."
    return "Delete the lines that are wrong, or measure again on a quiet machine."
