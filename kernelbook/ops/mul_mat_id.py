"""`kb.mul_mat_id`: each token times the experts that its router chose."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from kernelbook.errors import InputError
from kernelbook.ops import xla
from kernelbook.ops.arguments import as_array, as_numbers, holds_integers
from kernelbook.ops.choice import cpu_kernels, differentiable, implementation_of
from kernelbook.ops.weights import Weight, as_weight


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
    if (cpu := cpu_kernels(implementation)) and rows and k:
        return differentiable(cpu.mul_mat_id, xla.mul_mat_id)(*operands)
    return xla.mul_mat_id(*operands)
