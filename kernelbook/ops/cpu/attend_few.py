"""Attention for a few rows, as in decode. K and V are read once for all the heads that share them, where they lie.

The keys are split among tasks, and a last stage merges their running softmaxes.
"""

from typing import Any

from numba import types

from kernelbook.formats import FORMATS
from kernelbook.ops.cpu import bridge, cache_blocks, cache_floats
from kernelbook.ops.cpu.bridge import argument, parameters, result, scratch
from kernelbook.ops.cpu.native import inlined, pointer, words
from kernelbook.ops.cpu.softmax import (
    CLEAR,
    HEAD,
    KEYS,
    MASK,
    MIXED,
    MORE,
    MOST_KEYS,
    NOTHING,
    NUMBERS,
    OUTPUT,
    PLACES,
    QUERY,
    SCORES_STRIDE,
    SINKS,
    Q,
    Sizes,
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
    at,
    fma,
    largest,
    listed,
    load,
    maximum,
    spread,
    steps,
    store,
    total,
    zeros,
)
from kernelbook.ops.interleaving import GROUP
from kernelbook.shapes import F32, ceil_div, round_up

MOST_ROWS = 64
_SPLITS, _SPAN, _TASKS, _WORKER_BYTES, _PARTS = range(5)  # the parameters after the sizes
# A row's running softmax: its largest score, its share in a merge, and its totals by lane. Its sums follow.
_TOP, _FADE, _TOTALS, _SUMS = 0, 1, 16, 32
_TASKS_PER_WORKER = 4


def _state_size(dv: int) -> int:
    return _SUMS + round_up(dv, LANES)


def _softener(height: int, size: int, block: int) -> Any:
    """The scores of `height` rows become weights. It gives the factor of their old sums."""

    @inlined
    def soften(job: int, scores: Any, keys: int, biases: Any, mixed: bool, states: Any) -> Any:
        numbers, rows, each = argument(job, NUMBERS, types.float32), steps(height, SCORES_STRIDE), steps(height, size)
        scale, cap, old = numbers[0], numbers[1], spread(at(states, _TOP), each)
        for key in range(0, keys, LANES):
            own = load(at(scores, key), rows, LANES) * scale
            own = capped(own, cap) if cap else own
            own = biased(own, load(at(biases, key), steps(height, block), LANES)) if mixed else own
            store(at(scores, key), rows, own)
        if keys % LANES:
            store(at(scores, keys), rows, zeros(height, LANES) + NOTHING)
        tops = zeros(height, LANES) + old
        for key in range(0, keys, LANES):
            tops = maximum(load(at(scores, key), rows, LANES), tops)
        top = largest(tops)
        base = baseline(top)
        fade = exp(old - base)
        sums = load(at(states, _TOTALS), each, LANES) * fade
        for key in range(0, keys, LANES):
            weights = exp(load(at(scores, key), rows, LANES) - base)
            store(at(scores, key), rows, weights)
            sums = sums + weights
        store(at(states, _TOP), each, top)
        store(at(states, _TOTALS), each, sums)
        return fade

    return soften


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
    score = (cache_blocks if key_type in FORMATS else cache_floats).scorer(key_type, height, dk)
    add = (cache_blocks if value_type in FORMATS else cache_floats).adder(value_type, height, dv)
    block = MOST_KEYS if value_type in FORMATS else KEYS
    size, mask_element = _state_size(dv), ELEMENTS[mask_type]
    soften = _softener(height, size, block)

    @inlined
    def kernel(job: int, task: int, worker: int) -> int:
        s, p = sizes(job), at(parameters(job), MORE)
        rows, splits, merging = s.tokens * s.heads // s.kv_heads, p[_SPLITS], task >= p[_TASKS]
        address, padded = scratch(job) + worker * p[_WORKER_BYTES], -(-rows // height) * height
        places, seen = words(address), pointer(address + 8 * PLACES * MOST_ROWS, types.float32)
        scores = at(seen, block + GROUP)
        biases = at(scores, padded * SCORES_STRIDE)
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
        stop = min((split + 1) * p[_SPAN], s.kv)
        for start in range(split * p[_SPAN], stop, block):
            keys, mask = min(block, stop - start), at(argument(job, MASK, mask_element), start)
            state = mask_state(mask, places, rows, keys) if s.mask_sequences else CLEAR
            if state == MIXED:
                load_biases(job, mask, places, rows, keys, biases, block, seen)
            begin, end = next_run(state, seen, 0, keys)
            while begin < end:
                count, q = end - begin, argument(job, Q, types.float32)
                some = job, kv_head(s, unit), s.kv, start + begin, count
                for first in range(0, rows, height):
                    queries = listed(at(places, first * PLACES + QUERY), steps(height, PLACES, rows - first))
                    own, running = at(scores, first * SCORES_STRIDE), at(states, first * size)
                    score(*some, q, queries, own)
                    fade = soften(job, own, count, at(biases, first * block + begin), state == MIXED, running)
                    add(*some, own, at(running, _SUMS), steps(height, size), fade)
                begin, end = next_run(state, seen, end, keys)
        return 0

    return kernel


def launch(s: Sizes, units: int, dtypes: tuple[str, ...], workers: int) -> bridge.Launch:
    rows = s.tokens * s.heads // s.kv_heads
    height = min(1 << (rows - 1).bit_length(), 4, LANES)
    span = round_up(ceil_div(s.kv, ceil_div(_TASKS_PER_WORKER * workers, units)), KEYS)
    splits = ceil_div(s.kv, span)
    floats = MOST_KEYS + 2 * GROUP + round_up(rows, height) * (SCORES_STRIDE + MOST_KEYS)
    size = round_up(8 * PLACES * MOST_ROWS + F32 * floats, 64)
    parts = units * splits * round_up(rows, height) * _state_size(s.dv) * F32
    integers = [*s, splits, span, units * splits, size, workers * size]
    variant = *dtypes, s.dk, s.dv, height
    return bridge.Launch(_kernel, variant, [units * splits, units], workers, integers, workers * size + parts)
