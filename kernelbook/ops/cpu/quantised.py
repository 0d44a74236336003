"""Products with weights in a block format, in integers.

A round has four stages. The first routes the tokens. The second quantises them, and measures with the weight's sketch
what error that causes. In the third a task takes a stripe of rows through a run of tokens, and the fourth judges each
token's error against its result. A token that fails has a second round, which adds the product with its next digit.
One that fails again is multiplied in floats.

A run is cut into tiles: as many as fit of the largest size, and then of the smaller ones. With a few tokens they are
not shared: each worker quantises them for itself sooner than it could fetch them, and measuring joins the third stage.

A true NMSE of 1e-3 passes twice in a million. With eight activations 100,000 times too large, the later rounds bring
the NMSE from 0.1 to 5e-16.
"""

from typing import Any

import jax
import numpy as np
from numba import types

from kernelbook.formats import FORMATS, BlockFormat
from kernelbook.ops import sketches
from kernelbook.ops.cpu import bridge, integer_tiles
from kernelbook.ops.cpu.bridge import address_of_argument, argument, parameters, result
from kernelbook.ops.cpu.integer_tiles import HEIGHT, base_of, quantiser, span_words
from kernelbook.ops.cpu.native import inlined, pointer, words
from kernelbook.ops.cpu.routing import (
    MORE,
    ROWS,
    RUNS,
    SCALES,
    SETTLED,
    SKETCH,
    VALUES,
    K,
    Product,
    X,
    drop_settled,
    own_scratch,
    route,
    run_at,
    task_bytes,
)
from kernelbook.ops.cpu.team import ROUND, note
from kernelbook.ops.cpu.vector import anywhere, at, fma, load, store, total, zeros
from kernelbook.ops.interleaving import GROUP, SPAN, code_bytes, scale_bytes
from kernelbook.ops.weights import Weight
from kernelbook.shapes import F32, ceil_div, round_up

_FEW = 4  # tokens for each matrix
_RUN_BYTES = 320 << 10  # of quantised activations, which stay in L2 while the weights stream past
_IN_FLOATS = 2  # the last round
_MEASURE, _MULTIPLY, _JUDGE = range(3)  # a task's duty
# The kernel's parameters. A *part* is the tokens of a run that one task measures or judges.
_IS_SHARED, _PART, _PARTS, _STRIPES, _STRIPE_ROWS, _SKETCH_ROWS, _SKETCH_BYTES = range(MORE, MORE + 7)
# Its scratch has each pair's record of its error, then where those are, the digits, and each worker's leftovers.
_RECORD_PLACES, _DIGITS, _LEFTOVERS = range(MORE + 7, MORE + 10)
# A token's record of f32: the sketch's products with its leftovers, and then the most that those were rounded by.
_SLACK, _RECORD = sketches.MOST_ROWS, sketches.MOST_ROWS + GROUP
# Of the NMSE that a sketch of one group measures, or of two. A true one of 5e-4 passes 3 times in 10,000.
_LIMITS = 1e-4, 1.75e-4


