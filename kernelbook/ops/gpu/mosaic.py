"""The products in Mosaic GPU. A block is one warpgroup, whose threads keep their own sums along k and meet once.

Mosaic has no masked loads. So a last tile overlaps its neighbour, and a ragged k is padded, which copies the weight.
"""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from kernelbook.ops.interleaving import GROUP, SPAN
from kernelbook.ops.weights import Weight
from kernelbook.shapes import ceil_div

mosaic_gpu: Any = import_module("jax.experimental.pallas.mosaic_gpu")  # as JAX 0.12 has it, and not the pinned one

_TOKENS, _ROWS = 4, 4  # of a block, with f32 weights
_STEP = 512  # values of k: four for each thread
_SPANS = 64  # in a step of Q4_0: the height of Mosaic's two-dimensional layout


def _first(axis: str, size: int, total: int) -> jax.Array:
    return jnp.minimum(jax.lax.axis_index(axis) * size, total - size)


def _floats(w: Any, x: Any, y: Any, *, tokens: int, rows: int) -> None:
    batch = jax.lax.axis_index("batch")
    first_token, first_row = _first("tokens", tokens, x.shape[1]), _first("rows", rows, w.shape[1])
    pairs = [(token, row) for token in range(tokens) for row in range(rows)]

    def add(step: jax.Array, sums: list[jax.Array]) -> list[jax.Array]:
        depth = pl.ds(step * _STEP, _STEP)
        weights = [w[batch, first_row + row, depth] for row in range(rows)]
        inputs = [x[batch, first_token + token, depth] for token in range(tokens)]
        return [own + inputs[token] * weights[row] for own, (token, row) in zip(sums, pairs, strict=True)]

    sums = jax.lax.fori_loop(0, w.shape[2] // _STEP, add, [jnp.zeros(_STEP, jnp.float32) for _ in pairs])
    for own, (token, row) in zip(sums, pairs, strict=True):
        y[batch, first_token + token, first_row + row] = own.sum()


def _q4_0(codes: Any, scales: Any, x: Any, y: Any) -> None:
    """One token times a group of rows. Codes are (span, word, row), scales (span, row), and x (value, span)."""
    batch, token, group = (jax.lax.axis_index(axis) for axis in ("batch", "tokens", "rows"))
    layout, shape = mosaic_gpu.Layout.WGMMA, (_SPANS, GROUP)
    load = partial(mosaic_gpu.load, optimized=False)

    def add(step: jax.Array, sums: jax.Array) -> jax.Array:
        spans = pl.ds(step * _SPANS, _SPANS)
        dots = jnp.zeros_like(sums)
        for word in range(4):
            packed = load(codes.at[batch, group, spans, word], layout=layout)
            for nibble in range(8):
                value = nibble % 2 * SPAN // 2 + 4 * word + nibble // 2
                column = load(x.at[batch, token, value, spans], layout=layout.reduce(1))
                levels = (jax.lax.shift_right_logical(packed, 4 * nibble) & 15) - 8
                dots += levels.astype(jnp.float32) * jax.lax.broadcast_in_dim(column, shape, [0])
        return sums + dots * load(scales.at[batch, group, spans], layout=layout).astype(jnp.float32)

    start = mosaic_gpu.layout_cast(jnp.zeros(shape, jnp.float32), layout)
    sums = jax.lax.fori_loop(0, codes.shape[2] // _SPANS, add, start)
    mosaic_gpu.store(y.at[batch, token, group], sums.sum(axis=0), optimized=False)


def _padded(array: jax.Array, axis: int, multiple: int) -> jax.Array:
    return jnp.pad(array, [(0, -size % multiple * (number == axis)) for number, size in enumerate(array.shape)])


def _call(body: Callable[..., None], shape: tuple[int, ...], grid: tuple[int, ...], interpret: bool) -> Any:
    return mosaic_gpu.kernel(
        body,
        out_type=jax.ShapeDtypeStruct(shape, jnp.float32),
        grid=grid,
        grid_names=("batch", "tokens", "rows"),
        interpret=mosaic_gpu.InterpretGPUParams() if interpret else None,
    )


def mul_mat(w: Weight, x: jax.Array, interpret: bool = False) -> jax.Array:
    """(batch, rows, k), (batch, tokens, k) -> (batch, tokens, rows). No axis is empty."""
    (batch, rows, k), tokens = w.shape, x.shape[1]
    if w.type == "f32":
        tile = {"tokens": min(tokens, _TOKENS), "rows": min(rows, _ROWS)}
        grid = batch, ceil_div(tokens, tile["tokens"]), ceil_div(rows, tile["rows"])
        kernel = _call(partial(_floats, **tile), (batch, tokens, rows), grid, interpret)
        return kernel(_padded(w.stored, 2, _STEP), _padded(x, 2, _STEP))
    outer = batch, ceil_div(rows, GROUP), k // SPAN
    codes = _padded(w.stored.view(jnp.int32).reshape(*outer, 4, GROUP), 2, _SPANS)
    scales = _padded(w.scales.view(jnp.float16).reshape(*outer, GROUP), 2, _SPANS)
    columns = _padded(x.reshape(batch, tokens, k // SPAN, SPAN).swapaxes(2, 3), 3, _SPANS)
    grid = batch, tokens, outer[1]
    y = _call(_q4_0, (*grid, GROUP), grid, interpret)(codes, scales, columns)
    return y.reshape(batch, tokens, -1)[..., :rows]
