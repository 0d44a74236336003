"""One simulator for all designs: time as a JAX function of each figure's seconds per unit of work.

Inside, costs are (figures, samples) and times (steps, samples). With the samples last, each step is one
vector operation, which is several times faster than the layout that `vmap` picks.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from kernelbook.cost.steps import Pipeline, Work

# Each size costs a compilation, and a large one costs memory traffic in every call.
_SMALL, _LARGE = 512, 6144


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Packed:
    """A pipeline as arrays, padded so that few sizes are ever compiled. Vectors are over figures."""

    work: np.ndarray  # (costs, figures): steps that cost the same share a row
    traffic: np.ndarray  # (costs, figures)
    length: int  # of real steps
    row: np.ndarray  # (steps,)
    after: np.ndarray  # (steps, waits), padded with the number of a last, empty step
    last: np.ndarray  # (engines,): the last step on each, padded likewise
    repeats: np.ndarray  # (repeats, 3)
    overhead: np.ndarray
    load: np.ndarray  # all the traffic on each shared resource


def _padded(count: int, least: int) -> int:
    while least < count:
        least *= 4
    return least


def pack(pipeline: Pipeline, figures: Sequence[str]) -> Packed:
    def vector(work: Work) -> np.ndarray:
        amounts = np.zeros(len(figures))
        amounts[[figures.index(name) for name in work]] = list(work.values())
        return amounts

    steps = pipeline.steps
    size = _SMALL if len(steps) < _SMALL else _padded(len(steps) + 1, _LARGE)
    waits = max(4, *(len(step.after) for step in steps))
    rows: dict[tuple[Any, Any], int] = {((), ()): 0}
    row, after = np.zeros(size, np.int32), np.full((size, waits), size - 1, np.int32)
    for number, step in enumerate(steps):
        row[number] = rows.setdefault((tuple(step.work.items()), tuple(step.traffic.items())), len(rows))
        after[number, : len(step.after)] = step.after
    last = np.full(_padded(len(pipeline.last_on), 16), size - 1)
    last[: len(pipeline.last_on)] = list(pipeline.last_on.values())
    work, traffic = np.zeros((2, _padded(len(rows), 32), len(figures)))
    for (own, shared), index in rows.items():
        work[index], traffic[index] = vector(dict(own)), vector(dict(shared))
    repeats = np.zeros((_padded(len(pipeline.repeats), 32), 3), np.int64)
    for index, repeat in enumerate(pipeline.repeats):
        repeats[index] = repeat
    load = np.bincount(row[: len(steps)], pipeline.counts(), len(traffic)) @ traffic + vector(pipeline.background)
    return Packed(work, traffic, len(steps), row, after, last, repeats, vector(pipeline.overhead), load)


def _place(durations: jax.Array, packed: Packed) -> jax.Array:
    """Each step's end, from the duration of each row of costs."""

    def place(step: jax.Array, ends: jax.Array) -> jax.Array:
        return ends.at[step].set(reduce(jnp.maximum, ends[packed.after[step]]) + durations[packed.row[step]])

    return jax.lax.fori_loop(0, packed.length, place, jnp.zeros((len(packed.row), durations.shape[1])))


def _forward(durations: jax.Array, packed: Packed) -> tuple[jax.Array, Any]:
    ends = _place(durations, packed)
    return ends, (ends, packed)


def _backward(saved: Any, weights: jax.Array) -> tuple[jax.Array, None]:
    """Each step hands its weight to the one that held it up. JAX's own rule takes time in steps squared."""
    ends, packed = saved

    def hand_back(done: jax.Array, weights: jax.Array) -> jax.Array:
        step = packed.length - 1 - done
        waits = packed.after[step]
        held_up_by = jnp.arange(len(waits))[:, None] == ends[waits].argmax(axis=0)
        return weights.at[waits].add(held_up_by * weights[step])

    weights = jax.lax.fori_loop(0, packed.length, hand_back, weights)
    return jax.ops.segment_sum(weights, packed.row, len(packed.work)), None


_ends = jax.custom_vjp(_place)
_ends.defvjp(_forward, _backward)


def _durations(packed: Packed, costs: jax.Array) -> jax.Array:
    return jnp.maximum(packed.work @ costs, (packed.traffic[:, :, None] * costs).max(axis=1))


def _schedule(packed: Packed, costs: jax.Array) -> tuple[jax.Array, jax.Array]:
    ends = _place(_durations(packed, costs), packed)
    return ends[packed.after].max(axis=1), ends


def _seconds(packed: Packed, costs: jax.Array) -> jax.Array:
    ends = _ends(_durations(packed, costs), packed)
    first, stop, times = packed.repeats.T
    # A round's period runs from the last step of the round before it to its own last step.
    worker = ends[packed.last].max(axis=0) + times @ (ends[stop - 1] - ends[first - 1])
    # Engines overlap, but they cannot each have all of a resource that they share.
    return packed.overhead @ costs + jnp.maximum(worker, (packed.load[:, None] * costs).max(axis=0))


def _on_cpu_in_float64(function: Callable[..., Any]) -> Callable[[Packed, np.ndarray], Any]:
    """Thousands of small sums need the digits, and a loop this narrow is slow on a GPU."""
    compiled = jax.jit(function)

    def call(packed: Packed, costs: np.ndarray) -> Any:
        with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
            return jax.device_get(compiled(packed, costs))

    return call


_compiled_schedule = _on_cpu_in_float64(_schedule)
_compiled_seconds = _on_cpu_in_float64(_seconds)
_gradient = _on_cpu_in_float64(jax.grad(lambda packed, costs: _seconds(packed, costs).sum(), argnums=1))


def schedule(packed: Packed, costs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each step's start and end, counted from the end of the overhead."""
    starts, ends = _compiled_schedule(packed, costs[:, None])
    return starts[: packed.length, 0], ends[: packed.length, 0]


def sampled_seconds(packed: Packed, costs: np.ndarray) -> np.ndarray:
    """The time for each row of `costs`."""
    return _compiled_seconds(packed, costs.T)


def seconds_by_figure(packed: Packed, costs: np.ndarray) -> np.ndarray:
    """The time owed to each figure, for one row of costs or several.

    Doubling every cost doubles the time, so these add up to it.
    """
    return _gradient(packed, np.atleast_2d(costs).T).T.reshape(costs.shape) * costs
