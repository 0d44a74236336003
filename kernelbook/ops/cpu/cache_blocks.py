"""Decode's two products over a cache of Q8_0 or Q4_0, which is read where it lies. A lane is a key.

The codes become floats, so neither the queries nor the weights are rounded. A group's keys before the first that is
asked for, or after the last, are multiplied too, in room that their rows of scores have to spare.
"""

from typing import Any

from numba import types

from kernelbook.formats import FORMATS, BlockFormat
from kernelbook.ops.cpu.bridge import address_of_argument, argument
from kernelbook.ops.cpu.native import inlined, pointer
from kernelbook.ops.cpu.softmax import K_SCALES, MOST_KEYS, SCORES_STRIDE, V_SCALES, K, V
from kernelbook.ops.cpu.spans import scale_reader
from kernelbook.ops.cpu.vector import (
    LANES,
    REGISTERS,
    anywhere,
    at,
    crossed,
    floats,
    fma,
    load,
    prefetch,
    row_of,
    spread,
    steps,
    store,
    top_bytes,
    totals,
    where,
    zeros,
)
from kernelbook.ops.interleaving import GROUP, QUADS, SPAN, scale_bytes

_AHEAD = 1024  # words of keys that the prefetch runs before the loads
_OUTSIDE = -1  # in place of the weight of a key that was not asked for, which may hold anything
_HIGH_NIBBLES, _SIGNS = -0x0F0F0F10, -0x7F7F7F80  # 0xF0 and 0x80 in each byte


def _unit(format: BlockFormat) -> float:
    """What 1 is worth, in a level at the top of a word."""
    return 2.0 ** (format.bits - 32)


def _level_reader(format: BlockFormat, lanes: int, count: int) -> Any:
    """A row for each of `count` values of a span, from `first` on, in `_unit`s. They lie in one quad."""
    words = format.bits

    @inlined
    def read(codes: Any, first: int) -> Any:
        quad = first >> 2
        packed = load(codes, (quad & words - 1) * GROUP, lanes)
        if words == 4:
            packed = packed << 4 - (quad & 4) & _HIGH_NIBBLES ^ _SIGNS
        return floats(top_bytes(packed if count == 4 else packed >> 8 * (first & 3), count))

    return read


def scorer(type: str, height: int, dk: int) -> Any:
    """The scores of `height` rows."""
    format, spans = FORMATS[type], dk // SPAN
    span_words, span_scales, unit = format.bits * GROUP, scale_bytes(format), _unit(format)
    read_levels, read_scales = _level_reader(format, GROUP, 4), scale_reader(format, GROUP)
    quad_words, is_split = span_words // QUADS, REGISTERS * LANES >= 16 * GROUP  # two chains hide each other's latency

    @inlined
    def of_group(job: int, group: int, q: Any, rows: Any, factor: float) -> Any:
        """The levels are multiplied by `factor`, and their dots by the rest of the unit."""
        sums = zeros(height, GROUP)
        for span in range(spans):
            before = group * spans + span
            codes = at(argument(job, K, types.int32), before * span_words)
            dots, others = zeros(height, GROUP), zeros(height, GROUP)
            for quad in range(QUADS):
                prefetch(codes, _AHEAD + quad * quad_words, 1)
                levels, own = read_levels(codes, 4 * quad) * factor, at(q, span * SPAN + 4 * quad)
                for i in range(4):
                    dots = fma(spread(at(own, i), rows), row_of(levels, i), dots)
                    if is_split:
                        dots, others = others, dots
            scale, _ = read_scales(address_of_argument(job, K_SCALES) + before * span_scales, 0, 0)
            sums = fma(dots + others if is_split else dots, scale * (unit / factor), sums)
        return sums

    @inlined
    def score(job: int, head: int, kv: int, first: int, keys: int, q: Any, rows: Any, scores: Any) -> None:
        for key in range(first - first % GROUP, first + keys, GROUP):
            group = head * -(-kv // GROUP) + key // GROUP
            sums = of_group(job, group, q, rows, 1.0)
            if anywhere(sums * 0 != 0):  # a huge query overflows, unless the levels shrink first
                sums = of_group(job, group, q, rows, unit)
            store(at(scores, key - first), steps(height, SCORES_STRIDE), sums)

    return score


def adder(type: str, height: int, dv: int) -> Any:
    """Weights times V, into the sums of `height` rows, which first fade.

    Each lane keeps its own sums through all the keys. The scaled weights take the room that follows each row's.
    """
    format, spans, count = FORMATS[type], dv // SPAN, 4 if REGISTERS > 16 else 2
    span_words, span_scales, unit = format.bits * GROUP, scale_bytes(format), _unit(format)
    read_levels, read_scales, chains = _level_reader(format, LANES, count), scale_reader(format, GROUP), height * count
    pace = span_words * count // SPAN  # words of a group that one pass reads

    @inlined
    def add(job: int, head: int, kv: int, first: int, keys: int, weights: Any, into: Any, rows: Any, fade: Any) -> None:
        skipped, each = first % GROUP, steps(height, SCORES_STRIDE)
        before, groups = (head * -(-kv // GROUP) + first // GROUP) * spans, -(-(skipped + keys) // GROUP)
        codes, scaled = at(argument(job, V, types.int32), before * span_words), at(weights, MOST_KEYS + GROUP)
        ahead = at(codes, groups * spans * span_words)
        store(at(weights, -GROUP), each, zeros(height, GROUP) + _OUTSIDE)
        store(at(weights, keys), each, zeros(height, GROUP) + _OUTSIDE)
        for span in range(spans):
            for group in range(groups):
                scales = address_of_argument(job, V_SCALES) + (before + group * spans + span) * span_scales
                prefetch(pointer(scales, types.uint8), groups * spans * span_scales, 1)
                own = load(at(weights, group * GROUP - skipped), each, GROUP)
                store(at(scaled, group * GROUP), each, where(own == _OUTSIDE, 0, own * read_scales(scales, 0, 0)[0]))
            for i in range(0, SPAN, count):
                sums = zeros(chains, LANES)
                for group in range(groups):
                    prefetch(ahead, 0, 1)
                    ahead = at(ahead, pace)
                    for lane in range(0, GROUP, LANES):
                        levels = read_levels(at(codes, (group * spans + span) * span_words + lane), i)
                        sums = fma(*crossed(load(at(scaled, group * GROUP + lane), each, LANES), levels), sums)
                place = at(into, span * SPAN + i)
                store(place, rows, fma(totals(sums, count), unit, load(place, rows, count) * fade))

    return add
