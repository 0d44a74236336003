"""The inner loops of a product with a block format: activations become tiles of int8, and those meet the weight.

A lane is a row of the weight, so a span's dot is an exact integer in each lane, and nothing is summed across lanes.

An activation has a scale for each span of 32. A value's nearest multiple of the scale is its *digit* 0. What that
leaves, in steps `BASE` times finer, is its digit 1.

The tokens of a tile lie together. For each span, it has every token's codes, then every token's scale, and then for
each of the span's groups every token's *correction*: what the weight's offset or its minimum makes of their sum.
"""

from typing import Any

import numpy as np
from numba import types

from kernelbook.formats import BlockFormat
from kernelbook.ops.cpu.native import forget_loads, inlined, pointer
from kernelbook.ops.cpu.spans import code_range, code_reader, factor_reader, scale_reader
from kernelbook.ops.cpu.vector import (
    DOTS_IN_PLACE,
    LANES,
    PAIRS_TOKENS,
    REGISTERS,
    anywhere,
    at,
    bits,
    byte_dots,
    floats,
    fma,
    from_bits,
    halves,
    in_rows,
    largest,
    listed,
    load,
    maximum,
    prefetch,
    row_of,
    spread,
    steps,
    store,
    total,
    where,
    zeros,
)
from kernelbook.ops.interleaving import GROUP, QUADS, SPAN, scale_bytes
from kernelbook.shapes import ceil_div

# In words for each token of the tile, from the start of a span.
_SCALE, _CORRECTION = QUADS, QUADS + 1
_ROUNDER = 1.5 * 2**23  # adding it leaves a float's nearest integer in its low bits
_ROUNDER_BITS = 0x4B400000
BASE = 254  # so that half a step is 127 of the next
_LEAST_TOP = 27 << 23  # the bits of 8e-31, which leaves digit 1 a normal scale
_AHEAD, _SCALES_AHEAD = 4096, 1024  # bytes of codes, and of scales, that the prefetch runs before the loads
_LINE = 64


def span_words(format: BlockFormat) -> int:
    """Of one token."""
    return _CORRECTION + SPAN // format.group


@inlined
def _leftover(values: Any) -> Any:
    """What rounding to integers leaves, in steps of the next digit."""
    return (values - (values + _ROUNDER - _ROUNDER)) * BASE


