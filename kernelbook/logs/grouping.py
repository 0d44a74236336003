"""Which rows of one test are repeats of each other. In doubt, they are kept apart."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import NamedTuple

from kernelbook.logs.rows import Row

_APART = 0.25  # runs that differ by more than this, and by many spreads, are of different things
_NOTEWORTHY = 0.03
_NOTEWORTHY_WITHOUT_A_SPREAD = 0.1
_MANY_SPREADS = 6


class Part(NamedTuple):
    """Rows of each side that belong together. One side may have none."""

    name: str | None  # None if it is the whole of its test
    before: list[Row]
    after: list[Row]


def differ(rows: Sequence[Row], share: float) -> bool:
    """By more than `share`, and by far more than their spreads. The calls of a profile may differ as they like."""
    if len(rows) < 2 or rows[0].format == "profile":
        return False
    least = min(rows, key=lambda row: row.value)
    most = max(rows, key=lambda row: row.value)
    spread = max(least.stddev or 0, most.stddev or 0)
    return most.value - least.value > max(share * least.value, _MANY_SPREADS * spread)


def disagree(rows: Sequence[Row]) -> bool:
    """So much that their mean must not be taken in silence."""
    return differ(rows, _NOTEWORTHY if rows and rows[0].stddev else _NOTEWORTHY_WITHOUT_A_SPREAD)


def _place(row: Row) -> str:
    """A program's output may come between the calls of a profile, so only a label parts those."""
    return (row.title or "") if row.format == "profile" else row.section


def _by_what_stands_between(rows: list[Row]) -> list[list[Row]]:
    parts: dict[tuple[str, str | None], list[Row]] = {}
    for row in rows:
        parts.setdefault((_place(row), row.build), []).append(row)
    return list(parts.values())


def _matched(before: list[list[Row]], after: list[list[Row]]) -> list[tuple[list[Row], list[Row]]]:
    """Parts under the same words go together. The rest go by their order."""
    waiting: dict[str, list[list[Row]]] = {}
    for part in after:
        waiting.setdefault(_place(part[0]), []).append(part)
    matched, unmatched = [], []
    for part in before:
        if partners := waiting.get(_place(part[0])):
            matched.append((part, partners.pop(0)))
        else:
            unmatched.append(part)
    left = sorted((part for parts in waiting.values() for part in parts), key=lambda part: part[0].line)
    return matched + [(old or [], new or []) for old, new in zip_longest(unmatched, left)]


def _one_by_one(before: list[Row], after: list[Row]) -> list[tuple[list[Row], list[Row]]]:
    return [([old] if old else [], [new] if new else []) for old, new in zip_longest(before, after)]


def parts_of(before: list[Row], after: list[Row]) -> list[Part]:
    """Of the rows that have one test and the same settings."""
    if len(before) < 2 and len(after) < 2:
        return [Part(None, before, after)]
    found = []
    for old, new in _matched(_by_what_stands_between(before), _by_what_stands_between(after)):
        found += _one_by_one(old, new) if differ(old, _APART) or differ(new, _APART) else [(old, new)]
    if len(found) == 1:
        return [Part(None, before, after)]
    return [Part(" and ".join(str(rows[0].line) for rows in sides if rows), *sides) for sides in found]
