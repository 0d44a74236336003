"""Which tuned kernel takes attention."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from kernelbook.ops.cpu import attend_few, attend_many, bridge
from kernelbook.ops.cpu.outer import WIDTH
from kernelbook.ops.cpu.softmax import Sizes
from kernelbook.ops.cpu.vector import ELEMENTS
from kernelbook.ops.weights import Weight
from kernelbook.shapes import ceil_div

_FEW_ROWS = 16


class Prepared(NamedTuple):
    """A call that is ready to run."""

    launch: bridge.Launch
    shape: tuple[int, ...]  # of the result
    arrays: tuple[Any, ...]


def _type_name(cache: Weight) -> str:
    return cache.stored.dtype.name if cache.scales is None else cache.type


def prepare(
    q: jax.Array, k: Weight, v: Weight, mask: Any, sinks: Any, slopes: np.ndarray, numbers: jax.Array
) -> Prepared:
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
    kernel: Any = attend_few if few else attend_many
    launch = kernel.launch(s, units, (_type_name(k), _type_name(v), mask.dtype.name), workers)
    scales = (numbers if cache.scales is None else cache.scales for cache in (k, v))
    arrays = q.astype(jnp.float32), k.stored, v.stored, mask, sinks, slopes, numbers, *scales
    return Prepared(launch, (sequences, tokens, heads, dv), arrays)


def attend(
    q: jax.Array, k: Weight, v: Weight, mask: Any, sinks: Any, slopes: np.ndarray, numbers: jax.Array
) -> jax.Array:
    """As `kb.flash_attn_ext`, with no axis empty. `numbers` is (scale, soft cap).

    `q` and `mask` have four axes. K and V keep their own: XLA would copy a cache that was updated and then reshaped.
    """
    call = prepare(q, k, v, mask, sinks, slopes, numbers)
    return call.launch(call.shape, *call.arrays)
