"""Finding a table's header and its lines: in Markdown, csv, or what is left of them after a paste or a spreadsheet."""

import re

from kernelbook.logs import values
from kernelbook.logs.formats.fields import add_result
from kernelbook.logs.formats.phase_tables import add_line
from kernelbook.logs.found import Found
from kernelbook.logs.pasted.cells import CUT_OFF, Line, seems_cut, split
from kernelbook.logs.pasted.figures import is_numeric
from kernelbook.logs.pasted.grid import Grid
from kernelbook.logs.pasted.headings import Heading, is_a_programs
from kernelbook.logs.pasted.units import meaning

WIDEST = 200  # columns

_RULE = re.compile(r"(?=.*\S)[-:|+=\s,;\"\u2013\u2014\u2500-\u257f]++")
_IN_A_DIFF = {"-|": " (before)", "+|": " (after)"}
_SUM = re.compile(r"(?i)(totals?|sum|average|(geo(metric)? ?)?mean):?")


def _has_figures(cells: list[str]) -> bool:
    return any(map(is_numeric, reversed(cells[1:])))


def _is_title(cells: list[str]) -> bool:
    """A line of one cell, such as **Before** or a GPU's name."""
    return 0 < len(cells[0]) < 80 and not (any(cells[1:]) or values.named_test(cells[0]) or is_numeric(cells[0]))


def _spans(above: str, line: str) -> list[str]:
    """Where the line above has wider cells, the one over each cell of this line."""
    cells = [*above.split("|"), ""]
    return [cells[above.count("|", 0, pipe.end() + 1)].strip() for pipe in re.finditer(r"\|(?=.*\|)", line)]


class Tables:
    """A header holds until the next one, whatever lies between its lines. Each line comes with its end."""

    def __init__(self, found: Found) -> None:
        self.found = found
        self.header: list[list[str]] = []
        self.body: list[Line] = []
        self.separator, self.is_closed = "|", False  # whether its lines end in the separator
        self.header_line, self.header_number = "", -1
        self.is_unbroken = False  # no other line has come since the header

    def _cells(self, line: str) -> list[str]:
        """If it fits the header, less what was printed before it or typed after it."""
        cells, width, text = split(line, self.separator), len(self.header[-1]), line.strip()
        if self.is_closed and len(cells) == width + 1 and text.startswith("|") != text.endswith("|"):
            del cells[-1 if text.startswith("|") else 0]
        return cells[:width] if len(cells) >= width and not any(cells[width:]) else []

    def _keep(self, line: str, cells: list[str]) -> None:
        is_open = not line.rstrip().endswith(("|", '"')) and (self.is_closed or not line.endswith("\n"))
        whole = self.body[-1].cells[-1] if self.body else "0.00 ± 0.00" if self.is_closed else ""
        if is_open and (seems_cut(cells[-1], whole) or line.count('"') % 2):
            self.found.note(CUT_OFF)
        elif _SUM.fullmatch(cells[0]):
            self.found.note("no row, since it sums up other rows")
        else:
            cells[0] += _IN_A_DIFF.get(line[:2], "")
            self.body.append(Line(self.found.line, cells))

    def goes_on(self, line: str, following: str) -> bool:
        """Whether the line is of the present table. One with no figures may be more of its header, or else damaged."""
        if _RULE.fullmatch(line):
            return True
        if not self.header or not (cells := self._cells(line)) or _is_title(cells) or cells == self.header[0]:
            return False
        is_ruled = "-" in following and _RULE.fullmatch(following)
        if _has_figures(cells) and (self.is_unbroken or not is_ruled):
            self._keep(line, cells)
        elif self.is_unbroken and not self.body and not any(cell[:1].isdigit() for cell in cells[1:]):
            for at in range(2, len(cells)):  # a heading may span columns
                self.header[-1][at] = self.header[-1][at] or self.header[-1][at - 1]
            self.header.append(cells)
        elif self.is_unbroken and not (is_ruled or any(meaning(cell).is_stated for cell in cells[1:])):
            self._keep(line, cells)
        else:
            return False
        return True

    def flush(self) -> None:
        """Another kind of line has come. The tools' own tables have their strict readers."""
        names, found = self.header[0] if self.header else [], self.found
        lines = [one for one in self.body if not add_result(names, one.cells, found, "csv", one.number)]
        if lines := [one for one in lines if not add_line(names, one, found)]:
            Grid(self.header, lines, found).add("table")
        self.body, self.is_unbroken = [], False

    def starts(self, line: str, following: str) -> bool:
        """Whether it is a title or a header, which has a rule or figures below it, or else begins with a |."""
        begins_with_a_pipe = line.lstrip().startswith("|")
        for separator in "|" if begins_with_a_pipe else [one for one in ("|", "\t", ";", ",", "  ") if one in line]:
            cells, below = (split(text.rstrip(",;\t\n"), separator) for text in (line, following))
            if values.looks_measured(line) or not 0 < len(cells) < WIDEST or max(map(len, cells)) > 80:
                continue
            if _is_title(cells) and separator in "|;\t":
                self.found.outline.add(cells[0], Heading(cells[0].rstrip(":")))
                return True
            is_ruled = separator in following and _RULE.fullmatch(following) and not re.search(r"\d\.\d\d \|", line)
            if is_ruled and len(cells) == len(below) + 1 and ":" in cells[0]:
                del cells[0]  # the end of a log line
            if separator == "  " and len(below) == len(cells) + 1:
                cells.insert(0, "")
            is_likely = begins_with_a_pipe or (len(cells) == len(below) and _has_figures(below))
            if len(cells) > 1 and (is_ruled or (is_likely and not _has_figures(cells) and not is_a_programs(line))):
                spans = _spans(self.header_line, line) if self.header_number == self.found.line - 1 else []
                self.header = [spans, cells] if len(spans) == len(cells) else [cells]
                self.header_line, self.header_number = line, self.found.line
                self.separator, self.is_unbroken = separator, True
                self.is_closed = separator == "|" and line.rstrip().endswith("|")
                self.found.table += 1
                return True
        return False
