"""The products in Triton. Each thread keeps its own sums along k, and they meet once at the end.

That needs no tensor core, which would round the operands. Triton is named, because it is not every JAX's default.
A load has the axes of the product that it joins, or else Triton would pass it through shared memory.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton

from kernelbook.ops.gpu import threads
from kernelbook.ops.gpu.threads import VECTOR, sum_of_steps
from kernelbook.ops.interleaving import GROUP
from kernelbook.ops.weights import Weight
from kernelbook.shapes import ceil_div

_WARP = 32  # threads
_MANY_RESULTS = 16384  # that keep a large card busy with two warps to a tile


class Tiling(NamedTuple):
    """Of one program. Each is a power of two."""

    tokens: int
    rows: int
    warps: int
    loads: int = 4  # the most that a thread has under way in each row


def _tiling(w: Weight, tokens: int) -> Tiling:
    """The fastest that were measured on an H100."""
    results = w.shape[0] * w.shape[1] * tokens
    if w.type == "q4_0":
        return Tiling(1, GROUP, warps=8 if results >= threads.MANY_GROUPS * GROUP else 32)
    if tokens == 1:
        return Tiling(1, 1, warps=4, loads=1)
    return Tiling(4, 8, warps=2) if results >= _MANY_RESULTS else Tiling(4, 4, warps=4)


def _load(ref: Any, *index: Any, mask: jax.Array) -> jax.Array:
    view = ref.at[index]
    return triton.load(view, mask=jnp.broadcast_to(mask, view.shape), other=jnp.zeros((), ref.dtype))


def _store(y: Any, sums: jax.Array, t: Tiling) -> None:
    tokens = pl.program_id(0) * t.tokens + jnp.arange(t.tokens)[:, None]
    rows = pl.program_id(1) * t.rows + jnp.arange(t.rows)[None]
    triton.store(y.at[pl.program_id(2), tokens, rows], sums, mask=(tokens < y.shape[1]) & (rows < y.shape[2]))


def _floats(w: Any, x: Any, y: Any, *, t: Tiling) -> None:
    batch, k, size = pl.program_id(2), w.shape[2], t.warps * _WARP
    tokens = pl.program_id(0) * t.tokens + jnp.arange(t.tokens)[:, None, None]
    rows = pl.program_id(1) * t.rows + jnp.arange(t.rows)[None, :, None]
    shape, step = (t.tokens, t.rows, size), size * VECTOR

    def load(first: jax.Array) -> tuple[jax.Array, jax.Array]:
        depth = first + jnp.arange(step)[None, None]
        inputs = _load(x, batch, tokens, depth, mask=(tokens < x.shape[1]) & (depth < k))
        return inputs, _load(w, batch, rows, depth, mask=(rows < w.shape[1]) & (depth < k))

    def product(first: jax.Array, inputs: jax.Array, weights: jax.Array) -> jax.Array:
        return (inputs * weights).reshape(*shape, VECTOR).sum(axis=3)

    sums = sum_of_steps(ceil_div(k, step), t.loads, step, load, product, jnp.zeros(shape, jnp.float32))
    _store(y, sums.sum(axis=2), t)


def _q4_0(codes: Any, scales: Any, x: Any, ones: Any, y: Any, *, t: Tiling) -> None:
    """One token times a group of rows."""
    token, group, batch = (pl.program_id(axis) for axis in range(3))
    spans, rows, high_bits = codes.shape[2], jnp.arange(GROUP)[None], ones[0]
    words = jnp.arange(t.warps * _WARP * VECTOR // GROUP)[:, None]
    step, within, word = len(words) // threads.WORDS, words >> 2, words & 3

    def load(first: jax.Array) -> tuple[jax.Array, jax.Array]:
        span = first + within
        packed = _load(codes, batch, group, span, word, rows, mask=span < spans)
        return packed, _load(scales, batch, group, span, rows, mask=span < spans)

    def product(first: jax.Array, packed: jax.Array, scale: jax.Array) -> jax.Array:
        def x_at(half: int, byte: int) -> jax.Array:
            span = first + within
            return _load(x, batch, token, span, jnp.int32(half), word, jnp.int32(byte), mask=span < spans)

        return threads.q4_0_dots(packed, high_bits, x_at) * scale.astype(jnp.float32)

    sums = sum_of_steps(
        ceil_div(spans, step), t.loads, step, load, product, jnp.zeros((len(words), GROUP), jnp.float32)
    )
    _store(y, sums.sum(axis=0)[None], t)


def mul_mat(w: Weight, x: jax.Array, interpret: bool = False) -> jax.Array:
    """(batch, rows, k), (batch, tokens, k) -> (batch, tokens, rows). No axis is empty."""
    (batch, rows, _), tokens = w.shape, x.shape[1]
    t = _tiling(w, tokens)
    kernel: Callable[..., None] = _floats if w.type == "f32" else _q4_0
    return pl.pallas_call(
        partial(kernel, t=t),
        jax.ShapeDtypeStruct((batch, tokens, rows), jnp.float32),
        grid=(ceil_div(tokens, t.tokens), ceil_div(rows, t.rows), batch),
        compiler_params=triton.CompilerParams(num_warps=t.warps, num_stages=1),
        interpret=interpret,
        name=f"kernelbook{kernel.__name__}",
    )(*((w.stored, x) if w.type == "f32" else threads.q4_0_operands(w, x)))