@inlined
def _is_accurate(y: Any, rows: int, record: Any, sketch_rows: int, gain: float, norm: float, base: int) -> bool:
    """Whether one token's result is accurate enough, by the error that the sketch measured. NaN never is."""
    measured = 0.0
    for row in range(sketch_rows):
        measured += np.float64(record[row]) * record[row]
    error = (np.sqrt(measured) * gain + np.float64(record[_SLACK]) * norm) / base
    if error == 0:
        return True
    # In units of the least length that the result may have, so that no square leaves f32's range before it matters.
    unit, squares = min(np.sqrt(_LIMITS[(sketch_rows - 1) // GROUP]) / error, 1e38), zeros(1, GROUP)
    for row in range(0, rows if error < np.inf else 0, GROUP):
        values = load(y, row, GROUP, rows - row) * unit
        squares = fma(values, values, squares)
        if anywhere(total(squares) > 1):
            return True
    return False


@inlined
def _duty_of(p: Any, task: int) -> tuple[int, int, int]:
    """Its duty, its run, and its piece of that: a stripe to multiply, or else a part."""
    measuring = p[RUNS] * p[_PARTS] if p[_IS_SHARED] else 0
    if task < measuring:
        return _MEASURE, task // p[_PARTS], task % p[_PARTS]
    ahead = 0 if p[_IS_SHARED] else 1  # the task that measures, before each run's stripes
    run, piece = divmod(task - measuring, ahead + p[_STRIPES])
    if run < p[RUNS]:
        return (_MEASURE, run, 0) if piece < ahead else (_MULTIPLY, run, piece - ahead)
    run, piece = divmod(task - measuring - p[RUNS] * (ahead + p[_STRIPES]), p[_PARTS])
    return _JUDGE, run, piece


def _kernel(type: str) -> bridge.Kernel:
    format: BlockFormat = FORMATS[type]
    quantise, exact = quantiser(format), integer_tiles.exact(format)
    largest = integer_tiles.most_tokens(format)
    of_one, of_two, of_three, of_four, of_largest = (integer_tiles.tile(format, size) for size in (1, 2, 3, 4, largest))
    values, span_bytes, base = format.values, 4 * span_words(format), base_of(format)
    block_codes, block_scales = code_bytes(format), scale_bytes(format)

    @inlined
    def tile_size(left: int) -> int:
        return largest if left >= largest else min(left, 4)

    @inlined
    def kernel(job: int, task: int, worker: int) -> int:
        round = words(job)[ROUND]
        if task == 0:
            drop_settled(job) if round else route(job)
            return 0
        p, x, y, scratch = parameters(job), argument(job, X, types.float32), result(job), own_scratch(job)
        duty, run, piece = _duty_of(p, task - 1)
        matrix, first, count, inputs, outputs = run_at(job, run)
        start, stop = (0, count) if duty == _MULTIPLY else (piece * p[_PART], min((piece + 1) * p[_PART], count))
        if start >= stop or (round == _IN_FLOATS and duty != _MULTIPLY):
            return 0
        records = at(pointer(scratch, types.float32), first * _RECORD)
        sketch = address_of_argument(job, SKETCH) + matrix * p[_SKETCH_BYTES]
        if duty == _JUDGE:
            again, numbers = 0, pointer(sketch + p[_SKETCH_BYTES] - 2 * F32, types.float32)
            for token in range(start, stop):
                record = at(records, token * _RECORD)
                if _is_accurate(at(y, outputs[token]), p[ROWS], record, p[_SKETCH_ROWS], numbers[0], numbers[1], base):
                    inputs[token] = SETTLED
                else:
                    again = 1
            return again

        spans, blocks, token_bytes = p[K] // SPAN, p[K] // values, span_bytes * (p[K] // SPAN)
        digits = scratch + p[_DIGITS] + (first + start if p[_IS_SHARED] else worker * p[_PART]) * token_bytes
        leftovers, held = scratch + p[_LEFTOVERS] + worker * p[_PART] * token_bytes, words(note(job, worker))
        if duty == _MEASURE or not (p[_IS_SHARED] or held[0] == run + 1):
            held[0], token = run + 1, start
            while token < stop:
                size, offset = tile_size(stop - token), (token - start) * token_bytes
                places = digits + offset, leftovers + offset if duty == _MEASURE else 0
                for own in range(size):
                    slack = quantise(at(x, inputs[token + own]), spans, *places, own, size, round)
                    if duty == _MEASURE:
                        records[(token + own) * _RECORD + _SLACK] = slack
                token += size

        if duty == _MEASURE:  # the same product as below, of other operands
            codes = sketch
            scales = sketch + -(-p[_SKETCH_ROWS] // GROUP) * blocks * block_codes
            digits, y, outputs = leftovers, records, at(words(scratch + p[_RECORD_PLACES]), first)
            top, bottom, adds = 0, p[_SKETCH_ROWS], False
            for token in range(start, stop):
                outputs[token] = token * _RECORD
        else:
            before = matrix * -(-p[ROWS] // GROUP) * blocks
            codes = address_of_argument(job, VALUES) + before * block_codes
            scales = address_of_argument(job, SCALES) + before * block_scales
            top, bottom, adds = piece * p[_STRIPE_ROWS], min((piece + 1) * p[_STRIPE_ROWS], p[ROWS]), round > 0

        whole, left = divmod(stop - start, largest)
        turns = whole + -(-left // 4)
        for row in range(top, bottom, HEIGHT):
            before, height = row // GROUP * blocks, min(bottom - row, HEIGHT)
            weights = codes + before * block_codes, scales + before * block_scales
            token, turn, is_done = start, 0, round < _IN_FLOATS
            while token < stop and round < _IN_FLOATS:
                size, address = tile_size(stop - token), digits + (token - start) * token_bytes
                operands = *weights, address, blocks, at(y, row), at(outputs, token), height, adds, turn, turns
                if size == 1:
                    is_done &= of_one(*operands)
                elif size == 2:
                    is_done &= of_two(*operands)
                elif size == 3:
                    is_done &= of_three(*operands)
                elif size == 4:
                    is_done &= of_four(*operands)
                else:
                    is_done &= of_largest(*operands)
                token, turn = token + size, turn + 1
            if is_done or duty == _MEASURE:
                continue
            for own in range(row, row + height, GROUP):
                into, left, before = at(y, own), bottom - own, own // GROUP * blocks
                weights = pointer(codes + before * block_codes, types.int32), scales + before * block_scales
                for token in range(count):
                    if round == _IN_FLOATS or anywhere(load(into, outputs[token], GROUP, left) * 0 != 0):
                        store(into, outputs[token], exact(*weights, at(x, inputs[token]), blocks), left)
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
    weight_bytes = product.touched * product.rows * row_bytes
    workers = bridge.workers_for(product.flops / 3, weight_bytes)
    is_shared = product.typical > _FEW
    part = tile if is_shared else longest
    runs, parts = product.runs(longest), longest // part
    tile_bytes = HEIGHT * row_bytes * ceil_div(product.typical, tile)  # that the tiles of so many rows read
    stripe_rows = HEIGHT * max(task_bytes(weight_bytes, workers) // tile_bytes, 1)
    stripes, common = ceil_div(product.rows, stripe_rows), product.integers(longest)
    sketch_rows = sketches.height(product.rows)
    sketch = sketches.packed(w.scales, w.stored, w.sketch) if sketch_rows == product.rows else w.sketch
    sizes = [is_shared, part, parts, stripes, stripe_rows, sketch_rows, sketch.size // product.matrices]
    digits = (product.pairs if is_shared else workers * part) * token_bytes
    areas = product.pairs * _RECORD * F32, 8 * product.pairs, digits, workers * part * token_bytes
    *places, end = np.cumsum([round_up(area, 64) for area in areas]).tolist()
    launch = bridge.Launch(
        _kernel,
        (w.type,),
        stages=[1, runs * parts, runs * stripes, runs * parts] if is_shared else [1, runs * (1 + stripes), runs],
        workers=workers,
        integers=[*common, *sizes, *places],
        scratch_bytes=common[-1] + end,
    )
    return launch((product.pairs, product.rows), *product.arguments, w.stored, w.scales, sketch)
