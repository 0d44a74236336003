"""One simulator for all designs: time as a JAX function of each figure's seconds per unit of work.

Inside, costs and times have the samples as their last axis. Each time is then one vector operation,
which is several times faster than the layout that `vmap` picks.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from kernelbook.sim.packing import Packed, PackedPipes, packed_with_graph, padded
from kernelbook.sim.steps import Overlap, Pipeline

_FOLDS = 20  # rows of costs; a fit has one for each measurement that it leaves out
_TINY = 1e-30  # a norm has no slope at 0

jax.tree_util.register_dataclass(Packed)


def _place(durations: jax.Array, packed: Packed) -> jax.Array:
    """Every time in the graph."""

    def place(time: jax.Array, times: jax.Array) -> jax.Array:
        start = reduce(jnp.maximum, times[packed.after[time]])
        return times.at[time].set(start + packed.copies[time] * times[packed.adds[time]])

    unplaced = jnp.zeros((len(packed.adds), durations.shape[1])).at[: len(durations)].set(durations)
    return jax.lax.fori_loop(len(durations), packed.end + 1, place, unplaced)


def _forward(durations: jax.Array, packed: Packed) -> tuple[jax.Array, Any]:
    times = _place(durations, packed)
    return times, (times, packed)


def _backward(saved: Any, weights: jax.Array) -> tuple[jax.Array, None]:
    """Each time hands its weight to the one that held it up, and to the one that it adds.

    JAX's own rule is quadratic in the size of the graph.
    """
    times, packed = saved
    durations = len(packed.work)

    def hand_back(done: jax.Array, weights: jax.Array) -> jax.Array:
        time = packed.end - done
        waits = packed.after[time]
        held_up_by = jnp.arange(len(waits))[:, None] == times[waits].argmax(axis=0)
        handed = jnp.concatenate([held_up_by * weights[time], packed.copies[time] * weights[time][None]])
        return weights.at[jnp.append(waits, packed.adds[time])].add(handed)

    return jax.lax.fori_loop(0, packed.end + 1 - durations, hand_back, weights)[:durations], None


_times = jax.custom_vjp(_place)
_times.defvjp(_forward, _backward)


def _norm(times: jax.Array, power: Any) -> jax.Array:
    """Of times that overlap in part, along the first axis. It scales with them, so the shares still add up."""
    longest = jax.lax.stop_gradient(times.max(axis=0))
    return longest * ((times / (longest + _TINY) + _TINY) ** power).sum(axis=0) ** (1 / power)


def _durations(packed: Packed, costs: jax.Array) -> jax.Array:
    longer = jnp.maximum(packed.work @ costs, (packed.traffic[:, :, None] * costs[packed.resource]).max(axis=1))
    if packed.pipes is None:
        return longer
    by_pipe = (packed.pipes.of_a_worker[:, None] * packed.pipes.use) @ costs
    return longer + _norm(by_pipe, Overlap(*packed.pipes.overlap).pipes)


def _with_the_other_blocks(path: jax.Array, pipes: PackedPipes, costs: jax.Array) -> jax.Array:
    """One block takes as long as its path, and many as long as their load. Between these, they hide part of it."""
    overlap = Overlap(*pipes.overlap)
    alone, together = (_norm(pipes.of_a_worker * load @ costs, overlap.pipes) for load in (pipes.alone, pipes.together))
    power, together = overlap.blocks, jnp.maximum(together, alone)
    worker = (jnp.maximum(path, alone) ** power - alone**power + together**power) ** (1 / power)
    return _norm(jnp.vstack([worker, pipes.of_the_chip * pipes.together @ costs]), overlap.memory)


def seconds(packed: Packed, costs: jax.Array) -> jax.Array:
    worker = _times(_durations(packed, costs), packed)[packed.end]
    if packed.pipes is not None:
        worker = _with_the_other_blocks(worker, packed.pipes, costs)
    # Engines overlap, but they cannot each have all of a resource that they share.
    return packed.overhead @ costs + jnp.maximum(worker, (packed.load[:, None] * costs).max(axis=0))


def _on_cpu_in_float64(function: Callable[..., Any]) -> Callable[[Packed, np.ndarray], Any]:
    """Thousands of small sums need the digits, and a loop this narrow is slow on a GPU."""
    # It runs thousands of times, so it is worth optimising even where XLA_FLAGS ask for quick compiling.
    compiled = jax.jit(function, compiler_options={"xla_backend_optimization_level": 2})

    def call(packed: Packed, costs: np.ndarray) -> Any:
        with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
            return np.asarray(compiled(packed, costs))

    return call


_compiled_times = _on_cpu_in_float64(lambda packed, costs: _place(_durations(packed, costs), packed))
_compiled_seconds = _on_cpu_in_float64(seconds)
_gradient = _on_cpu_in_float64(jax.grad(lambda packed, costs: seconds(packed, costs).sum(), argnums=1))


def schedule(pipeline: Pipeline, figures: Sequence[str], costs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each step's start and end, counted from the end of the overhead.

    Where laps are left out, they count as part of the steps that come just before them.
    """
    packed, graph = packed_with_graph(pipeline, figures)
    times = _compiled_times(packed, costs[:, None])[:, 0]
    return times[packed.after[graph.ends]].max(axis=1), times[graph.ends]


def sampled_seconds(packed: Packed, costs: np.ndarray) -> np.ndarray:
    """The time for each row of `costs`."""
    return _compiled_seconds(packed, costs.T)


def seconds_by_figure(packed: Packed, costs: np.ndarray) -> np.ndarray:
    """The time owed to each figure, for one row of costs or several.

    Doubling every cost doubles the time, so these add up to it.
    """
    rows = np.atleast_2d(costs)
    count = 1 if len(rows) == 1 else padded(len(rows), _FOLDS)
    slopes = _gradient(packed, np.resize(rows, (count, rows.shape[1])).T).T
    return slopes[: len(rows)].reshape(costs.shape) * costs
