"""Matrix products in plain JAX, for any back end."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from kernelbook.ops.weights import DTYPES, Weight, dequantize, rows_of

_VALUES_AT_ONCE = 1 << 20  # of a quantised weight as f32: small enough to stay in cache
_LARGEST_TILE = 128  # pairs of a token and an expert that share one product


def dense(w: Float[Array, "batch rows k"], x: Float[Array, "batch tokens k"]) -> Float[Array, "batch tokens rows"]:
    # HIGHEST stops a GPU from rounding the operands to fewer bits.
    return jnp.einsum("btk,brk->btr", x, w.astype(jnp.float32), precision=jax.lax.Precision.HIGHEST)


def mul_mat_blocks(w: Weight, x: Float[Array, "batch tokens k"]) -> Float[Array, "batch tokens rows"]:
    """For a block format, which is expanded a slab of rows at a time and never whole."""
    batch, rows, k = w.shape
    height = max(_VALUES_AT_ONCE // max(batch * k, 1), 1)
    if rows <= height:
        return dense(dequantize(w), x)

    def fill(slab: jax.Array, y: jax.Array) -> jax.Array:
        first = jnp.minimum(slab * height, rows - height)  # the last slab overlaps its neighbour
        return jax.lax.dynamic_update_slice_in_dim(y, dense(rows_of(w, first, height), x), first, 2)

    return jax.lax.fori_loop(0, -(-rows // height), fill, jnp.zeros((*x.shape[:2], rows), jnp.float32))


def mul_mat(w: Weight, x: Float[Array, "batch tokens k"]) -> Float[Array, "batch tokens rows"]:
    return dense(w.stored, x) if w.type in DTYPES else mul_mat_blocks(w, x)


def mul_mat_id(w: Weight, x: jax.Array, ids: jax.Array) -> jax.Array:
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
        return mul_mat(jax.tree.map(lambda part: part[owner][None], w), inputs[None])[0]

    def skip(*_: jax.Array) -> jax.Array:
        return jnp.zeros((tile, rows), jnp.float32)

    outputs = jax.lax.map(lambda one: jax.lax.cond(one[0] >= 0, product, skip, *one), (owners, inputs))
    outputs = outputs.reshape(most_tiles * tile, rows)[place]
    return jnp.where(valid[:, None], outputs, jnp.nan).reshape(tokens, used, rows)
