"""What the two attention kernels share: their arguments, the mask, and the exponential.

A *unit* is one KV head of one sequence. Its *rows* are its tokens, each with every head that shares the KV head.
"""

from math import factorial
from typing import Any, NamedTuple

import numpy as np
from numba import types

from kernelbook.ops.cpu.bridge import argument, parameters
from kernelbook.ops.cpu.native import inlined
from kernelbook.ops.cpu.vector import (
    LANES,
    anywhere,
    at,
    bits,
    fma,
    from_bits,
    load,
    maximum,
    store,
    where,
    zeros,
)
from kernelbook.ops.interleaving import GROUP

# The arguments. NUMBERS holds the scale and the soft cap.
Q, K, V, MASK, SINKS, SLOPES, NUMBERS, K_SCALES, V_SCALES = range(9)
HIDDEN, CLEAR, MIXED = range(3)  # what a mask is over a block: all -inf, all zero, or anything else
KEYS = 96  # in a block: a whole number of every tile that the kernels use
MOST_KEYS = 4 * KEYS  # in a block of decode over a quantised V, whose sums across lanes they share
# Of a row of scores in decode. It has room for a scaled copy, and for tiles that run past the ends of both.
SCORES_STRIDE = 2 * MOST_KEYS + 3 * GROUP
NOTHING = np.float32(-np.inf)
_NOTHING_BITS = NOTHING.view(np.int32)


class Sizes(NamedTuple):
    """The first parameters of a call."""

    heads: int
    tokens: int
    kv_heads: int
    kv: int
    dk: int
    dv: int
    sharing: int  # sequences for each one of K and V
    mask_sequences: int  # 0 if there is no mask
    mask_heads: int
    mask_rows: int


MORE = len(Sizes._fields)


@inlined
def sizes(job: int) -> Sizes:
    p = parameters(job)
    return Sizes(p[0], p[1], p[2], p[3], p[4], p[5], p[6], p[7], p[8], p[9])


@inlined
def kv_head(s: Sizes, unit: int) -> int:
    """Among those of all the sequences."""
    return unit // s.kv_heads // s.sharing * s.kv_heads + unit % s.kv_heads


# What `locate` gives for each row.
HEAD, QUERY, OUTPUT, _BIAS, PLACES = range(5)


@inlined
def locate(s: Sizes, unit: int, first: int, count: int, places: Any) -> None:
    """For each of these rows: its head, and its offsets in q, the result and the mask."""
    (sequence, kv_head), group = divmod(unit, s.kv_heads), s.heads // s.kv_heads
    for row in range(count):
        token, member = divmod(first + row, group)
        head, own = kv_head * group + member, at(places, row * PLACES)
        own[HEAD], own[QUERY] = head, ((sequence * s.heads + head) * s.tokens + token) * s.dk
        own[OUTPUT] = ((sequence * s.tokens + token) * s.heads + head) * s.dv
        layer = sequence % max(s.mask_sequences, 1) * s.mask_heads + head % s.mask_heads
        own[_BIAS] = (layer * s.mask_rows + token) * s.kv


@inlined
def mask_state(mask: Any, places: Any, rows: int, keys: int) -> int:
    """Of a block, whose first key `mask` points to."""
    marked, shown, last = bits(zeros(1, LANES)), bits(zeros(1, LANES)), -1
    for row in range(rows):
        if places[row * PLACES + _BIAS] != last:  # most often, a token's heads share their mask
            last = places[row * PLACES + _BIAS]
            for key in range(0, keys, LANES):
                own = bits(load(mask, last + key, LANES, keys - key))
                marked, shown = marked | own, shown | own ^ _NOTHING_BITS
    # Lanes past a ragged end read as 0, so such a block is never called hidden, which is safe.
    return CLEAR if not anywhere(marked << 1 != 0) else MIXED if anywhere(shown != 0) else HIDDEN


@inlined
def load_biases(job: int, mask: Any, places: Any, rows: int, keys: int, biases: Any, stride: int, seen: Any) -> None:
    """Each row's mask, times its slope. `seen` is 0 for a key that no row sees, which may hold anything."""
    for key in range(0, keys, LANES):
        shown = zeros(1, LANES)
        for row in range(rows):
            own = load(mask, places[row * PLACES + _BIAS] + key, LANES, keys - key)
            slope = argument(job, SLOPES, types.float32)[places[row * PLACES + HEAD]]
            store(biases, row * stride + key, where(own == NOTHING, own, own * slope))
            shown = where(own == NOTHING, shown, 1)
        store(seen, key, shown)


@inlined
def next_run(state: int, seen: Any, begin: int, keys: int) -> tuple[int, int]:
    """Where the next run of keys that some row sees begins and ends. The others are never multiplied."""
    if state != MIXED:
        return begin, keys if state == CLEAR else begin
    while begin < keys and not seen[begin]:
        begin += 1
    end = begin
    while end < keys and seen[end]:
        end += 1
    return begin, end


_ROUNDER, _LOG2_E, _LN2 = 1.5 * 2**23, 1 / np.log(2), np.log(2)
_C2, _C3, _C4, _C5, _C6 = (_LN2**power / factorial(power) for power in range(2, 7))


@inlined
def exp(x: Any) -> Any:
    """For x up to 0: a power of two, times a series for the rest. NaN stays NaN."""
    power = x * _LOG2_E
    rounded = power + _ROUNDER
    f = power - (rounded - _ROUNDER)
    series = fma(fma(fma(fma(fma(fma(f, _C6, _C5), f, _C4), f, _C3), f, _C2), f, _LN2), f, 1)
    return where(power < -126, 0, series * from_bits((bits(rounded) << 23) + 0x3F800000))


@inlined
def capped(score: Any, cap: Any) -> Any:
    """cap * tanh(score / cap). Near 0 a series takes over, where the exponentials would cancel."""
    x = score * (np.float32(1) / cap)
    fall, square = exp(maximum(x, 0 - x) * -2), x * x
    far = (1 - fall) / (1 + fall) * cap
    near = score * fma(fma(fma(square, -17 / 315, 2 / 15), square, -1 / 3), square, 1)
    return where(square < 0.03, near, where(x < 0, 0 - far, far))


@inlined
def biased(score: Any, bias: Any) -> Any:
    """A hidden position stays hidden even if its score is NaN."""
    return where(bias == NOTHING, bias, score + bias)


@inlined
def baseline(top: Any) -> Any:
    """What to subtract from scores whose largest is `top`."""
    return where(top == NOTHING, 0, top)


@inlined
def divisor(top: Any, total: Any, sink: Any) -> Any:
    """The factor that finishes a row. A sink is one more key, with no value, and a row with no key gives zeros."""
    base = baseline(maximum(sink, top))
    fade = exp(top - base)
    total = fma(total, fade, exp(sink - base))
    return where(total == 0, 0, fade / total)
