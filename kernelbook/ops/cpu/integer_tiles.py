"""The inner loops of a product with a block format: activations become tiles of int8, and those meet the weight.

A lane is a row of the weight, so a span's dot is an exact integer in each lane, and nothing is summed across lanes.

An activation has a scale for each span of 32. A value's nearest multiple of the scale is its *digit* 0. What that
leaves, in steps that are `base` times finer, is its digit 1.

The tokens of a tile lie together. For each span, it has every token's codes, then every token's scale, and then for
each of the span's groups every token's *correction*: what the weight's offset or its minimum makes of their sum.
"""

from typing import Any

import numpy as np
from numba import types

from kernelbook.formats import BlockFormat
from kernelbook.ops.cpu.native import inlined, pointer
from kernelbook.ops.cpu.spans import code_range, code_reader, factor_reader, packing_of, scale_reader
from kernelbook.ops.cpu.vector import (
    DOTS_IN_PLACE,
    LANES,
    PAIRS_TOKENS,
    SATURATES,
    anywhere,
    at,
    bits,
    dotter,
    floats,
    fma,
    from_bits,
    in_rows,
    largest,
    listed,
    load,
    maximum,
    neighbours,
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
_LEAST_TOP = 27 << 23  # the bits of 8e-31, which leaves digit 1 a normal scale
_AHEAD, _SCALES_AHEAD = 4096, 2048  # bytes of codes, and of scales, that the prefetch runs before the loads
_LINE = 64
_MOST_GROUPS = 2
HEIGHT = _MOST_GROUPS * GROUP  # rows that meet all of a run's tokens before the next do


def span_words(format: BlockFormat) -> int:
    """Of one token."""
    return _CORRECTION + SPAN // format.group


def bounds_pairs(format: BlockFormat) -> bool:
    """Whether the scale must bring the sum of each pair of neighbours within 127 too.

    That makes the NMSE half as large again, and spares every product an instruction that would move its sign.
    """
    return SATURATES and code_range(format).most > 127


def base_of(format: BlockFormat) -> int:
    """Half a step of one digit is the most that the next can hold."""
    return 126 if bounds_pairs(format) else 254


@inlined
def _leftover(values: Any, base: int) -> Any:
    """What rounding to integers leaves, in steps of the next digit."""
    return (values - (values + _ROUNDER - _ROUNDER)) * base


def quantiser(format: BlockFormat) -> Any:
    """One digit of one token of a tile of `tokens`, into `address`.

    Unless `leftovers` is 0, the next digit goes there with the same scale: the error, times the base. The function
    returns the greatest length that the error of that digit can have.
    """
    offset, sign, group = code_range(format).offset, format.minimum_sign, format.group
    span_bytes, groups = 4 * span_words(format), SPAN // group
    step = (0.5 if format.has_exponent else 1.0) / 127  # the table of MXFP4 is doubled
    base, in_pairs = base_of(format), bounds_pairs(format)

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
        stride, worth = span_bytes * tokens, step / base if digit else step
        scales = pointer(address + 4 * (_SCALE * tokens + token), types.float32)
        inverses = at(scales, tokens)  # until the corrections replace them
        # A loop of its own, since the processor overlaps more turns of two short ones.
        for span in range(spans):
            # As integers, NaN and infinity are the largest, so they reach the scale and from there the result.
            values = load(x, span * SPAN, SPAN)
            sizes = bits(values) & 0x7FFFFFFF
            size = largest(maximum(bits(values + neighbours(values)) & 0x7FFFFFFF, sizes) if in_pairs else sizes)
            top = from_bits(maximum(size, _LEAST_TOP))
            store(scales, span * stride // 4, from_bits(where(size == 0, 0, bits(top * worth))))  # zeros have no error
            store(inverses, span * stride // 4, 127 / top)
        squares = 0.0
        for span in range(spans):
            values = load(x, span * SPAN, SPAN) * spread(inverses, span * stride // 4)
            scale = spread(scales, span * stride // 4)
            if digit:
                values = _leftover(values, base)
            put(values, scale, address + span * stride, token, tokens)
            if leftovers:
                put(_leftover(values, base), scale, leftovers + span * stride, token, tokens)
                squares += np.float64(scales[span * stride // 4]) ** 2
        return np.sqrt(SPAN * squares) / 2

    return quantise


def most_tokens(format: BlockFormat) -> int:
    """In a tile, whose integer sums stay in registers. With 32 registers, so do its floats."""
    return 5 if format.group < SPAN and DOTS_IN_PLACE and not PAIRS_TOKENS else 6


def _lanes(tokens: int) -> int:
    """Of a tile. Each load of a token's bytes serves two registers of rows, but a few tokens keep to one group."""
    if tokens == 1:
        return GROUP
    return 2 * LANES if tokens > 4 else min(2 * LANES, GROUP)


def _adder(format: BlockFormat, tokens: int, part: int) -> Any:
    """Adds the products of one group of a span's values to the sums. `x` is the address of the tile's span."""
    (most, offset), has_minimum = code_range(format), format.minimum_sign != 0
    # Where a sum cannot start from it, the correction would wait in a register, and spill another.
    corrects_first, corrects_last = offset != 0 and DOTS_IN_PLACE, offset != 0 and not DOTS_IN_PLACE
    quads, parts, lanes = format.group // 4, SPAN // format.group, _lanes(tokens)
    dots_of = dotter(packing_of(format, offset), most, lanes, range(part * quads, (part + 1) * quads))
    read_factors, corrections = factor_reader(format, lanes), (_CORRECTION + part) * tokens

    @inlined
    def add(sums: Any, codes: Any, scales: Any, of_block: Any, within: int, x: int) -> Any:
        words, numbers, each = pointer(x, types.int32), pointer(x, types.float32), steps(tokens, 1)
        start = spread(at(words, corrections), each) if corrects_first else bits(zeros(tokens, 1))
        dots = dots_of(start, codes[0], codes[1], words)
        if corrects_last:
            dots = dots + spread(at(words, corrections), each)
        scale, minimum = read_factors(*scales, within * parts + part, *of_block)
        sums = fma(floats(dots) * scale, spread(at(numbers, _SCALE * tokens), each), sums)
        return fma(minimum, spread(at(numbers, corrections), each), sums) if has_minimum else sums

    return add


@inlined
def _prefetching(address: int, size: int, count: int, groups: int, near: int, turn: int, turns: int) -> tuple[int, int]:
    """Where a tile starts to prefetch, and how far it moves with each of a group's `count` pieces of `size` bytes.

    A tile that is alone stays `near`. Otherwise each takes its share of the next rows, so that memory is never idle.
    """
    if turns == 1 and groups == 1:
        return address + near, size
    return address + _MOST_GROUPS * size * count * (turns + turn) // turns, -(-groups * size // turns)


def tile(format: BlockFormat, tokens: int) -> Any:
    """One or two groups of rows times a tile of tokens. `rows` are those that the matrix has left.

    If it `adds`, the products are added to what `y` holds. It returns whether all its results are finite.
    It is tile `turn` of the `turns` that meet these rows.
    """
    lanes, is_split = _lanes(tokens), format.group < SPAN
    read_scales, add_first = scale_reader(format, lanes), _adder(format, tokens, 0)
    add_second = _adder(format, tokens, 1) if is_split else add_first
    spans, span_bytes = format.values // SPAN, 4 * span_words(format) * tokens
    code_words, block_scales, groups = format.bits * GROUP, scale_bytes(format), ceil_div(lanes, GROUP)
    code_lines, scale_lines = groups * format.bits, ceil_div(groups * block_scales, _LINE)

    @inlined
    def multiply(
        codes: int, scales: int, x: int, blocks: int, y: Any, outputs: Any, rows: int, adds: bool, turn: int, turns: int
    ) -> bool:
        group_words, group_scales = blocks * spans * code_words, blocks * block_scales
        next_codes, codes_pace = _prefetching(codes, 4 * code_words, blocks * spans, groups, _AHEAD, turn, turns)
        next_scales, scales_pace = _prefetching(scales, block_scales, blocks, groups, _SCALES_AHEAD, turn, turns)
        is_finite = True
        for row in range(0, rows, lanes):
            group, lane = row // GROUP, row % GROUP
            others = 1 if rows - row > GROUP else 0  # a last group stands in for the one that would follow it
            own_codes, apart = at(pointer(codes, types.int32), group * group_words + lane), others * group_scales
            sums = zeros(tokens, lanes)
            if adds:
                sums = load(at(y, row), listed(outputs, steps(tokens, 1)), lanes, rows - row)
            for block in range(blocks):
                address = scales + group * group_scales + block * block_scales
                prefetch(pointer(next_scales, types.uint8), steps(scale_lines, _LINE), 1)
                next_scales += scales_pace
                of_block = read_scales(address, lane, apart)
                # With a constant count LLVM would unroll this, and send out a block's prefetches in one burst.
                for within in range(min(spans, (blocks - block) * spans)):
                    span = block * spans + within
                    prefetch(pointer(next_codes, types.uint8), steps(code_lines, _LINE), 1)
                    next_codes += codes_pace
                    words = at(own_codes, span * code_words), others * group_words
                    operands = words, (address, lane, apart), of_block, within, x + span * span_bytes
                    sums = add_first(sums, *operands)
                    if is_split:
                        sums = add_second(sums, *operands)
            is_finite &= not anywhere(sums * 0 != 0)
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
            quad = row_of(read_codes(codes, first // SPAN), first % SPAN // 4)
            for i in range(4):
                weights = floats((quad << 24 - i * 8 >> 24) - offset) * unit * scale
                weights = weights + minimum * sign if sign else weights
                terms = weights * x[first + i]
                before, sums = sums, sums + terms
                added = sums - before
                lost = lost + (before - (sums - added) + (terms - added) + fma(weights, x[first + i], 0 - terms))
        return where(lost == lost, sums + lost, sums)  # infinity makes it NaN

    return multiply
