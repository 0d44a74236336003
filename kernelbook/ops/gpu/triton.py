"""The products in Triton. Each thread keeps its own sums along k, and they meet once at the end.

That needs no tensor core, which would round the operands. Triton is named, because it is not every JAX's default.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton

from kernelbook.ops.interleaving import GROUP, SPAN
from kernelbook.ops.weights import Weight
from kernelbook.shapes import ceil_div


@dataclass(frozen=True)
class Tiling:
    """Of one program. Each side is a power of two."""

    tokens: int
    rows: int
    k: int
    warps: int = 4
    stages: int = 3


TALL_SKINNY, GEMV, GEMV_Q4_0 = Tiling(4, 8, 128), Tiling(1, 4, 512), Tiling(1, GROUP, 512, warps=8)


def _span(axis: int, size: int, total: int) -> tuple[Any, jax.Array]:
    """This program's slice along an axis of the grid, and which of its places exist."""
    first = pl.program_id(axis) * size
    return pl.ds(first, size), first + jnp.arange(size) < total


def _floats(w_ref: Any, x_ref: Any, y_ref: Any, *, t: Tiling) -> None:
    (_, all_rows, k), batch = w_ref.shape, pl.program_id(2)
    (tokens, real_tokens), (rows, real_rows) = _span(0, t.tokens, x_ref.shape[1]), _span(1, t.rows, all_rows)

    def add(turn: jax.Array, sums: jax.Array) -> jax.Array:
        depth, real = pl.ds(turn * t.k, t.k), turn * t.k + jnp.arange(t.k) < k
        w = triton.load(w_ref.at[batch, rows, depth], mask=real_rows[:, None] & real[None], other=0.0)
        x = triton.load(x_ref.at[batch, tokens, depth], mask=real_tokens[:, None] & real[None], other=0.0)
        return sums + x[:, None, :] * w[None]

    sums = jax.lax.fori_loop(0, ceil_div(k, t.k), add, jnp.zeros((t.tokens, t.rows, t.k), jnp.float32))
    triton.store(y_ref.at[batch, tokens, rows], sums.sum(axis=2), mask=real_tokens[:, None] & real_rows[None])


def _q4_0(codes_ref: Any, scales_ref: Any, x_ref: Any, y_ref: Any, *, t: Tiling) -> None:
    """One token times a group of rows. Codes are (block, word, row, byte), and x (block, nibble, word, 1, byte)."""
    token, group, batch, size = pl.program_id(0), pl.program_id(1), pl.program_id(2), t.k // SPAN
    all_blocks = codes_ref.shape[2]

    def add(turn: jax.Array, sums: jax.Array) -> jax.Array:
        blocks, real = pl.ds(turn * size, size), (turn * size + jnp.arange(size) < all_blocks)[:, None]

        def load(ref: Any) -> jax.Array:
            mask = jnp.broadcast_to(real.reshape(size, *[1] * (len(ref.shape) - 1)), ref.shape)
            return triton.load(ref, mask=mask, other=jnp.zeros((), ref.dtype))

        codes = load(codes_ref.at[batch, group, blocks]).astype(jnp.int32)
        low, high = (load(x_ref.at[batch, token, blocks, jnp.int32(nibble)]) for nibble in (0, 1))
        products = ((codes & 15) - 8).astype(jnp.float32) * low + ((codes >> 4) - 8).astype(jnp.float32) * high
        return sums + products.sum(axis=3).sum(axis=1) * load(scales_ref.at[batch, group, blocks]).astype(jnp.float32)

    sums = jax.lax.fori_loop(0, ceil_div(all_blocks, size), add, jnp.zeros((size, GROUP), jnp.float32))
    rows, real_rows = _span(1, GROUP, y_ref.shape[2])
    triton.store(y_ref.at[batch, token, rows], sums.sum(axis=0), mask=real_rows)


def _call(kernel: Callable[..., None], t: Tiling, shape: tuple[int, int, int], interpret: bool, *operands: Any) -> Any:
    batch, tokens, rows = shape
    return pl.pallas_call(
        partial(kernel, t=t),
        jax.ShapeDtypeStruct(shape, jnp.float32),
        grid=(ceil_div(tokens, t.tokens), ceil_div(rows, t.rows), batch),
        compiler_params=triton.CompilerParams(num_warps=t.warps, num_stages=t.stages),
        interpret=interpret,
        name=f"kernelbook{kernel.__name__}",
    )(*operands)


def mul_mat(w: Weight, x: jax.Array, interpret: bool = False) -> jax.Array:
    """(batch, rows, k), (batch, tokens, k) -> (batch, tokens, rows). No axis is empty."""
    (batch, rows, k), tokens = w.shape, x.shape[1]
    if w.type == "f32":
        t = GEMV if tokens == 1 else TALL_SKINNY
        return _call(_floats, t, (batch, tokens, rows), interpret, w.stored, x)
    outer = *w.stored.shape[:2], k // SPAN
    scales = jax.lax.bitcast_convert_type(w.scales.reshape(*outer, GROUP, 2), jnp.float16)
    operands = w.stored.reshape(*outer, 4, GROUP, 4), scales, x.reshape(batch, tokens, k // SPAN, 2, 4, 1, 4)
    return _call(_q4_0, GEMV_Q4_0, (batch, tokens, rows), interpret, *operands)
