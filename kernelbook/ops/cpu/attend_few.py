"""Attention for a few rows, as in decode. K and V are read once for all the heads that share them, where they lie.

The keys are split among tasks, and a last stage merges their running softmaxes.
"""

from math import gcd
from typing import Any

from numba import types

from kernelbook.ops.cpu import bridge
from kernelbook.ops.cpu.bridge import argument, parameters, result, scratch
from kernelbook.ops.cpu.caches import Rows, rows_of
from kernelbook.ops.cpu.native import inlined, pointer, words
from kernelbook.ops.cpu.softmax import (
    CLEAR,
    HEAD,
    KEYS,
    MASK,
    MIXED,
    MORE,
    NOTHING,
    NUMBERS,
    OUTPUT,
    PLACES,
    QUERY,
    SINKS,
    K,
    Q,
    Sizes,
    V,
    baseline,
    biased,
    capped,
    divisor,
    exp,
    kv_head,
    load_biases,
    locate,
    mask_state,
    next_run,
    sizes,
)
from kernelbook.ops.cpu.vector import (
    ELEMENTS,
    LANES,
    REGISTERS,
    at,
    crossed,
    fma,
    largest,
    listed,
    load,
    maximum,
    spread,
    steps,
    store,
    total,
    totals,
    zeros,
)
from kernelbook.ops.interleaving import GROUP
from kernelbook.shapes import F32, ceil_div, round_up

MOST_ROWS = 64
_SPLITS, _SPAN, _TASKS, _WORKER_BYTES, _PARTS = range(5)  # the parameters after the sizes
_STRIDE = KEYS + 2 * LANES  # of a row of scores, with room for tiles that run past its end
# A row's running softmax: its largest score, the last factor of its old sums, and its totals by lane. Its sums follow.
_TOP, _FADE, _TOTALS, _SUMS = 0, 1, 16, 32
_TASKS_PER_WORKER = 4
_ROOM = round_up(8 * PLACES * MOST_ROWS + F32 * (KEYS + MOST_ROWS * (_STRIDE + KEYS) + LANES), 64)  # for a cache's rows


def _state_size(dv: int) -> int:
    return _SUMS + round_up(dv, LANES)


def scorer(height: int, dk: int, cache: Rows) -> Any:
    """The scores of `height` rows, where as many dots as a vector has lanes share each sum across them."""
    width, even, rest = LANES // height, dk - dk % LANES, dk % LANES
    read, fetch = cache.reader(width, LANES), cache.prefetcher(width * dk)

    @inlined
    def tile(q: Any, rows: Any, k: Any, key: int, real: int) -> Any:
        sums = zeros(LANES, LANES)
        for i in range(0, even, LANES):
            sums = fma(*crossed(load(at(q, i), rows, LANES), read(k, key, i, real)), sums)
        if rest:
            sums = fma(*crossed(load(at(q, even), rows, LANES, rest), read(k, key, even, real)), sums)
        return totals(sums, width)

    @inlined
    def score(q: Any, rows: Any, k: Any, first: int, keys: int, scores: Any) -> None:
        whole = keys - keys % width
        for key in range(0, whole, width):
            fetch(k, (first + key + KEYS) * dk)
            store(at(scores, key), steps(height, _STRIDE), tile(q, rows, k, first + key, width))
        if whole < keys:
            store(at(scores, whole), steps(height, _STRIDE), tile(q, rows, k, first + whole, keys - whole))

    return score


@inlined
def _soften(job: int, scores: Any, keys: int, biases: Any, mixed: bool, state: Any) -> None:
    """One row's scores become weights."""
    numbers, top = argument(job, NUMBERS, types.float32), zeros(1, LANES) + spread(state, _TOP)
    for key in range(0, keys, LANES):
        own = load(scores, key, LANES) * numbers[0]
        own = capped(own, numbers[1]) if numbers[1] else own
        store(scores, key, biased(own, load(biases, key, LANES)) if mixed else own)
    if keys % LANES:
        store(scores, keys, zeros(1, LANES) + NOTHING)
    for key in range(0, keys, LANES):
        top = maximum(load(scores, key, LANES), top)
    base = baseline(largest(top))
    fade = exp(spread(state, _TOP) - base)
    sums = load(state, _TOTALS, LANES) * fade
    for key in range(0, keys, LANES):
        weights = exp(load(scores, key, LANES) - base)
        store(scores, key, weights)
        sums = sums + weights
    store(state, _TOP, largest(top))
    store(state, _FADE, fade)
    store(state, _TOTALS, sums)


