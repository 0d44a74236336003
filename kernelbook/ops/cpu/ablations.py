"""The tuned kernels with an idea taken out, so that a notebook can measure what that idea gains. No op uses them.

They are in this folder because the cache of compiled kernels notices a change only to the source here.
"""

from typing import Any

import jax
import numpy as np
from numba import types

from kernelbook.ops.cpu import bridge, dispatch, dots
from kernelbook.ops.cpu.bridge import argument, parameters, result
from kernelbook.ops.cpu.native import inlined
from kernelbook.ops.cpu.routing import Product
from kernelbook.ops.cpu.vector import load, store, total
from kernelbook.ops.weights import as_weight

_BLOCK = 16


def _untuned() -> bridge.Kernel:
    @inlined
    def kernel(job: int, task: int, worker: int) -> int:
        w, x, y = argument(job, 0, types.float32), argument(job, 1, types.float32), result(job)
        rows, k = parameters(job)[0], parameters(job)[1]
        whole = k - k % _BLOCK
        for row in range(rows):
            y[row] = 0
            for i in range(0, whole, _BLOCK):
                store(y, row, total(load(w, row * k + i, _BLOCK) * load(x, i, _BLOCK)) + y[row])
            for i in range(whole, k):
                y[row] += w[row * k + i] * x[i]
        return 0

    return kernel


def untuned_gemv(w: jax.Array, x: jax.Array) -> jax.Array:
    """(rows, k), (1, k) -> (1, rows) as the old ET kernel: one thread, which sums each block into memory."""
    return bridge.Launch(_untuned, (), [1], 1, w.shape)((1, len(w)), w, x)


def _unfetched_dots(height: int, tokens: int, line: int) -> Any:
    row_dots = dots.row_dots(height, tokens, line)

    @inlined
    def unfetched(w: Any, rows: Any, x: Any, inputs: Any, k: int, ahead: int) -> Any:
        return row_dots(w, rows, x, inputs, k, 0)

    return unfetched


def _unfetched(dtype: str, tokens: int) -> bridge.Kernel:
    return dots.striped(dtype, tokens, _unfetched_dots)


def striped_mul_mat(
    w: jax.Array, x: jax.Array, *, prefetch: bool = True, threads: bool = True, share_loads: bool = True
) -> jax.Array:
    """(rows, k), (tokens, k) -> (tokens, rows). Without `share_loads`, the weight is loaded again for each token."""
    product = Product(1, len(w), x)
    launch = dots.launch(w, product)
    if not prefetch:
        launch = launch._replace(build=_unfetched)
    if not threads:
        launch = launch._replace(workers=1)
    if not share_loads:
        launch = launch._replace(variant=(w.dtype.name, 1))
    return launch((len(x), len(w)), *product.arguments, w)


def decode_attention(q: jax.Array, k: jax.Array, v: jax.Array, together: int) -> jax.Array:
    """Attention for one token with no mask, where only `together` dots share each sum across lanes.

    `together` is a power of two, up to the number of lanes. Each head must have its own keys.
    """
    _, heads, tokens, dk = q.shape
    assert tokens == 1 and heads == k.shape[1], "a tile of scores must have one row"
    slopes = np.ones(heads, np.float32)
    return dispatch.flash_attn(slopes, 0.0, q, as_weight(k), as_weight(v), None, None, dk**-0.5, together)
