"""What reading has found so far."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from itertools import pairwise

from kernelbook.logs.pasted.headings import Outline
from kernelbook.logs.pasted.units import Unit, captions_in
from kernelbook.logs.rows import BENCH_FORMATS, Row, Settings, amend
from kernelbook.logs.values import Unreadable
from kernelbook.text import Kind, Note, listed

_MOST_CAUSES = 12
_LISTED = 5  # lines that a note names
_OTHER_CAUSES = "no row, for yet other reasons"


class Found:
    def __init__(self, text: str = "", unit: Unit | None = None) -> None:
        self.text, self.unit = text, unit  # the unit is of figures that have none
        self.rows: list[Row] = []
        self.causes: dict[str, list[int]] = {}  # of the notes, with their lines
        self.outline = Outline()
        self.line, self.table = 0, 0
        self.place = "line"  # or row, in a database
        self.banner: Settings = {}
        self.preamble: Settings = {}
        self.repetitions: int | None = None  # that the last command asked for
        self.expects_totals = False  # a tool's closing timings sum up the table that it has just printed
        self._lists: dict[str, list[str]] = {}  # in the preamble, since the last row
        self._facts: dict[str, dict[int, str]] = {}  # a banner's values, each by the number of rows above it

    def announce(self, name: str, value: str) -> None:
        """A setting that holds for the rows of its run, unless they give their own."""
        self.banner = {**self.banner, name: value}
        self._facts.setdefault(name, {})[len(self.rows)] = value
        self.expects_totals = False

    def describe(self, name: str, value: str | int) -> None:
        """Add to the preamble of the rows below."""
        if self.preamble.get(name) != value:
            self.preamble = {**self.preamble, name: value}

    def report(self, name: str, value: str) -> None:
        """Add to the preamble of the rows of its run."""
        self.describe(name, value)
        self._facts.setdefault(name, {})[len(self.rows)] = value

    def enlist(self, name: str, item: str) -> None:
        """Add to a list in the preamble. Each run starts its lists anew."""
        items = self._lists.setdefault(name, [])
        if item not in items and len(items) < _LISTED:
            items.append(item)
        self.report(name, ", ".join(items))

    def end(self) -> None:
        """Banners are of the rows below them, unless they come last and not first, as when stderr was appended."""
        for name, values in self._facts.items():
            come_last = len(self.rows) in values and 0 not in values
            spans = pairwise([0, *values] if come_last else [*values, len(self.rows)])
            for (start, stop), value in zip(spans, values.values(), strict=True):
                if name in self.banner:
                    amend((row for row in self.rows[start:stop] if name not in row.settings), "settings", {name: value})
                elif come_last:
                    amend(self.rows[start:stop], "preamble", {name: value})

    @cached_property
    def captions(self) -> set[Unit]:
        return captions_in(self.text)

    def add(self, format: str, row: Row, line: int | None = None) -> None:
        self.outline.settle()
        row.format, row.line, row.table, row.section = format, line or self.line, self.table, self.outline.section
        row.labels = {**self.outline.labels, **row.labels} if row.labels else self.outline.labels
        row.preamble = {**self.preamble, **row.preamble} if row.preamble else self.preamble
        if self.repetitions and format in BENCH_FORMATS and row.level == "model":
            row.repetitions = row.repetitions or self.repetitions
        self._lists.clear()
        self.rows.append(row)
        self.expects_totals = False

    @contextmanager
    def noting(self, line: int | None = None) -> Iterator[None]:
        """What is unreadable within it becomes a note."""
        try:
            yield
        except Unreadable as error:
            self.note(f"no row, since {error}", line)

    def note(self, cause: str, line: int | None = None) -> None:
        if cause not in self.causes and len(self.causes) >= _MOST_CAUSES:
            cause = _OTHER_CAUSES
        self.causes.setdefault(cause, []).append(line or self.line)

    @property
    def notes(self) -> list[Note]:
        notes = []
        for cause, repeated in self.causes.items():
            lines = list(dict.fromkeys(repeated))
            places = f"{self.place}s" if len(lines) > 1 else self.place
            notes.append(Note(f"{places} {listed(lines, _LISTED)}: {cause}", Kind.CAVEAT))
        return notes
