"""Tables: Markdown, csv, and what is left of them after a paste or a spreadsheet."""

import re
from collections.abc import Callable

from kernelbook.logs import values
from kernelbook.logs.found import Found
from kernelbook.logs.pasted.cells import decimals, separators, split, undressed
from kernelbook.logs.pasted.columns import NO_TIMINGS, Columns, columns
from kernelbook.logs.pasted.labels import Label
from kernelbook.logs.pasted.leftovers import looks_measured
from kernelbook.logs.pasted.measures import the_test_in
from kernelbook.logs.rows import Test
from kernelbook.logs.values import SPREAD, Unreadable

WIDEST = 200  # columns

_RULE = re.compile(r"[-:|+= \t,;\"\u2013\u2014]*+")
_HEADER = re.compile(
    r"t/s|tok(?:ens)?/s|\btps\b|avg.ts|avg.ns|op_params|time_us|FLOPS|GB/s|speed.?up|\b(?:test|stage|op)\b|\b(?:pp|tg)\b|→|->",
    re.I,
)
_TEST_WORD = re.compile(rf"(?<![a-z]){values.TEST_START}", re.IGNORECASE)
_AS_ABOVE = ("", '"', "〃")
_LOOSE = re.compile(rf"(?:(.{{0,200}}?)[ :])?((?={values.TEST_START}){values.TEST})[ :=]++(.{{1,60}})", re.IGNORECASE)
_GUESSES = {
    "size": r"[\d.,]+ [MG]iB",
    "params": r"[\d.,]+ [MB]",
    "backend": r"(?i)((CPU|CUDA|ROCm|Vulkan|Metal|MTL|BLAS|RPC|SYCL|OpenCL|HTP|ET),?)+",
}


