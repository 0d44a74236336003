"""Attention for many rows. A lane is a row, so both products are outer products and the softmax never crosses lanes."""

from typing import Any

from numba import types

from kernelbook.ops.cpu import bridge
from kernelbook.ops.cpu.bridge import argument, parameters, result, scratch
from kernelbook.ops.cpu.caches import widener
from kernelbook.ops.cpu.native import inlined, pointer, words
from kernelbook.ops.cpu.outer import HEIGHT, WIDTH, accumulate, transpose_in
from kernelbook.ops.cpu.softmax import (
    CLEAR,
    HEAD,
    HIDDEN,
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
    at,
    fma,
    listed,
    load,
    maximum,
    steps,
    store,
    transposed,
    zeros,
)
from kernelbook.shapes import F32, ceil_div, round_up

_TASK_BYTES = 256 << 10  # of queries and outputs, which stay in L2 while the keys pass
_MOST_ROWS = 256
_ROWS, _K_STRIDE, _V_STRIDE, _WORKER_BYTES = range(4)  # the parameters after the sizes
_ROOM = KEYS + HEIGHT
_SQUARE = _ROOM * WIDTH


@inlined
def _soften(scores: Any, keys: int, state: Any) -> Any:
    """Scores become weights. `state` has the rows' largest scores, then their totals. Gives the old sums' factor."""
    old = top = load(state, 0, WIDTH)
    for key in range(keys):
        top = maximum(load(scores, key * WIDTH, WIDTH), top)
    base = baseline(top)
    fade = exp(old - base)
    total = zeros(1, WIDTH)
    for key in range(keys):
        weight = exp(load(scores, key * WIDTH, WIDTH) - base)
        store(scores, key * WIDTH, weight)
        total = total + weight
    store(state, 0, top)
    store(state, WIDTH, fma(load(state, WIDTH, WIDTH), fade, total))
    return fade


@inlined
def _finish(job: int, dv: int, places: Any, rows: int, state: Any, sums: Any, sinks: Any) -> None:
    """Of one panel."""
    for row in range(rows):
        sinks[row] = argument(job, SINKS, types.float32)[places[row * PLACES + HEAD]]
    for lane in range(0, rows, LANES):
        factor = divisor(load(state, lane, LANES), load(state, WIDTH + lane, LANES), load(sinks, lane, LANES))
        outputs = listed(at(places, lane * PLACES + OUTPUT), steps(LANES, PLACES, rows - lane))
        for i in range(0, dv, LANES):
            square = transposed(load(at(sums, i * WIDTH + lane), steps(LANES, WIDTH), LANES) * factor)
            store(at(result(job), i), outputs, square, dv - i)


@inlined
def _attend(
    job: int, panel: Any, keys_f32: Any, values_f32: Any, keys: int, scores: Any, biases: Any, mixed: bool
) -> None:
    """One panel against some keys."""
    s, p, numbers = sizes(job), at(parameters(job), MORE), argument(job, NUMBERS, types.float32)
    k_stride, v_stride, tile = p[_K_STRIDE], p[_V_STRIDE], steps(HEIGHT, WIDTH)
    queries, sums = at(panel, 2 * WIDTH), at(panel, (2 + k_stride) * WIDTH)
    for key in range(0, keys, HEIGHT):
        own = accumulate(
            zeros(HEIGHT, WIDTH), queries, at(keys_f32, key * k_stride), steps(HEIGHT, k_stride), 1, s.dk, WIDTH
        )
        store(at(scores, key * WIDTH), tile, own * numbers[0])
    for i in range(0, keys * WIDTH if numbers[1] else 0, WIDTH):
        store(scores, i, capped(load(scores, i, WIDTH), numbers[1]))
    for i in range(0, keys * WIDTH if mixed else 0, WIDTH):
        store(scores, i, biased(load(scores, i, WIDTH), load(biases, i, WIDTH)))
    fade = _soften(scores, keys, panel)
    for i in range(0, s.dv, HEIGHT):
        own = load(at(sums, i * WIDTH), tile, WIDTH) * fade
        store(
            at(sums, i * WIDTH),
            tile,
            accumulate(own, scores, at(values_f32, i), steps(HEIGHT, 1), v_stride, keys, WIDTH),
        )


