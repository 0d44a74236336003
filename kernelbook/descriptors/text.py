"""Finding every descriptor in some Python or MLIR, as people write it or in the generic form of the compiler."""

import re
from math import prod
from typing import NamedTuple

from kernelbook.descriptors.pattern import Pattern
from kernelbook.descriptors.scopes import NAME, Scope, descriptors_in
from kernelbook.descriptors.written import (
    Attributes,
    Iteration,
    KnownAtRunTime,
    Padding,
    Place,
    Unchecked,
    Written,
    keywords,
    number,
    numbers,
)
from kernelbook.errors import InputError

LONGEST_TEXT = 1 << 20
_LONGEST_DESCRIPTOR = 4096
# A Python comment may lack the space after its mark, and an MLIR attribute starts with that mark too.
_COMMENT = re.compile(r"(//|#\s|#(?=[\w. =]*TensorAccessPattern)).*")
_TO_THE_CLOSING_BRACKET = re.compile(r"(?:[^()]|\([^()]*\))*\)")

_MEMREF = re.compile(r"memref\s*<((?:\s*(?:\d{1,18}|\?|\*)\s*x){0,16})\s*([^\s,>]{1,60})(\s*,[^<>]*)?\s*>")
_DIMENSION = re.compile(r"<\s*size\s*=([^,<>]*),\s*stride\s*=([^,<>]*)>")
_PADDING = re.compile(r"<\s*const_pad_before\s*=([^,<>]*),\s*const_pad_after\s*=([^,<>]*)>")
_PADDINGS = re.compile(rf"(?:\bpad|,)?\s*\[\s*(?:{_PADDING.pattern}\s*,?\s*)+\]")
_DICTIONARY = re.compile(r"\s*<?\{([^{}]*)\}>?")
_ATTRIBUTE = re.compile(r"(?:[^,<\[]|<(?:[^<>]|<[^<>]*>)*>|\[[^\]]*\])+")
_DYNAMIC = "-9223372036854775808"  # in a generic op's list, it stands for the next operand

# These say nothing of the addresses or of the descriptor's fields.
_BOOKKEEPING = {"id", "metadata", "issue_token", "operandSegmentSizes"}
_RUN_TIME_OFFSETS = {"offset_parameter", "offset_state_table_idx"}
_MEMCPY_PADDING = {f"d{dimension}_zero_{end}" for dimension in range(3) for end in ("before", "after")}
_GENERIC_FIELDS = {"static_offset", "static_len", "static_offsets", "static_sizes", "static_strides", "pad_dimensions"}


class _Memref(NamedTuple):
    text: str | None = None
    elem_bytes: int | None = None
    elements: int | None = None