def _adder(height: int, dv: int, cache: Rows) -> Any:
    """Weights times V, into the sums of `height` rows."""
    width = gcd(round_up(dv, LANES), min(REGISTERS // 2 // height * LANES, cache.most_lanes))
    read, fetch, size = cache.reader(1, width), cache.prefetcher(width), _state_size(dv)

    @inlined
    def add(states: Any, weights: Any, v: Any, first: int, keys: int) -> None:
        rows = steps(height, size)
        for i in range(0, dv, width):
            sums = load(at(states, _SUMS + i), rows, width) * spread(at(states, _FADE), rows)
            for key in range(keys):
                fetch(v, (first + KEYS) * dv + i * keys + key * width)
                sums = fma(spread(at(weights, key), steps(height, _STRIDE)), read(v, first + key, i, 1), sums)
            store(at(states, _SUMS + i), rows, sums)

    return add


@inlined
def _merge(job: int, dv: int, place: Any, states: Any, stride: int, splits: int) -> None:
    """One row's result, from its state in each split."""
    top, sums, y = zeros(1, 1) + NOTHING, zeros(1, 1), at(result(job), place[OUTPUT])
    for split in range(splits):
        top = maximum(spread(states, split * stride + _TOP), top)
    for split in range(splits):
        fade = exp(spread(states, split * stride + _TOP) - baseline(top))
        sums = fma(total(load(states, split * stride + _TOTALS, LANES)), fade, sums)
        store(states, split * stride + _FADE, fade)
    factor = divisor(top, sums, spread(argument(job, SINKS, types.float32), place[HEAD]))
    for i in range(0, dv, LANES):
        own = zeros(1, LANES)
        for split in range(splits):
            own = fma(load(states, split * stride + _SUMS + i, LANES), spread(states, split * stride + _FADE), own)
        store(y, i, own * factor, dv - i)


def _kernel(key_type: str, value_type: str, mask_type: str, dk: int, dv: int, height: int) -> bridge.Kernel:
    of_keys, of_values = rows_of(key_type, K, dk, KEYS), rows_of(value_type, V, dv, KEYS)
    find_keys, find_values = of_keys.find, of_values.find
    score, add = scorer(height, dk, of_keys), _adder(height, dv, of_values)
    size, mask_element = _state_size(dv), ELEMENTS[mask_type]

    @inlined
    def kernel(job: int, task: int, worker: int) -> int:
        s, p = sizes(job), at(parameters(job), MORE)
        rows, splits, merging = s.tokens * s.heads // s.kv_heads, p[_SPLITS], task >= p[_TASKS]
        address, padded = scratch(job) + worker * p[_WORKER_BYTES], -(-rows // height) * height
        places, seen = words(address), pointer(address + 8 * PLACES * MOST_ROWS, types.float32)
        scores, biases = at(seen, KEYS), at(seen, KEYS + MOST_ROWS * _STRIDE)
        room = address + _ROOM
        unit, split = (task - p[_TASKS], 0) if merging else divmod(task, splits)
        states = at(pointer(scratch(job) + p[_PARTS], types.float32), (unit * splits + split) * padded * size)
        locate(s, unit, 0, rows, places)
        if merging:
            for row in range(rows):
                _merge(job, dv, at(places, row * PLACES), at(states, row * size), padded * size, splits)
            return 0
        for i in range(padded * size):
            states[i] = 0
        for row in range(rows):
            states[row * size + _TOP] = NOTHING
        for start in range(split * p[_SPAN], min((split + 1) * p[_SPAN], s.kv), KEYS):
            keys, mask = min(KEYS, s.kv - start), at(argument(job, MASK, mask_element), start)
            state = mask_state(mask, places, rows, keys) if s.mask_sequences else CLEAR
            if state == MIXED:
                load_biases(job, mask, places, rows, keys, biases, seen)
            begin, end = next_run(state, seen, 0, keys)
            while begin < end:
                count, skipped = end - begin, begin % GROUP
                some = kv_head(s, unit), s.kv, start + begin - skipped, skipped + count
                k = find_keys(job, *some, room)
                for first in range(0, rows, height):
                    queries = listed(at(places, first * PLACES + QUERY), steps(height, PLACES, rows - first))
                    score(argument(job, Q, types.float32), queries, k, skipped, count, at(scores, first * _STRIDE))
                for row in range(rows):
                    own = at(scores, row * _STRIDE), count, at(biases, row * KEYS + begin)
                    _soften(job, *own, state == MIXED, at(states, row * size))
                v = find_values(job, *some, room)
                for first in range(0, rows, height):
                    add(at(states, first * size), at(scores, first * _STRIDE), v, skipped, count)
                begin, end = next_run(state, seen, end, keys)
        return 0

    return kernel


def launch(s: Sizes, units: int, dtypes: tuple[str, ...], workers: int) -> bridge.Launch:
    rows = s.tokens * s.heads // s.kv_heads
    height = min(1 << (rows - 1).bit_length(), 4, LANES)
    span = round_up(ceil_div(s.kv, ceil_div(_TASKS_PER_WORKER * workers, units)), KEYS)
    splits = ceil_div(s.kv, span)
    size = _ROOM + round_up(F32 * KEYS * max(s.dk, s.dv), 64)
    parts = units * splits * round_up(rows, height) * _state_size(s.dv) * F32
    integers = [*s, splits, span, units * splits, size, workers * size]
    variant = *dtypes, s.dk, s.dv, height
    return bridge.Launch(_kernel, variant, [units * splits, units], workers, integers, workers * size + parts)
