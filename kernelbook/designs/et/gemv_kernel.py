"""The arithmetic of the vector kernels' steps, for all harts at once and in the device's order of sums."""

from collections.abc import Iterable
from functools import reduce
from operator import add
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from kernelbook.cost.steps import Step
from kernelbook.designs.et.gemv_plan import GemvPlan
from kernelbook.designs.et.gemv_steps import BLOCK, SPAN
from kernelbook.designs.et.hardware import LANES, LINE
from kernelbook.ops.weights import dequantize
from kernelbook.shapes import F32, ceil_div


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


class _Harts:
    """The state of every hart with work. What nothing has written holds NaN, so reading it shows."""

    def __init__(self, plan: GemvPlan, w: np.ndarray, x: np.ndarray) -> None:
        self.plan, self.w, self.x = plan, w, x
        self.numbers = np.arange(min(plan.workers, ceil_div(plan.outputs, plan.chunk)))
        self.shire = self.numbers // (plan.workers // plan.device.size("shires"))
        self.scratchpad, self.total, self.sums, self.y = (
            np.full(shape, np.nan, np.float32)
            for shape in [
                (self.shire[-1] + 1, plan.local_bytes // F32),
                (len(self.numbers),),
                (len(self.numbers), 4, LANES),
                (plan.outputs,),
            ]
        )

    def operands(self, step: Step, index: int, start: int, width: int) -> tuple[np.ndarray, np.ndarray]:
        """`width` values of each hart's row and token, for output `index` of its chunk."""
        plan, outputs, columns = self.plan, self.plan.outputs_in(step.at[0]), slice(start, start + width)
        # A hart with no output left repeats the last one, and stores nothing.
        output = np.minimum(outputs.start + self.numbers * plan.chunk + index, outputs[-1])
        token, row = np.divmod(output, plan.op.rows)
        if not plan.stage:
            return self.w[row, columns], self.x[token, columns]
        staged = self.scratchpad[:, step.reads[1].start // F32 : step.reads[1].stop // F32]
        return self.w[row, columns], staged.reshape(-1, *self.x.shape)[self.shire, token, columns]

    def stage(self, step: Step) -> None:
        _, start, stop = step.writes[0]
        if stop <= self.plan.capacities[0][1]:
            self.scratchpad[:, start // F32 : stop // F32] = self.x.ravel()[step.at[0] :][: (stop - start) // F32]

    def store(self, step: Step) -> None:
        round, index = step.at
        outputs = np.array(self.plan.outputs_in(round)[index :: self.plan.chunk], int)
        values = np.asarray(self.total)[: len(outputs)]
        if not self.plan.options.atomic_store:
            # Each hart writes back its own stale copy of the line, so only the last one's value stays.
            last = (outputs % LINE == LINE - 1) | (outputs == outputs[-1])
            outputs, values = outputs[last], values[last]
        self.y[outputs] = values


def execute(plan: GemvPlan, steps: Iterable[Step], w: Any, x: Any) -> jax.Array:
    harts, k = _Harts(plan, np.asarray(dequantize(w)), np.ascontiguousarray(x, np.float32)), plan.op.k
    whole = k // BLOCK * BLOCK
    for step in steps:
        match step.kind:
            case "stage":
                harts.stage(step)
            case "clear":
                harts.sums = np.zeros_like(harts.sums)
            case "dot" if step.at[1] < whole:
                harts.sums = accumulate(harts.sums, *harts.operands(step, 0, step.at[1], min(SPAN, whole - step.at[1])))
            case "sum lanes":
                total = sum_lanes(harts.sums)
                harts.total = _add_tail(total, *harts.operands(step, 0, whole, k - whole)) if whole < k else total
            case "dot row":
                harts.total = _chunked_dot(*harts.operands(step, step.at[1], 0, k))
            case "store":
                harts.store(step)
    return jax.device_put(harts.y.reshape(plan.op.tokens, plan.op.rows))
