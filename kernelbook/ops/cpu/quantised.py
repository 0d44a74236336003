"""Products with weights in a block format, in integers.

The first stage routes the tokens, the second quantises them, and in the third a task takes a stripe of rows through a
run of tokens. A run is cut into tiles: as many as fit of the largest size, and then of the smaller ones.

With a few tokens there is no second stage: each worker quantises them for itself sooner than it could fetch them.
"""

from typing import Any

import jax
from numba import types

from kernelbook.formats import FORMATS, BlockFormat
from kernelbook.ops.cpu import bridge, integer_tiles
from kernelbook.ops.cpu.activations import quantiser, span_words
from kernelbook.ops.cpu.bridge import address_of_argument, argument, parameters, result
from kernelbook.ops.cpu.native import inlined, words
from kernelbook.ops.cpu.routing import (
    LONGEST,
    MORE,
    ROWS,
    RUNS,
    SCALES,
    VALUES,
    K,
    Product,
    X,
    own_scratch,
    route,
    run_at,
)
from kernelbook.ops.cpu.team import note
from kernelbook.ops.cpu.vector import anywhere, at, bits, load, store
from kernelbook.ops.interleaving import GROUP, SPAN, code_bytes, scale_bytes
from kernelbook.ops.weights import Weight
from kernelbook.shapes import ceil_div, round_up

_FEW = 4  # tokens for each matrix
_HEIGHT = 2 * GROUP  # rows that meet all of a run's tokens before the next do
_STRIPE_BYTES = 48 << 10  # of weights in a task
_RUN_BYTES = 320 << 10  # of quantised activations, which stay in L2 while the weights stream past


def _kernel(type: str, largest: int, second: int) -> bridge.Kernel:
    """Its tiles have `largest` tokens, or `second`, or 2, or 1."""
    format: BlockFormat = FORMATS[type]
    quantise, exact = quantiser(format), integer_tiles.exact(format)
    of_largest, of_second, of_two, of_one = (integer_tiles.tile(format, tokens) for tokens in (largest, second, 2, 1))
    values, span_bytes = format.values, 4 * span_words(format)
    block_words, block_scales = code_bytes(format) // 4, scale_bytes(format)

    @inlined
    def tile_size(left: int) -> int:
        return largest if left >= largest else second if left >= second else min(left, 2)

    @inlined
    def quantise_part(x: Any, inputs: Any, spans: int, address: int, first: int, stop: int) -> None:
        while first < stop:
            size = tile_size(stop - first)
            for token in range(size):
                quantise(at(x, inputs[first + token]), spans, address + first * span_bytes * spans, token, size)
            first += size

    @inlined
    def kernel(job: int, task: int, worker: int) -> int:
        if task == 0:
            route(job)
            return 0
        p, x, y = parameters(job), argument(job, X, types.float32), result(job)
        rows, parts, stripes, stripe_rows = p[ROWS], p[MORE], p[MORE + 1], p[MORE + 2]
        blocks, token_bytes = p[K] // values, span_bytes * (p[K] // SPAN)
        shared_tasks = p[RUNS] * parts
        is_quantising = task <= shared_tasks
        run, part = divmod(task - 1, parts) if is_quantising else divmod(task - 1 - shared_tasks, stripes)
        matrix, first, count, inputs, outputs = run_at(job, run)
        base = own_scratch(job) + (first if parts else worker * p[LONGEST]) * token_bytes
        start, stop = (part * largest, min(count, (part + 1) * largest)) if is_quantising else (0, 0)
        held = words(note(job, worker))
        if not parts and held[0] != run + 1:
            held[0], stop = run + 1, count
        quantise_part(x, inputs, p[K] // SPAN, base, start, stop)
        if is_quantising:
            return 0
        for row in range(part * stripe_rows, min((part + 1) * stripe_rows, rows if count else 0), _HEIGHT):
            before, height = (matrix * -(-rows // GROUP) + row // GROUP) * blocks, min(rows - row, _HEIGHT)
            codes = at(argument(job, VALUES, types.int32), before * block_words)
            scales = address_of_argument(job, SCALES) + before * block_scales
            token = 0
            while token < count:
                size = tile_size(count - token)
                operands = codes, scales, base + token * token_bytes, blocks, at(y, row), at(outputs, token), height
                if size == 1:
                    of_one(*operands)
                elif size == 2:
                    of_two(*operands)
                elif size == second:
                    of_second(*operands)
                else:
                    of_largest(*operands)
                token += size
            for group in range(-(-height // GROUP)):
                own, left = at(y, row + group * GROUP), height - group * GROUP
                weights = at(codes, group * blocks * block_words), scales + group * blocks * block_scales
                for token in range(count):
                    if anywhere(bits(load(own, outputs[token], GROUP, left)) & 0x7F800000 == 0x7F800000):
                        store(own, outputs[token], exact(*weights, at(x, inputs[token]), blocks), left)
        return 0

    return kernel


def multiply(w: Weight, product: Product) -> jax.Array:
    """(pairs, rows)."""
    tile = _FEW if product.typical <= _FEW else integer_tiles.most_tokens(FORMATS[w.type])
    token_bytes = 4 * span_words(FORMATS[w.type]) * product.k // SPAN
    row_bytes = w.stored.shape[-1] // GROUP
    most = max(_RUN_BYTES // token_bytes, tile)
    longest = round_up(ceil_div(product.typical, ceil_div(product.typical, most)), tile)
    if product.ids is not None and product.typical > 1:
        longest = round_up(min(3 * longest, most), tile)  # some experts are busier than others
    workers = bridge.workers_for(product.flops / 3, product.touched * product.rows * row_bytes)
    is_shared = product.typical > _FEW
    runs, parts = product.runs(longest), longest // tile if is_shared else 0
    stripe_rows = _HEIGHT * max(_STRIPE_BYTES // (_HEIGHT * row_bytes * ceil_div(product.typical, tile)), 1)
    stripes, common = ceil_div(product.rows, stripe_rows), product.integers(longest)
    launch = bridge.Launch(
        _kernel,
        (w.type, tile, 3 if tile == _FEW else _FEW),
        stages=[1, runs * parts, runs * stripes],
        workers=workers,
        integers=[*common, parts, stripes, stripe_rows],
        scratch_bytes=common[-1] + (product.pairs if is_shared else workers * longest) * token_bytes,
    )
    return launch((product.pairs, product.rows), *product.arguments, w.stored, w.scales)
