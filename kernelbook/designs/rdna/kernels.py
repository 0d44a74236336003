"""The steps' arithmetic in JAX, for every block at once, in the device's order of sums."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from kernelbook.cost.steps import Step
from kernelbook.designs.rdna.baselines import MMVF_STEP
from kernelbook.designs.rdna.hardware import LANES, WAVES
from kernelbook.designs.rdna.tall_skinny import ROWS, STEP, WIDE, TallSkinny
from kernelbook.ops.weights import Weight

Lanes = Float[Array, "... 32"]
ROW = 16  # lanes that a DPP shift stays within
# For each stage, the lane that each lane adds to itself. -1 is past the end of its row, and reads as zero.
_OWN = np.arange(LANES)
DPP_TREE = [np.where(_OWN % ROW + shift < ROW, _OWN + shift, -1) for shift in (8, 4, 2, 1)] + [_OWN ^ ROW]
BUTTERFLY = [_OWN ^ distance for distance in (16, 8, 4, 2, 1)]


def reduce_lanes(sums: Lanes, stages: list[np.ndarray]) -> Lanes:
    """Lane 0 ends with the sum of all."""
    for sources in stages:
        sums = sums + jnp.where(sources < 0, 0, sums[..., sources])
    return sums


@jax.jit
def multiply(sums: Lanes, weights: Float[Array, "rows 128"], tile: Float[Array, "blocks tokens k"], turn: int) -> Lanes:
    """Lane l takes four neighbouring values of k, and adds their products from left to right."""
    tokens = jax.lax.dynamic_slice_in_dim(tile, turn * STEP, STEP, axis=2)
    a, b, c, d = jnp.moveaxis((tokens[:, :, None] * weights).reshape(*sums.shape, WIDE), -1, 0)
    return sums + (((a + b) + c) + d)


@partial(jax.jit, static_argnums=1)
def _first_lane(sums: Lanes, butterfly: bool) -> jax.Array:
    return reduce_lanes(sums, BUTTERFLY if butterfly else DPP_TREE)[..., 0]


def tall_skinny(plan: TallSkinny, steps: Iterable[Step], w: Weight, x: Any) -> jax.Array:
    op, tokens, blocks = plan.op, plan.launch.tile_tokens, plan.resident
    weights, inputs = np.asarray(w.data).reshape(op.rows, op.k), np.asarray(x, np.float32).reshape(op.tokens, op.k)
    shapes = {"tile": (blocks, tokens, op.k), "weights": (ROWS, STEP), "sums": (blocks, tokens, ROWS, LANES)}
    held: dict[str, Any] = {
        b.name: np.full(shapes.get(b.name.split()[0], shapes["tile"]), np.nan, np.float32) for b in plan.buffers
    }
    y = np.full((op.tokens, op.rows), np.nan, np.float32)
    for step in steps:
        round, first, turn = (*step.at, 0, 0, 0)[:3]
        # A tile that runs past the end repeats the last token or row, and drops those results.
        own, rows = round * blocks * tokens + np.arange(blocks * tokens), first + np.arange(ROWS)
        reads, into = [held[part.buffer.name] for part in step.reads], "".join(part.buffer.name for part in step.writes)
        match step.kind:
            case "fetch tokens":
                held[into] = jax.device_put(inputs[np.minimum(own, op.tokens - 1)].reshape(shapes["tile"]))
            case "stage":
                held[into] = reads[0]
            case "clear":
                held[into] = np.zeros(shapes["sums"], np.float32)
            case "wait":
                held[into] = weights[np.minimum(rows, op.rows - 1), turn * STEP : (turn + 1) * STEP]
            case "multiply":
                held[into] = multiply(reads[2], reads[0], reads[1], turn)
            case "reduce":
                sums = np.asarray(_first_lane(reads[0], plan.options.butterfly)).reshape(-1, ROWS)
                y[np.ix_(own[own < op.tokens], rows[rows < op.rows])] = sums[own < op.tokens][:, rows < op.rows]
    return jax.device_put(y.reshape(*x.shape[:-1], op.rows))


@jax.jit
def mmvf(w: Weight, x: jax.Array) -> jax.Array:
    """Each of a block's 256 threads sums its own pairs. Then each wave sums its lanes, and one sums the waves."""

    def by_turn(a: jax.Array) -> jax.Array:
        a = a.reshape(-1, a.shape[-1]).astype(jnp.float32)
        return jnp.pad(a, ((0, 0), (0, -a.shape[1] % MMVF_STEP))).reshape(len(a), -1, WAVES, LANES, 2).swapaxes(0, 1)

    def add(sums: jax.Array, turn: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        products = turn[1][:, None] * turn[0]
        return sums + products[..., 0] + products[..., 1], None

    weights, inputs = by_turn(w.data), by_turn(x)
    sums = jax.lax.scan(add, jnp.zeros((inputs.shape[1], *weights.shape[1:-1]), jnp.float32), (weights, inputs))[0]
    waves = jnp.pad(reduce_lanes(sums, BUTTERFLY)[..., 0], ((0, 0), (0, 0), (0, LANES - WAVES)))
    return reduce_lanes(waves, BUTTERFLY)[..., 0].reshape(*x.shape[:-1], -1)
