"""Results with named fields, in JSON, SQL text and SQLite. SQL is only ever parsed."""

import csv
import json
import re
import sqlite3
from contextlib import closing
from pathlib import Path
from typing import Any

from kernelbook.errors import InputError
from kernelbook.logs.formats import phase_tables, replies
from kernelbook.logs.formats.fields import add_result
from kernelbook.logs.found import Found

_RESULT_KEYS = {"avg_ts", "avg_ns"} | replies.JSON_KEYS | phase_tables.JSON_KEYS
_LONGEST = 1 << 20  # characters in one result
_DECODER = json.JSONDecoder()
_FLAT = re.compile(r'\{(?:[^{}"]++|"(?:[^"\\\n]++|\\.)*+"|")*+(\})?')
_KEYS = re.compile(r'"(?:avg_ts|build_commit|n_prompt|model_type|prompt_n|predicted_n|n_kv_max|speed_pp)"')
_CLOSING = re.compile(r"^ *+\] *+$", re.MULTILINE)  # with -oe, other output comes before it
_PAIR = re.compile(r'"(\w{1,40})"\s*+:\s*+("[^"\n]*+"|\[[^\]\n]*+\]|[^,\s}]++)')
_INSERT = re.compile(r'INSERT INTO ["`]?(\w{1,60})["`]?\s*+(?:\(([^()]*+)\)\s*+)?VALUES\s*+\(', re.IGNORECASE)
_CREATE = re.compile(r'CREATE TABLE (?:IF NOT EXISTS )?["`]?(\w{1,60})["`]?\s*+\(([^();]{0,5000}+)\)', re.IGNORECASE)


def _loosely(text: str) -> dict[str, Any]:
    """The fields of an object that has a log line inside it, or a bare nan, or a Windows path."""
    fields = {}
    for key, value in _PAIR.findall(text):
        try:
            fields[key] = json.loads(value)
        except (ValueError, RecursionError):
            fields[key] = value.strip('"')
    return fields


class JsonObjects:
    def __init__(self, found: Found) -> None:
        self.found, self.text = found, found.text
        self.open_array: int | None = None  # the line of a JSON array that has not been closed
        self.last_end = 0

    def read(self, start: int, stop: int) -> int | None:
        """Read the JSON objects that start in this line. Gives the end of the last, if any is a result."""
        text, end = self.text, None
        while (start := text.find("{", start, stop)) >= 0:
            after, fields = self._object(start)
            if fields is not None:
                if self.open_array is None and text[max(start - 200, 0) : start].rstrip().endswith("["):
                    self.open_array = self.found.line
                    self.found.table += 1
                self._add(fields)
                if text[after : after + 200].lstrip().startswith("]"):
                    self.open_array = None
                end = self.last_end = after
            start = after
        return end

    def _object(self, start: int) -> tuple[int, dict[str, Any] | None]:
        """Where it ends, and its fields if it is a result. A result holds no other object."""
        text = self.text
        inner = text.find("{", start + 1, start + _LONGEST)
        if (close := text.find("}", start, inner if inner > 0 else start + _LONGEST)) > 0:
            try:
                fields = _DECODER.raw_decode(text[start : close + 1])[0]
                return close + 1, fields if _RESULT_KEYS & fields.keys() else None
            except (ValueError, RecursionError):
                pass
        found = _FLAT.match(text, start, start + _LONGEST)
        assert found
        if not _KEYS.search(found[0][:2000]):
            return found.end() if found[1] or inner < 0 else min(found.end(), inner), None
        if found[1]:
            return found.end(), _loosely(found[0])
        last = max((pair.end() for pair in _PAIR.finditer(found[0])), default=1)
        return start + last, {}

    def _add(self, fields: dict[str, Any]) -> None:
        if not fields:
            self.found.note("no row, since this JSON object is cut off")
        elif replies.JSON_KEYS & fields.keys():
            replies.add_json(fields, self.found)
        elif phase_tables.JSON_KEYS & fields.keys():
            phase_tables.add_record(fields, self.found)
        elif not add_result(fields, fields.values(), self.found, "json"):
            self.found.note("no row, since this JSON object has no avg_ts")

    def end(self) -> None:
        if self.open_array is not None and not _CLOSING.search(self.text, self.last_end):
            cause = "this JSON array is not closed: the run was cut short, and later tests may be missing"
            self.found.note(cause, self.open_array)
        self.open_array = None


class Statements:
    def __init__(self, found: Found) -> None:
        self.found, self.text = found, found.text
        self.schemas: dict[str, tuple[str, ...]] = {}

    def create(self, start: int) -> None:
        """The column names, which a dump's INSERTs leave out."""
        if found := _CREATE.search(self.text, start, start + 6000):
            self.schemas[found[1]] = tuple(part.split()[0].strip('"`') for part in found[2].split(",") if part.strip())

    def insert(self, line: str) -> None:
        if not (found := _INSERT.search(line)) or not (body := line[found.end() :].rstrip()).endswith((");", "')")):
            self.found.note("no row, since this INSERT is cut off or damaged")
            return
        names = self.schemas.setdefault(found[2], ()) if found[2] else self.schemas.get(found[1], ())
        if found[2] and not names:
            names = self.schemas[found[2]] = tuple(name.strip(' "`') for name in found[2].split(","))
        body = body.removesuffix(";")[:-1]
        cells = body[1:-1].split("', '")  # llama-bench does not escape a quote within a value
        if len(cells) != len(names):
            cells = [
                "" if cell == "NULL" else cell
                for cell in next(csv.reader([body[:100_000]], quotechar="'", skipinitialspace=True), [])
            ]
        if len(cells) != len(names):
            self.found.note("no row, since this INSERT's values do not match its columns")
        else:
            add_result(names, cells, self.found, "sql")


def read_sqlite(database: Path | bytes, name: str, found: Found) -> None:
    """Plain tables only, since a view could compute anything."""
    found.place = "row"
    address = f"{database.resolve().as_uri()}?mode=ro" if isinstance(database, Path) else ":memory:"
    try:
        with closing(sqlite3.connect(address, uri=True)) as connection:
            if isinstance(database, bytes):
                connection.deserialize(database)
            connection.text_factory = lambda raw: raw.decode(errors="replace")
            connection.execute("PRAGMA trusted_schema = OFF")
            tables = "SELECT name FROM sqlite_master WHERE type = 'table' AND rootpage > 0"
            for (table,) in connection.execute(tables).fetchall():
                cursor = connection.execute('SELECT * FROM "{}"'.format(str(table).replace('"', '""')))
                for cells in cursor:
                    if not add_result((one[0] for one in cursor.description), cells, found, "sql", found.line + 1):
                        break
                    found.line += 1
    except (sqlite3.Error, UnicodeError, MemoryError) as error:
        if not found.rows:
            raise InputError(f"{name} is a SQLite file that is cut off or damaged: {error!r:.100}") from None
        found.note("the database is cut off or damaged after this")
