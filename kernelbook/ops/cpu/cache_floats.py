"""Decode's two products over a cache of floats, which is read where it lies. A lane is a value."""

from math import gcd
from typing import Any

from kernelbook.ops.cpu.bridge import argument
from kernelbook.ops.cpu.native import inlined
from kernelbook.ops.cpu.softmax import KEYS, SCORES_STRIDE, K, V
from kernelbook.ops.cpu.vector import (
    ELEMENTS,
    LANES,
    REGISTERS,
    at,
    crossed,
    fma,
    load,
    prefetch,
    spread,
    steps,
    store,
    totals,
    zeros,
)
from kernelbook.shapes import ceil_div, round_up


def scorer(dtype: str, height: int, dk: int) -> Any:
    """The scores of `height` rows, where as many dots as a vector has lanes share each sum across them."""
    width, even, rest = LANES // height, dk - dk % LANES, dk % LANES
    element = ELEMENTS[dtype]
    line = 512 // element.bitwidth
    lines = ceil_div(width * dk, line)

    @inlined
    def tile(q: Any, rows: Any, k: Any, real: int) -> Any:
        sums, keys = zeros(LANES, LANES), steps(width, dk, real)
        for i in range(0, even, LANES):
            sums = fma(*crossed(load(at(q, i), rows, LANES), load(at(k, i), keys, LANES)), sums)
        if rest:
            sums = fma(*crossed(load(at(q, even), rows, LANES, rest), load(at(k, even), keys, LANES, rest)), sums)
        return totals(sums, width)

    @inlined
    def score(job: int, head: int, kv: int, first: int, keys: int, q: Any, rows: Any, scores: Any) -> None:
        k, whole = at(argument(job, K, element), (head * kv + first) * dk), keys - keys % width
        for key in range(0, whole, width):
            prefetch(at(k, (key + KEYS) * dk), steps(lines, line), 1)
            store(at(scores, key), steps(height, SCORES_STRIDE), tile(q, rows, at(k, key * dk), width))
        if whole < keys:
            store(at(scores, whole), steps(height, SCORES_STRIDE), tile(q, rows, at(k, whole * dk), keys - whole))

    return score


def adder(dtype: str, height: int, dv: int) -> Any:
    """Weights times V, into the sums of `height` rows, which first fade."""
    width = gcd(round_up(dv, LANES), min(REGISTERS // 2 // height, 8) * LANES)
    element, is_ragged = ELEMENTS[dtype], dv % LANES > 0
    line = 512 // element.bitwidth
    lines = ceil_div(width, line)

    @inlined
    def add(job: int, head: int, kv: int, first: int, keys: int, weights: Any, into: Any, rows: Any, fade: Any) -> None:
        v = at(argument(job, V, element), (head * kv + first) * dv)
        for i in range(0, dv, width):
            sums = load(at(into, i), rows, width) * fade
            for key in range(keys):
                prefetch(at(v, KEYS * dv + i * keys + key * width), steps(lines, line), 1)
                own = key * dv + i
                values = load(v, own, width, dv - i) if is_ragged and i + width > dv else load(v, own, width)
                sums = fma(spread(at(weights, key), steps(height, SCORES_STRIDE)), values, sums)
            store(at(into, i), rows, sums)

    return add
