"""A pipeline as arrays, and the time of one that has a single step. Neither needs JAX."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from hashlib import blake2b
from itertools import chain
from typing import Any

import numpy as np

from kernelbook.sim.graph import MOST_WAITS, Graph
from kernelbook.sim.steps import Pipeline, Work

# Each size costs a compilation, and a large one costs memory traffic in every call.
_SMALL, _LARGE = 512, 6144


@dataclass(frozen=True, eq=False)
class Packed:
    """A pipeline's graph as arrays, padded so that few sizes are ever compiled. Vectors are over figures.

    The graph's first times are the durations, one for each row of `work` and `traffic`.
    """

    work: np.ndarray  # (durations, figures)
    traffic: np.ndarray  # (durations, resources): a step uses few of them
    resource: np.ndarray  # (durations, resources): the figure of each
    after: np.ndarray  # (times, waits)
    adds: np.ndarray  # (times,)
    copies: np.ndarray  # (times,)
    end: int  # the time at which the worker ends; no step's time comes after it
    overhead: np.ndarray
    load: np.ndarray  # all the traffic on each shared resource
    is_one_step: bool  # whose duration is then the second

    @cached_property
    def fingerprint(self) -> bytes:
        """Equal for two pipelines that take the same steps."""
        arrays = self.work, self.traffic, self.resource, self.after, self.adds, self.copies, self.overhead, self.load
        return blake2b(b"".join(array.tobytes() for array in arrays)).digest()


def padded(count: int, least: int) -> int:
    while least < count:
        least *= 4
    return least


def packed_with_graph(pipeline: Pipeline, figures: Sequence[str]) -> tuple[Packed, Graph]:
    column = {name: number for number, name in enumerate(figures)}

    def vector(work: Work) -> np.ndarray:
        amounts = np.zeros(len(figures))
        for name, amount in work.items():
            amounts[column[name]] = amount
        return amounts

    # Steps that cost the same share a row. The first row costs nothing.
    rows: dict[tuple[Any, Any], int] = {((), ()): 0}
    costs = ((tuple(step.work.items()), tuple(step.traffic.items())) for step in pipeline.steps)
    durations = [rows.setdefault(cost, len(rows)) for cost in costs]
    work = np.zeros((padded(len(rows), 32), len(figures)))
    traffic = np.zeros((len(work), padded(max(len(shared) for _, shared in rows), 5)))
    resource = np.zeros(traffic.shape, np.int32)
    for (own, shared), row in rows.items():
        for name, amount in own:
            work[row, column[name]] = amount
        for place, (name, amount) in enumerate(shared):
            traffic[row, place] = amount
            resource[row, place] = column[name]
    moved = np.bincount(durations, pipeline.counts(), len(traffic))[:, None] * traffic
    load = np.bincount(resource.ravel(), moved.ravel(), len(figures)) + vector(pipeline.background)

    graph = Graph(pipeline, durations, first=len(work))
    length = len(work) + len(graph.times)
    size = _SMALL if length <= _SMALL else padded(length, _LARGE)
    after = np.zeros((size, MOST_WAITS), np.int32)
    adds = np.zeros(size, np.int32)
    copies = np.zeros(size)
    placed = slice(len(work), length)
    waits, adds[placed], copies[placed] = zip(*graph.times, strict=True)
    after[placed] = np.fromiter(chain.from_iterable(waits), np.int32).reshape(-1, MOST_WAITS)
    packed = Packed(
        work=work,
        traffic=traffic,
        resource=resource,
        after=after,
        adds=adds,
        copies=copies,
        end=graph.end,
        overhead=vector(pipeline.overhead),
        load=np.maximum(load, vector(pipeline.least)),
        is_one_step=durations == [1] and not pipeline.repeats,
    )
    return packed, graph


def pack(pipeline: Pipeline, figures: Sequence[str]) -> Packed:
    return packed_with_graph(pipeline, figures)[0]


def scaled(packed: Packed, factors: Sequence[float]) -> Packed:
    """With so many times the work of each figure."""
    by = np.array(factors)
    return replace(
        packed,
        work=packed.work * by,
        traffic=packed.traffic * by[packed.resource],
        overhead=packed.overhead * by,
        load=packed.load * by,
    )


def one_step_seconds(packed: Packed, costs: np.ndarray) -> np.ndarray:
    """As the simulator's `seconds_by_figure`, for each row of `costs`."""
    own = packed.work[1] * costs
    loads = packed.load * costs
    heaviest = loads * (np.arange(loads.shape[-1]) == loads.argmax(axis=-1, keepdims=True))
    is_own_longer = own.sum(axis=-1, keepdims=True) >= heaviest.sum(axis=-1, keepdims=True)
    return packed.overhead * costs + np.where(is_own_longer, own, heaviest)