class Tables:
    """A header holds until the next one, whatever lies between its rows."""

    def __init__(self, found: Found, ahead: Callable[[], list[str]]) -> None:
        """`ahead` gives the next few lines."""
        self.found, self.ahead = found, ahead
        self.last, self.unread = 0, -1  # the last line that was of the table, and the last with cells that was not
        self.header: Columns | None = None
        self.separator, self.closed = "|", False
        self.mark: str | None = None
        self.previous: list[str] = []

    def read(self, line: str, is_last: bool) -> bool:
        """Whether `line` belongs to a table. `is_last` means that the file ends in it."""
        if _RULE.fullmatch(line):
            if self.unread == self.found.line - 1 and self.last < self.unread - 1 and "-" in line and "|" in line:
                self.header = None  # that was the header of another table, such as one of perplexities
            self.last = self.found.line
            return True
        header = self.header
        if header and self.separator in line:
            cells = self._aligned(line, header.width)
            if len(cells) == header.width and self._is_row(header, cells):
                self._add(header, cells, line, is_last)
                return True
            if self._is_title(cells, line):
                return True
        for separator in separators(line) if _HEADER.search(line) or _TEST_WORD.search(line) else ():
            cells = split(line, separator)
            if 1 < len(cells) < WIDEST and (
                self._is_headless(cells, line, separator, is_last) or self._is_header(cells, line, separator)
            ):
                return True
        return self._is_stray(line, is_last)

    def _aligned(self, line: str, width: int) -> list[str]:
        """The cells, less what was printed before the row or typed after it."""
        if len(cells := split(line, self.separator)) == width:
            return cells
        text = line.strip()
        if self.separator == "|" and self.closed:
            if len(cells) > width and not text.startswith("|"):
                del cells[0]
            if len(cells) == width + 1 and not text.endswith("|"):
                del cells[-1]
        return cells[:width] if not any(cells[width:]) else cells

    def _is_row(self, header: Columns, cells: list[str]) -> bool:
        if header.is_record:
            return not {"avg_ts", "avg_ns", "time_us"}.intersection(cells) and sum(map(bool, cells)) > 2
        if "test" in header.at and values.named_test(cells[header.at["test"]]):
            return True
        figures = [cells[measure.column] for measure in header.measures]
        adjoins = self.last == self.found.line - 1 and not any(map(_HEADER.search, figures))
        if "test" not in header.at:
            return any(figure[:1].isdigit() for figure in figures) or (adjoins and all(figures))
        is_meant = any(SPREAD.search(figure) or (adjoins and values.is_figure(figure)) for figure in figures)
        return is_meant and not any(map(values.named_test, cells))

    def _is_title(self, cells: list[str], line: str) -> bool:
        """A row of one cell, such as **Before** or a GPU's name, above more rows."""
        filled = [cell for cell in cells if cell]
        if len(filled) != 1 or len(filled[0]) > 80 or self.last != self.found.line - 1 or _TEST_WORD.search(line):
            return False
        if values.is_figure(filled[0]) or looks_measured(filled[0]):
            return False
        if not line.rstrip().endswith(self.separator) or not any(self.ahead()[:1]):
            return False
        self.found.label(Label(filled[0].rstrip(":")))
        self.last = self.found.line
        return True

    def _is_cut(self, header: Columns, cells: list[str], line: str) -> bool:
        """Whether the file seems to end inside the last figure."""
        if self.separator != "|":
            if line.count('"') % 2:
                return True
            if header.is_record and line.endswith('"'):
                return False
        elif line.rstrip().endswith("|"):
            return False
        figures = [measure.column for measure in header.measures] or [
            header.at.get(n, -1) for n in ("avg_ts", "stddev_ts")
        ]
        if header.width - 1 not in figures:
            return False
        digits = decimals(cells[-1])
        if self.closed:
            return digits != [2, 2]
        above = decimals(self.previous[-1]) if self.previous else []
        return any(own < other for own, other in zip(digits, above, strict=False)) and (len(digits) > 1 or digits < [2])

    def _add(self, header: Columns, cells: list[str], line: str, is_last: bool) -> None:
        if is_last and self._is_cut(header, cells, line):
            self.found.note("no row, since the log seems cut off in its last figure. If it is whole, end the line")
            return
        is_open = self.closed and self.previous and self._is_cut(header, cells, line)
        if is_open and values.is_figure(cells[-1]) and decimals(cells[-1]) != decimals(self.previous[-1]):
            self.found.note("no row, since its last figure seems cut off. If it is whole, end it with a |")
            return
        if len(self.previous) == len(cells) and not header.is_record:
            self._fill_from_above(header, cells)
        if cells[0].lower().rstrip(":") in ("total", "totals", "sum", "average", "mean"):
            self.found.note("no row, since it sums up other rows")
            return
        if self.mark is None:
            self.mark = self._decimal_mark(header, cells)
        self.previous, self.last = cells, self.found.line
        self.found.add("csv" if header.is_record else "table", header.rows(cells, self.mark))

    def _fill_from_above(self, header: Columns, cells: list[str]) -> None:
        """As from merged cells: a blank is as above, unless the row has begun anew with another first cell."""
        if cells[0] not in (*_AS_ABOVE, self.previous[0]):
            return
        is_merged = cells[0] in _AS_ABOVE
        for column in sorted({*header.setting_columns, header.at.get("test", 0)}):
            if cells[column] in _AS_ABOVE and (is_merged or cells[:column] == self.previous[:column]):
                cells[column] = self.previous[column]

    def _test_above(self) -> Test | None:
        """That the line above a table names, or else its title."""
        above = self.found.sections.pending[-1:]
        return the_test_in(" ".join(above)) or the_test_in(self.found.labels.title or "")

    def _decimal_mark(self, header: Columns, cells: list[str]) -> str | None:
        """1,187 alone may be either of two numbers, but the rows below it may settle which."""
        named = [header.at[name] for name in ("avg_ts", "time_us") if name in header.at]
        places = [measure.column for measure in header.measures] or named
        own = " | ".join(cells[place] for place in places)
        if (mark := values.decimal_mark(own)) or not re.search(r"\d[.,]\d", own):
            return mark
        below = [row for line in self.ahead() if len(row := split(line, self.separator)) == len(cells)]
        return values.decimal_mark(" | ".join(row[place] for row in below for place in places))

    def _start(self, header: Columns | None, line: str, separator: str) -> None:
        self.header, self.separator, self.mark, self.previous = header, separator, None, []
        self.closed = separator == "|" and line.rstrip().endswith("|")
        self.found.table, self.last = self.found.table + 1, self.found.line

    def _is_header(self, cells: list[str], line: str, separator: str) -> bool:
        has_figures = any(cell[:1].isdigit() and values.is_figure(cell) for cell in cells) or looks_measured(line)
        if has_figures or any(len(cell) > 60 for cell in cells):
            return False
        while separator != "|" and cells and not cells[-1]:
            cells.pop()
        if separator == "|" and line.rstrip().endswith("|") and not line.lstrip().startswith("|") and ":" in cells[0]:
            del cells[0]  # the end of a log line
        title = self.found.labels.title or ""
        header = columns(tuple(cells), bool(re.search(r"(?i)prefill|prompt", title)))
        if header.measures and not header.names_tests and (test := self._test_above()):
            header = columns(tuple(cells), test=test)
        is_prose = separator in (",", "  ") and not {"test", "op_name", "model"} & header.at.keys()
        if is_prose and not header.is_record:
            return False
        if header.is_record or (header.measures and header.names_tests and len(cells) > 1):
            self._start(header, line, separator)
            return True
        if {"op_name", "op_params", "test_mode"} <= header.at.keys():
            self.found.note(NO_TIMINGS)
            self._start(None, line, separator)
            return True
        if header.measures and separator in "|\t" and not line.startswith("llama_"):
            self._start(None, line, separator)  # no column names its test, so its rows are left over
        return False

    def _is_headless(self, cells: list[str], line: str, separator: str, is_last: bool) -> bool:
        """A row whose header is lost, or has other columns. It gets one from what its cells look like."""
        tests = [column for column, cell in enumerate(cells) if _TEST_WORD.match(cell) and values.named_test(cell)]
        if len(tests) != 1 or not (figures := cells[tests[0] + 1 :]) or not all(map(values.is_figure, figures)):
            return False
        if len(figures) > 1 or (separator == "," and '"' not in line and not SPREAD.search(figures[0])):
            self.found.note("no row, since no header says what its figures are, as | test | t/s old | t/s new | would")
            return True
        if self.header and self.previous and self.found.rows and self.found.rows[-1].line == self.found.line - 1:
            self.found.note(
                f"it has {len(cells)} cells under a header of {self.header.width}, so its settings are guessed"
            )
        names = []
        for column, cell in enumerate(cells[: tests[0]]):
            guess = next((name for name, form in _GUESSES.items() if len(cell) < 60 and re.fullmatch(form, cell)), None)
            names.append(guess or ("model" if column == 0 and not cell.isdigit() else f"column {column + 1}"))
        header = columns((*names, "test", "t/s"))
        if self.header:
            kept = self.header, self.separator, self.closed, self.previous
            self.separator, self.closed = separator, separator == "|" and line.lstrip().startswith("|")
            self._add(header, cells, line, is_last)
            self.header, self.separator, self.closed, self.previous = kept
        else:
            self._start(header, line, separator)
            self.closed = separator == "|" and line.lstrip().startswith("|")
            self._add(header, cells, line, is_last)
        return True

    def _is_stray(self, line: str, is_last: bool) -> bool:
        """A result outside any table, or the remains of a row."""
        header, text = self.header, undressed(line.strip())
        loose = _LOOSE.fullmatch(text) if _TEST_WORD.search(text) and len(text) < 300 else None
        if loose and values.is_figure(loose[6]) and (SPREAD.search(loose[6]) or "/s" in loose[6]):
            if is_last and decimals(loose[6]) not in ([2, 2], [2]):
                self.found.add("table", [Unreadable("the log seems cut off in it. If it is whole, end the line")])
            else:
                cells = [(loose[1] or "").strip(" -:"), loose[2].strip(), loose[6]]
                self.found.add("table", columns(("model", "test", "t/s")).rows(cells))
            return True
        has_figure = re.search(r"\d[.,]\d", text)
        in_table = header and (
            text.startswith('"') or line.count(self.separator) > header.width / 2 + 2
            if header.is_record
            else self.separator == "|" and text.startswith("|") and (is_last or _TEST_WORD.search(text))
        )
        if in_table and (is_last or has_figure or _TEST_WORD.search(text)):
            cause = "the log is cut off in it" if is_last else "its cells do not match its header"
        elif _TEST_WORD.search(text) and has_figure and (SPREAD.search(text) or "|" in text or "\t" in text):
            cause = "it is not laid out as a result"
        elif text.count('","') > 10 or (has_figure and max(text.count(";"), text.count("\t")) > 25):
            cause = "it is csv without its header"
        elif has_figure and text.endswith("|") and header and self.last == self.found.line - 1 and ":" not in text:
            cause = "its cells do not match its header"
        else:
            self.unread = self.found.line if "|" in line else self.unread
            return False
        self.found.note(f"no row, since {cause}")
        return True
