"""Matrix products in plain JAX, for any back end."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from kernelbook.ops.weights import Weight, dequantize, rows_of

_VALUES_AT_ONCE = 1 << 20  # of a quantised weight as f32: small enough to stay in cache


def mul_mat(w: Float[Array, "batch rows k"], x: Float[Array, "batch tokens k"]) -> Float[Array, "batch tokens rows"]:
    # HIGHEST stops a GPU from rounding the operands to fewer bits.
    return jnp.einsum("btk,brk->btr", x, w.astype(jnp.float32), precision=jax.lax.Precision.HIGHEST)


def mul_mat_blocks(
    w: Weight, x: Float[Array, "batch tokens k"], at_once: int = _VALUES_AT_ONCE
) -> Float[Array, "batch tokens rows"]:
    """For a block format, which is expanded a slab of rows at a time and never whole."""
    batch, rows, k = w.shape
    height = max(at_once // max(batch * k, 1), 1)
    if rows <= height:
        return mul_mat(dequantize(w), x)

    def fill(slab: jax.Array, y: jax.Array) -> jax.Array:
        first = jnp.minimum(slab * height, rows - height)  # the last slab overlaps its neighbour
        return jax.lax.dynamic_update_slice_in_dim(y, mul_mat(rows_of(w, first, height), x), first, 2)

    return jax.lax.fori_loop(0, -(-rows // height), fill, jnp.zeros((*x.shape[:2], rows), jnp.float32))
