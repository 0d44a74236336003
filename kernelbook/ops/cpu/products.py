"""Which tuned kernel takes a matrix product."""

import jax
import jax.numpy as jnp

from kernelbook.ops.cpu import dots, panels, quantised
from kernelbook.ops.cpu.routing import Product
from kernelbook.ops.weights import DTYPES, Weight

_FEW = 12  # tokens for each matrix. With more, transposing a float weight pays


def _multiply(w: Weight, x: jax.Array, ids: jax.Array | None = None) -> jax.Array:
    product = Product(w.shape[0], w.shape[1], x.reshape(-1, x.shape[-1]), ids)
    if w.type not in DTYPES:
        return quantised.multiply(w, product)
    return (dots if product.typical <= _FEW or product.rows <= 8 else panels).multiply(w.stored, product)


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
