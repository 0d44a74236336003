"""`kb.mul_mat_id`: each token times the experts that its router chose."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from kernelbook.errors import InputError
from kernelbook.ops.arguments import as_array, as_numbers, holds_integers
from kernelbook.ops.choice import differentiable, implementation_of, on_cpu
from kernelbook.ops.mul_mat import mul_mat
from kernelbook.ops.weights import Weight, as_weight

_LARGEST_TILE = 128  # pairs of a token and an expert that share one product


def mul_mat_id(w: Any, x: Any, ids: Any, *, implementation: str = "auto") -> jax.Array:
    """(experts, rows, k), (tokens, 1 or used, k), (tokens, used) -> (tokens, used, rows), as ggml's MUL_MAT_ID.

    An id out of range raises if the ids are concrete, and gives a row of NaN under `jit`.
    """
    implementation = implementation_of("mul_mat_id", implementation)
    return _mul_mat_id(*checked(w, x, ids), implementation)


def checked(w: Any, x: Any, ids: Any) -> tuple[Weight, Any, Any]:
    w, x, ids = as_weight(w), as_array("the activation", x), as_numbers("ids", ids)
    if (len(w.shape), x.ndim, ids.ndim) != (3, 3, 2):
        wanted = "(experts, rows, k), (tokens, 1 or used, k) and (tokens, used)"
        raise InputError(f"mul_mat_id takes shapes {wanted}, not {w.shape}, {x.shape} and {ids.shape}")
    if w.shape[2] != x.shape[2]:
        raise InputError(f"the experts {w.shape} have k={w.shape[2]}, but the activation {x.shape} has k={x.shape[2]}")
    if len(x) != len(ids) or x.shape[1] not in (1, ids.shape[1]):
        raise InputError(f"for ids of shape {ids.shape}, the activation is (tokens, 1 or used, k), not {x.shape}")
    if not holds_integers(ids):
        raise InputError(f"ids must be integers, not {ids.dtype}")
    if not isinstance(ids, jax.core.Tracer):
        ids = np.asarray(ids)
        for token, slot in np.argwhere((ids < 0) | (ids >= w.shape[0]))[:1]:
            raise InputError(f"ids[{token}, {slot}] is {ids[token, slot]}, but there are {w.shape[0]} experts")
        ids = ids.astype(np.int32, copy=False)
    return w, x, ids


@partial(jax.jit, static_argnums=3)
def _mul_mat_id(w: Weight, x: jax.Array, ids: jax.Array, implementation: str) -> jax.Array:
    experts, rows, k = w.shape
    if 0 in (ids.size, experts):
        return jnp.full((*ids.shape, rows), jnp.nan, jnp.float32)
    if ids.dtype.itemsize > 4:  # narrowing must not bring an id into range
        ids = jnp.minimum(jnp.maximum(ids, 0) + experts * (ids < 0), experts)
    operands = w, x.astype(jnp.float32), ids.astype(jnp.int32)
    if not (on_cpu(implementation) and rows and k):
        return _grouped(*operands)
    from kernelbook.ops.cpu import products

    return differentiable(products.mul_mat_id, _grouped)(*operands)


def _grouped(w: Weight, x: jax.Array, ids: jax.Array) -> jax.Array:
    """Pairs are sorted by expert into tiles, so that an expert is read once for each tile and an idle one never."""
    (experts, rows, k), (tokens, used), pairs = w.shape, ids.shape, ids.size
    valid = (ids.ravel() >= 0) & (ids.ravel() < experts)
    expert = jnp.where(valid, ids.ravel(), 0)

    tile = min(-(-pairs // experts), _LARGEST_TILE)
    most_tiles = min(pairs, pairs // tile + experts)
    counts = jnp.bincount(expert, length=experts)
    tiles = -(-counts // tile)
    order = jnp.argsort(expert)
    # Each expert's pairs start on a tile of their own.
    gap = (jnp.cumsum(tiles) - tiles) * tile - (jnp.cumsum(counts) - counts)
    place = jnp.zeros(pairs, gap.dtype).at[order].set(jnp.arange(pairs) + gap[expert[order]])
    inputs = jnp.broadcast_to(x, (tokens, used, k)).reshape(pairs, k)
    inputs = jnp.zeros((most_tiles * tile, k), jnp.float32).at[place].set(inputs).reshape(most_tiles, tile, k)
    owners = jnp.full(most_tiles, -1, jnp.int32).at[place // tile].set(expert)

    def product(owner: jax.Array, inputs: jax.Array) -> jax.Array:
        return mul_mat(jax.tree.map(lambda part: part[owner], w), inputs, implementation="xla")

    def skip(*_: jax.Array) -> jax.Array:
        return jnp.zeros((tile, rows), jnp.float32)

    outputs = jax.lax.map(lambda one: jax.lax.cond(one[0] >= 0, product, skip, *one), (owners, inputs))
    outputs = outputs.reshape(most_tiles * tile, rows)[place]
    return jnp.where(valid[:, None], outputs, jnp.nan).reshape(tokens, used, rows)
