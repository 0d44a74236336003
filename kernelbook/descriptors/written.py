"""A descriptor as its text gives it, with where it stands."""

import re
from typing import NamedTuple

from kernelbook.descriptors.pattern import Pattern
from kernelbook.errors import InputError

_MOST_DIMENSIONS = 16


class Place(NamedTuple):
    """A descriptor with nothing around it is taken as a runtime task's."""

    tile: str | None = None  # shim, mem or core
    is_static: bool = False  # it is in a tile's own DMA region, and not in a runtime task
    receives: bool = False  # its task is S2MM
    device: str | None = None


class Iteration(NamedTuple):
    """The `iteration` attribute of a static descriptor."""

    size: int
    stride: int
    current: int


class Padding(NamedTuple):
    """Zeros around one dimension."""

    before: int
    after: int


class Attributes(NamedTuple):
    text: str = ""  # as it was written, so that a repair can repeat it
    iteration: Iteration | None = None
    bd_ids: tuple[int, ...] = ()  # its own, and the next in its chain
    packet_type: int = 0
    packet_id: int = 0
    burst_length: int = 0


class Buffer(NamedTuple):
    name: str = "%buffer"
    memref: str | None = None
    address: int = 0  # in bytes
    is_foreign: bool = False  # it lies on another tile than the descriptor's


class Written(NamedTuple):
    """None is what the text does not say."""

    pattern: Pattern
    elem_bytes: int | None = None
    elements: int | None = None  # in its buffer
    length: int | None = None
    syntax: str = "python"  # the form in which a repair is printed
    lists_dimensions: bool = True
    padding: tuple[Padding, ...] = ()
    attributes: Attributes = Attributes()
    buffer: Buffer = Buffer()
    place: Place = Place()
    line: int | None = None


class Unchecked(NamedTuple):
    name: str
    line: int
    reason: str
    is_dynamic: bool  # the text was understood, and a value in it is known only at run time

    def __str__(self) -> str:
        return f"{self.name} on line {self.line}: {self.reason}"


class KnownAtRunTime(InputError):
    """A descriptor has an operand that is no constant."""


def items_of(text: str, what: str) -> list[str]:
    """Of a list, with or without its brackets."""
    inside = text.strip().strip("[]()").strip().removesuffix(",")
    items = [item.strip() for item in inside.split(",")]
    if len(items) > _MOST_DIMENSIONS:
        raise InputError(f"{what} has {len(items):,} entries, and at most {_MOST_DIMENSIONS} are read")
    return items


def number(text: str, what: str) -> int:
    if not re.fullmatch(r"[-+]?[0-9]{1,18}", text.strip()):
        raise InputError(f"{what} must be whole numbers, not {text.strip()[:40]!r}")
    return int(text)


def numbers(text: str, what: str) -> tuple[int, ...]:
    return tuple(number(item, what) for item in items_of(text, what))


def keywords(text: str, known: tuple[str, ...]) -> dict[str, str]:
    """An unknown keyword may be a misspelling, which would change the pattern if it were passed over."""
    found = dict(re.findall(r"\b(\w+)\s*=\s*(\[[^\]]*\]|\([^)]*\)|[^\s,]+)", text))
    for name in found:
        if name not in known:
            raise InputError(f"{name[:40]!r} is not one of its fields: {', '.join(known)}")
    return found
