"""`kb.read`: one pass over a log, in which each line goes to the reader that knows it."""

import re
import warnings
from itertools import pairwise

from kernelbook.errors import InputError
from kernelbook.logs import source
from kernelbook.logs.formats import backend_ops, preamble, profiles, records, replies
from kernelbook.logs.formats.phase_tables import PhaseTables
from kernelbook.logs.found import Found
from kernelbook.logs.pasted.cells import undressed
from kernelbook.logs.pasted.labels import Surroundings, label_in
from kernelbook.logs.pasted.leftovers import Leftovers
from kernelbook.logs.pasted.tables import WIDEST, Tables
from kernelbook.logs.rows import BENCH_FORMATS, Log, Row, amend, in_bulk, names_in
from kernelbook.logs.values import Unreadable
from kernelbook.text import plain

_LONGEST_LINE = 20_000  # outside JSON
_AHEAD = 4000  # characters
_ONCE_A_LINE = ("us/run", "eval time", "profile-op")
_START = re.compile(rf"(?:prompt |generation )?eval time|profile-op |{backend_ops.HEAD.pattern}")
_LONGEST_LABEL = 200
_FORMATS = (
    "the output of llama-bench, llama-sweep-bench, llama-batched-bench, test-backend-ops perf and ollama, "
    "timing lines, per-op profiles, and tables with a header like | model | test | t/s before | t/s after |"
)


def read(log: source.Source | Log) -> Log:
    """The measurements in a file, a string, or "-" for standard input. The format is detected.

    Whatever looks like a measurement and gives no row is warned of, and kept in the result's `notes`.
    """
    if isinstance(log, Log):
        return log
    (name, content), found = source.load(log), Found()
    name = plain(name)
    if isinstance(content, str):
        Scanner(content, found).scan()
    else:
        records.read_sqlite(content, name, found)
    rows = _once(found)
    if not rows:
        empty = isinstance(content, str) and not content.strip()
        cause = "it is empty" if empty else f"what can be read is {_FORMATS}"
        if found.notes or found.table:
            cause = "; ".join(found.notes) or "it has a header and no rows"
        raise InputError(f"{name} has no measurements: {cause}")
    if len(names_in(rows)) > WIDEST:
        raise InputError(f"{name} has more than {WIDEST} different settings, so it is no benchmark's output")
    _show_flash_attn(rows)
    for note in found.notes:
        warnings.warn(f"{name}, {note}", stacklevel=2)
    return Log(rows, found.notes, name)


