"""Products of f32, f16 and bf16 weights with a few tokens: rows striped over workers, sums in registers, prefetch."""

from typing import Any

import jax
from numba import types

from kernelbook.ops.cpu import bridge
from kernelbook.ops.cpu.bridge import argument, parameters, result
from kernelbook.ops.cpu.native import inlined
from kernelbook.ops.cpu.routing import MORE, ROWS, VALUES, K, Product, X, route, run_at, task_bytes
from kernelbook.ops.cpu.vector import (
    ELEMENTS,
    LANES,
    REGISTERS,
    at,
    crossed,
    fma,
    listed,
    load,
    prefetch,
    steps,
    store,
    totals,
    zeros,
)
from kernelbook.shapes import F32, ceil_div

_LONG_ROW = 2048  # bytes
_CHAINS = 8  # of sums, which hide the latency of a multiply-add
_AHEAD = 64  # lines that the prefetch runs before the loads
_RUN_BYTES = 128 << 10  # of activations, which stay in L2 while the rows pass
_MOST_TOKENS = 4  # that share one load of the weight


def row_dots(height: int, tokens: int, line: int) -> Any:
    """`height` rows times `tokens` tokens. A cache line holds `line` weights."""
    count = height * tokens
    lanes = min(LANES * max(_CHAINS // count, 1), line)

    @inlined
    def dots(w: Any, rows: Any, x: Any, inputs: Any, k: int, ahead: int) -> Any:
        sums, whole = zeros(count, lanes), k - k % line
        for start in range(0, whole, line):
            if ahead:  # in the order of memory, which is faster than a stream for each row
                prefetch(at(w, height * start + ahead), steps(height, line), 1)
            for i in range(start, start + line, lanes):
                sums = fma(*crossed(load(at(x, i), inputs, lanes), load(at(w, i), rows, lanes)), sums)
        for i in range(whole, k, lanes):
            sums = fma(*crossed(load(at(x, i), inputs, lanes, k - i), load(at(w, i), rows, lanes, k - i)), sums)
        return totals(sums, height)

    return dots


def striped(dtype: str, tokens: int, height: int) -> bridge.Kernel:
    """A task takes one stripe of rows through one run of tokens, `tokens` at a time."""
    element = ELEMENTS[dtype]
    line = 512 // element.bitwidth
    dots = row_dots(height, tokens, line)

    @inlined
    def kernel(job: int, task: int, worker: int) -> int:
        if task == 0:
            route(job)
            return 0
        p, x, y = parameters(job), argument(job, X, types.float32), result(job)
        rows, k, stripes, stripe_rows = p[ROWS], p[K], p[MORE], p[MORE + 1]
        run, stripe = divmod(task - 1, stripes)
        matrix, _, count, inputs, outputs = run_at(job, run)
        for row in range(stripe * stripe_rows, min((stripe + 1) * stripe_rows, rows), height):
            w, own = at(argument(job, VALUES, element), (matrix * rows + row) * k), steps(height, k, rows - row)
            for token in range(0, count, tokens):
                some = steps(tokens, 1, count - token)
                ahead = (height - 1) * k + _AHEAD * line if token == 0 else 0
                sums = dots(w, own, x, listed(at(inputs, token), some), k, ahead)
                store(at(y, row), listed(at(outputs, token), some), sums, rows - row)
        return 0

    return kernel


def launch(w: jax.Array, product: Product) -> bridge.Launch:
    row_bytes = product.k * w.dtype.itemsize
    tokens = min(1 << (product.typical - 1).bit_length(), _MOST_TOKENS)
    height = 4 if REGISTERS > 16 or tokens < 4 else 2
    if row_bytes >= _LONG_ROW:  # one stream is read fastest, and short rows must share their sums across lanes
        height = min(height, tokens)
    weight_bytes = product.touched * product.rows * row_bytes
    workers = bridge.workers_for(product.flops, weight_bytes)
    stripe_rows = 4 * max(task_bytes(weight_bytes, workers) // (4 * row_bytes), 1)
    stripe_rows = stripe_rows if product.rows > product.typical else product.rows
    longest = 4 * max(_RUN_BYTES // (4 * F32 * product.k), 3)
    stripes, common = ceil_div(product.rows, stripe_rows), product.integers(longest)
    return bridge.Launch(
        striped,
        (w.dtype.name, tokens, height),
        stages=[1, product.runs(longest) * stripes],
        workers=workers,
        integers=[*common, stripes, stripe_rows],
        scratch_bytes=common[-1],
    )
