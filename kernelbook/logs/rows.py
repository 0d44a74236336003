"""A log's measurements."""

import gc
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

from kernelbook.device.builds import AUTO_FLASH_ATTN
from kernelbook.text import Document, Note, Table

Settings = Mapping[str, str | int]

BENCH_FORMATS = ("json", "csv", "sql", "table")  # llama-bench's, the most exact first

_BUILD_NUMBER = re.compile(r"\((\d{4,9})\)|\bb(\d{4,5})\b|^(\d{4,5})$")  # a shallow clone counts only its few commits
# A heading that is only a release, or has it in brackets. "b2048" is a batch size.
_RELEASE = re.compile(r"(?:^|, |\()(?:b|build )(?!1024|2048|4096|8192|16384)(\d{4,5})(?:$|, |\))", re.IGNORECASE)


@lru_cache(maxsize=256)
def _build_number(build: str | None, side: str | None, title: str | None) -> int | None:
    release = side if side and side.startswith("b") else ""
    found = _BUILD_NUMBER.search(build or release) or _RELEASE.search(f"{side}, {title}")
    return int(found[found.lastindex or 0]) if found else None


class Test(NamedTuple):
    """What a whole-model rate is of. None is a count that the log does not give."""

    kind: str  # pp, tg or pp+tg
    n_prompt: int | None
    n_gen: int | None
    depth: int | None

    @classmethod
    def of(cls, phase: str, tokens: int | None, depth: int | None) -> "Test":
        """`phase` is pp or tg."""
        return cls("pp", tokens, 0, depth) if phase == "pp" else cls("tg", 0, tokens, depth)

    def __str__(self) -> str:
        prompt, gen = f"pp{self.n_prompt or ''}", f"tg{self.n_gen or ''}"
        name = prompt if self.kind == "pp" else gen if self.kind == "tg" else f"{prompt}+{gen}"
        return f"{name} @ d{self.depth}" if self.depth else name


class Call(NamedTuple):
    """What an op's time is of. `params` leaves out those that have their usual value."""

    op: str
    params: str
    type_a: str | None = None
    m: int | None = None
    n: int | None = None
    k: int | None = None
    flops_per_run: int | None = None

    def __str__(self) -> str:
        return f"{self.op}({self.params})"


class Printed(NamedTuple):
    """What a table's own column of speedups says of a figure."""

    relative: float  # its speed, if that of the table's first run is 1
    rounding: float  # the share by which the figure itself may be off, for its few digits


@dataclass(slots=True)
class Row:
    """One measurement. The fields of its `test` are attributes too."""

    test: Test | Call
    tokens_per_s: float | None = None
    us_per_run: float | None = None
    gb_per_s: float | None = None  # if an op has no time
    stddev: float | None = None  # of the rate or the time, within one process
    samples: tuple[float, ...] = ()
    repetitions: int | None = None
    settings: Settings = field(default_factory=dict)
    details: Settings = field(default_factory=dict)  # what the run found, as opposed to what it was told
    preamble: Settings = field(default_factory=dict)  # what a command or a program's start says. It pairs no rows
    side: str | None = None
    title: str | None = None
    build: str | None = None
    in_order: bool = False  # it is of a table whose first run is the baseline, as the comparison script's are
    format: str = ""
    table: int = 0
    line: int = 0
    section: str = ""  # what stands above it, if that sets it apart from earlier rows
    printed: Printed | None = None

    def __getattr__(self, name: str) -> Any:
        if name in Test._fields or name in Call._fields:
            return getattr(self.test, name, None)
        raise AttributeError(name)

    @property
    def level(self) -> str:
        return "model" if isinstance(self.test, Test) else "op"

    @property
    def told(self) -> Settings:
        """All that the log says of how it was run."""
        return {**self.preamble, **self.settings}

    @property
    def build_number(self) -> int | None:
        """From its build, or from a side or a heading that is named after a release."""
        return _build_number(self.build, self.side, self.title)

    @property
    def predates_auto_flash_attn(self) -> bool:
        """A row that names no build is taken to be of the newest."""
        return (self.build_number or AUTO_FLASH_ATTN) < AUTO_FLASH_ATTN

    @property
    def value(self) -> float:
        return self.tokens_per_s or self.us_per_run or self.gb_per_s or 0.0

    @property
    def calls(self) -> int:
        """That this line of a profile stands for."""
        return int(self.details.get("calls", 1))

    @property
    def unit(self) -> str:
        return "t/s" if self.tokens_per_s else "us" if self.us_per_run else "GB/s"

    def as_dict(self) -> dict[str, Any]:
        return self.own_fields() | {"settings": self.settings, "details": self.details}

    def own_fields(self) -> dict[str, Any]:
        """Those that it shares with no other row."""
        fields = {"level": self.level, "test": str(self.test), **self.test._asdict(), "stddev": self.stddev}
        if isinstance(self.test, Test):
            fields.update(tokens_per_s=self.tokens_per_s, repetitions=self.repetitions, samples=self.samples)
        else:
            fields.update(us_per_run=self.us_per_run, gb_per_s=self.gb_per_s)
        fields.update(side=self.side, title=self.title, build=self.build, line=self.line)
        return fields