def _memref(text: str) -> _Memref:
    """The first in `text`."""
    found = _MEMREF.search(text)
    if not found:
        if "memref" in text:
            raise InputError("its buffer's type is not a plain memref of numbers, such as memref<4096xbf16>")
        return _Memref()
    bits = re.fullmatch(r"(?:[su]?i|b?f)(8|16|32|64|128)", found[2])
    if not bits:
        raise InputError(f"the size of an element of type {found[2]} is not known")
    extents = [extent.strip() for extent in found[1].split("x")[:-1]]
    elements = prod(map(int, extents)) if all(map(str.isdecimal, extents)) else None
    return _Memref(found[0], int(bits[1]) // 8, elements)


def _named(text: str) -> dict[str, str]:
    """The entries of an attribute dictionary."""
    entries = (entry.partition("=") for entry in _ATTRIBUTE.findall(text) if entry.strip())
    return {name.strip(): value.strip() for name, _, value in entries}


def _dictionaries(after: str) -> tuple[dict[str, str], str]:
    """The attributes that follow an op's bracket, and the text after them."""
    given: dict[str, str] = {}
    while found := _DICTIONARY.match(after):
        given |= _named(found[1])
        after = after[found.end() :]
    if re.match(r"\s*<?\{", after):
        raise InputError("its attributes are cut off, or nested")
    return given, after


def _integer(given: dict[str, str], name: str) -> int:
    """Such as `3 : i32`."""
    return number(given.get(name, "0").partition(":")[0], name)


def _structure(given: dict[str, str], name: str, fields: tuple[str, ...]) -> list[int]:
    """The numbers of an attribute such as `#aie.packet_info<pkt_type = 0, pkt_id = 1>`."""
    found = keywords(given[name].partition("<")[2].rstrip("> "), fields)
    if len(found) < len(fields):
        raise InputError(f"its {name} needs {', '.join(fields)}")
    return [number(found[field], name) for field in fields]


def _attributes(given: dict[str, str]) -> Attributes:
    understood = {"iteration", "packet", "bd_id", "next_bd_id", "burst_length"} | _BOOKKEEPING | _GENERIC_FIELDS
    for name in given:
        if name in _RUN_TIME_OFFSETS:
            raise KnownAtRunTime(f"its {name} moves it by an offset that is known only at run time")
        is_unused = name in _MEMCPY_PADDING and _integer(given, name) == 0
        if name not in understood and not is_unused:
            raise InputError(f"its attribute {name[:40]!r} is not understood")
    iteration = Iteration(*_structure(given, "iteration", Iteration._fields)) if "iteration" in given else None
    packet_type, packet_id = _structure(given, "packet", ("pkt_type", "pkt_id")) if "packet" in given else (0, 0)
    repeated = given.keys() - _GENERIC_FIELDS - {"operandSegmentSizes"}
    return Attributes(
        text=", ".join(f"{name} = {value}" for name, value in given.items() if name in repeated),
        iteration=iteration,
        bd_ids=tuple(_integer(given, name) for name in ("bd_id", "next_bd_id") if name in given),
        packet_type=packet_type,
        packet_id=packet_id,
        burst_length=_integer(given, "burst_length"),
    )


def _filled(array: str, operands: list[str]) -> str:
    """A generic op's `array<i64: …>` as a plain list. It uses up the operands that it stands for."""
    items = [item.strip() for item in array.partition(":")[2].rstrip("> ").split(",")]
    if items.count(_DYNAMIC) > len(operands):
        raise InputError("it has fewer operands than its lists stand for")
    return ", ".join(operands.pop(0) if item == _DYNAMIC else item for item in items)


def _generic_fields(operands: list[str], given: dict[str, str]) -> dict[str, str]:
    """A generic dma_bd's offset, len, sizes and strides, as the usual form would spell them."""
    counts = re.findall(r"\d+", given.get("operandSegmentSizes", "").partition(":")[2])
    fields = {}
    for place, name in enumerate(("offset", "len"), start=1):
        if counts[place : place + 1] == ["1"] and operands:
            fields[name] = operands.pop(0)
        elif f"static_{name}" in given:
            fields[name] = str(_integer(given, f"static_{name}"))
    for name in ("sizes", "strides"):
        if listed := _filled(given.get(f"static_{name}", ""), operands):
            fields[name] = listed
    return fields


def _positional_fields(text: str) -> dict[str, str]:
    """The older form: `, offset, len, [<size = N, stride = N>, …]`."""
    head, _, listed = text.partition("[")
    values = head.strip(" ,\n\t").split(",", 1) if head.strip(" ,\n\t") else []
    fields = dict(zip(("offset", "len"), values, strict=False))
    if rest := _DIMENSION.sub("", listed).strip(" ,]\n\t"):
        raise InputError(f"its dimensions must each be <size = N, stride = N>, not {rest[:40]!r}")
    if dimensions := _DIMENSION.findall(listed):
        fields["sizes"] = ",".join(size for size, _ in dimensions)
        fields["strides"] = ",".join(stride for _, stride in dimensions)
    return fields


def _keyword_fields(text: str) -> dict[str, str]:
    fields = keywords(text, ("offset", "len", "sizes", "strides"))
    if rest := re.sub(r"\b\w+\s*=\s*(\[[^\]]*\]|[^\s,]+)", "", text).strip(" ,\n\t"):
        raise InputError(f"{rest[:40]!r} is not understood")
    return fields


def _paddings(text: str) -> tuple[Padding, ...]:
    ends = _PADDING.findall(text)
    return tuple(Padding(number(before, "padding"), number(after, "padding")) for before, after in ends)


def _dma_bd(inside: str, after: str, scope: Scope) -> Written:
    """`inside` is the text in the op's bracket, and `after` what follows that."""
    given, signature = _dictionaries(after)
    name, *operands = re.findall(NAME, inside) or ["%buffer"]
    is_generic = "memref" not in inside and re.match(r"\s*:\s*\(", signature)
    memref = _memref(signature.partition("->")[0] if is_generic else inside)
    if memref.text is None:
        raise InputError("it must start with a buffer and its type, as in dma_bd(%A : memref<4096xbf16>, 0, 4096)")
    syntax = "dma_bd_keywords"
    if is_generic:
        fields = _generic_fields(operands, given)
    else:
        text = _PADDINGS.sub("", inside.partition(memref.text)[2])
        if re.match(r"\s*,", text):
            syntax, fields = "dma_bd", _positional_fields(text)
        else:
            fields = _keyword_fields(text)
    attributes = _attributes(given)
    offset = scope.number(fields.get("offset", "0"), "offset")
    sizes = scope.numbers(fields["sizes"], "sizes") if "sizes" in fields else ()
    strides = scope.numbers(fields["strides"], "strides") if "strides" in fields else ()
    length = scope.number(fields["len"], "len") if "len" in fields else memref.elements
    if length is None:
        raise InputError("it gives no length, and its buffer has none")
    lists_dimensions = bool(sizes or strides)
    return Written(
        Pattern(offset, sizes, strides) if lists_dimensions else Pattern(offset, (length,), (1,)),
        memref.elem_bytes,
        memref.elements,
        length,
        syntax,
        lists_dimensions,
        padding=_paddings(given.get("pad_dimensions", inside)),
        attributes=attributes,
        buffer=scope.buffer(name, memref.text),
        place=scope.place,
    )


def _dma_memcpy_nd(inside: str, after: str, scope: Scope) -> Written:
    given, signature = _dictionaries(after)
    name, *operands = re.findall(NAME, inside) or ["%buffer"]
    names = ("offsets", "sizes", "strides")
    if "static_sizes" in given:
        lists = [_filled(given.get(f"static_{what}", ""), operands) for what in names]
    else:
        lists = re.findall(r"\[([^\[\]]*)\]", inside)
        if len(lists) != len(names):
            raise InputError(f"it takes [offsets][sizes][strides], and has {len(lists)} lists")
        given |= _named(inside.rpartition("]")[2])
        if given.get("packet", "").startswith("<"):
            given["packet"] = f"#aie.packet_info{given['packet']}"
    attributes = _attributes(given)
    offsets, sizes, strides = (scope.numbers(text, what) for text, what in zip(lists, names, strict=True))
    if len(offsets) != len(strides):
        raise InputError(f"there are {len(offsets)} offsets and {len(strides)} strides")
    start = sum(offset * stride for offset, stride in zip(offsets, strides, strict=True))
    own_type = re.match(r"\s*:[^\n]*", signature)
    memref = _memref(own_type[0] if own_type else "")
    return Written(
        Pattern(start, sizes, strides),
        memref.elem_bytes,
        memref.elements,
        syntax="dma_memcpy_nd",
        attributes=attributes,
        buffer=scope.buffer(name, memref.text),
        place=Place(device=scope.place.device),
    )


def _tensor_access_pattern(inside: str, after: str, scope: Scope) -> Written:
    names = ("tensor_dims", "offset", "sizes", "strides")
    before_keywords = re.split(r"\b\w+\s*=", inside, maxsplit=1)[0]
    positional = re.findall(r"\[[^\]]*\]|\([^)]*\)|[^\s,]+", before_keywords)
    given = dict(zip(names, positional, strict=False)) | keywords(inside, names)
    if missing := [name for name in names if name not in given]:
        raise InputError(f"it lacks {' and '.join(missing)}")
    extents, sizes, strides = (numbers(given[name], name) for name in names if name != "offset")
    return Written(Pattern(number(given["offset"], "offset"), sizes, strides), elements=prod(extents))


_READERS = {"dma_bd": _dma_bd, "dma_memcpy_nd": _dma_memcpy_nd, "TensorAccessPattern": _tensor_access_pattern}


def _descriptor(name: str, rest: str, scope: Scope, line: int) -> Written | Unchecked:
    """`rest` is the text after its opening bracket."""
    closed = _TO_THE_CLOSING_BRACKET.match(rest)
    if not closed:
        return Unchecked(name, line, "its bracket is never closed", is_dynamic=False)
    try:
        return _READERS[name](closed[0][:-1], rest[closed.end() :], scope)._replace(line=line)
    except InputError as error:
        return Unchecked(name, line, str(error), is_dynamic=isinstance(error, KnownAtRunTime))


def read(text: str) -> list[Written | Unchecked]:
    if len(text) > LONGEST_TEXT:
        raise InputError(f"the text has {len(text):,} characters, and at most {LONGEST_TEXT:,} are read")
    text = _COMMENT.sub("", "\n".join(text.splitlines()).replace("\xa0", " "))
    found = []
    line, counted = 1, 0
    for start, scope in descriptors_in(text):
        line += text.count("\n", counted, start.start())
        counted = start.start()
        rest = text[start.end() : start.end() + _LONGEST_DESCRIPTOR]
        found.append(_descriptor(start["descriptor"], rest, scope, line))
    if not found:
        raise InputError("the text has no aie.dma_bd, aiex.npu.dma_memcpy_nd or TensorAccessPattern")
    return found
