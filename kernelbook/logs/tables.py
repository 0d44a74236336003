"""Tables: Markdown, csv, and what is left of them after a paste or a spreadsheet."""

import csv
import re

from kernelbook.logs import values
from kernelbook.logs.columns import NO_TIMINGS, Columns, columns, undressed
from kernelbook.logs.found import Found
from kernelbook.logs.values import Unreadable

_RULE = re.compile(r"[-:|+= \t,;\"\u2013\u2014]*+")
_BARE_PIPE = re.compile(r"(?<!\\)\|")
_HEADER = re.compile(
    r"t/s|tok(?:ens)?/s|\btps\b|avg_ts|avg_ns|op_params|time_us|FLOPS|GB/s|speed.?up|\b(?:test|stage|op)\b|\bpp ?\d",
    re.I,
)
_TEST_WORD = re.compile(r"(?<![a-z])(?:pp|tg) ?\d", re.IGNORECASE)
_SPREAD = re.compile(rf"\d ?{values.PLUS_MINUS} ?\d")
_LOOSE = re.compile(rf"(?:(.{{0,200}}?)[ :])?((?=pp ?\d|tg ?\d){values.TEST})[ :=]++(.{{1,60}})", re.IGNORECASE)
_GUESSES = {
    "size": r"[\d.,]+ [MG]iB",
    "params": r"[\d.,]+ [MB]",
    "backend": r"(?i)((CPU|CUDA|ROCm|Vulkan|Metal|MTL|BLAS|RPC|SYCL|OpenCL|HTP|ET),?)+",
}


def _split(line: str, separator: str) -> list[str]:
    if separator == "|":
        inner = line.strip().removeprefix("|").removesuffix("|")
        cells = _BARE_PIPE.split(inner) if "\\" in inner else inner.split("|")
    elif separator == "  ":
        cells = re.split(r"(?<!±)  ++(?!±)", line.strip())
    elif (
        separator == ","
        and line.startswith('"')
        and line.endswith('"')
        and line.count('"') == 2 * line.count('","') + 2
    ):
        return line[1:-1].split('","')
    else:
        try:
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
        except csv.Error:
            return []
    if "*" in line or "`" in line or "<" in line or "\\" in line or "__" in line:
        return [undressed(cell.strip()) for cell in cells]
    return [cell.strip() for cell in cells]


def _separators(line: str) -> list[str]:
    return [separator for separator in ("|", "\t", ";", ",", "  ") if separator in line]


def _decimals(cell: str) -> list[int]:
    return [len(digits) for digits in re.findall(r"\d++(?:[.,](\d*+))?", cell)]


