"""Descriptors as mlir-aie and IRON write them."""

import re
from bisect import bisect
from math import prod
from typing import NamedTuple

from kernelbook.descriptors.pattern import Pattern
from kernelbook.errors import InputError

LONGEST_TEXT, _MOST_DIMENSIONS = 1 << 20, 16
_START = re.compile(r"\b(dma_bd|dma_memcpy_nd|TensorAccessPattern)\s*\(")
_REGION = re.compile(
    r"\b(mem|memtile_dma|shim_dma|runtime_sequence|dma_configure_task(?:_for)?)\b(?=[^\n{]*\{)(?= ?[(@])"
)
_TILES = {"mem": "core", "memtile_dma": "mem", "shim_dma": "shim"}
_TYPES = {1: "i8", 2: "bf16", 4: "i32"}


class Written(NamedTuple):
    """A pattern, with what else its text says, if it does."""

    pattern: Pattern
    elem_bytes: int | None = None
    elements: int | None = None  # in its buffer
    length: int | None = None
    tile: str | None = None  # if it stands in one's region


def numbers(text: str, what: str, constants: dict[str, str] | None = None) -> tuple[int, ...]:
    items = [item.strip() for item in text.strip().strip("[]()").strip().removesuffix(",").split(",")]
    if len(items) > _MOST_DIMENSIONS:
        raise InputError(f"{what} has {len(items):,} entries, and at most {_MOST_DIMENSIONS} are read")
    for place, item in enumerate(items):
        items[place] = (constants or {}).get(item, item)
        if item.startswith("%") and items[place] == item:
            raise InputError(f"{what} has {item[:40]}, which the text does not define: paste its arith.constant too")
        if not re.fullmatch(r"[-+]?[0-9]{1,18}", items[place]):
            raise InputError(f"{what} must be whole numbers, not {item[:40]!r}")
    return tuple(map(int, items))


def _number(text: str, what: str) -> int:
    first, *more = numbers(text, what)
    if more:
        raise InputError(f"{what} is one number, not {text[:40]!r}")
    return first


def _buffer(text: str) -> tuple[int | None, int | None]:
    """The bytes of an element, and the elements, of the first memref."""
    found = re.search(r"memref<\s*((?:(?:\d{1,18}|\?)x){0,16})([a-z]+)(\d{1,3})", text)
    if not found:
        return None, None
    if found[3] not in ("8", "16", "32"):
        raise InputError(f"a descriptor moves elements of 8, 16 or 32 bits, not {found[2]}{found[3]}")
    return int(found[3]) // 8, None if "?" in found[1] else prod(map(int, found[1].split("x")[:-1]))


def _keywords(text: str, known: tuple[str, ...]) -> dict[str, str]:
    """An unknown keyword may be a misspelling, which would change the pattern if it were passed over."""
    found = dict(re.findall(r"\b(\w+)\s*=\s*(\[[^\]]*\]|\([^)]*\)|[^\s,]+)", text))
    for name in found.keys() - {*known}:
        raise InputError(f"{name[:40]!r} is not one of its fields: {', '.join(known)}")
    return found


def _dma_bd(inside: str, after: str, constants: dict[str, str]) -> Written:
    elem_bytes, elements = _buffer(inside)
    if elem_bytes is None:
        raise InputError("it must start with a buffer and its type, as in dma_bd(%A : memref<4096xbf16>, 0, 4096)")
    fields = inside[inside.index(">") + 1 :] if ">" in inside else ""
    if re.match(r"\s*[a-z]", fields):
        given = _keywords(fields, ("offset", "len", "sizes", "strides"))
        sizes, strides = (numbers(given[n], n, constants) if n in given else () for n in ("sizes", "strides"))
    else:
        head, _, listed = fields.partition("[")
        given = (
            dict(zip(("offset", "len"), head.strip().strip(",").split(",", 1), strict=False))
            if head.strip(" ,\n\t")
            else {}
        )
        pair = r"<\s*size\s*=([^,<>]*),\s*stride\s*=([^,<>]*)>"
        if rest := re.sub(pair, "", listed).strip(" ,]\n\t"):
            raise InputError(f"its dimensions must each be <size = N, stride = N>, not {rest[:40]!r}")
        sizes, strides = (
            (numbers(",".join(side), "its dimensions") for side in zip(*re.findall(pair, listed), strict=True))
            if "<" in listed
            else ((), ())
        )
    offset, length = (
        _number(constants.get(given[n].strip(), given[n]), n) if n in given else None for n in ("offset", "len")
    )
    if not (sizes or strides):
        if (length or elements) is None:
            raise InputError("it gives no length, and its buffer has none")
        sizes, strides = (length if length is not None else (elements or 0) - (offset or 0),), (1,)
    return Written(Pattern(offset or 0, sizes, strides), elem_bytes, elements, length)


