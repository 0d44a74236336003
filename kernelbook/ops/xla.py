"""The ops in plain JAX, for any back end."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float


def mul_mat(w: Float[Array, "batch rows k"], x: Float[Array, "batch tokens k"]) -> Float[Array, "batch tokens rows"]:
    # HIGHEST stops a GPU from rounding the operands to fewer bits.
    return jnp.einsum("btk,brk->btr", x, w.astype(jnp.float32), precision=jax.lax.Precision.HIGHEST)
