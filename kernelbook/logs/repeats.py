"""Which rows of one test are repeats of each other, and how far those are from agreeing. In doubt, rows stay apart."""

from collections.abc import Iterator, Sequence
from itertools import zip_longest
from math import log, sqrt
from operator import attrgetter
from statistics import fmean, median, stdev

from kernelbook.logs.rows import Row, grouped
from kernelbook.text import listed

_APART = 0.25  # runs that differ by more than this, and by many spreads, are of different things
_NOTEWORTHY = 0.03
_NOTEWORTHY_WITHOUT_A_SPREAD = 0.1
_MANY_SPREADS = 6
_LISTED = 6  # rows that a message names

Parts = list[tuple[list[Row], list[Row]]]  # the rows of each side that belong together. One side may have none


def _differ(rows: Sequence[Row], share: float) -> bool:
    """By more than `share`, and by far more than their spreads. The calls of a profile may differ as they like."""
    if len(rows) < 2 or rows[0].format == "profile":
        return False
    least = min(rows, key=lambda row: row.value)
    most = max(rows, key=lambda row: row.value)
    spread = max(least.stddev or 0, most.stddev or 0)
    return most.value - least.value > max(share * least.value, _MANY_SPREADS * spread)


def disagree(rows: Sequence[Row]) -> bool:
    """So much that their mean must not be taken in silence."""
    return _differ(rows, _NOTEWORTHY if rows and rows[0].stddev else _NOTEWORTHY_WITHOUT_A_SPREAD)


def _place(row: Row) -> str:
    """A program's output may come between the calls of a profile, so only a label parts those."""
    return (row.title or "") if row.format == "profile" else row.section


def _matched(before: list[Row], after: list[Row]) -> Iterator[tuple[list[Row], list[Row]]]:
    """Rows under the same words go together. The rest go by their order, and so do those of other builds or labels."""
    old, new = grouped(before, _place), grouped(after, _place)
    alike = [(old.pop(place), new.pop(place)) for place in list(old) if place in new]
    for both in [*alike, *zip_longest(old.values(), new.values(), fillvalue=list[Row]())]:
        yield from zip_longest(*(grouped(rows, attrgetter("build", "title")).values() for rows in both), fillvalue=[])


def parts_of(before: list[Row], after: list[Row]) -> Parts:
    """Of the rows that have one test and the same settings."""
    if len(before) < 2 and len(after) < 2:
        return [(before, after)]
    parts: Parts = []
    for old, new in _matched(before, after):
        if _differ(old, _APART) or _differ(new, _APART):
            parts += [(old[n : n + 1], new[n : n + 1]) for n in range(max(len(old), len(new)))]
        else:
            parts.append((old, new))
    return parts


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
    *oddest, most_typical = oddest_first
    typical_and_odd = rows if len(rows) <= _LISTED else [*oddest[: _LISTED - 1], most_typical]
    shown = sorted(typical_and_odd, key=lambda row: row.line)
    described = map(_described, [*shown, *oddest[_LISTED - 1 :]])
    return f"the runs of {test} disagree: {listed(described, _LISTED, before_the_rest=', and ')}"


def how_to_pick(rows: Sequence[Row]) -> str:
    """A sentence on keeping only some of them."""
    if len(rows) == 1:
        return "Measure it again on a quiet machine, or delete its line."
    if len({row.table for row in rows}) > 1:
        return f"Delete the lines that are wrong, or pick one table, as with --where table={rows[0].table}."
    return "Delete the lines that are wrong, or measure again on a quiet machine."
