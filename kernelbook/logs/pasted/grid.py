"""A table or a list as a grid: each figure becomes a row, with the labels of its line, its column and its cell."""

import re
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import NamedTuple

from kernelbook.logs import values
from kernelbook.logs.found import Found
from kernelbook.logs.pasted import axes, columns, units, words
from kernelbook.logs.pasted.cells import Line
from kernelbook.logs.pasted.columns import MEAN, Role
from kernelbook.logs.pasted.figures import ARROW, BETWEEN, row_of, speedups_in, unit_in
from kernelbook.logs.pasted.units import Meaning, meaning, merged
from kernelbook.logs.rows import UNNAMED, Call, Row, Test
from kernelbook.logs.setting_names import KNOWN, SETTINGS, settings_and_details

_SAMPLE = 200  # lines that show what a column holds
_AS_ABOVE = ("", '"', "〃")
_HALVES = re.compile(rf"([\w#][\w.-]+)(?:{ARROW.pattern}| ?/ ?)([\w#][\w.-]+)(?: *\([Δ∆%]+\))?")


def _share_of_tests(labels: Sequence[str]) -> float:
    return fmean([bool(meaning(label).test) for label in labels] or [0])


def _read(texts: dict[str, str], has_tests: bool) -> tuple[Meaning, dict[str, str]]:
    """What labels say of a test and a unit, and the text that is left of each, by its axis."""
    meanings = {name: meaning(text, has_tests) for name, text in texts.items() if name not in SETTINGS}
    rests = texts | {name: units.trimmed(MEAN.sub("", said.rest)) for name, said in meanings.items()}
    labels = {name: rest for name, rest in rests.items() if rest and not words.says_another_run(rest)}
    return merged([*meanings.values()]), labels


def _counted(test: Test | Call | None, labels: dict[str, str]) -> Test | Call:
    """With the labels that give its op or its counts, which are taken out."""
    if re.fullmatch(values.OP, labels.get("op_name", "")):
        return values.call(labels.pop("op_name"), labels.pop("op_params", ""))
    if test == values.PREFILL and (names := labels.keys() & {"n_prompt", "n", "tokens"}):
        test = Test.of("pp", values.count(labels.pop(min(names))), 0)
    elif not test and "n_prompt" in labels:
        test = values.counted_test(values.count(labels.pop("n_prompt")), values.count(labels.pop("n_gen", 0)), 0)
    if isinstance(test, Test) and "n_depth" in labels:
        return test._replace(depth=values.count(labels.pop("n_depth")))
    return test or UNNAMED


def _unit_by_speedups(rows: Sequence[Row]) -> tuple[units.Unit | None, bool]:
    """And whether it is sure. Beside a phase's name, speedups that run backwards may just show the runs' order."""
    axes.factor(rows)
    for axis in axes.candidates(rows)[:1] if any(row.printed for row in rows) else ():
        old, new = axis.runs[:2]
        first, second = old[0].along(axis.name), new[0].along(axis.name)
        has_sides = words.polarity(first) != words.polarity(second)
        if words.polarity(first) > words.polarity(second) or words.turn(first) > words.turn(second) > ():
            old, new = new, old
        if votes := axes.vote(old, new, only_gains=True):
            return units.RATE if votes > 0 else units.TIME, votes > 0 or has_sides or not rows[0].kind
    return None, False


class _Column(NamedTuple):
    """Of figures. A cell such as 50.1 → 55.2 is of two."""

    at: int
    half: int | None
    said: Meaning
    labels: dict[str, str]


