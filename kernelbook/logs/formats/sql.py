"""Results in SQL text and SQLite, of llama-bench and test-backend-ops. SQL is only ever parsed."""

import csv
import re
import sqlite3
from contextlib import closing
from pathlib import Path

from kernelbook.errors import InputError
from kernelbook.logs.found import Found
from kernelbook.logs.pasted.columns import columns

_INSERT = re.compile(r'INSERT INTO ["`]?(\w{1,60})["`]?\s*+(?:\(([^()]*+)\)\s*+)?VALUES\s*+\(', re.IGNORECASE)
_CREATE = re.compile(r'CREATE TABLE (?:IF NOT EXISTS )?["`]?(\w{1,60})["`]?\s*+\(([^();]{0,5000}+)\)', re.IGNORECASE)


class Statements:
    def __init__(self, found: Found, text: str) -> None:
        self.found, self.text = found, text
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
        elif (header := columns(names)).is_record:
            self.found.add("sql", header.rows(cells))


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
                header = columns(tuple(column[0] for column in cursor.description))
                for cells in cursor if header.is_record else ():
                    found.line += 1
                    found.add("sql", header.rows(cells))
    except (sqlite3.Error, UnicodeError, MemoryError) as error:
        if not found.rows:
            raise InputError(f"{name} is a SQLite file that is cut off or damaged: {error!r:.100}") from None
        found.note("the database is cut off or damaged after this")
