"""The pull request itself: sums across lanes, one vector or two at a time, and the dots that end in them."""

from typing import Any, Literal

import numpy as np

from kernelbook.designs.hexagon_rx2.hvx import LANES, Hvx
from kernelbook.designs.hexagon_rx2.qfloat import Qf32

# Before the pull request; as it was first submitted; and as it was merged.
Version = Literal["single", "first", "merged"]


def reduce_one(hvx: Hvx, total: Qf32) -> Qf32:
    """The sum, in every lane. Only a converted copy is rotated."""
    for lanes in (1, 2, 4, 8, 16):
        total = hvx.add(total, hvx.rotate(hvx.to_ieee(total), lanes))
    return total


def reduce_two(hvx: Hvx, a: Any, b: Any) -> Any:
    """Of two IEEE vectors: a's sum in the even lanes, and b's in the odd."""
    if hvx.hidden_bits:  # these versions can add IEEE numbers as they are
        both = hvx.add_ieee(*hvx.shuffle(a, b))
        for lanes in (16, 8, 4, 2):
            both = hvx.add_ieee(both, hvx.rotate(both, lanes))
        return both
    both = hvx.add(*hvx.shuffle(a, b))
    for lanes in (16, 8, 4, 2):
        both = hvx.add(both, hvx.rotate(hvx.to_ieee(both), lanes))
    return hvx.to_ieee(both)


def reduce_two_as_submitted(hvx: Hvx, a: Qf32, b: Qf32) -> Any:
    """The same, but it shuffles and rotates qf32 itself."""
    both = hvx.add(*hvx.shuffle(a, b))
    for lanes in (16, 8, 4, 2):
        both = hvx.add(both, hvx.rotate(both, lanes))
    return hvx.to_ieee(both)


def _vectors(hvx: Hvx, row: Any, lanes: int) -> list[Any]:
    return [hvx.load(row[..., first : first + lanes]) for first in range(0, row.shape[-1], lanes)]


def _as_f16(hvx: Hvx, q: Any) -> list[Any]:
    if q.dtype == np.float16:
        return _vectors(hvx, q, 2 * LANES)
    halves = _vectors(hvx, q, LANES)
    return [hvx.narrow(low, high) for low, high in zip(halves[::2], halves[1::2], strict=True)]


def _lane_sums(hvx: Hvx, queries: list[Any], k: Any, in_ieee: bool) -> Any:
    sums = hvx.xp.zeros((*k.shape[:-1], LANES), np.float32)
    for q, keys in zip(queries, _vectors(hvx, k, 2 * LANES), strict=True):
        sums = hvx.add(sums, hvx.add(*hvx.multiply_f16(q, keys)))
        sums = hvx.to_ieee(sums) if in_ieee else sums
    return sums


def dot(hvx: Hvx, q: Any, k: Any, scale: Any) -> Any:
    """An f32 or f16 query times one f16 key, scaled: (..., 1)."""
    sums = _lane_sums(hvx, _as_f16(hvx, q), k, in_ieee=False)
    return hvx.store(hvx.to_ieee(reduce_one(hvx, hvx.multiply(hvx.to_ieee(sums), scale))), 1)


def dot_rx2(hvx: Hvx, q: Any, k0: Any, k1: Any, scale: Any, merged: bool = True) -> Any:
    """The same for two keys, which share the query's loads, its narrowing, the sum and the store: (..., 2)."""
    queries = _as_f16(hvx, q)
    a, b = (_lane_sums(hvx, queries, k, in_ieee=merged) for k in (k0, k1))
    both = reduce_two(hvx, a, b) if merged else reduce_two_as_submitted(hvx, a, b)
    return hvx.store(hvx.to_ieee(hvx.multiply(both, scale)), 2)


def tail(hvx: Hvx, a: Any, b: Any, version: Version) -> Any:
    """The end of a quantised dot of two weight rows: (..., 2)."""
    if version == "single":
        return hvx.store(hvx.shuffle(*(hvx.to_ieee(reduce_one(hvx, sums)) for sums in (a, b)))[0], 2)
    return hvx.store(reduce_two(hvx, a, b) if version == "merged" else reduce_two_as_submitted(hvx, a, b), 2)
