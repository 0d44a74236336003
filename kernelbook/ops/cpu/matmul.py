"""MUL_MAT for f32, f16 and bf16 weights: rows striped over workers, sums in registers, prefetch."""

import os
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float
from numba import types

from kernelbook.ops import xla
from kernelbook.ops.cpu import bridge
from kernelbook.ops.cpu.bridge import argument, parameters, result
from kernelbook.ops.cpu.native import inlined
from kernelbook.ops.cpu.vector import ELEMENTS, LANES, fma, load, load_first, prefetch, total, zeros

# 4 rows x 3 tokens of sums, 3 activations and a weight fill AVX2's 16 registers.
ROWS, TOKENS = 4, 3
_STRIPES_PER_CORE = 6
_LEAST_STRIPE = 64 << 10  # bytes of weight that are worth a task
_CACHED_STRIPE = 256 << 10  # bytes that stay in L2 while further tokens pass over them


@dataclass(frozen=True)
class Tuning:
    """Choices that change the speed and not the result."""

    prefetch_bytes: int = 512  # how far ahead of each row's loads; 0 turns prefetch off
    tokens_at_once: int = TOKENS  # that share one load of the weight
    threads: bool = True


@inlined
def _fma3(weight: Any, xs: Any, sums: Any) -> Any:
    return fma(weight, xs[0], sums[0]), fma(weight, xs[1], sums[1]), fma(weight, xs[2], sums[2])


@inlined
def _store(y: Any, at: int, stride: int, tokens: int, sums: Any) -> None:
    y[at] = total(sums[0])
    if tokens > 1:
        y[at + stride] = total(sums[1])
    if tokens > 2:
        y[at + 2 * stride] = total(sums[2])


@inlined
def row_dots(w: Any, x: Any, y: Any, row: Any, x0: int, y0: int, shape: Any, tokens: int, ahead: int) -> None:
    """Four rows times up to three tokens. `tokens` is a constant, so LLVM drops the sums never stored."""
    rows, k = shape
    w0, w1, w2, w3 = row[0] * k, row[1] * k, row[2] * k, row[3] * k
    x1, x2 = x0 + min(1, tokens - 1) * k, x0 + min(2, tokens - 1) * k
    a = b = c = d = (zeros(), zeros(), zeros())
    whole = k - k % LANES
    for i in range(0, whole, LANES):
        if ahead:
            prefetch(w, w0 + i + ahead), prefetch(w, w1 + i + ahead)
            prefetch(w, w2 + i + ahead), prefetch(w, w3 + i + ahead)
        xs = load(x, x0 + i), load(x, x1 + i), load(x, x2 + i)
        a, b = _fma3(load(w, w0 + i), xs, a), _fma3(load(w, w1 + i), xs, b)
        c, d = _fma3(load(w, w2 + i), xs, c), _fma3(load(w, w3 + i), xs, d)
    n = k - whole
    if n:
        xs = load_first(x, x0 + whole, n), load_first(x, x1 + whole, n), load_first(x, x2 + whole, n)
        a, b = _fma3(load_first(w, w0 + whole, n), xs, a), _fma3(load_first(w, w1 + whole, n), xs, b)
        c, d = _fma3(load_first(w, w2 + whole, n), xs, c), _fma3(load_first(w, w3 + whole, n), xs, d)
    _store(y, y0 + row[0], rows, tokens, a), _store(y, y0 + row[1], rows, tokens, b)
    _store(y, y0 + row[2], rows, tokens, c), _store(y, y0 + row[3], rows, tokens, d)


@inlined
def _first_row(stripe: int, stripes: int, rows: int, taper: bool) -> int:
    """Tapered stripes start long, as DRAM likes, and end short, so that the workers finish together."""
    left = (stripes - stripe) / stripes
    return rows - int((left * left if taper else left) * rows / ROWS) * ROWS if stripe else 0


