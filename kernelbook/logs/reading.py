"""`kb.read`: one pass over a log, in which each line goes to the reader that knows it."""

import re
import warnings

from kernelbook.errors import InputError
from kernelbook.logs import lines, source
from kernelbook.logs.found import Found
from kernelbook.logs.records import Records, read_sqlite
from kernelbook.logs.rows import Log, Row, in_bulk, names_in
from kernelbook.logs.tables import WIDEST, Tables
from kernelbook.text import plain

_LONGEST_LINE = 20_000  # outside JSON
_AHEAD = 4000  # characters
_BUILD = re.compile(r"build *: *(?:b\d+-)?(\w{0,40}) *(\(\d{1,9}\))?")
_FORMATS = "llama-bench's output, test-backend-ops perf, timing lines, per-op profiles and comparison tables"


def read(log: source.Source | Log) -> Log:
    """The measurements in a file, a string, or "-" for standard input. The format is detected.

    Whatever looks like a measurement and gives no row is warned of, and kept in the result's `notes`.
    """
    if isinstance(log, Log):
        return log
    (name, content), found = source.load(log), Found()
    name = plain(name)
    if isinstance(content, str):
        _scan(content, found)
    else:
        read_sqlite(content, name, found)
    rows = _once(found)
    if not rows:
        empty = isinstance(content, str) and not content.strip()
        cause = "; ".join(found.notes) or "it has a header and no rows" * bool(found.table)
        cause = cause or ("it is empty" if empty else f"what can be read is {_FORMATS}")
        raise InputError(f"{name} has no measurements: {cause}")
    if len(names_in(rows)) > WIDEST:
        raise InputError(f"{name} has more than {WIDEST} different settings, so it is no benchmark's output")
    for note in found.notes:
        warnings.warn(f"{name}, {note}", stacklevel=2)
    return Log(rows, found.notes, name)


@in_bulk()
def _scan(text: str, found: Found) -> None:
    def ahead() -> list[str]:
        return text[start : start + _AHEAD].split("\n", 9)[1:-1]

    def following() -> str:
        return next((bare for line in ahead() if (bare := line.strip()) and not bare.startswith("```")), "")

    tables = Tables(found, ahead)
    single, records = lines.Lines(found), Records(found, text)
    start, found.line, after_gap, built = 0, 1, True, 0
    while start < len(text):
        stop = text.find("\n", start)
        stop = len(text) if stop < 0 else stop
        if text.find("{", start, stop) >= 0 and (end := records.objects(start, stop)):
            found.line += text.count("\n", start, end)
            start, after_gap = end, False
            continue
        line = text[start:stop]
        bare = line.strip()
        if len(bare) < 2 or bare.startswith("```"):
            after_gap = after_gap or not bare
        elif len(line) > _LONGEST_LINE:
            found.note(f"passed over, since it has more than {_LONGEST_LINE:,} characters")
        else:
            is_label = False
            if "INSERT INTO" in line or ") VALUES ('" in line:
                records.insert(line)
            elif "CREATE TABLE" in line:
                records.create(start)
            elif bare.startswith("build") and (build := _BUILD.fullmatch(bare)):
                _name_build(found.rows[built:], " ".join(filter(None, build.groups())))
                built = len(found.rows)
            elif not single.read(line) and not tables.read(line, stop == len(text)):
                is_label = len(bare) < 200 and found.labels.read(bare, after_gap, following)
            after_gap = is_label
        start, found.line = stop + 1, found.line + 1
    single.end()
    records.end()
    for row in found.rows if single.has_baselines else ():
        row.side = row.side or (lines.OWN_SIDE if row.format == "timings" else None)


def _name_build(rows: list[Row], build: str) -> None:
    """The line follows its table."""
    tables = [row.table for row in rows if row.format == "table"]
    for row in rows:
        if row.format == "table" and row.table == tables[-1]:
            row.build = row.build or build or None


def _once(found: Found) -> list[Row]:
    """llama-bench's -oe prints each result in a second format. The more exact of the two is kept."""
    formats = [format for format in ("json", "csv", "sql", "table") if any(row.format == format for row in found.rows)]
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
