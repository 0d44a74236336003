"""Products of f32, f16 and bf16 weights with a few tokens: rows striped over workers, sums in registers, prefetch."""

from typing import Any

import jax
from numba import types

from kernelbook.ops.cpu import bridge
from kernelbook.ops.cpu.bridge import argument, parameters, result
from kernelbook.ops.cpu.native import inlined
from kernelbook.ops.cpu.routing import MORE, ROWS, VALUES, K, Product, X, route, run_at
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

_STRIPE_BYTES = 64 << 10  # of weights in a task
_RUN_BYTES = 128 << 10  # of activations, which stay in L2 while the rows pass
_MOST_TOKENS = 4  # that share one load of the weight


def row_dots(height: int, tokens: int, line: int) -> Any:
    """`height` rows times `tokens` tokens. A cache line holds `line` weights."""
    count = height * tokens

    @inlined
    def dots(w: Any, rows: Any, x: Any, inputs: Any, k: int, ahead: int) -> Any:
        sums, whole = zeros(count, LANES), k - k % line
        for start in range(0, whole, line):
            if ahead:
                prefetch(at(w, start + ahead), rows, 1)
            for i in range(start, start + line, LANES):
                sums = fma(*crossed(load(at(x, i), inputs, LANES), load(at(w, i), rows, LANES)), sums)
        for i in range(whole, k, LANES):
            sums = fma(*crossed(load(at(x, i), inputs, LANES, k - i), load(at(w, i), rows, LANES, k - i)), sums)
        return totals(sums, height)

    return dots


def striped(dtype: str, tokens: int) -> bridge.Kernel:
    """A task takes one stripe of rows through one run of tokens, `tokens` at a time."""
    element = ELEMENTS[dtype]
    height = 4 if REGISTERS > 16 or tokens < 4 else 2
    dots = row_dots(height, tokens, 512 // element.bitwidth)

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
                ahead = height * k if token == 0 else 0
                sums = dots(w, own, x, listed(at(inputs, token), some), k, ahead)
                store(at(y, row), listed(at(outputs, token), some), sums, rows - row)
        return 0

    return kernel


def launch(w: jax.Array, product: Product) -> bridge.Launch:
    row_bytes = product.k * w.dtype.itemsize
    tokens = min(1 << (product.typical - 1).bit_length(), _MOST_TOKENS)
    stripe_rows = 4 * max(_STRIPE_BYTES // (4 * row_bytes), 1) if product.rows > product.typical else product.rows
    longest = 4 * max(_RUN_BYTES // (4 * F32 * product.k), 3)
    stripes, common = ceil_div(product.rows, stripe_rows), product.integers(longest)
    return bridge.Launch(
        striped,
        (w.dtype.name, tokens),
        stages=[1, product.runs(longest) * stripes],
        workers=bridge.workers_for(product.flops, product.touched * product.rows * row_bytes),
        integers=[*common, stripes, stripe_rows],
        scratch_bytes=common[-1],
    )
