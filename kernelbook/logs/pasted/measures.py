"""Which of a header's columns hold measurements, and of what. Each guess is one function."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from kernelbook.logs import values
from kernelbook.logs.pasted.sides import polarity
from kernelbook.logs.rows import Test

ARROW = re.compile(r"→|⇒|⟶|➡\ufe0f?|[-=]>")
_DERIVED = re.compile(
    r"speed.?up|(?<![a-z])(?:ratio|(?<!this )(?<!my )change|diff(?!u)|delta|gain|improve|uplift)|%|Δ", re.IGNORECASE
)
_ONLY_DERIVED = re.compile(r"speed.?up|ratio|change|diff(erence)?|delta|gain|improvement|uplift", re.IGNORECASE)
_UNITS = r"t/s|tok/s|tokens/s(?:ec)?|tps|[kMGT]?FLOPS|(?:bandwidth \()?GB/s|[uµμm]s(?:/run)?"
_UNIT = re.compile(rf"\(?(?<![\w/])({_UNITS})(?![\w/])\)?", re.IGNORECASE)
_UNIT_AND_BRANCH = re.compile(r"(t/s|[kMGT]?FLOPS|Bandwidth \(GB/s\)) (\w\S*)")
_TEST = re.compile(rf"\b(?={values.TEST_START}){values.TEST}", re.IGNORECASE)
_SPREAD = re.compile(r"\b(std|st\.? ?dev|stddev|std\.? dev|sd|stderr|deviation)\b|\u03c3|^(±|\+/-)", re.IGNORECASE)
_MEAN = re.compile(r"\b(avg|average|mean)\b\.?", re.IGNORECASE)
_EXTREME = re.compile(r"\b(min|max|median|best|worst)\b", re.IGNORECASE)
_ORDINALS = ("first", "second", "third", "fourth")


class Measure(NamedTuple):
    column: int
    unit: str
    side: str | None = None
    test: Test | None = None
    spread_column: int | None = None
    arrow_sides: tuple[str, str] = ("before", "after")  # of a cell such as 50.1 → 55.2


def is_derived(heading: str) -> bool:
    """Such as a speedup, which is computed from the other columns."""
    return bool(_DERIVED.search(heading))


def is_statistic(heading: str) -> bool:
    """Such as a spread, which says more of the mean beside it."""
    return bool(_SPREAD.search(heading))


def the_test_in(text: str) -> Test | None:
    """If it names just one."""
    tests = {values.named_test(found[0].strip()) for found in _TEST.finditer(text)}
    return tests.pop() if len(tests) == 1 else None


def _by_the_compare_script(column: int, heading: str) -> Measure | None:
    """compare-llama-bench.py heads a column with its unit and then its branch, whatever that is called."""
    found = _UNIT_AND_BRANCH.fullmatch(heading)
    if not found or _ONLY_DERIVED.fullmatch(found[2]) or values.named_test(found[2]):
        return None
    could_be_misread = is_derived(found[2]) or re.search(r"[-/_]", found[2])
    return Measure(column, found[1].lower(), found[2]) if could_be_misread else None


def _by_its_arrow(column: int, heading: str) -> Measure | None:
    """Such as "pp old → new (Δ)". The words on either side of the arrow name the runs."""
    halves = ARROW.split(re.sub(r"\([^()]*\)$", "", heading))
    if len(halves) != 2 or not all(half.split() for half in halves):
        return None
    *about, old = halves[0].replace("(", " ").split()
    new = halves[1].split()[0]
    test = values.named_test(_UNIT.sub("", " ".join(about)).strip(" ,:"))
    unit = _UNIT.search(heading)
    if not (test or unit):
        return None
    test = test and test._replace(depth=test.depth or 0)
    return Measure(column, unit[1].lower() if unit else "t/s", test=test, arrow_sides=(old, new))


def _by_its_unit_or_test(column: int, heading: str) -> Measure | None:
    """What is left of the heading names a phase, or else a side."""
    unit, test = _UNIT.search(heading), _TEST.search(heading)
    if is_derived(heading) or is_statistic(heading) or not (unit or test):
        return None
    rest = _MEAN.sub("", _TEST.sub("", _UNIT.sub("", heading))).strip(" ()-:,")
    measure = Measure(column, unit[1].lower() if unit else "t/s")
    if test:
        return measure._replace(test=values.named_test(test[0].strip()), side=rest or None)
    if phase := values.named_test(rest):
        return measure._replace(test=phase)
    return measure._replace(side=rest or None)


def _by_their_sides(unknown: dict[int, str], headings: Sequence[str]) -> list[Measure]:
    """A table by hand, with its unit left out. Beside a master or a speedup, a second column is the other run."""
    others = {column: text for column, text in unknown.items() if not is_derived(text) and not is_statistic(text)}
    sides = {column: text for column, text in others.items() if polarity(text)}
    if len(others) == 2 and (sides or any(map(is_derived, headings))):
        sides = others
    return [Measure(column, "t/s", text) for column, text in sides.items()]


def _without_extremes(measures: list[Measure], headings: Sequence[str]) -> list[Measure]:
    """Beside a mean, a minimum or a maximum is no run of its own."""
    if not any(_MEAN.search(headings[measure.column]) for measure in measures):
        return measures
    return [measure for measure in measures if not _EXTREME.search(headings[measure.column])]


def _with_spreads(measures: list[Measure], unknown: dict[int, str]) -> list[Measure]:
    """A column of spreads belongs to the one just left of it."""
    return [
        measure._replace(spread_column=measure.column + 1)
        if is_statistic(unknown.get(measure.column + 1, ""))
        else measure
        for measure in measures
    ]


def _told_apart(measures: list[Measure]) -> list[Measure]:
    """Columns with one heading were pasted side by side from different runs."""
    named = []
    for measure in measures:
        alike = [other for other in measures if other[1:4] == measure[1:4]]
        if len(alike) > 1:
            place = alike.index(measure)
            ordinal = _ORDINALS[place] if place < len(_ORDINALS) else f"number {place + 1}"
            measure = measure._replace(side=f"{measure.side}, {ordinal}" if measure.side else ordinal)
        named.append(measure)
    return named


def measures_in(headings: Sequence[str], unknown: dict[int, str], lists_tests: bool) -> list[Measure]:
    """`unknown` has the headings that name no setting, by column."""
    found = []
    for column, heading in unknown.items():
        for rule in (_by_the_compare_script, _by_its_arrow, _by_its_unit_or_test):
            if measure := rule(column, heading):
                found.append(measure)
                break
    if not found and lists_tests:
        found = _by_their_sides(unknown, headings)
    return _told_apart(_with_spreads(_without_extremes(found, headings), unknown))


def is_a_setting(heading: str) -> bool:
    """Of a column that is no measure, and has no known name."""
    return not (is_derived(heading) or is_statistic(heading) or _UNIT.search(heading))