@inlined
def _stripe(job: int, task: int, element: Any) -> int:
    """One stripe of rows, for every token."""
    w, x, y = argument(job, 0, element), argument(job, 1, types.float32), result(job)
    p = parameters(job)
    rows, k, tokens, stripes, ahead, at_once = p[0], p[1], p[2], p[3], p[4], p[5]
    batch, stripe = divmod(task, stripes)
    first = batch * rows + _first_row(stripe, stripes, rows, tokens <= TOKENS)
    last = batch * rows + _first_row(stripe + 1, stripes, rows, tokens <= TOKENS) - 1
    # Each of the four rows in flight walks its own quarter, so memory sees four unbroken streams.
    quarter = (last - first) // ROWS + 1
    for token in range(batch * tokens, (batch + 1) * tokens, at_once):
        count = min(at_once, (batch + 1) * tokens - token)
        x0, y0 = token * k, (token - batch) * rows
        for r in range(first, first + quarter):
            # A ragged stripe computes its last row again, rather than read past it.
            row = r, min(r + quarter, last), min(r + 2 * quarter, last), min(r + 3 * quarter, last)
            # Numba would compile row_dots again for each bare literal; LLVM specialises it anyway.
            if count == 1:
                row_dots(w, x, y, row, x0, y0, (rows, k), types.int64(1), ahead)
            elif count == 2:
                row_dots(w, x, y, row, x0, y0, (rows, k), types.int64(2), ahead)
            else:
                row_dots(w, x, y, row, x0, y0, (rows, k), types.int64(3), ahead)
        ahead = 0  # the stripe is in cache now
    return 0


def _kernel(dtype: str) -> bridge.Kernel:
    element = ELEMENTS[dtype]

    def stripe(job: int, task: int) -> int:
        return _stripe(job, task, element)

    stripe.__qualname__ = f"stripe_{dtype}"  # Numba names its symbols and cache files after this
    return stripe


def tuned(
    w: Float[Array, "batch rows k"], x: Float[Array, "batch tokens k"], tuning: Tuning
) -> Float[Array, "batch tokens rows"]:
    (batch, rows, k), tokens, size = w.shape, x.shape[1], w.dtype.itemsize
    if 0 in (batch, rows, k, tokens):
        return jnp.zeros((batch, tokens, rows), jnp.float32)
    stripes = min(rows * k * size // _LEAST_STRIPE, _STRIPES_PER_CORE * (os.cpu_count() or 1))
    if tokens > TOKENS:
        stripes = max(stripes, rows * k * size // _CACHED_STRIPE)
    stripes = max(min(stripes, rows // ROWS), 1) if tuning.threads else 1
    integers = rows, k, tokens, stripes, tuning.prefetch_bytes // size, tuning.tokens_at_once
    name, tasks = w.dtype.name, batch * stripes
    return bridge.launch(f"mul_mat {name}", _kernel(name), (w, x), (batch, tokens, rows), tasks, integers)


@jax.custom_batching.custom_vmap
def _batchable(w: jax.Array, x: jax.Array) -> jax.Array:
    return tuned(w, x, Tuning())


@_batchable.def_vmap
def _vmap_rule(size: int, mapped: list[bool], w: jax.Array, x: jax.Array) -> tuple[jax.Array, bool]:
    (batch, rows, k), tokens = w.shape[-3:], x.shape[-2]
    if mapped[0]:
        x = jnp.broadcast_to(x, (size, batch, tokens, k))
        y = _batchable(w.reshape(size * batch, rows, k), x.reshape(size * batch, tokens, k))
        return y.reshape(size, batch, tokens, rows), True
    # One weight for all: the mapped axis becomes more tokens.
    y = _batchable(w, x.swapaxes(0, 1).reshape(batch, size * tokens, k))
    return y.reshape(batch, size, tokens, rows).swapaxes(0, 1), True


@jax.custom_jvp
def mul_mat(w: jax.Array, x: jax.Array) -> jax.Array:
    """The tuned kernel, for use under `jit`, `vmap` and `grad`. XLA computes the derivatives."""
    return _batchable(w, x)


mul_mat.defjvps(lambda dw, _, w, x: xla.mul_mat(dw, x), lambda dx, _, w, x: xla.mul_mat(w, dx))