def names_in(rows: Iterable[Row]) -> list[str]:
    """Of their settings, which most rows share with others."""
    distinct = {id(row.settings): row.settings for row in rows}
    return list(dict.fromkeys(name for settings in distinct.values() for name in settings))


def amend(rows: Iterable[Row], field: str, amended: Callable[[Row], Settings]) -> None:
    """Replace their settings or their preamble. Rows that share both go on sharing them."""
    done: dict[tuple[int, int], tuple[Settings, ...]] = {}  # the originals are kept so that their ids stay their own
    for row in rows:
        if (key := (id(row.settings), id(row.preamble))) not in done:
            done[key] = amended(row), row.settings, row.preamble
        setattr(row, field, done[key][0])


def circumstances(row: Row) -> tuple[object, ...]:
    """Rows that agree in these are of one model, run in one way."""
    settings = id(row.settings) if row.settings else None
    preamble = id(row.preamble) if row.preamble else None
    phase = row.test.kind if isinstance(row.test, Test) else None
    size = row.details.get("size"), row.details.get("params")
    return settings, preamble, phase, size, row.side, row.title, row.section, row.build


def one_of_each(rows: Iterable[Row]) -> list[Row]:
    """The first row in each of the circumstances. A long log has few of them."""
    first: dict[object, Row] = {}
    for row in rows:
        first.setdefault(circumstances(row), row)
    return list(first.values())


@contextmanager
def in_bulk() -> Iterator[None]:
    """Rows hold no cycles, and the collector would walk all of them again and again."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


class Log(Document, list[Row]):
    """The rows in the order of their lines. `notes` name whatever looked like a measurement and gave no row."""

    def __init__(self, rows: Iterable[Row] = (), notes: Iterable[Note] = (), name: str = "the log") -> None:
        super().__init__(rows)
        self.notes, self.name = list(notes), name

    def json_lines(self) -> Iterator[str]:
        """Each row's `as_dict`. Most rows have the same few dozen settings, which are encoded once."""
        shared: dict[tuple[int, int], str] = {}
        for row in self:
            if (key := (id(row.settings), id(row.details))) not in shared:
                shared[key] = json.dumps({"settings": row.settings, "details": row.details})[1:]
            yield f"{json.dumps(row.own_fields())[:-1]}, {shared[key]}"

    def where(self, keep: Callable[[Row], bool]) -> "Log":
        return Log(filter(keep, self), self.notes, self.name)

    def as_table(self) -> Table:
        columns: dict[str, list[Any]] = {"line": [row.line for row in self]}
        for name in ("side", "title", "build"):
            if any(values := [getattr(row, name) for row in self]):
                columns[name] = values
        distinct = {id(row.settings): row for row in self}.values()
        for name in names_in(distinct):
            if name == "model" or len({row.settings.get(name) for row in distinct}) > 1:
                columns[f"{name} " if name in columns else name] = [row.settings.get(name) for row in self]
        own = [(str(row.test), float(f"{row.value:.9g}"), row.stddev, row.unit) for row in self]
        rows = [(*first, *last) for first, last in zip(zip(*columns.values(), strict=True), own, strict=True)]
        return Table([*columns, "test", "value", "stddev", "unit"], rows)

    def parts(self) -> list[Table]:
        return [self.as_table()]
