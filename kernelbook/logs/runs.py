"""The two runs that are compared, from two logs or from one, and which of them is the baseline."""

from collections.abc import Sequence
from dataclasses import replace

from kernelbook.errors import InputError, choose
from kernelbook.logs.pairing import Side
from kernelbook.logs.pasted import axes
from kernelbook.logs.pasted.words import are_builds, polarity, turn
from kernelbook.logs.rows import UNNAMED, Log, Row, grouped
from kernelbook.text import quoted


def _sides(name: str, rows: Sequence[Row]) -> dict[str, list[Row]]:
    if name == "test":  # it then is a label like any other
        rows = [replace(row, test=UNNAMED, labels={**row.labels, name: f"{row.test}{row.along(name)}"}) for row in rows]
    runs = axes.runs_along(name, rows if name == "side" else [replace(row, axis=name) for row in rows])
    return {run[0].along("side"): run for run in runs}


def whole(log: Log, default: str, by: str | None) -> Side:
    """A log that is all of one run. Labels that only might have been runs then name its pairs."""
    sides, builds = ([run[0].along(name) for run in axes.runs_along(name, log)] for name in ("side", "build"))
    for labels in (builds, sides if any(map(polarity, sides)) else []):
        if len(labels) > 1:
            raise InputError(f"{log.name} holds more than one run ({quoted(labels)}): compare it alone")
    rows = [replace(row, axis=by) for row in log] if by != "side" and (by or len(sides) > 1) else log
    return Side(log[0].build or (sides[0] if len(sides) == 1 else default), rows)


def _case(row: Row) -> object:
    return axes.measured(row), row.section, row.title, *{**row.settings, str(row.axis): ""}.items()


def _by_the_rule(log: Log) -> dict[str, list[Row]]:
    """Such as master and before are one run, if nothing was measured under both."""
    chosen = axes.axis_of_each(log)
    rows = [replace(row, axis=chosen[id(row)].name) for row in log if id(row) in chosen]
    by_words = grouped(rows, lambda row: max(-1, min(polarity(row.along("side")), 1)))
    if by_words.keys() == {-1, 1} and all(axes.decides(_case, "side", run) for run in by_words.values()):
        return {run[0].along("side"): run for run in by_words.values()}
    return _sides("side", rows)


def _in_order(first: Side, second: Side) -> tuple[Side, Side]:
    """The first is the baseline, unless words, the printed ratios or their turns say otherwise."""
    shared = set(first.label.split()) & set(second.label.split())  # as in "PR (before)" and "PR (after)"
    own_words = ([word for word in side.label.split() if word not in shared] for side in (first, second))
    old, new = (polarity(" ".join(words)) for words in own_words)
    new = max(new, 0) if are_builds([first.label]) and not old else new  # master may be later than a build before it
    only_gains = bool(old or new) or first.rows[0].is_a_time
    by_ratios = None if old * new < 0 else axes.vote(first.rows, second.rows, only_gains)
    by_turns = -1 if turn(first.label) > turn(second.label) > () else 0
    return (second, first) if (by_ratios or new - old or by_turns) < 0 else (first, second)


def split(log: Log, by: str | None, wanted: Sequence[str] | None) -> tuple[Side, Side]:
    """The two runs in one log. `wanted` may name two labels of any axis, and a build by its commit."""
    if wanted and not by:
        by = next((name for name in ("side", *axes.varying(log)) if {*map(str, wanted)} <= {*_sides(name, log)}), None)
    sides = _sides(by, log) if by else _by_the_rule(log)
    if wanted:
        labels = {label.partition(" (")[0]: label for label in sides} | {label: label for label in sides}
        first, second = (labels[choose("side", label, labels)] for label in wanted)
        return Side(first, sides[first]), Side(second, sides[second])
    if len(sides) > 2:
        raise InputError(f"{log.name} has {len(sides)} runs ({quoted(sides)}): pick two with --sides OLD NEW")
    if len(sides) < 2:
        flags = " or ".join(axes.flag(name, log) for name in axes.varying(log)[:3] if name != "table")
        hint = flags and f". To compare what else differs, give {flags}"
        raise InputError(f"{log.name} holds one run: give a second log, or label its parts Before and After{hint}")
    return _in_order(*map(Side._make, sides.items()))