def _dma_memcpy_nd(inside: str, after: str, constants: dict[str, str]) -> Written:
    lists = re.findall(r"\[([^\[\]]*)\]", inside)
    if len(lists) != 3:
        raise InputError(f"it takes [offsets][sizes][strides], and has {len(lists)} lists")
    offsets, sizes, strides = (
        numbers(text, what, constants) for text, what in zip(lists, ("offsets", "sizes", "strides"), strict=True)
    )
    if len(offsets) != len(strides):
        raise InputError(f"there are {len(offsets)} offsets and {len(strides)} strides")
    start = sum(offset * stride for offset, stride in zip(offsets, strides, strict=True))
    own_type = re.match(r"\s*(\{[^{}]*\})?\s*:\s*memref<[^>]*", after)
    return Written(Pattern(start, sizes, strides), *_buffer(own_type[0] if own_type else ""))


def _tensor_access_pattern(inside: str, after: str, constants: dict[str, str]) -> Written:
    names = ("tensor_dims", "offset", "sizes", "strides")
    positional = re.findall(r"\[[^\]]*\]|\([^)]*\)|[^\s,]+", re.split(r"\b\w+\s*=", inside, maxsplit=1)[0])
    given = dict(zip(names, positional, strict=False)) | _keywords(inside, names)
    if missing := [name for name in names if name not in given]:
        raise InputError(f"it lacks {' and '.join(missing)}")
    extents, sizes, strides = (numbers(given[name], name) for name in names if name != "offset")
    return Written(Pattern(_number(given["offset"], "offset"), sizes, strides), None, prod(extents))


_READERS = {"dma_bd": _dma_bd, "dma_memcpy_nd": _dma_memcpy_nd, "TensorAccessPattern": _tensor_access_pattern}


def read(text: str) -> list[Written]:
    """Every descriptor in some MLIR or Python."""
    if len(text) > LONGEST_TEXT:
        raise InputError(f"the text has {len(text):,} characters, and at most {LONGEST_TEXT:,} are read")
    text = re.sub(
        r"(//|#\s|#(?=[\w. =]*TensorAccessPattern)).*",
        "",
        text.replace("\r\n", "\n").replace("\r", "\n").replace("\xa0", " "),
    )
    constants = dict(re.findall(r"(%[\w.$-]{1,80})\s*=\s*arith\.constant\s+(-?\d+)", text))
    opened = [(0, None), *((region.start(), _TILES.get(region[1])) for region in _REGION.finditer(text))]
    places, regions = zip(*opened, strict=True)
    starts, found = list(_START.finditer(text)), []
    for start, following in zip(starts, [*(s.start() for s in starts[1:]), len(text)], strict=False):
        own = text[start.end() : min(following, start.end() + 4096)]
        closed = re.match(r"(?:[^()]|\([^()]*\))*\)", own)
        try:
            if not closed:
                raise InputError("its bracket is never closed")
            written = _READERS[start[1]](closed[0][:-1], own[closed.end() :], constants)
        except InputError as error:
            raise InputError(f"{start[1]} on line {text.count(chr(10), 0, start.start()) + 1}: {error}") from None
        region = regions[bisect(places, start.start()) - 1] if start[1] == "dma_bd" else None
        found.append(written._replace(tile=region))
    if not found:
        raise InputError("the text has no aie.dma_bd, aiex.npu.dma_memcpy_nd or TensorAccessPattern")
    return found


def forms(pattern: Pattern, elem_bytes: int, elements: int | None = None) -> dict[str, str]:
    """The pattern in each syntax, always with four dimensions: the Python wrapper miscounts three."""
    pattern, elements = pattern.padded(), elements or max(pattern.reach[1] + 1, 1)
    offset, sizes, strides, length = pattern.offset, list(pattern.sizes), list(pattern.strides), prod(pattern.sizes[1:])
    memref = f"memref<{elements}x{_TYPES[elem_bytes]}>"
    pairs = ", ".join(f"<size = {size}, stride = {stride}>" for size, stride in pattern.dimensions)
    keywords = f"offset = {offset} len = {length} sizes = {sizes} strides = {strides}"
    found = {
        "dma_bd": f"aie.dma_bd(%buffer : {memref}, {offset}, {length}, [{pairs}])",
        "dma_bd_keywords": f"aie.dma_bd(%buffer : {memref} {keywords})",
        "python": f"TensorAccessPattern(tensor_dims=({elements},), offset={offset}, sizes={sizes}, strides={strides})",
    }
    # This form has no offset of its own: it starts at a sum of multiples of the strides, if there is one.
    offsets, rest = [0] * len(strides), offset
    for place in [-1] if strides[-1] == 1 else sorted(range(len(strides)), key=lambda place: -strides[place]):
        offsets[place], rest = divmod(rest, strides[place]) if strides[place] > 0 else (0, rest)
    if not rest:
        attributes = "{id = 0 : i64, metadata = @channel}"
        found["dma_memcpy_nd"] = f"aiex.npu.dma_memcpy_nd(%buffer{offsets}{sizes}{strides}) {attributes} : {memref}"
    return found
