"""Which tuned kernel takes attention."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from kernelbook.ops.cpu import attend_few, attend_many, bridge
from kernelbook.ops.cpu.outer import WIDTH
from kernelbook.ops.cpu.softmax import Sizes
from kernelbook.ops.cpu.vector import ELEMENTS
from kernelbook.shapes import ceil_div

_FEW_ROWS = 16


class Prepared(NamedTuple):
    """A call that is ready to run."""

    launch: bridge.Launch
    shape: tuple[int, ...]  # of the result
    arrays: tuple[Any, ...]


def prepare(
    q: jax.Array, k: jax.Array, v: jax.Array, mask: Any, sinks: Any, slopes: np.ndarray, numbers: jax.Array
) -> Prepared:
    (sequences, heads, tokens, dk), (kv_sequences, kv_heads, kv, dv) = q.shape, v.shape
    masks = (0, 1, 0) if mask is None else mask.shape[:3]
    s, units = Sizes(heads, tokens, kv_heads, kv, dk, dv, sequences // kv_sequences, *masks), sequences * kv_heads
    mask = k if mask is None else mask if mask.dtype.name in ELEMENTS else mask.astype(jnp.float32)
    sinks = np.full(heads, -np.inf, np.float32) if sinks is None else sinks.astype(jnp.float32)
    workers = bridge.workers_for(2 * sequences * heads * tokens * kv * (dk + dv), (k.size + v.size) * k.dtype.itemsize)
    # Only the kernel for few rows splits the keys, so it also takes what would leave workers idle.
    rows = tokens * heads // kv_heads
    few = rows <= _FEW_ROWS or (rows <= attend_few.MOST_ROWS and units * ceil_div(rows, WIDTH) < workers)
    kernel: Any = attend_few if few else attend_many
    launch = kernel.launch(s, units, (k.dtype.name, v.dtype.name, mask.dtype.name), workers)
    return Prepared(launch, (sequences, tokens, heads, dv), (q.astype(jnp.float32), k, v, mask, sinks, slopes, numbers))


def attend(
    q: jax.Array, k: jax.Array, v: jax.Array, mask: Any, sinks: Any, slopes: np.ndarray, numbers: jax.Array
) -> jax.Array:
    """As `kb.flash_attn_ext`, with four axes to each operand and none empty. `numbers` is (scale, soft cap)."""
    call = prepare(q, k, v, mask, sinks, slopes, numbers)
    return call.launch(call.shape, *call.arrays)
