"""The one axis of a log's labels along which its runs lie."""

from collections.abc import Callable, Hashable, Sequence
from enum import IntEnum
from typing import NamedTuple

from kernelbook.errors import InputError
from kernelbook.logs.pasted import words
from kernelbook.logs.pasted.words import PLAINLY, polarity
from kernelbook.logs.rows import UNNAMED, Row, amend, grouped, labels_along, names_in, one_of_each
from kernelbook.logs.setting_names import KNOWN, SETTINGS
from kernelbook.text import quoted

_OF_RUNS = ("build", "version", "branch", "release", "side")  # headings that say so themselves
_OPTIONS = SETTINGS.keys() - {"model", "gpu_info", "cpu_info"}

# Why an axis may hold the runs, the surest last. A switch is one of llama.cpp's settings, and a hint a word like with.
Sign = IntEnum("Sign", "SWITCH LEFT HINT BUILDS ONE_SIDE SPEEDUPS BOTH_SIDES")


class Axis(NamedTuple):
    name: str
    sign: Sign
    runs: list[list[Row]]  # in the log's order


def flag(name: str, rows: Sequence[Row]) -> str:
    return f"--by {name!r:.60} ({quoted(labels_along(name, rows))})"


def decides(key: Callable[[Row], Hashable], name: str, rows: Sequence[Row]) -> bool:
    """Whether no two rows with one key differ along the axis."""
    return len({(key(row), row.along(name).lower()) for row in rows}) == len(set(map(key, rows)))


def measured(row: Row) -> Hashable:
    """Two replies are seldom of one length."""
    return row.kind if row.format == "timings" else row.test, row.unit


def varying(rows: Sequence[Row]) -> list[str]:
    """The axes along which a test recurs."""
    some = one_of_each(rows)
    names = [*names_in(some, "labels"), *names_in(some), "build", "table"]
    return [name for name in names if len(labels_along(name, some)) > 1 and not decides(measured, name, rows)]


def factor(rows: Sequence[Row]) -> None:
    """Where a label is of two axes, one part of it becomes an axis of its own."""
    some = one_of_each(rows)
    for field, name in [(kind, name) for kind in ("labels", "settings") for name in names_in(some, kind)]:
        while parts := words.factored(list(filter(None, labels_along(name, some))), is_a_setting=name in KNOWN):
            new_name = f"part {sum(other.startswith('part') for other in names_in(rows, 'labels')) + 1}"
            for label, (part, rest) in parts.items():
                own = [row for row in rows if row.along(name) == label]
                amend(own, "labels", {new_name: part})
                amend(own, field, {name: rest})


def vote(first: Sequence[Row], second: Sequence[Row], only_gains: bool = False) -> int | None:
    """Positive if the printed ratios are of `second` over `first`, negative if the reverse, and None if neither."""
    partners, votes = grouped(second, measured), []
    for test, rows in grouped(first, measured).items():
        for old, new in zip(rows, partners.get(test, ()), strict=False):
            speedup, slack = new.speedup(old.value, new.value), old.rounding + new.rounding
            if printed := [one for one in (*old.printed, *new.printed) if one.is_gain or not only_gains]:
                forwards, backwards = (any(one.fits(way, slack) for one in printed) for way in (speedup, 1 / speedup))
                votes.append(forwards - backwards if forwards or backwards else None)
    return sum(filter(None, votes)) if 2 * votes.count(None) < len(votes) else None


def _is_a_subject(name: str, rows: Sequence[Row]) -> bool:
    labels = list(filter(None, labels_along(name, rows)))
    if len(labels) < 2 or name == "section":
        return words.are_models_or_devices(labels)
    return words.are_subjects(name, labels) or (name not in _OF_RUNS and words.are_sizes(labels))


