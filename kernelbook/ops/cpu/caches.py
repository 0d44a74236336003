"""Copying the rows of a KV cache as f32, whatever its type, for many queries to share.

A block format has a lane for each key, and attention wants a lane for each value. So eight keys' eight quads are
transposed, while they are still bytes.
"""

from typing import Any

from numba import types

from kernelbook.formats import FORMATS
from kernelbook.ops.cpu.bridge import address_of_argument, argument
from kernelbook.ops.cpu.native import inlined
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

_AHEAD = 1024  # words of codes that the prefetch runs before the loads


def _of_blocks(type: str, operand: int) -> Any:
    format = FORMATS[type]
    words, block_scales, offset = format.bits, scale_bytes(format), format.offset
    read_codes, read_scales = code_reader(format, QUADS, offset), scale_reader(format, QUADS)

    @inlined
    def widen(job: int, head: int, kv: int, start: int, keys: int, size: int, into: Any, stride: int) -> None:
        spans = size // SPAN
        for key in range(0, keys, QUADS):
            group, lane = head * -(-kv // GROUP) + (start + key) // GROUP, key % GROUP
            codes = at(argument(job, operand, types.int32), group * spans * words * GROUP + lane)
            scales = address_of_argument(job, K_SCALES + operand - K) + group * spans * block_scales
            for span in range(spans):
                prefetch(at(codes, span * words * GROUP + _AHEAD), steps(words, GROUP), 1)
                own = at(into, key * stride + span * SPAN)
                store(own, 0, read_scales(scales + span * block_scales, lane, 0)[0])  # to broadcast each from memory
                levels = floats(signed_bytes(transposed(read_codes(codes, span))) - offset)
                store(own, steps(QUADS, stride), levels * spread(own, steps(QUADS, 1)))

    return widen


def widener(type: str, operand: int) -> Any:
    """It copies some rows of the argument K or V as f32.

    `start` is a multiple of 16, and `into` has room for `keys` rounded up to 8.
    """
    if type in FORMATS:
        return _of_blocks(type, operand)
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
