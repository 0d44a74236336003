"""Products with Q4_0, Q4_1, Q8_0 and MXFP4 weights, in integers.

Activations are quantised to int8 once for each call, in blocks of 32. A lane is a row of the weight, so a block's dot
is an exact integer in each lane, and nothing is ever summed across lanes.
"""

from typing import Any

import jax
from numba import types

from kernelbook.ops.blocks import BLOCK, GROUP, code_bytes
from kernelbook.ops.cpu import bridge
from kernelbook.ops.cpu.bridge import argument, parameters, result
from kernelbook.ops.cpu.native import inlined, pointer
from kernelbook.ops.cpu.routing import MORE, ROWS, RUNS, SCALES, VALUES, K, Product, X, own_scratch, route, run_at
from kernelbook.ops.cpu.vector import (
    ELEMENTS,
    LANES,
    SIGNED_OFFSET,
    anywhere,
    at,
    bits,
    byte_dots,
    floats,
    fma,
    from_bits,
    joined,
    largest,
    listed,
    load,
    look_up,
    maximum,
    prefetch,
    row_of,
    spread,
    steps,
    store,
    total,
    zeros,
)
from kernelbook.ops.weights import Weight
from kernelbook.shapes import ceil_div, round_up

# A run of tokens is cut into tiles of this many, and then of half as many, and so on. A tile's sums stay in registers.
TILE = 8 if LANES == 16 else 4
# The words of a quantised block: 8 of codes, then the scale, then what the weight's offset makes of their sum.
_SCALE, _SUM, _WORDS = 8, 9, 10
_STRIPE_BYTES = 48 << 10  # of weights in a task
_RUN_BYTES = 320 << 10  # of quantised activations, which stay in L2 while the weights stream past
_AHEAD, _SCALES_AHEAD = 4096, 512  # bytes of codes, and scales, that the prefetch runs before the loads

_NIBBLES, _ROUNDER = 0x0F0F0F0F, 1.5 * 2**23  # adding the second leaves a float's nearest integer in its low bits
_MXFP4 = bytes(12 + doubled * sign for sign in (1, -1) for doubled in (0, 1, 2, 3, 4, 6, 8, 12))
_TABLE_LOW, _TABLE_HIGH = (int.from_bytes(half, "little") for half in (_MXFP4[:8], _MXFP4[8:]))
# A value is its scale times (its code less an offset) times a factor. Codes are at most the first number.
_FORMATS = {"q4_0": (15, 8, 1.0), "q4_1": (15, 0, 1.0), "q8_0": (128, SIGNED_OFFSET, 1.0), "mxfp4": (24, 12, 0.5)}


def _scale_count(type: str) -> int:
    """Of one block of a group."""
    return GROUP * (2 if type == "q4_1" else 1)


def _decoder(type: str, lanes: int) -> Any:
    """One block of some lanes of a group: 8 rows of four codes, the scale, and Q4_1's minimum."""
    wide, tabled, fields = type == "q8_0", type == "mxfp4", _scale_count(type) // GROUP

    @inlined
    def decode(codes: Any, scales: Any, block: int) -> Any:
        if wide:
            unpacked = load(at(codes, block * 8 * GROUP), steps(8, GROUP), lanes)
        else:
            packed = load(at(codes, block * 4 * GROUP), steps(4, GROUP), lanes)
            unpacked = joined(packed & _NIBBLES, packed >> 4 & _NIBBLES)
        if tabled:
            scale = from_bits(load(scales, block * GROUP, lanes) << 23)
            return look_up(_TABLE_LOW, _TABLE_HIGH, unpacked), scale, scale
        first = block * fields * GROUP
        return unpacked, load(scales, first, lanes), load(scales, first + (fields - 1) * GROUP, lanes)

    return decode


