"""The steps' arithmetic in JAX, for every column at once. Data moves only as the descriptors say, through the fifos."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from kernelbook.cost.steps import Step
from kernelbook.designs.aie.gemv import LANES, Gemv
from kernelbook.designs.aie.transfers import BF16
from kernelbook.ops.weights import Weight


@jax.jit
def dot(rows: Float[Array, "columns elements"], vector: Float[Array, "columns k"]) -> Float[Array, "columns rows"]:
    """Lane j sums the products of k = j, j + 64 and so on in f32. The lanes are folded in halves, and rounded once."""
    columns, k = vector.shape
    products = rows.reshape(columns, -1, k).astype(jnp.float32) * vector[:, None].astype(jnp.float32)
    turns = jnp.moveaxis(products.reshape(columns, -1, k // LANES, LANES), 2, 0)
    sums = jax.lax.scan(lambda sums, turn: (sums + turn, None), jnp.zeros(turns.shape[1:], jnp.float32), turns)[0]
    while (half := sums.shape[-1] // 2) > 0:
        sums = sums[..., :half] + sums[..., half:]
    return sums[..., 0].astype(jnp.bfloat16)


def gemv(plan: Gemv, steps: Iterable[Step], w: Weight, x: Any) -> jax.Array:
    op = plan.op
    dram = {"A": np.asarray(w.data).ravel(), "B": np.asarray(x).astype(jnp.bfloat16).ravel()}
    dram["C"] = np.full(op.slices * op.rows, np.nan, jnp.bfloat16)
    l1 = np.full((plan.columns, plan.local_bytes // BF16), np.nan, jnp.bfloat16)
    streams = {name: series.whole() for name, series in zip("ABC", plan.transfers, strict=True)}
    starts = dict(
        zip("ABC", np.array([[s.first.offset for s in plan.of_column(c)] for c in range(plan.columns)]).T, strict=True)
    )
    for step in steps:
        objects = [l1[:, part.start // BF16 : part.stop // BF16] for part in step.reads + step.writes]
        if step.kind == "dot":
            first = step.at[0] % plan.tile_out
            objects[2][:, first : first + plan.tile_in] = dot(objects[0].copy(), objects[1].copy())
        elif step.kind != "issue":
            name = step.kind[-1]
            addresses = starts[name][:, None] + streams[name].address(step.at[0] + np.arange(objects[0].shape[1]))
            if name == "C":
                dram[name][addresses] = objects[0]
            else:  # what lies past the buffer is anybody's guess
                objects[0][:] = dram[name].take(addresses, mode="clip")
                objects[0][addresses >= len(dram[name])] = np.nan
    return jax.device_put(dram["C"].astype(np.float32).reshape(*x.shape[:-1], op.rows))
