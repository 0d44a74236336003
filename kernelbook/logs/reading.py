"""`kb.read`: one pass over a log, in which each line goes to the reader that knows it."""

import re
import warnings
from itertools import pairwise

from kernelbook.errors import InputError
from kernelbook.logs import source
from kernelbook.logs.formats import backend_ops, preamble, profiles, records, replies
from kernelbook.logs.found import Found
from kernelbook.logs.pasted import axes
from kernelbook.logs.pasted.cells import undressed
from kernelbook.logs.pasted.headings import Heading, heading_in
from kernelbook.logs.pasted.lists import read_line
from kernelbook.logs.pasted.tables import WIDEST, Tables
from kernelbook.logs.pasted.units import unit_named
from kernelbook.logs.pasted.words import polarity
from kernelbook.logs.rows import BENCH_FORMATS, Log, Row, amend, grouped, in_bulk, names_in
from kernelbook.text import plain

_LONGEST_LINE = 20_000  # outside JSON
_AHEAD = 3000  # characters
_ONCE_A_LINE = ("us/run", "eval time", "profile-op")
_START = re.compile(rf"(?:prompt |generation )?eval time|profile-op |{backend_ops.HEAD.pattern}")
_SIDE_OF_A_TIMING = re.compile(r"\W*([\w ]{1,20}):(?=.{0,80}(?:eval time|Prompt:|, tg =))")
_FORMATS = (
    "the output of llama-bench, llama-sweep-bench, llama-batched-bench, test-backend-ops perf and ollama, "
    "timing lines, per-op profiles, and tables or lists of rates or times"
)


def read(log: source.Source | Log, *, unit: str | None = None) -> Log:
    """The measurements in a file, a string, or "-" for standard input. The format is detected.

    `unit` is that of the figures that have none.
    Whatever looks like a measurement and gives no row is warned of, and kept in the result's `notes`.
    """
    if isinstance(log, Log):
        if unit is not None:
            raise InputError(f"{log.name} has been read already: give its unit to kb.read")
        return log
    if unit is not None and not unit_named(str(unit)):
        raise InputError(f"unit is one such as t/s, ms or TFLOPS, or just rate or time, and not {unit!r:.40}")
    name, content = source.load(log)
    name, found = plain(name), Found(content if isinstance(content, str) else "", unit_named(unit or ""))
    if isinstance(content, str):
        Scanner(found).scan()
    else:
        records.read_sqlite(content, name, found)
    rows = _without_remarks(_once(found), found)
    if not rows:
        empty = isinstance(content, str) and not content.strip()
        cause = "it is empty" if empty else f"what can be read is {_FORMATS}"
        if found.notes or found.table:
            cause = "; ".join(found.notes) or "it has a header and no rows"
        raise InputError(f"{name} has no measurements: {cause}")
    if len(names_in(rows)) > WIDEST:
        raise InputError(f"{name} has more than {WIDEST} different settings, so it is no benchmark's output")
    axes.name_sides(rows)
    _show_flash_attn(rows)
    for note in found.notes:
        warnings.warn(f"{name}, {note}", stacklevel=2)
    return Log(rows, found.notes, name)


