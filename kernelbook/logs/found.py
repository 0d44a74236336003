"""What reading has found so far."""

from collections.abc import Iterable
from itertools import pairwise

from kernelbook.logs.pasted.labels import Label, Labels, Sections
from kernelbook.logs.rows import BENCH_FORMATS, Row, Settings, amend
from kernelbook.logs.values import Unreadable
from kernelbook.text import Kind, Note, listed

_MOST_CAUSES = 12
_LISTED = 5  # lines that a note names
_OTHER_CAUSES = "no row, for yet other reasons"


class Found:
    def __init__(self) -> None:
        self.rows: list[Row] = []
        self.causes: dict[str, list[int]] = {}  # of the notes, with their lines
        self.labels, self.sections = Labels(), Sections()
        self.line, self.table = 0, 0
        self.place = "line"  # or row, in a database
        self.banner: Settings = {}
        self.preamble: Settings = {}
        self.repetitions: int | None = None  # that the last command asked for
        self.expects_totals = False  # a tool's closing timings sum up the table that it has just printed
        self._labelled = 0  # the first row under the last label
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
                if name in self.banner or come_last:
                    self._apply(name, value, self.rows[start:stop])

    def _apply(self, name: str, value: str, rows: list[Row]) -> None:
        if name in self.banner:
            amend(rows, "settings", lambda row: {**row.settings, name: row.settings.get(name, value)})
        else:
            amend(rows, "preamble", lambda row: {**row.preamble, name: value})

    @property
    def is_under_a_label(self) -> bool:
        """Whether one stands below the last row."""
        return self._labelled == len(self.rows)

    def label(self, label: Label) -> None:
        above = self.rows[self._labelled :]
        if above and (branch := self.labels.take_as_branch(label)):
            for row in above:
                row.side, row.title = row.side or branch, self.labels.title
        self.labels.add(label)
        self._labelled = len(self.rows)
        if not self.labels.names_a_side(label.text):
            self.sections.pass_over(label.text)

    def add(self, format: str, rows: Iterable[Row | Unreadable]) -> None:
        for row in rows:
            if isinstance(row, Unreadable):
                self.note(f"no row, since {row}")
                continue
            row.format, row.line, row.table = format, self.line, self.table
            row.side, row.title = row.side or self.labels.side, self.labels.title
            row.section = self.sections.of_the_next_row()
            row.preamble = {**self.preamble, **row.preamble} if row.preamble else self.preamble
            if self.repetitions and format in BENCH_FORMATS and row.level == "model":
                row.repetitions = row.repetitions or self.repetitions
            self._lists.clear()
            self.rows.append(row)
            self.labels.use()
            self.expects_totals = False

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