class Grid:
    def __init__(self, header: list[list[str]], body: list[Line], found: Found) -> None:
        self.header, self.found = header, found
        self.body = [line for line in body if not columns.are_derived(line.cells)]
        self.speedup_lines = [line.cells for line in body if columns.are_derived(line.cells)][:_SAMPLE]
        self.headings = [" ".join(filter(None, texts)) for texts in zip(*header, strict=True)]
        self.cells = list(zip(*(line.cells for line in self.body[:_SAMPLE] or body), strict=True))
        self.places = columns.by_role(self.headings, self.cells)
        labels, figures = self.places[Role.LABELS], self.places[Role.FIGURES]
        self.names = {at: columns.name_of(self.headings[at], self.cells[at][0], at) for at in labels}
        self.mark = values.decimal_mark(
            " | ".join(cell for at in figures + self.places[Role.SPEEDUPS] for cell in self.cells[at])
        )
        # The tests lie along the columns or along the lines, so "fused decode" on the other is only a name.
        self.tests_on_top = _share_of_tests([self.headings[at] for at in figures])
        self.tests_in_lines = max((_share_of_tests(self.cells[at]) for at in labels), default=0)
        # In | depth | 0 | 4096 |, or in | GPU | Kite | Tern | above tests, the corner names the columns.
        self.top = "column 1"
        is_turned = _share_of_tests(self.cells[0]) == 1 or all(self.headings[at].isdecimal() for at in figures)
        if is_turned and self.names.get(0) in KNOWN - {"test", "op_name", "build"}:
            self.top, self.names[0] = self.names[0], "row 1"
        self.columns = [column for at in figures for column in self._columns(at)]
        self.corner = merged([meaning(self.headings[at]) for at in labels])._replace(is_no_speed=False)
        self.beside = merged([column.said for column in self.columns])
        found.outline.settle()
        self.above = merged([*map(units.above, [found.outline.last_line, *reversed(found.outline.labels.values())])])

    def _kind(self, at: int) -> tuple[str, str]:
        return self.headings[at], (unit_in(self.cells[at][0]) or units.RATE).name

    def _columns(self, at: int) -> Iterator[_Column]:
        """Each line of the header is an axis. Columns with one heading were pasted side by side from different runs."""
        texts = {f"column {depth + 1}" if depth else self.top: line[at] for depth, line in enumerate(self.header)}
        alike = [other for other in self.places[Role.FIGURES] if self._kind(other) == self._kind(at)]
        if len(alike) > 1:
            texts["place"] = {0: "first", 1: "second"}.get(alike.index(at), f"number {alike.index(at) + 1}")
        halves = _HALVES.search(self.headings[at])
        is_double = any(map((BETWEEN if halves else ARROW).search, self.cells[at]))
        if not is_double:
            yield _Column(at, None, *_read(texts, self.tests_on_top >= self.tests_in_lines))
        for half, label in enumerate(halves.groups() if halves else ("before", "after")) if is_double else ():
            own = {name: _HALVES.sub("", text) for name, text in texts.items()} | {"cell": label}
            yield _Column(at, half, *_read(own, has_tests=True))

    def _row(self, cells: list[str], column: _Column) -> Row | None:
        """None if its labels say that it is no speed."""
        has_tests = self.tests_in_lines >= self.tests_on_top
        in_the_line, about = _read({name: cells[at] for at, name in self.names.items()}, has_tests)
        said = merged([in_the_line if has_tests or in_the_line.is_stated else Meaning(), column.said, self.corner])
        is_of_no_speed = said.is_no_speed or (self.above.is_no_speed and not (said.test or self.beside.unit))
        if (is_of_no_speed and not said.unit) or (in_the_line.is_no_speed and self.tests_in_lines):
            return None
        cell = cells[column.at]
        text = cell if column.half is None else [*BETWEEN.split(cell, 1), ""][column.half]
        if column.at + 1 in self.places[Role.SPREADS] and cells[column.at + 1]:
            text += f" ± {cells[column.at + 1].lstrip('±+/- ')}"
        row = row_of(text, self.mark)
        about |= {name: label for name, label in column.labels.items() if name in KNOWN}
        row.labels = {name: label for name, label in column.labels.items() if name not in KNOWN}
        row.test, row.build = _counted(said.test or self.above.test, about), about.pop("build", "")[:100] or None
        row.settings, row.details = settings_and_details(tuple(about.items()))
        ratios = [(cells[at], self.headings[at] or "ratio") for at in self.places[Role.SPEEDUPS]]
        ratios += [(line[column.at], line[0]) for line in self.speedup_lines]
        row.printed = [one for ratio in [(cell, ""), *ratios] for one in speedups_in(*ratio)]
        around = (None if column.said.test else self.beside.unit) or self.found.unit
        above = self.above.unit if self.above.is_stated else None
        units.give(row, unit_in(text) or unit_in(cell) or said.unit or around or above)
        return row

    def _fill(self, cells: list[str], above: list[str]) -> None:
        """As from merged cells: a blank is as above, unless the line has begun anew with another first cell."""
        is_merged = cells[0] in _AS_ABOVE
        for at in self.names:
            if cells[at] in _AS_ABOVE and (is_merged or cells[:at] == above[:at]):
                cells[at] = above[at]

    def add(self, format: str) -> None:
        """Where no unit is stated, the speedups may say whether more is better, or else the phase or a caption."""
        rows: dict[object, Row] = {}  # an op's time and its FLOPS are one row
        for above, line in zip(self.body[:1] + self.body, self.body, strict=False):
            self._fill(line.cells, above.cells)
            for column in self.columns:
                with self.found.noting(line.number):
                    if row := self._row(line.cells, column):
                        row.line = line.number
                        rows.setdefault((row.line, row.op or column[:2], row.unit, *row.labels.values()), row)
            if not (self.columns or self.places[Role.NOTHING]) and re.search(r"\d[.,]\d", "|".join(line.cells)):
                self.found.note("no row, since none of its cells is understood as a figure", line.number)
        by_speedups, is_sure = _unit_by_speedups([row for row in rows.values() if not row.unit])
        for row in rows.values():
            if not row.unit:
                hint = by_speedups or self.above.unit
                units.give(row, hint if is_sure else units.by_default(row, hint, self.found.captions))
            if row.unit:
                self.found.add(format, row, row.line)
            else:
                self.found.note("no row, since nothing says whether more is better: give --unit t/s or ms", row.line)
