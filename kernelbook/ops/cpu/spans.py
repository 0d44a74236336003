"""Reading a block format in vectors: the codes and the scales of one span of 32 values, with a lane for each row."""

from functools import cache
from typing import Any, NamedTuple

from numba import types

from kernelbook.formats import BlockFormat
from kernelbook.ops.cpu.native import inlined, pointer
from kernelbook.ops.cpu.vector import (
    ELEMENTS,
    SIGNED_OFFSET,
    Packing,
    at,
    beside,
    floats,
    from_bits,
    load,
    quads_loader,
)
from kernelbook.ops.interleaving import GROUP, shares_factor_bytes

_F16 = ELEMENTS["float16"]


class CodeRange(NamedTuple):
    """Of the codes as a `dotter` gets them."""

    most: int
    offset: int  # what each is above its level


def code_range(format: BlockFormat) -> CodeRange:
    low, high = min(format.levels), max(format.levels)
    return CodeRange(high - low, -low) if high - low < 128 else CodeRange(128, SIGNED_OFFSET)


def packing_of(format: BlockFormat, offset: int) -> Packing:
    """Each code becomes a byte of its level plus `offset`."""
    table = bytes(level + offset & 0xFF for level in format.levels[:16])
    if format.bits == 4 and format.table:
        return Packing(4, table)
    return Packing(format.bits, flip=table[0] if format.bits == 8 else 0)


@cache
def code_reader(format: BlockFormat, lanes: int, offset: int) -> Any:
    """The eight quads of a span. `codes` points to the first lane's words."""
    load_quads, span_words = quads_loader(packing_of(format, offset), lanes), format.bits * GROUP
    return inlined(lambda codes, span: load_quads(at(codes, span * span_words)))


@cache
def _loader(lanes: int) -> Any:
    """More lanes than a group has come from a second group, which lies `apart` elements further on."""
    if lanes <= GROUP:
        return inlined(lambda place, rows, apart: load(place, rows, lanes))
    return inlined(lambda place, rows, apart: beside(load(place, rows, GROUP), load(at(place, apart), rows, GROUP)))


@cache
def scale_reader(format: BlockFormat, lanes: int) -> Any:
    """A block's scale and its minimum, from the address of the group's scales for that block."""
    fetch, has_exponent = _loader(lanes), format.has_exponent
    second = GROUP if format.minimum_sign else 0

    @inlined
    def read(address: int, lane: int, apart: int) -> Any:
        if has_exponent:
            scale = from_bits(fetch(pointer(address, types.uint8), lane, apart) << 23)
            return scale, scale
        numbers = at(pointer(address, _F16), lane)
        return fetch(numbers, 0, apart // 2), fetch(numbers, second, apart // 2)

    return read


@cache
def factor_reader(format: BlockFormat, lanes: int) -> Any:
    """The scale and the minimum of one group of a block, from the block's own."""
    fetch, first = _loader(lanes), GROUP * format.scale_bytes
    has_factors, is_shared = bool(format.factors), shares_factor_bytes(format)
    second = GROUP * format.groups if format.minimum_sign and not is_shared else 0

    @inlined
    def read(address: int, lane: int, apart: int, group: int, scale: Any, minimum: Any) -> Any:
        if not has_factors:
            return scale, minimum
        factors = at(pointer(address, types.int8), first + group * GROUP + lane)
        own, other = fetch(factors, 0, apart), fetch(factors, second, apart)
        if is_shared:
            return scale * floats(own & 15), minimum * floats(own >> 4 & 15)
        return scale * floats(own), minimum * floats(other)

    return read
