"""What reading has found so far."""

from collections.abc import Iterable

from kernelbook.logs.labels import Labels
from kernelbook.logs.rows import Row
from kernelbook.logs.values import Unreadable

_MOST_NOTES = 12


class Found:
    def __init__(self) -> None:
        self.rows: list[Row] = []
        self.labels, self.line, self.table, self.place = Labels(), 0, 0, "line"
        self._causes: dict[str, list[int]] = {}
        self._unlisted = 0

    def add(self, format: str, rows: Iterable[Row | Unreadable]) -> None:
        for row in rows:
            if isinstance(row, Unreadable):
                self.note(f"no row, since {row}")
            else:
                row.format, row.line, row.table, row.title = format, self.line, self.table, self.labels.title
                row.side = row.side or self.labels.side
                self.rows.append(row)
                self.labels.unused = None

    def note(self, cause: str, line: int | None = None) -> None:
        if cause in self._causes or len(self._causes) < _MOST_NOTES:
            self._causes.setdefault(cause, []).append(line or self.line)
        else:
            self._unlisted += 1

    @property
    def notes(self) -> list[str]:
        notes = []
        for cause, repeated in self._causes.items():
            lines = list(dict.fromkeys(repeated))
            more = f" and {len(lines) - 5:,} more" * (len(lines) > 5)
            notes.append(f"{self.place}{'s' * (len(lines) > 1)} {', '.join(map(str, lines[:5]))}{more}: {cause}")
        return notes + [f"{self._unlisted:,} more {self.place}s gave no row"] * bool(self._unlisted)