class Tables:
    """A header holds until the next one, whatever lies between its rows."""

    def __init__(self, found: Found) -> None:
        self.found = found
        self.header: Columns | None = None
        self.separator, self.closed = "|", False
        self.mark: str | None = None
        self.previous: list[str] = []

    def read(self, line: str, is_last: bool) -> bool:
        """Whether `line` belongs to a table. `is_last` means that the file ends in it."""
        header = self.header
        if header and self.separator in line:
            cells = self._aligned(line, header.width)
            if len(cells) == header.width and self._is_row(header, cells):
                self._add(header, cells, line, is_last)
                return True
        if _RULE.fullmatch(line):
            return True
        for separator in _separators(line) if _HEADER.search(line) or _TEST_WORD.search(line) else ():
            cells = _split(line, separator)
            if 1 < len(cells) < 200 and (
                self._is_headless(cells, line, separator, is_last) or self._is_header(cells, line, separator)
            ):
                return True
        return self._is_stray(line, is_last)

    def _aligned(self, line: str, width: int) -> list[str]:
        """The cells, less what was printed before the row or typed after it."""
        cells, text = _split(line, self.separator), line.strip()
        if self.separator == "|" and self.closed:
            if len(cells) > width and not text.startswith("|"):
                del cells[0]
            if len(cells) == width + 1 and not text.endswith("|"):
                del cells[-1]
        return cells[:width] if not any(cells[width:]) else cells

    def _is_row(self, header: Columns, cells: list[str]) -> bool:
        if header.is_record:
            return not {"avg_ts", "avg_ns", "time_us"}.intersection(cells) and sum(map(bool, cells)) > 2
        if "test" in header.at:
            named = values.named_test(cells[header.at["test"]])
            return bool(named) or (
                any(_SPREAD.search(cells[m.column]) for m in header.measures) and not any(map(values.named_test, cells))
            )
        return any(cells[measure.column][:1].isdigit() for measure in header.measures)

    def _is_cut(self, header: Columns, cells: list[str], line: str) -> bool:
        """Whether the file seems to end inside the last figure."""
        if self.separator != "|":
            if line.count('"') % 2:
                return True
            if header.is_record and line.endswith('"'):
                return False
        elif line.rstrip().endswith("|"):
            return False
        figures = [measure.column for measure in header.measures] or [header.at.get(n) for n in ("avg_ts", "stddev_ts")]
        if header.width - 1 not in figures:
            return False
        digits = _decimals(cells[-1])
        if self.closed:
            return digits != [2, 2]
        above = _decimals(self.previous[-1]) if self.previous else []
        return any(own < other for own, other in zip(digits, above, strict=False)) and (len(digits) > 1 or digits < [2])

    def _add(self, header: Columns, cells: list[str], line: str, is_last: bool) -> None:
        if is_last and self._is_cut(header, cells, line):
            self.found.note("no row, since the log seems cut off in its last figure. If it is whole, end the line")
            return
        if self.mark is None:
            figures = [m.column for m in header.measures] or [
                header.at[n] for n in ("avg_ts", "time_us") if n in header.at
            ]
            self.mark = values.decimal_mark(" | ".join(cells[column] for column in figures))
        self.previous = cells
        self.found.add("csv" if header.is_record else "table", header.rows(cells, self.mark))

    def _start(self, header: Columns | None, line: str, separator: str) -> None:
        self.header, self.separator, self.mark, self.previous = header, separator, None, []
        self.closed = separator == "|" and line.rstrip().endswith("|")
        self.found.table += 1

    def _is_header(self, cells: list[str], line: str, separator: str) -> bool:
        if any(len(cell) > 60 for cell in cells) or any(
            cell[:1].isdigit() and values.is_figure(cell) for cell in cells
        ):
            return False
        while separator != "|" and cells and not cells[-1]:
            cells.pop()
        if separator == "|" and line.rstrip().endswith("|") and not line.lstrip().startswith("|") and ":" in cells[0]:
            del cells[0]  # the end of a log line
        title = self.found.labels.title or ""
        header = columns(tuple(cells), bool(re.search(r"(?i)prefill|prompt", title)))
        if header.is_record or (header.measures and header.names_tests and len(cells) > 1):
            self._start(header, line, separator)
            return True
        if {"op_name", "op_params", "test_mode"} <= header.at.keys():
            self.found.note(NO_TIMINGS)
        elif header.measures and separator in "|\t" and not line.startswith("llama_"):
            self.found.note("no rows from this table, since no column names the test, as pp512 or tg128 would")
        else:
            return False
        self._start(None, line, separator)
        return True

    def _is_headless(self, cells: list[str], line: str, separator: str, is_last: bool) -> bool:
        """A row whose header is lost, or has other columns. It gets one from what its cells look like."""
        tests = [column for column, cell in enumerate(cells) if _TEST_WORD.match(cell) and values.named_test(cell)]
        if len(tests) != 1 or not (figures := cells[tests[0] + 1 :]) or not all(map(values.is_figure, figures)):
            return False
        if len(figures) > 1 or (separator == "," and '"' not in line and not _SPREAD.search(figures[0])):
            self.found.note("no row, since no header says what its figures are")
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
        if loose and values.is_figure(loose[6]) and (_SPREAD.search(loose[6]) or "/s" in loose[6]):
            if is_last and _decimals(loose[6]) not in ([2, 2], [2]):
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
        elif _TEST_WORD.search(text) and has_figure and (_SPREAD.search(text) or "|" in text or "\t" in text):
            cause = "it is not laid out as a result"
        elif text.count('","') > 10:
            cause = "it is csv without its header"
        elif _SPREAD.search(text) and text.endswith("|") and header and self.found.rows and self._follows_row():
            cause = "its cells do not match its header"
        else:
            if self.separator in line and header and not header.is_record and not self._follows_row():
                self._leave_if_other_table(line)
            return False
        self.found.note(f"no row, since {cause}")
        return True

    def _follows_row(self) -> bool:
        return bool(self.found.rows) and self.found.line - self.found.rows[-1].line <= 2

    def _leave_if_other_table(self, line: str) -> None:
        """So that a table of perplexities is not read under the last header."""
        cells = _split(line, self.separator)
        if (
            self.previous
            and self.header
            and len(cells) == self.header.width
            and not any(c[:1].isdigit() for c in cells)
        ):
            self.header = None