def quantiser(format: BlockFormat) -> Any:
    """One digit of one token of a tile of `tokens`, into `address`.

    Unless `leftovers` is 0, the next digit goes there with the same scale: the error, times `BASE`. The function
    returns the greatest length that the error of that digit can have.
    """
    offset, sign, group = code_range(format).offset, format.minimum_sign, format.group
    span_bytes, groups = 4 * span_words(format), SPAN // group
    step = (0.5 if format.has_exponent else 1.0) / 127  # the table of MXFP4 is doubled

    @inlined
    def put(values: Any, scale: Any, into: int, token: int, tokens: int) -> None:
        codes = bits(values + _ROUNDER) - _ROUNDER_BITS  # not fused, so that every CPU rounds alike
        if PAIRS_TOKENS and tokens % 2 == 0:
            store(pointer(into + token // 2 * 2 * SPAN + token % 2 * 8, types.uint8), steps(4, 16), in_rows(codes, 8))
        else:
            store(pointer(into, types.uint8), token * SPAN, codes)
        store(pointer(into, types.float32), _SCALE * tokens + token, scale)
        summed, corrections = total(in_rows(codes, group)), into + 4 * (_CORRECTION * tokens + token)
        if sign:
            store(pointer(corrections, types.float32), steps(groups, tokens), floats(summed) * scale * sign)
        else:
            store(pointer(corrections, types.int32), steps(groups, tokens), summed * -offset)

    @inlined
    def quantise(x: Any, spans: int, address: int, leftovers: int, token: int, tokens: int, digit: int) -> float:
        stride, worth = span_bytes * tokens, step / BASE if digit else step
        scales = pointer(address + 4 * (_SCALE * tokens + token), types.float32)
        inverses = at(scales, tokens)  # until the corrections replace them
        # A loop of its own, since the processor overlaps more turns of two short ones.
        for span in range(spans):
            # As integers, NaN and infinity are the largest, so they reach the scale and from there the result.
            size = largest(bits(load(x, span * SPAN, SPAN)) & 0x7FFFFFFF)
            top = from_bits(maximum(size, _LEAST_TOP))
            store(scales, span * stride // 4, from_bits(where(size == 0, 0, bits(top * worth))))  # zeros have no error
            store(inverses, span * stride // 4, 127 / top)
        squares = 0.0
        for span in range(spans):
            values = load(x, span * SPAN, SPAN) * spread(inverses, span * stride // 4)
            scale = spread(scales, span * stride // 4)
            if digit:
                values = _leftover(values)
            put(values, scale, address + span * stride, token, tokens)
            if leftovers:
                put(_leftover(values), scale, leftovers + span * stride, token, tokens)
                squares += np.float64(scales[span * stride // 4]) ** 2
        return np.sqrt(SPAN * squares) / 2

    return quantise


def most_tokens(format: BlockFormat) -> int:
    """In a tile, whose sums stay in registers as integers and as floats."""
    if REGISTERS <= 16:
        return 4
    if not DOTS_IN_PLACE:
        return 8 if LANES == GROUP else 4
    return 5 if format.group < SPAN and not PAIRS_TOKENS else 6


def _lanes(tokens: int) -> int:
    """Of a tile. Where there are the registers, each load of a token's bytes serves two of rows."""
    if tokens == 1:
        return GROUP
    is_wide = REGISTERS > 16 and DOTS_IN_PLACE and (tokens > 4 or LANES < GROUP)
    return 2 * LANES if is_wide else LANES


def _adder(format: BlockFormat, tokens: int) -> Any:
    """Adds the products of one group of values to the sums. `x` is the address of the tile's span."""
    most, has_minimum = code_range(format).most, format.minimum_sign != 0
    has_offset = code_range(format).offset != 0
    # Where a sum cannot start from it, the correction would wait in a register, and spill another.
    corrects_first, corrects_last = has_offset and DOTS_IN_PLACE, has_offset and not DOTS_IN_PLACE
    second_half = QUADS if PAIRS_TOKENS and tokens % 2 == 0 else QUADS // 2

    @inlined
    def add(sums: Any, quads: Any, x: int, half: int, scale: Any, minimum: Any) -> Any:
        words, numbers, each = pointer(x, types.int32), pointer(x, types.float32), steps(tokens, 1)
        corrections = (_CORRECTION + half) * tokens
        start = spread(at(words, corrections), each) if corrects_first else bits(zeros(tokens, 1))
        dots = byte_dots(start, quads, at(words, half * second_half), most)
        if corrects_last:
            dots = dots + spread(at(words, corrections), each)
        sums = fma(floats(dots) * scale, spread(at(numbers, _SCALE * tokens), each), sums)
        return fma(minimum, spread(at(numbers, corrections), each), sums) if has_minimum else sums

    return add


def tile(format: BlockFormat, tokens: int) -> Any:
    """One or two groups of rows times a tile of tokens. `rows` are those that the matrix has left.

    If it `adds`, the products are added to what `y` holds. It returns whether all its results are finite.
    Two groups that are read together prefetch the next two.
    """
    lanes = _lanes(tokens)
    read_codes = code_reader(format, lanes, code_range(format).offset)
    read_scales, read_factors, add = scale_reader(format, lanes), factor_reader(format, lanes), _adder(format, tokens)
    spans, is_split = format.values // SPAN, format.group < SPAN
    code_words, block_scales, span_bytes = format.bits * GROUP, scale_bytes(format), 4 * span_words(format) * tokens
    groups = ceil_div(lanes, GROUP)
    code_lines, scale_lines = groups * format.bits, ceil_div(groups * block_scales, _LINE)

    @inlined
    def multiply(codes: Any, scales: int, x: int, blocks: int, y: Any, outputs: Any, rows: int, adds: bool) -> bool:
        group_words, group_scales = blocks * spans * code_words, blocks * block_scales
        is_finite = True
        for row in range(0, rows, lanes):
            group, lane = row // GROUP, row % GROUP
            others = 1 if rows - row > GROUP else 0  # a last group stands in for the one that would follow it
            own_codes, apart = at(codes, group * group_words + lane), others * group_scales
            sums = zeros(tokens, lanes)
            if adds:
                sums = load(at(y, row), listed(outputs, steps(tokens, 1)), lanes, rows - row)
            for block in range(blocks):
                address = scales + group * group_scales + block * block_scales
                ahead = _SCALES_AHEAD if groups == 1 else 2 * group_scales + block * block_scales
                prefetch(pointer(address + ahead, types.uint8), steps(scale_lines, _LINE), 2)
                scale, minimum = read_scales(address, lane, apart)
                for within in range(spans):
                    span = block * spans + within
                    ahead = _AHEAD // 4 if groups == 1 else 2 * group_words + span * code_words
                    prefetch(at(own_codes, span * code_words + ahead), steps(code_lines, _LINE // 4), 2)
                    own_x = x + span * span_bytes
                    if is_split:
                        quads = halves(read_codes(own_codes, span, others * group_words))[0]
                        sums = add(
                            sums, quads, own_x, 0, *read_factors(address, lane, apart, 2 * within, scale, minimum)
                        )
                        forget_loads()
                        quads = halves(read_codes(own_codes, span, others * group_words))[1]
                        sums = add(
                            sums, quads, own_x, 1, *read_factors(address, lane, apart, 2 * within + 1, scale, minimum)
                        )
                    else:
                        quads = read_codes(own_codes, span, others * group_words)
                        sums = add(sums, quads, own_x, 0, *read_factors(address, lane, apart, within, scale, minimum))
            is_finite &= not anywhere(sums * 0 != 0)
            if rows - row >= lanes:  # a masked store is slow on some processors
                store(at(y, row), listed(outputs, steps(tokens, 1)), sums)
            else:
                store(at(y, row), listed(outputs, steps(tokens, 1)), sums, rows - row)
        return is_finite

    return multiply


def exact(format: BlockFormat) -> Any:
    """A group of rows times one token, in floats. It is slow, but carries NaN and infinity, and survives cancellation.

    Each step keeps what its product and its sum lost to rounding (Ogita, Rump and Oishi's Dot2).
    """
    offset = 0 if format.table else format.offset
    read_codes = code_reader(format, GROUP, offset)
    read_scales, read_factors = scale_reader(format, GROUP), factor_reader(format, GROUP)
    values, group, block_scales, sign = format.values, format.group, scale_bytes(format), format.minimum_sign
    unit = 0.5 if format.has_exponent else 1.0

    @inlined
    def multiply(codes: Any, scales: int, x: Any, blocks: int) -> Any:
        sums, lost = zeros(1, GROUP), zeros(1, GROUP)
        for first in range(0, blocks * values, 4):
            address = scales + first // values * block_scales
            scale, minimum = read_factors(address, 0, 0, first % values // group, *read_scales(address, 0, 0))
            quad = row_of(read_codes(codes, first // SPAN, 0), first % SPAN // 4)
            for i in range(4):
                weights = floats((quad << 24 - i * 8 >> 24) - offset) * unit * scale
                weights = weights + minimum * sign if sign else weights
                terms = weights * x[first + i]
                before, sums = sums, sums + terms
                added = sums - before
                lost = lost + (before - (sums - added) + (terms - added) + fma(weights, x[first + i], 0 - terms))
        return where(lost == lost, sums + lost, sums)  # infinity makes it NaN

    return multiply