class Scanner:
    """The tools' own formats have the first claim on a line, then tables, then labels."""

    def __init__(self, text: str, found: Found) -> None:
        self.text, self.found = text, found
        self.start = 0  # of the line
        self.objects, self.statements = records.JsonObjects(found, text), records.Statements(found, text)
        self.commands, self.builds = preamble.Commands(found), preamble.Builds(found)
        self.console, self.timings = backend_ops.Console(found), replies.Timings(found)
        self.ollama, self.phase_tables = replies.Ollama(found), PhaseTables(found)
        self.progress = replies.Progress(found)
        self.tables, self.leftovers = Tables(found, self._ahead), Leftovers(found)
        self.after_gap, self.after_rows = True, False

    def _ahead(self) -> list[str]:
        return self.text[self.start : self.start + _AHEAD].split("\n", 9)[1:-1]

    def _following(self) -> str:
        lines = (line.strip() for line in self._ahead())
        return next((line for line in lines if line and not line.startswith("```")), "")

    def _is_result(self, line: str, is_last: bool) -> bool:
        """Or anything else that a reader knows, such as a header."""
        if "INSERT INTO" in line or ") VALUES ('" in line:
            self.statements.insert(line)
        elif "CREATE TABLE" in line:
            self.statements.create(self.start)
        elif not (self.builds.read(line) or self._is_a_tools(line) or self.phase_tables.read(line)):
            return self.tables.read(line, is_last)
        return True

    def _is_a_tools(self, line: str) -> bool:
        """Of those whose results are one line each."""
        if line.startswith('"') or (line.startswith("| ") and "eval time" not in line):
            return False  # it is of a table
        line = undressed(line) if "*" in line or "`" in line else line
        if max(map(line.count, _ONCE_A_LINE)) < 2:
            return self._read_by_a_tool(line)
        starts = [found.start() for found in _START.finditer(line)][1:]  # a line end was lost
        were_read = [self._read_by_a_tool(line[start:stop]) for start, stop in pairwise([0, *starts, len(line)])]
        return any(were_read)

    def _read_by_a_tool(self, line: str) -> bool:
        try:
            return (
                profiles.read_hexagon(line, self.found)
                or self.ollama.read(line)
                or self.progress.read(line)
                or self.timings.read(line)
                or profiles.read_vulkan(line, self.found)
                or self.console.read(line)
            )
        except Unreadable as error:
            self.found.add("", [error])
            return True

    def _is_label(self, line: str) -> bool:
        """Of a line that is no result. If it is no label either, it still stands between the rows around it."""
        self.leftovers.read(line)
        preamble.read_banner(line, self.found)
        around = Surroundings(self.after_gap, self.after_rows, self._following)
        label = label_in(line, around) if len(line) < _LONGEST_LABEL else None
        if label:
            self.found.label(label)
            self.found.expects_totals = False
        else:
            self.found.sections.pass_over(line)
        return label is not None

    def _line(self, line: str, is_last: bool) -> None:
        bare = line.strip()
        self.commands.read(bare)
        if len(bare) < 2 or bare.startswith("```"):
            self.after_gap = self.after_gap or not bare
        elif len(line) > _LONGEST_LINE:
            self.found.note(f"passed over, since it has more than {_LONGEST_LINE:,} characters")
        elif self._is_result(line, is_last):
            self.after_gap = False
            self.after_rows = bool(self.found.rows) and self.found.labels.unused is None
        else:
            self.after_gap = self._is_label(bare)
            self.after_rows = False

    @in_bulk()
    def scan(self) -> None:
        text, found = self.text, self.found
        found.line = 1
        while self.start < len(text):
            stop = text.find("\n", self.start)
            stop = len(text) if stop < 0 else stop
            if text.find("{", self.start, stop) >= 0 and (end := self.objects.read(self.start, stop)):
                found.line += text.count("\n", self.start, end)
                self.start, self.after_gap = end, False
            else:
                self._line(text[self.start : stop], is_last=stop == len(text))
                self.start = stop + 1
                found.line += 1
        self.console.end()
        self.timings.end()
        self.objects.end()
        found.end()
        self.builds.end()
        self.progress.end()


def _show_flash_attn(rows: list[Row]) -> None:
    """llama-bench hides a setting at its default, and this default was once off. The comparison script hides more."""
    rates = (row for row in rows if row.format in BENCH_FORMATS and row.level == "model" and not row.in_order)
    hidden = (row for row in rates if "flash_attn" not in row.settings and row.predates_auto_flash_attn)
    amend(hidden, "settings", lambda row: {**row.settings, "flash_attn": row.preamble.get("flash_attn", 0)})


def _once(found: Found) -> list[Row]:
    """llama-bench's -oe prints each result in a second format. The more exact of the two is kept."""
    formats = [format for format in BENCH_FORMATS if any(row.format == format for row in found.rows)]
    if len(formats) < 2:
        return found.rows
    first: dict[object, str] = {}
    repeats = set()
    for row in sorted((row for row in found.rows if row.format in formats), key=lambda row: formats.index(row.format)):
        key = row.test, round(row.value, 2), round(row.stddev or 0, 2)
        if first.setdefault(key, row.format) != row.format:
            repeats.add(id(row))
            found.note("left out, since the same result stands in another format too", row.line)
    return [row for row in found.rows if id(row) not in repeats]