class Scanner:
    """An open table has the first claim on a line, then the tools' own formats, a new table, a list and a heading."""

    def __init__(self, found: Found) -> None:
        self.found = found
        self.start = 0  # of the line
        self.objects, self.statements = records.JsonObjects(found), records.Statements(found)
        self.commands, self.builds = preamble.Commands(found), preamble.Builds(found)
        self.console, self.timings = backend_ops.Console(found), replies.Timings(found)
        self.ollama, self.tables = replies.Ollama(found), Tables(found)
        self.stands_alone = True

    def _is_result(self, line: str, following: str) -> bool:
        """Or anything else that a reader knows, such as a header."""
        bare = line.removesuffix("\n")
        if "INSERT INTO" in line or ") VALUES ('" in line:
            self.statements.insert(bare)
        elif "CREATE TABLE" in line:
            self.statements.create(self.start)
        elif not (self.builds.read(bare) or self._is_a_tools(bare)):
            return self.tables.starts(line, following) or read_line(line, self.found)
        return True

    def _is_a_tools(self, line: str) -> bool:
        """Of those whose results are one line each."""
        if line.startswith('"') or (line.startswith("| ") and "eval time" not in line):
            return False  # it is of a table
        line = undressed(line) if "*" in line or "`" in line else line
        if (lead := _SIDE_OF_A_TIMING.match(line)) and polarity(lead[1]):
            self.found.outline.add(lead[1], Heading(lead[1]))
        if max(map(line.count, _ONCE_A_LINE)) < 2:
            return self._read_by_a_tool(line)
        starts = [found.start() for found in _START.finditer(line)][1:]  # a line end was lost
        were_read = [self._read_by_a_tool(line[start:stop]) for start, stop in pairwise([0, *starts, len(line)])]
        return any(were_read)

    def _read_by_a_tool(self, line: str) -> bool:
        with self.found.noting():
            return (
                profiles.read_hexagon(line, self.found)
                or self.ollama.read(line)
                or self.timings.read(line)
                or profiles.read_vulkan(line, self.found)
                or self.console.read(line)
            )
        return True

    def _line(self, line: str, following: str) -> None:
        """`line` has its end, if the log has one there."""
        if len(line) <= _LONGEST_LINE and self.tables.goes_on(line, following):
            self.stands_alone = True
            return
        self.tables.flush()
        bare = line.strip()
        self.commands.read(bare)
        if len(bare) < 2 or bare.startswith("```"):
            self.stands_alone = self.stands_alone or not bare
        elif len(line) > _LONGEST_LINE:
            self.found.note(f"passed over, since it has more than {_LONGEST_LINE:,} characters")
        elif self._is_result(line, following):
            self.stands_alone = bool(self.found.rows) and not self.found.outline.new_headings
        else:
            preamble.read_banner(bare, self.found)
            heading = heading_in(bare, self.stands_alone)
            self.found.outline.add(bare, heading)
            self.found.expects_totals &= not heading
            self.stands_alone = bool(heading)

    @in_bulk()
    def scan(self) -> None:
        text, found = self.found.text, self.found
        found.line = 1
        while self.start < len(text):
            stop = text.find("\n", self.start)
            stop = len(text) if stop < 0 else stop
            if has_braces := text.find("{", self.start, stop) >= 0:
                self.tables.flush()
            if has_braces and (end := self.objects.read(self.start, stop)):
                found.line += text.count("\n", self.start, end)
                self.start, self.stands_alone = end, False
            else:
                self._line(text[self.start : stop + 1], text[stop + 1 : stop + _AHEAD].partition("\n")[0])
                self.start = stop + 1
                found.line += 1
        self.tables.flush()
        self.console.end()
        self.objects.end()
        found.end()
        self.builds.end()
        self.timings.end()


def _without_remarks(rows: list[Row], found: Found) -> list[Row]:
    """Beside tables or a tool's output, a list's line is a remark, unless it has one run, or another test."""
    phases = {row.kind or row.test for row in rows if row.format != "list"}
    remarks = set()
    for line, own in grouped((row for row in rows if phases and row.format == "list"), lambda row: row.line).items():
        first = own[0]
        is_new = (first.kind or first.test) not in phases if len(own) > 1 else first.n_prompt or first.n_gen or first.op
        if not (is_new and (first.op or (first.kind and first.unit == "t/s"))):
            remarks.add(line)
            found.note("no row, since it seems a remark on the results around it", line)
    return [row for row in rows if row.line not in remarks]


def _show_flash_attn(rows: list[Row]) -> None:
    """llama-bench hides a setting at its default, and this default was once off. The comparison script hides more."""
    rates = (row for row in rows if row.format in BENCH_FORMATS and row.level == "model" and not row.printed)
    hidden = (row for row in rates if "flash_attn" not in row.settings and row.predates_auto_flash_attn)
    for value, own in grouped(hidden, lambda row: row.preamble.get("flash_attn", 0)).items():
        amend(own, "settings", {"flash_attn": value})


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
