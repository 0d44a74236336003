"""What MLIR says around a descriptor: its device, its tile, its kind of region, and the names that it can see."""

import re
from collections import ChainMap
from collections.abc import Iterator
from typing import NamedTuple

from kernelbook.descriptors.written import Buffer, KnownAtRunTime, Place, items_of, number
from kernelbook.errors import InputError

NAME = r"%[\w.$-]{1,80}"
_TOKEN = re.compile(
    rf"""(?P<descriptor>\b(?:dma_bd|dma_memcpy_nd|TensorAccessPattern))"?\s*\(
    | (?P<name>{NAME})\s*=\s*"?(?P<defined>arith\.constant|aie\.(?:tile|logical_tile|buffer))\b"?
    | \b(?P<region>device|mem|memtile_dma|shim_dma|runtime_sequence|bd_chain|dma_configure_task(?:_for)?)\b"?(?=\ ?[(@])
    | (?P<brace><\{{|[{{}}])""",
    re.VERBOSE,
)
_STATIC_REGIONS = {"mem": "core", "memtile_dma": "mem", "shim_dma": "shim"}
_ROOMIEST_FIRST = ("shim", "mem", "core")
_MEM_ROWS = {"xcvc1902": 0, "xcve2802": 2}  # every other device has one row of mem tiles
_LONGEST_HEAD = 400  # characters after an op's name that can say something of it


class _Tile(NamedTuple):
    kind: str


class _Buffer(NamedTuple):
    tile: str
    address: int


_Value = int | _Tile | _Buffer


class Scope(NamedTuple):
    place: Place
    tile: str | None  # the name of the tile whose region this is
    values: ChainMap[str, _Value]
    declared: frozenset[str]  # every name that the text gives a meaning, in any scope

    def number(self, text: str, what: str) -> int:
        """A literal, or the name of a constant."""
        name = text.strip()
        if not name.startswith("%"):
            return number(name, what)
        value = self.values.get(name)
        if isinstance(value, int):
            return value
        if name in self.declared:
            raise KnownAtRunTime(f"{what} has {name[:40]}, which is known only at run time")
        raise InputError(f"{what} has {name[:40]}, which the text does not define: paste its arith.constant too")

    def numbers(self, text: str, what: str) -> tuple[int, ...]:
        return tuple(self.number(item, what) for item in items_of(text, what))

    def buffer(self, name: str, memref: str | None) -> Buffer:
        found = self.values.get(name)
        if not isinstance(found, _Buffer):
            return Buffer(name, memref)
        return Buffer(name, memref, found.address, is_foreign=self.tile not in (None, found.tile))

    def kind_of(self, tile: str) -> str | None:
        found = self.values.get(tile)
        return found.kind if isinstance(found, _Tile) else None


def _first(pattern: str, text: str) -> str:
    found = re.search(pattern, text)
    return found[1] if found else ""


def _tile_in_row(row: int, device: str | None) -> _Tile:
    if row == 0:
        return _Tile("shim")
    return _Tile("mem" if row <= _MEM_ROWS.get(device or "", 1) else "core")


def _defined(op: str, rest: str, scope: Scope) -> _Value | None:
    """`rest` is what follows the op's name in its line, in the usual form or the generic one."""
    if op == "arith.constant":
        value = _first(r"^(?:\(\) *<?\{value =)?\s*(-?\d{1,18})(?![\w.])", rest)
        return int(value) if value else None
    if op == "aie.buffer":
        return _Buffer(_first(rf"({NAME})", rest), int(_first(r"\baddress\s*=\s*(\d{1,18})", rest) or 0))
    if op == "aie.logical_tile":
        kind = _first(r"^\s*<(Shim|Mem|Core)", rest)
        return _Tile(kind.lower()) if kind else None
    row = _first(r"^\s*\(\s*\d+\s*,\s*(\d{1,9})", rest) or _first(r"\brow\s*=\s*(\d{1,9})", rest)
    return _tile_in_row(int(row), scope.place.device) if row else None


def _tile_of_chain(symbol: str, text: str, scope: Scope) -> str | None:
    """A chain is judged on the tightest tile that starts it."""
    starts = re.findall(rf"dma_start_bd_chain\s+{re.escape(symbol)}\b[^@]{{0,400}}?\bon\s*\(\s*({NAME})", text)
    kinds = [kind for tile in starts if (kind := scope.kind_of(tile))]
    return max(kinds, key=_ROOMIEST_FIRST.index, default=None)


def _inside(region: str, head: str, text: str, outer: Scope) -> Scope:
    """The scope of a region, whose op is followed by `head`."""
    device = outer.place.device
    tile = _first(rf"^\s*\(\s*({NAME})", head)
    if region == "device":
        place = Place(device=_first(r"^\s*\(\s*(\w+)", head) or None)
    elif region in _STATIC_REGIONS:
        place = Place(_STATIC_REGIONS[region], is_static=True, device=device)
    elif region == "bd_chain":
        place = Place(_tile_of_chain(_first(r"(@[\w.$-]+)", head), text, outer), device=device)
    elif region == "dma_configure_task":
        place = Place(outer.kind_of(tile), receives="S2MM" in head.partition("{")[0], device=device)
    else:
        place = Place(device=device)
    return outer._replace(place=place, tile=tile if place.is_static else None)


def descriptors_in(text: str) -> Iterator[tuple[re.Match[str], Scope]]:
    """The start of each, up to its opening bracket, with the scope in which it stands."""
    declared = frozenset(re.findall(rf"({NAME})\s*[:=]", text))
    scopes = [Scope(Place(), None, ChainMap(), declared)]
    opening: Scope | None = None  # a region whose brace has not come yet
    for token in _TOKEN.finditer(text):
        scope = scopes[-1]
        head = text[token.end() : token.end() + _LONGEST_HEAD]
        if token["descriptor"]:
            yield token, scope
        elif token["name"]:
            value = _defined(token["defined"], head.partition("\n")[0], scope)
            if value is not None:
                scope.values[token["name"]] = value
        elif token["region"]:
            opening = _inside(token["region"], head, text, scope)
        elif token["brace"] == "<{":  # the generic form's properties, which come before the region
            scopes.append(scope)
        elif token["brace"] == "{":
            scopes.append((opening or scope)._replace(values=scope.values.new_child()))
            opening = None
        elif len(scopes) > 1:
            scopes.pop()