def _sign(name: str, runs: list[list[Row]], others: set[str]) -> Sign | None:
    rows, labels = [row for run in runs for row in run], [run[0].along(name) for run in runs]
    if decides(measured, name, rows) or words.are_models_or_devices(labels):
        return None
    contrast = max(map(polarity, labels)) - min(map(polarity, labels))
    if contrast > PLAINLY:
        return Sign.BOTH_SIDES
    if vote(runs[0], runs[1]) is not None and not _is_a_subject(name, rows):
        return Sign.SPEEDUPS
    if contrast == PLAINLY and any(polarity(label) and label.count(" ") < 4 for label in labels):
        return Sign.ONE_SIDE
    # An axis that goes with a subject is that subject. But whole runs may differ in a setting, or in one file's name.
    if name in ("build", "table"):
        is_one_file = rows[0].details and len(labels_along("size", rows)) == 1
        others = others - (_OPTIONS | {"model"} if is_one_file else _OPTIONS)
    subjects = [other for other in others if _is_a_subject(other, rows)]
    if decides(lambda row: (measured(row), *map(row.along, subjects)), name, rows):
        return None
    if name == "place":  # with no test named, two columns of one heading may as well be two tests
        return None if rows[0].test == UNNAMED else Sign.BUILDS
    if name in _OF_RUNS or words.are_builds(labels):
        return Sign.BUILDS
    if contrast == PLAINLY - 1:  # with beside without, or one everyday word
        return Sign.HINT
    if name in KNOWN:
        return Sign.SWITCH
    return Sign.LEFT if all(labels) else None


def runs_along(name: str, rows: Sequence[Row]) -> list[list[Row]]:
    """A missing label names a run only beside a single other, as in "t/s" and "t/s PR"."""
    runs = grouped(rows, lambda row: row.along(name).lower())
    return [run for label, run in runs.items() if label or (len(runs) == 2 and name in names_in(rows, "labels"))]


def candidates(rows: Sequence[Row]) -> list[Axis]:
    """The surest first. An axis lies within the tables that have the same labels along it, or across the others."""
    names, tables = varying(rows), grouped(rows, lambda row: (row.table, row.format)).values()
    within, across = list[Axis](), list[Axis]()
    for name in names:
        scopes: dict[frozenset[str], list[Row]] = {}
        for table in tables:
            labels = labels_along(name, table)
            scopes.setdefault(frozenset(labels if len(labels) > 1 else ()), []).extend(table)
        for is_within, scope in scopes.items():
            if sign := _sign(name, runs := runs_along(name, scope), {*names, "section"} - {"table"}):
                (within if is_within else across).append(Axis(name, sign, runs))
    return sorted(within + across, key=lambda axis: -axis.sign)


def _cross(first: str, second: str, rows: Sequence[Row]) -> bool:
    both = {(row.along(first), row.along(second)) for row in rows}
    return len(both) > max(len(labels_along(name, rows)) for name in (first, second))


def axis_of_each(rows: Sequence[Row]) -> dict[int, Axis]:
    """By the row's id. Two axes that are equally sure, and that cross, are refused."""
    chosen: dict[int, Axis] = {}
    axes = candidates(rows)
    for axis in (axis for axis in axes if axis.sign >= min(axes[0].sign, Sign.ONE_SIDE)):
        own = [row for run in axis.runs for row in run]
        rivals = {chosen[id(row)].name for row in own if id(row) in chosen and chosen[id(row)].sign == axis.sign}
        for rival in sorted(rivals):
            if _cross(rival, axis.name, both := [row for row in own if chosen.get(id(row), axis).name == rival]):
                raise InputError(f"two axes could hold the runs: give {flag(rival, both)} or {flag(axis.name, both)}")
        if len(labels_along(axis.name, free := [row for row in own if id(row) not in chosen])) > 1:
            chosen |= dict.fromkeys(map(id, free), axis)
    return chosen


def name_sides(rows: Sequence[Row]) -> None:
    """Set each row's `axis`. With no sure one, a word for a side still says which run a row is of."""
    for scope in [*grouped(rows, lambda row: row.table).values(), rows]:
        factor(scope)
    try:
        chosen = axis_of_each(rows)
    except InputError:
        return
    for row in rows:
        row.axis = next((name for name, label in reversed([*row.labels.items()]) if polarity(label)), None)
        if (axis := chosen.get(id(row))) and axis.sign > Sign.SWITCH and axis.name != "table":
            # Headings with no word for a side stay the title, by which a run is picked.
            row.axis = row.axis if axis.name.startswith("heading") and axis.sign < Sign.ONE_SIDE else axis.name
