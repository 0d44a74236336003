"""Which tuned kernel takes an op."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from kernelbook.ops.cpu import attend_few, attend_many, bridge, dots, panels, quantised
from kernelbook.ops.cpu.outer import WIDTH
from kernelbook.ops.cpu.routing import Product
from kernelbook.ops.cpu.softmax import Sizes
from kernelbook.ops.cpu.vector import ELEMENTS
from kernelbook.ops.weights import DTYPES, Weight
from kernelbook.shapes import ceil_div

_FEW = 12  # tokens for each matrix. With more, transposing a float weight pays
_FEW_ROWS = 16  # of attention


def _multiply(w: Weight, x: jax.Array, ids: jax.Array | None = None) -> jax.Array:
    product = Product(w.shape[0], w.shape[1], x.reshape(-1, x.shape[-1]), ids)
    if w.type not in DTYPES:
        return quantised.multiply(w, product)
    kernel = dots if product.typical <= _FEW or product.rows <= 8 else panels
    return kernel.launch(w.stored, product)((product.pairs, product.rows), *product.arguments, w.stored)


@jax.custom_batching.custom_vmap
def mul_mat(w: Weight, x: jax.Array) -> jax.Array:
    """(batch, rows, k), (batch, tokens, k) -> (batch, tokens, rows). No axis is empty."""
    return _multiply(w, x).reshape(*x.shape[:2], -1)


@mul_mat.def_vmap
def _mapped(size: int, mapped: list[Weight], w: Weight, x: jax.Array) -> tuple[jax.Array, bool]:
    batch, tokens, k = x.shape[-3:]
    if any(jax.tree.leaves(mapped[0])):
        w, x = jax.tree.map(lambda a: jnp.broadcast_to(a, (size, *a.shape[-3:])).reshape(-1, *a.shape[-2:]), (w, x))
        return mul_mat(w, x).reshape(size, batch, tokens, -1), True
    # One weight for all: the mapped axis becomes more tokens.
    y = mul_mat(w, x.swapaxes(0, 1).reshape(batch, size * tokens, k))
    return y.reshape(batch, size, tokens, -1).swapaxes(0, 1), True


def mul_mat_id(w: Weight, x: jax.Array, ids: jax.Array) -> jax.Array:
    """As `kb.mul_mat_id`, for int32 ids. No axis is empty."""
    return _multiply(w, x, ids.ravel()).reshape(*ids.shape, -1)


def _type_name(cache: Weight) -> str:
    return cache.stored.dtype.name if cache.scales is None else cache.type


def flash_attn(
    slopes: np.ndarray,
    softcap: float,
    q: jax.Array,
    k: Weight,
    v: Weight,
    mask: Any,
    sinks: Any,
    scale: Any,
) -> jax.Array:
    """As `kb.flash_attn_ext`, with no axis empty.

    `q` and `mask` have four axes. K and V keep their own: XLA would copy a cache that was updated and then reshaped.
    """
    sequences, heads, tokens, dk = q.shape
    kv_sequences, kv_heads, kv, dv = (1, *v.shape)[-4:]
    masks = (0, 1, 0) if mask is None else mask.shape[:3]
    s, units = Sizes(heads, tokens, kv_heads, kv, dk, dv, sequences // kv_sequences, *masks), sequences * kv_heads
    if mask is None:  # it is not read, and has the type of the usual mask so that one kernel serves both
        mask = jnp.zeros(1, jnp.float16)
    elif mask.dtype.name not in ELEMENTS:
        mask = mask.astype(jnp.float32)
    sinks = np.full(heads, -np.inf, np.float32) if sinks is None else sinks.astype(jnp.float32)
    workers = bridge.workers_for(2 * sequences * heads * tokens * kv * (dk + dv), k.stored.nbytes + v.stored.nbytes)
    # Only the kernel for few rows splits the keys, so it also takes what would leave workers idle.
    rows = tokens * heads // kv_heads
    few = rows <= _FEW_ROWS or (rows <= attend_few.MOST_ROWS and units * ceil_div(rows, WIDTH) < workers)
    types = _type_name(k), _type_name(v), mask.dtype.name
    launch = (attend_few if few else attend_many).launch(s, units, types, workers)
    numbers = jnp.array([scale, softcap], jnp.float32)
    scales = (numbers if cache.scales is None else cache.scales for cache in (k, v))
    arrays = q.astype(jnp.float32), k.stored, v.stored, mask, sinks, slopes, numbers, *scales
    return launch((sequences, tokens, heads, dv), *arrays)
