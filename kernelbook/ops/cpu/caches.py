"""Reading the rows of a KV cache, whatever its type.

A block format has a lane for each key, and attention wants a lane for each value. So eight keys' eight quads are
transposed, while they are still bytes.
"""

from typing import Any, NamedTuple

from numba import types

from kernelbook.formats import FORMATS
from kernelbook.ops.cpu.bridge import address_of_argument, argument
from kernelbook.ops.cpu.native import inlined, pointer
from kernelbook.ops.cpu.softmax import K_SCALES, K
from kernelbook.ops.cpu.spans import code_reader, scale_reader
from kernelbook.ops.cpu.vector import (
    ELEMENTS,
    LANES,
    at,
    floats,
    load,
    prefetch,
    signed_bytes,
    spread,
    steps,
    store,
    transposed,
)
from kernelbook.ops.interleaving import GROUP, QUADS, SPAN, scale_bytes
from kernelbook.shapes import F32

_AHEAD = 1024  # words of codes that the prefetch runs before the loads


def _each_square(type: str, operand: int, put: Any) -> Any:
    """Calls `put(into, key, span, quads, scales, stride)` for eight keys at a time. Each has a row of quads."""
    format = FORMATS[type]
    words, block_scales = format.bits, scale_bytes(format)
    read_codes, read_scales = code_reader(format, QUADS, format.offset), scale_reader(format, QUADS)

    @inlined
    def walk(job: int, head: int, kv: int, start: int, keys: int, size: int, into: Any, stride: int) -> None:
        spans = size // SPAN
        for key in range(0, keys, QUADS):
            group, lane = head * -(-kv // GROUP) + (start + key) // GROUP, key % GROUP
            codes = at(argument(job, operand, types.int32), group * spans * words * GROUP + lane)
            scales = address_of_argument(job, K_SCALES + operand - K) + group * spans * block_scales
            for span in range(spans):
                prefetch(at(codes, span * words * GROUP + _AHEAD), steps(words, GROUP), 1)
                own_scales = read_scales(scales + span * block_scales, lane, 0)[0]
                put(into, key, span, transposed(read_codes(codes, span, 0)), own_scales, stride)

    return walk


def widener(type: str, operand: int) -> Any:
    """It copies some rows of the argument K or V as f32.

    `start` is a multiple of 16, and `into` has room for `keys` rounded up to 8.
    """
    if type in FORMATS:
        offset = FORMATS[type].offset

        @inlined
        def put(into: Any, key: int, span: int, quads: Any, scales: Any, stride: int) -> None:
            own = at(into, key * stride + span * SPAN)
            store(own, 0, scales)  # to broadcast each from memory
            store(own, steps(QUADS, stride), floats(signed_bytes(quads) - offset) * spread(own, steps(QUADS, 1)))

        return _each_square(type, operand, put)
    element = ELEMENTS[type]

    @inlined
    def widen(job: int, head: int, kv: int, start: int, keys: int, size: int, into: Any, stride: int) -> None:
        source, whole = at(argument(job, operand, element), (head * kv + start) * size), size - size % LANES
        for key in range(keys):
            for i in range(0, whole, LANES):
                store(into, key * stride + i, load(source, key * size + i, LANES))
            if whole < size:
                store(into, key * stride + whole, load(source, key * size + whole, LANES, size - whole))

    return widen


class Rows(NamedTuple):
    """How a kernel reads keys or values of one size without copying them to f32."""

    find: Any  # (job, head, kv, start, keys, room) gives the rows from `start`, which is a multiple of 16
    reader: Any  # for a count of keys and of lanes, a function of (rows, first key, first value, keys that exist)
    prefetcher: Any  # for a count of values, a function of (rows, first value)
    most_lanes: int  # that a reader takes


def _in_place(dtype: str, operand: int, size: int) -> Rows:
    element = ELEMENTS[dtype]
    line, is_ragged = 512 // element.bitwidth, size % LANES > 0

    @inlined
    def find(job: int, head: int, kv: int, start: int, keys: int, room: int) -> Any:
        return at(argument(job, operand, element), (head * kv + start) * size)

    def reader(keys: int, lanes: int) -> Any:
        @inlined
        def read(rows: Any, key: int, i: int, real: int) -> Any:
            place, each = at(rows, key * size + i), steps(keys, size, real)
            return load(place, each, lanes, size - i) if is_ragged and i + lanes > size else load(place, each, lanes)

        return read

    def prefetcher(values: int) -> Any:
        lines = -(-values // line)
        return inlined(lambda rows, offset: prefetch(at(rows, offset), steps(lines, line), 2))

    return Rows(find, reader, prefetcher, 8 * LANES)


def _as_bytes(type: str, operand: int, size: int, most_keys: int) -> Rows:
    """The room holds each span's scale for every key, and then each key's codes."""
    offset, scales_bytes = FORMATS[type].offset, F32 * most_keys * (size // SPAN)

    @inlined
    def put(room: int, key: int, span: int, quads: Any, scales: Any, stride: int) -> None:
        store(pointer(room, types.float32), span * most_keys + key, scales)
        store(at(pointer(room + scales_bytes + key * size, types.int32), span * QUADS), steps(QUADS, size // 4), quads)

    unpack = _each_square(type, operand, put)

    @inlined
    def find(job: int, head: int, kv: int, start: int, keys: int, room: int) -> int:
        unpack(job, head, kv, start, keys, size, room, 0)
        return room

    def reader(keys: int, lanes: int) -> Any:
        @inlined
        def read(room: int, key: int, i: int, real: int) -> Any:
            codes = load(pointer(room + scales_bytes + key * size + i, types.int8), steps(keys, size, real), lanes)
            scales = spread(at(pointer(room, types.float32), i // SPAN * most_keys + key), steps(keys, 1, real))
            return floats(codes - offset) * scales

        return read

    return Rows(find, reader, lambda values: inlined(lambda room, offset: None), SPAN)


def rows_of(type: str, operand: int, size: int, most_keys: int) -> Rows:
    """A block format needs a room of two bytes for each value."""
    return _as_bytes(type, operand, size, most_keys) if type in FORMATS else _in_place(type, operand, size)