def _tile(type: str, tokens: int) -> Any:
    """A group of rows times a tile of tokens."""
    lanes = GROUP if tokens == 1 else LANES
    decode, most, has_minimum = _decoder(type, lanes), _FORMATS[type][0], type == "q4_1"
    lines, scale_count = code_bytes(type) // 64, _scale_count(type)

    @inlined
    def tile(codes: Any, scales: Any, address: int, blocks: int, y: Any, outputs: Any, rows: int) -> None:
        each = steps(tokens, _WORDS)
        for lane in range(0, GROUP, lanes):
            sums = zeros(tokens, lanes)
            for block in range(blocks):
                prefetch(at(codes, block * lines * 16 + _AHEAD // 4), steps(lines, 16), 1)
                prefetch(scales, block * scale_count + _SCALES_AHEAD, 1)
                x = address + 4 * _WORDS * tokens * block
                words, numbers = pointer(x, types.int32), pointer(x, types.float32)
                unpacked, scale, minimum = decode(at(codes, lane), at(scales, lane), block)
                start = bits(zeros(tokens, 1)) if has_minimum else spread(at(words, _SUM), each)
                dots = floats(byte_dots(start, unpacked, words, each, most))
                sums = fma(dots, scale * spread(at(numbers, _SCALE), each), sums)
                if has_minimum:
                    sums = fma(minimum, spread(at(numbers, _SUM), each), sums)
            store(at(y, lane), listed(outputs, steps(tokens, 1)), sums, rows - lane)

    return tile


def _exact(type: str) -> Any:
    """A group of rows times one token, in floats. Integers cannot carry NaN and infinity as a sum of products does."""
    decode, (most, offset, factor), has_minimum = _decoder(type, GROUP), _FORMATS[type], type == "q4_1"
    offset *= most < 128

    @inlined
    def exact(codes: Any, scales: Any, x: Any, blocks: int) -> Any:
        sums = zeros(1, GROUP)
        for block in range(blocks):
            unpacked, scale, minimum = decode(codes, scales, block)
            for i in range(BLOCK):
                values = floats((row_of(unpacked, i // 4) << 24 - i % 4 * 8 >> 24) - offset) * factor * scale
                sums = fma(values + minimum if has_minimum else values, x[block * BLOCK + i], sums)
        return sums

    return exact


def _quantiser(type: str) -> Any:
    (_, offset, factor), has_minimum = _FORMATS[type], type == "q4_1"

    @inlined
    def quantise(x: Any, blocks: int, address: int, stride: int) -> None:
        for block in range(blocks):
            values, into = load(x, block * BLOCK, BLOCK), address + block * stride
            # As integers, NaN and infinity are the largest, so they reach the scale and from there the result.
            top = from_bits(maximum(largest(bits(values) & 0x7FFFFFFF), 1 << 26))
            codes = values * (127 / top) + _ROUNDER  # not fused, so that every CPU rounds alike
            store(pointer(into, types.uint8), 0, bits(codes))
            scale, summed = top * (factor / 127), total(codes - _ROUNDER)
            store(pointer(into, types.float32), _SCALE, scale)
            if has_minimum:
                store(pointer(into, types.float32), _SUM, summed * scale)
            else:
                store(pointer(into, types.int32), _SUM, bits(fma(summed, -offset, _ROUNDER)) - 0x4B400000)

    return quantise


@inlined
def _tile_size(left: int) -> int:
    return TILE if left >= TILE else 4 if left >= 4 else min(left, 2)


def _kernel(type: str) -> bridge.Kernel:
    quantise, exact = _quantiser(type), _exact(type)
    one, two, four = (_tile(type, tokens) for tokens in (1, 2, 4))
    full = _tile(type, TILE) if TILE > 4 else four
    element = types.uint8 if type == "mxfp4" else ELEMENTS["float16"]
    code_words, scale_count = code_bytes(type) // 4, _scale_count(type)

    @inlined
    def kernel(job: int, task: int, worker: int) -> int:
        if task == 0:
            route(job)
            return 0
        p, x, y = parameters(job), argument(job, X, types.float32), result(job)
        rows, blocks, parts, stripes, height = p[ROWS], p[K] // BLOCK, p[MORE], p[MORE + 1], p[MORE + 2]
        token_bytes, quantising = 4 * _WORDS * blocks, task <= p[RUNS] * parts
        run, part = divmod(task - 1, parts) if quantising else divmod(task - 1 - p[RUNS] * parts, stripes)
        matrix, first, count, inputs, outputs = run_at(job, run)
        base = own_scratch(job) + first * token_bytes
        if quantising:  # a tile's tokens lie side by side, block by block
            token = part * TILE
            while token < min(count, (part + 1) * TILE):
                size = _tile_size(count - token)
                for i in range(size):
                    quantise(
                        at(x, inputs[token + i]), blocks, base + token * token_bytes + 4 * _WORDS * i, 4 * _WORDS * size
                    )
                token += size
            return 0
        groups = -(-rows // GROUP)
        for group in range(part * height, min((part + 1) * height, groups if count else 0)):
            before, left = (matrix * groups + group) * blocks, rows - group * GROUP
            codes = at(argument(job, VALUES, types.int32), before * code_words)
            scales = at(argument(job, SCALES, element), before * scale_count)
            own, token = at(y, group * GROUP), 0
            while token < count:
                size, arguments = (
                    _tile_size(count - token),
                    (base + token * token_bytes, blocks, own, at(outputs, token), left),
                )
                if size == 1:
                    one(codes, scales, *arguments)
                elif size == 2:
                    two(codes, scales, *arguments)
                elif size == TILE:
                    full(codes, scales, *arguments)
                else:
                    four(codes, scales, *arguments)
                token += size
            for token in range(count):
                if anywhere(bits(load(own, outputs[token], GROUP, left)) & 0x7F800000 == 0x7F800000):
                    store(own, outputs[token], exact(codes, scales, at(x, inputs[token]), blocks), left)
        return 0

    return kernel


def multiply(w: Weight, product: Product) -> jax.Array:
    """(pairs, rows)."""
    token_bytes, group_bytes = 4 * _WORDS * product.k // BLOCK, w.data.shape[-1]
    most = max(_RUN_BYTES // token_bytes, TILE)
    longest = round_up(ceil_div(product.typical, ceil_div(product.typical, most)), TILE)
    if product.ids is not None and product.typical > 1:
        longest = round_up(min(3 * longest, most), TILE)  # some experts are busier than others
    groups, runs = ceil_div(product.rows, GROUP), product.runs(longest)
    parts, height = longest // TILE, max(_STRIPE_BYTES // group_bytes // ceil_div(product.typical, TILE), 1)
    stripes, common = ceil_div(groups, height), product.integers(longest)
    launch = bridge.Launch(
        _kernel,
        (w.type,),
        stages=[1, runs * parts, runs * stripes],
        workers=bridge.workers_for(product.flops / 3, product.touched * groups * group_bytes),
        integers=[*common, parts, stripes, height],
        scratch_bytes=common[-1] + product.pairs * token_bytes,
    )
    return launch((product.pairs, product.rows), *product.arguments, w.data, w.scales)
