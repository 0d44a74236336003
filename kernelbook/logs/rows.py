"""A log's measurements."""

import gc
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from operator import attrgetter
from pathlib import PureWindowsPath
from typing import Any, NamedTuple, TypeVar

from kernelbook.device.builds import AUTO_FLASH_ATTN
from kernelbook.text import Document, Note, Table

Settings = Mapping[str, str | int]
_Item = TypeVar("_Item")

BENCH_FORMATS = ("json", "csv", "sql", "table", "list")  # llama-bench's, the most exact first
DEFAULTS: Settings = {"n_ubatch": 512, "n_batch": 2048, "type_k": "f16", "type_v": "f16"}  # of a row that lacks one
TIMES = ("us", "time")  # the units of which less is better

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

    kind: str | None  # pp, tg or pp+tg
    n_prompt: int | None
    n_gen: int | None
    depth: int | None

    @classmethod
    def of(cls, phase: str, tokens: int | None, depth: int | None) -> "Test":
        """`phase` is pp or tg."""
        return cls("pp", tokens, 0, depth) if phase == "pp" else cls("tg", 0, tokens, depth)

    def __str__(self) -> str:
        prompt, gen = f"pp{self.n_prompt or ''}", f"tg{self.n_gen or ''}"
        name = {"pp": prompt, "tg": gen, "pp+tg": f"{prompt}+{gen}", None: ""}[self.kind]
        return f"{name} @ d{self.depth}".strip() if self.depth else name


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


UNNAMED = Test(None, None, None, None)  # its labels say what it is


class Printed(NamedTuple):
    """A ratio that a table gives beside a figure."""

    ratio: float
    slack: float  # by which it may be off, for its few digits
    is_gain: bool  # it is called a speedup, so over 1 is better

    def fits(self, ratio: float, slack: float) -> bool:
        """`slack` is a share of `ratio`."""
        return abs(self.ratio - ratio) <= self.slack + (slack + 0.002) * ratio


@dataclass(slots=True)
class Row:
    """One measurement. The fields of its `test` are attributes too."""

    test: Test | Call
    value: float
    unit: str = "t/s"  # or us, GB/s, GFLOPS, or just rate or time
    stddev: float | None = None  # within one process
    samples: tuple[float, ...] = ()
    repetitions: int | None = None
    settings: Settings = field(default_factory=dict)
    details: Settings = field(default_factory=dict)  # what the run found, as opposed to what it was told
    preamble: Settings = field(default_factory=dict)  # what a command or a program's start says. It pairs no rows
    labels: Mapping[str, str] = field(default_factory=dict)  # of the headings above it and of its column, by axis
    axis: str | None = None  # the label or the setting along which the runs lie
    build: str | None = None
    format: str = ""
    table: int = 0
    line: int = 0
    section: str = ""  # what stands above it, if that sets it apart from earlier rows
    printed: Sequence[Printed] = ()
    rounding: float = 0  # the share by which a table's figure may be off, for its few digits

    tokens_per_s = property(lambda row: row.value if row.unit == "t/s" else None)
    us_per_run = property(lambda row: row.value if row.unit == "us" else None)
    gb_per_s = property(lambda row: row.value if row.unit == "GB/s" else None)

    def __getattr__(self, name: str) -> Any:
        if name in Test._fields or name in Call._fields:
            return getattr(self.test, name, None)
        raise AttributeError(name)

    def attribute(self, name: str) -> Any:
        """A label or a setting, or its side, title, build, table, section or size."""
        if name in self.labels or name == "size":
            return self.labels.get(name, self.details.get(name))
        if name in ("side", "title", "build", "table", "section") and name not in self.settings:
            return getattr(self, name)
        value = self.settings.get(name, DEFAULTS.get(name) if self.level == "model" else None)
        return PureWindowsPath(str(value)).name if name == "model_filename" and value else value

    def along(self, axis: str) -> str:
        """Its label on that axis, or an empty one."""
        value = self.attribute(axis)
        return "" if value is None else f"table {value}" if axis == "table" else str(value)

    def speedup(self, before: float, after: float) -> float:
        """Of two values in its unit."""
        return before / after if self.is_a_time else after / before

    @property
    def side(self) -> str | None:
        return self.axis and (self.along(self.axis) or "unnamed")

    @property
    def title(self) -> str | None:
        return ", ".join(text for name, text in self.labels.items() if name != self.axis) or None

    @property
    def is_a_time(self) -> bool:
        return self.unit in TIMES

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
    def calls(self) -> int:
        """That this line of a profile stands for."""
        return int(self.details.get("calls", 1))

    def as_dict(self) -> dict[str, Any]:
        return self.own_fields() | {"settings": self.settings, "details": self.details}

    def own_fields(self) -> dict[str, Any]:
        """Those that it shares with no other row."""
        fields = {"level": self.level, "test": str(self.test), **self.test._asdict(), "stddev": self.stddev}
        if isinstance(self.test, Test):
            fields.update(tokens_per_s=self.tokens_per_s, repetitions=self.repetitions, samples=self.samples)
        else:
            fields.update(us_per_run=self.us_per_run, gb_per_s=self.gb_per_s)
        return fields | {name: getattr(self, name) for name in ("value", "unit", "side", "title", "build", "line")}


def names_in(rows: Iterable[Row], field: str = "settings") -> list[str]:
    """Of their settings or their labels, which most rows share with others."""
    distinct = {id(own): own for own in map(attrgetter(field), rows)}
    return list(dict.fromkeys(name for own in distinct.values() for name in own))


def labels_along(name: str, rows: Iterable[Row]) -> list[str]:
    return list(dict.fromkeys(row.along(name) for row in rows))


def grouped(items: Iterable[_Item], key: Callable[[_Item], Any]) -> dict[Any, list[_Item]]:
    groups: dict[Any, list[_Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def amend(rows: Iterable[Row], field: str, changes: Settings) -> None:
    """Their settings, preamble or labels. Rows that share those go on sharing them."""
    for sharing in grouped(rows, lambda row: id(getattr(row, field))).values():
        amended = {**getattr(sharing[0], field), **changes}
        for row in sharing:
            setattr(row, field, amended)


def circumstances(row: Row) -> tuple[object, ...]:
    """Rows that agree in these are of one model, run in one way."""
    shared = [id(own) if own else None for own in (row.settings, row.preamble)]
    size = row.details.get("size"), row.details.get("params")
    return *shared, *row.labels.values(), row.axis, row.kind, size, row.section, row.build, row.table


def one_of_each(rows: Iterable[Row]) -> list[Row]:
    """The first row in each of the circumstances. A long log has few of them."""
    return [own[0] for own in grouped(rows, circumstances).values()]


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
