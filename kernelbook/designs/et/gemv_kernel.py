"""The arithmetic of the vector kernels' steps, for all harts at once and in the device's order of sums."""

from collections.abc import Iterable
from functools import partial, reduce
from operator import add
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from kernelbook.cost.steps import Step
from kernelbook.designs.et.gemv_plan import GemvPlan
from kernelbook.designs.et.gemv_steps import BLOCK, SPAN
from kernelbook.designs.et.hardware import LANES, LINE, ceil_div
from kernelbook.shapes import F32


@jax.jit
def accumulate(
    sums: Float[Array, "harts 4 8"], w: Float[Array, "harts span"], x: Float[Array, "harts span"]
) -> Float[Array, "harts 4 8"]:
    """Element k goes to accumulator k // 8 % 4, lane k % 8. Nothing leaves the registers."""
    w, x = (a.reshape(len(sums), -1, 4, LANES) for a in (w, x))
    for block in range(w.shape[1]):
        sums = sums + w[:, block] * x[:, block]
    return sums


@jax.jit
def sum_lanes(sums: Float[Array, "harts 4 8"]) -> Float[Array, " harts"]:
    """Once for each row: the four accumulators in pairs, and then the eight lanes in pairs."""
    lanes = (sums[:, 0] + sums[:, 1]) + (sums[:, 2] + sums[:, 3])
    while lanes.shape[1] > 1:
        lanes = lanes[:, 0::2] + lanes[:, 1::2]
    return lanes[:, 0]


@jax.jit
def _add_tail(total: jax.Array, w: jax.Array, x: jax.Array) -> jax.Array:
    return total + reduce(add, (w[:, i] * x[:, i] for i in range(w.shape[1])))


@jax.jit
def _chunked_dot(w: Float[Array, "harts k"], x: Float[Array, "harts k"]) -> Float[Array, " harts"]:
    """The old row dot: each block's eight lanes are added left to right, into a scalar total."""
    whole = w.shape[1] // LINE * LINE
    products = (w * x)[:, :whole].reshape(len(w), -1, 2, LANES)
    lanes = products[:, :, 0] + products[:, :, 1]
    blocks = reduce(add, (lanes[:, :, lane] for lane in range(LANES)))
    total, _ = jax.lax.scan(lambda total, block: (total + block, None), jnp.zeros(len(w), w.dtype), blocks.T)
    return _add_tail(total, w[:, whole:], x[:, whole:]) if whole < w.shape[1] else total


@partial(jax.jit, static_argnums=3)
def _load(memory: Float[Array, "rows k"], rows: Int[Array, " harts"], start: Any, width: int) -> jax.Array:
    """`width` values for each hart, from its own row of `memory` and its own or a common start."""
    starts = jnp.broadcast_to(start, rows.shape)
    return jax.vmap(lambda r, s: jax.lax.dynamic_slice(memory, (r, s), (1, width))[0])(rows, starts)


def execute(plan: GemvPlan, steps: Iterable[Step], w: jax.Array, x: Any) -> jax.Array:
    op, x = plan.op, jnp.asarray(x, jnp.float32)
    harts = np.arange(min(plan.workers, ceil_div(plan.outputs, plan.chunk)), dtype=np.int32)
    shire = harts // (plan.workers // plan.device.size("shires"))
    # Memory that nothing has written holds NaN, so that reading it shows in the result.
    y = np.full(plan.outputs, np.nan, np.float32)
    line = np.full((len(harts), LINE), np.nan, np.float32)
    sums = jnp.full((len(harts), 4, LANES), jnp.nan, jnp.float32)
    staged = min(plan.local_bytes, plan.capacities[0][1]) // F32
    scratchpad = np.full((shire[-1] + 1, plan.local_bytes // F32), np.nan, np.float32)
    loaded = None  # the scratchpad as a JAX array, until it is next written

    def operands(step: Step, index: int, start: int, width: int) -> tuple[jax.Array, jax.Array]:
        nonlocal loaded
        outputs = plan.outputs_in(step.at[0])
        # A hart with no output left repeats the last one, and stores nothing.
        token, row = np.divmod(np.minimum(outputs.start + harts * plan.chunk + index, outputs[-1]), op.rows)
        if not plan.stage:
            return _load(w, row, start, width), _load(x, token, start, width)
        loaded = jnp.array(scratchpad) if loaded is None else loaded
        return _load(w, row, start, width), _load(
            loaded, shire, step.reads[1].start // F32 + token * op.k + start, width
        )

    whole = op.k // BLOCK * BLOCK
    for step in steps:
        match step.kind:
            case "stage":
                first, stop = step.writes[0].start // F32, min(step.writes[0].stop // F32, staged)
                scratchpad[:, first:stop] = np.asarray(x).ravel()[step.at[0] :][: max(stop - first, 0)]
                loaded = None
            case "clear":
                sums = jnp.zeros_like(sums)
            case "dot" if step.at[1] < whole:
                sums = accumulate(sums, *operands(step, 0, step.at[1], min(SPAN, whole - step.at[1])))
            case "sum lanes":
                total = sum_lanes(sums)
                line[:, 0] = (
                    _add_tail(total, *operands(step, 0, whole, op.k - whole)) if whole < op.k else total
                )
            case "dot row":
                line[:, step.at[1]] = _chunked_dot(*operands(step, step.at[1], 0, op.k))
            case "store" | "store line":
                outputs = np.array(plan.outputs_in(step.at[0]))
                values = line[:, : plan.chunk].ravel()[: len(outputs)]
                if step.kind == "store" and not plan.options.atomic_store:
                    # Each hart writes back its own stale copy of the line, so only the last one's value stays.
                    last = (outputs % LINE == LINE - 1) | (outputs == outputs[-1])
                    outputs, values = outputs[last], values[last]
                y[outputs] = values
    return jnp.asarray(y.reshape(op.tokens, op.rows))
