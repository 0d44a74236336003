"""Activations as int8, with a scale for each span of 32.

The tokens of a tile lie together. For each span, it has every token's codes, then every token's scale, and then for
each of the span's groups every token's *correction*: what the weight's offset or its minimum makes of their sum.
"""

from typing import Any

from numba import types

from kernelbook.formats import BlockFormat
from kernelbook.ops.cpu.native import inlined, pointer
from kernelbook.ops.cpu.spans import code_range
from kernelbook.ops.cpu.vector import (
    PAIRS_TOKENS,
    at,
    bits,
    fma,
    from_bits,
    halves,
    largest,
    load,
    maximum,
    steps,
    store,
    total,
)
from kernelbook.ops.interleaving import QUADS, SPAN

# In words for each token of the tile, from the start of a span.
SCALE, CORRECTION = QUADS, QUADS + 1
_ROUNDER = 1.5 * 2**23  # adding it leaves a float's nearest integer in its low bits
_ROUNDER_BITS = 0x4B400000


def span_words(format: BlockFormat) -> int:
    """Of one token."""
    return CORRECTION + SPAN // format.group


def quantiser(format: BlockFormat) -> Any:
    """Of one token of a tile of `tokens`."""
    offset, sign, words, is_split = (
        code_range(format).offset,
        format.minimum_sign,
        span_words(format),
        format.group < SPAN,
    )
    unit = 0.5 if format.has_exponent else 1.0  # the table of MXFP4 is doubled
    half = SPAN // 2

    @inlined
    def correct(into: int, place: int, summed: Any, scale: Any) -> None:
        if sign:
            store(pointer(into, types.float32), place, summed * scale * sign)
        else:
            store(pointer(into, types.int32), place, bits(fma(summed, -offset, _ROUNDER)) - _ROUNDER_BITS)

    @inlined
    def quantise(x: Any, spans: int, address: int, token: int, tokens: int) -> None:
        for span in range(spans):
            into = address + 4 * words * tokens * span
            values = load(at(x, span * SPAN), steps(2, half), half)
            first, second = halves(bits(values) & 0x7FFFFFFF)
            # As integers, NaN and infinity are the largest, so they reach the scale and from there the result.
            top = from_bits(maximum(largest(maximum(first, second)), 1 << 26))
            codes = values * (127 / top) + _ROUNDER  # not fused, so that every CPU rounds alike
            if PAIRS_TOKENS and tokens % 2 == 0:
                own = at(pointer(into, types.uint8), token // 2 * 2 * SPAN + token % 2 * 8)
                store(own, steps(4, 16), bits(load(at(x, span * SPAN), steps(4, 8), 8) * (127 / top) + _ROUNDER))
            else:
                store(at(pointer(into, types.uint8), token * SPAN), steps(2, half), bits(codes))
            scale = top * (unit / 127)
            store(pointer(into, types.float32), SCALE * tokens + token, scale)
            low, high = halves(codes - _ROUNDER)
            if is_split:
                correct(into, CORRECTION * tokens + token, total(low), scale)
                correct(into, (CORRECTION + 1) * tokens + token, total(high), scale)
            else:
                correct(into, CORRECTION * tokens + token, total(low + high), scale)

    return quantise
