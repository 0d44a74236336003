"""The products in Mosaic GPU. A block is one warpgroup, whose threads keep their own sums along k and meet once.

Mosaic has no masked loads. So a last tile overlaps its neighbour, and a ragged k is padded, which copies the weight.
The tiles are the fastest that were measured on an H100.
"""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.lax import axis_index, broadcast_in_dim

from kernelbook.ops.gpu import threads
from kernelbook.ops.gpu.threads import VECTOR, sum_of_steps
from kernelbook.ops.interleaving import GROUP
from kernelbook.ops.weights import Weight
from kernelbook.shapes import ceil_div

mosaic_gpu: Any = import_module("jax.experimental.pallas.mosaic_gpu")  # as JAX 0.12 has it, and not the pinned one

_THREADS, _WARPS = 128, 4  # of a block
_TOKENS, _ROWS, _ROWS_OF_ONE_TOKEN = 4, 8, 4  # of a block, with f32 weights
_ROW_LANES = 2  # a warp's threads split its rows too, which shortens the sums across them
_DEPTH = _THREADS // _ROW_LANES  # vectors of k in a step
_FLOAT_LOADS, _CODE_LOADS = 8, 16  # the most steps whose loads are under way together


def _load(ref: Any, layout: Any) -> jax.Array:
    return mosaic_gpu.load(ref, layout=layout, optimized=False)


def _tile(axis: str, size: int, total: int) -> Any:
    return pl.ds(jnp.minimum(axis_index(axis) * size, total - size), size)


def _floats(w: Any, x: Any, y: Any, *, tokens: int, rows: int) -> None:
    """The operands have k in vectors."""
    batch, shape = axis_index("batch"), (tokens, rows, _DEPTH, VECTOR)
    own_tokens, own_rows = _tile("tokens", tokens, x.shape[1]), _tile("rows", rows, w.shape[1])
    tiling = mosaic_gpu.Tiling((shape, (_ROW_LANES, _DEPTH // _WARPS, VECTOR)))
    layout = mosaic_gpu.Layout.TILED(tiling, warp_dims=(-5,), lane_dims=(-3, -2), vector_dim=-1)

    def load(first: jax.Array) -> tuple[jax.Array, jax.Array]:
        part = pl.ds(first, _DEPTH)
        inputs = _load(x.at[batch, own_tokens, part], layout.reduce(1))
        return inputs, _load(w.at[batch, own_rows, part], layout.reduce(0))

    def product(first: jax.Array, inputs: jax.Array, weights: jax.Array) -> jax.Array:
        inputs = mosaic_gpu.layout_cast(broadcast_in_dim(inputs, shape, [0, 2, 3]), layout)
        weights = mosaic_gpu.layout_cast(broadcast_in_dim(weights, shape, [1, 2, 3]), layout)
        return (inputs * weights).sum(axis=3)

    start = mosaic_gpu.layout_cast(jnp.zeros(shape[:3], jnp.float32), layout.reduce(3))
    sums = sum_of_steps(w.shape[2] // _DEPTH, _FLOAT_LOADS, _DEPTH, load, product, start)
    mosaic_gpu.store(y.at[batch, own_tokens, own_rows], sums.sum(axis=2), optimized=False)


def _q4_0(codes: Any, scales: Any, x: Any, ones: Any, y: Any, *, rows: int) -> None:
    """One token times a group of rows, or half of one."""
    batch, token, row = axis_index("batch"), axis_index("tokens"), axis_index("rows") * rows
    group, own = jax.lax.div(row, GROUP), pl.ds(jax.lax.rem(row, GROUP), rows)
    shape = _THREADS // rows, threads.WORDS, rows
    tiling = mosaic_gpu.Tiling((shape, (shape[0] // _WARPS, *shape[1:]), (VECTOR,)))
    layout = mosaic_gpu.Layout.TILED(tiling, warp_dims=(-7,), lane_dims=(-4, -3, -2), vector_dim=-1)
    high_bits = ones[0]

    def load(first: jax.Array) -> tuple[jax.Array, jax.Array]:
        spans = pl.ds(first, shape[0])
        words = _load(codes.at[batch, group, spans, :, own], layout)
        return words, _load(scales.at[batch, group, spans, own], layout.reduce(1))

    def product(first: jax.Array, words: jax.Array, scale: jax.Array) -> jax.Array:
        spans = pl.ds(first, shape[0])

        def x_at(half: int, byte: int) -> jax.Array:
            return broadcast_in_dim(_load(x.at[batch, token, spans, half, :, byte], layout.reduce(2)), shape, [0, 1])

        return threads.q4_0_dots(words, high_bits, x_at) * broadcast_in_dim(scale.astype(jnp.float32), shape, [0, 2])

    start = mosaic_gpu.layout_cast(jnp.zeros(shape, jnp.float32), layout)
    sums = sum_of_steps(codes.shape[2] // shape[0], _CODE_LOADS, shape[0], load, product, start)
    mosaic_gpu.store(y.at[batch, token, pl.ds(row, rows)], sums.sum(axis=1).sum(axis=0), optimized=False)


def _padded(array: jax.Array, axis: int, multiple: int) -> jax.Array:
    return jnp.pad(array, [(0, -size % multiple * (number == axis)) for number, size in enumerate(array.shape)])


def _call(body: Callable[..., None], shape: tuple[int, ...], tile: tuple[int, int], interpret: bool) -> Any:
    return mosaic_gpu.kernel(
        body,
        out_type=jax.ShapeDtypeStruct(shape, jnp.float32),
        grid=(shape[0], *map(ceil_div, shape[1:], tile)),
        grid_names=("batch", "tokens", "rows"),
        interpret=mosaic_gpu.InterpretGPUParams() if interpret else None,
    )


def mul_mat(w: Weight, x: jax.Array, interpret: bool = False) -> jax.Array:
    """(batch, rows, k), (batch, tokens, k) -> (batch, tokens, rows). No axis is empty."""
    (batch, rows, _), tokens = w.shape, x.shape[1]
    if w.type == "f32":
        tile = min(tokens, _TOKENS), _ROWS if tokens > 1 else _ROWS_OF_ONE_TOKEN
        values = _padded(w.stored, 1, tile[1]) if rows < tile[1] else w.stored
        vectors = [_padded(one, 2, _DEPTH * VECTOR).reshape(*one.shape[:2], -1, VECTOR) for one in (values, x)]
        body = partial(_floats, tokens=tile[0], rows=tile[1])
        return _call(body, (batch, tokens, values.shape[1]), tile, interpret)(*vectors)[..., :rows]
    *by_span, ones = threads.q4_0_operands(w, x)
    groups = ceil_div(rows, GROUP)
    height = GROUP if batch * tokens * groups >= threads.MANY_GROUPS else GROUP // 2
    kernel = _call(partial(_q4_0, rows=height), (batch, tokens, groups * GROUP), (1, height), interpret)
    return kernel(*(_padded(one, 2, _THREADS // height) for one in by_span), ones)[..., :rows]