@inlined
def _start(job: int, dk: int, places: Any, rows: int, panel: Any, size: int) -> None:
    """A panel has its rows' largest scores, their totals, their queries and their sums of values."""
    for i in range(0, size, WIDTH):
        store(panel, i, zeros(1, WIDTH))
    store(panel, 0, zeros(1, WIDTH) + NOTHING)
    for lane in range(0, rows, LANES):
        queries = listed(at(places, lane * PLACES + QUERY), steps(LANES, PLACES, rows - lane))
        transpose_in(at(panel, 2 * WIDTH + lane), argument(job, Q, types.float32), queries, dk)


def _kernel(key_type: str, value_type: str, mask_type: str) -> bridge.Kernel:
    widen_keys, widen_values, mask_element = widener(key_type, K), widener(value_type, V), ELEMENTS[mask_type]

    @inlined
    def kernel(job: int, task: int, worker: int) -> int:
        s, p = sizes(job), at(parameters(job), MORE)
        most, k_stride, v_stride = p[_ROWS], p[_K_STRIDE], p[_V_STRIDE]
        address = scratch(job) + worker * p[_WORKER_BYTES]
        places, seen = words(address), pointer(address + 8 * PLACES * most, types.float32)
        scores, by_row, by_key = at(seen, KEYS), at(seen, KEYS + _SQUARE), at(seen, KEYS + 2 * _SQUARE)
        keys_f32 = at(by_key, _SQUARE)
        values_f32 = at(keys_f32, _ROOM * k_stride)
        panels, panel_rows = at(values_f32, _ROOM * v_stride), 2 + k_stride + v_stride

        all_rows = s.tokens * s.heads // s.kv_heads
        unit, piece = divmod(task, -(-all_rows // most))
        first = (all_rows - 1) // most * most - piece * most  # under a causal mask the last take longest: they go first
        rows = min(most, all_rows - first)
        locate(s, unit, first, rows, places)
        for row in range(0, rows, WIDTH):
            own, count = at(places, row * PLACES), min(WIDTH, rows - row)
            _start(job, s.dk, own, count, at(panels, row * panel_rows), panel_rows * WIDTH)
        for start in range(0, s.kv, KEYS):
            keys, widened = min(KEYS, s.kv - start), False
            mask = at(argument(job, MASK, mask_element), start)
            for row in range(0, rows, WIDTH):
                own, count = at(places, row * PLACES), min(WIDTH, rows - row)
                state = mask_state(mask, own, count, keys) if s.mask_sequences else CLEAR
                if state != HIDDEN and not widened:
                    widen_keys(job, kv_head(s, unit), s.kv, start, keys, s.dk, keys_f32, k_stride)
                    widen_values(job, kv_head(s, unit), s.kv, start, keys, s.dv, values_f32, v_stride)
                    widened = True
                if state == MIXED:
                    load_biases(job, mask, own, count, keys, by_row, KEYS, seen)
                    for lane in range(0, count, LANES):
                        transpose_in(at(by_key, lane), at(by_row, lane * KEYS), steps(LANES, KEYS), KEYS)
                begin, end = next_run(state, seen, 0, keys)
                while begin < end:
                    some = at(keys_f32, begin * k_stride), at(values_f32, begin * v_stride), end - begin
                    _attend(job, at(panels, row * panel_rows), *some, scores, at(by_key, begin * WIDTH), state == MIXED)
                    begin, end = next_run(state, seen, end, keys)
        for row in range(0, rows, WIDTH):
            panel, count = at(panels, row * panel_rows), min(WIDTH, rows - row)
            _finish(job, s.dv, at(places, row * PLACES), count, panel, at(panel, (2 + k_stride) * WIDTH), scores)
        return 0

    return kernel


def launch(s: Sizes, units: int, dtypes: tuple[str, ...], workers: int) -> bridge.Launch:
    # Tiles run past the real rows and keys, into room that is left for them.
    k_stride, v_stride = round_up(s.dk, LANES) + LANES, round_up(s.dv + HEIGHT, LANES)
    rows, panel_rows = s.tokens * s.heads // s.kv_heads, 2 + k_stride + v_stride
    most = min(_MOST_ROWS, _TASK_BYTES // (F32 * panel_rows), rows * units // (2 * workers), round_up(rows, WIDTH))
    most = max(most // WIDTH, 1) * WIDTH
    floats = KEYS + 3 * _SQUARE + _ROOM * (k_stride + v_stride) + most * panel_rows
    size = round_up(8 * PLACES * most + F32 * floats, 64)
    integers = [*s, most, k_stride, v_stride, size]
    return bridge.Launch(_kernel, dtypes, [units * ceil_div(rows, most)], workers, integers, workers * size)
