"""The pull request itself: sums across lanes, one vector or two at a time, and the dots that end in them.

qf32 is HVX's own float format. On newer chips it has hidden bits, which a shuffle or a rotate drops. The review says
that is from v75; the manual and the merged code say v79, as we do.
"""

from typing import Any, Literal

import numpy as np

from kernelbook.chips.hexagon_rx2.hvx import LANES, Hvx, Qf32

# "single" is before the pull request, "first" is as it was first submitted, and "merged" is as it was merged.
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
    """`hvx_vec_reduce_sum_qf32x2`, as submitted. It moves qf32 itself, so it is wrong where there are hidden bits."""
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
    """`hvx_dot_f32_f16_aa_rx2`: two keys share the query's loads, its narrowing, the sum and the store: (..., 2)."""
    queries = _as_f16(hvx, q)
    a, b = (_lane_sums(hvx, queries, k, in_ieee=merged) for k in (k0, k1))
    both = reduce_two(hvx, a, b) if merged else reduce_two_as_submitted(hvx, a, b)
    return hvx.store(hvx.to_ieee(hvx.multiply(both, scale)), 2)


def tail(hvx: Hvx, a: Any, b: Any, version: Version) -> Any:
    """The end of a quantised dot of two weight rows: (..., 2)."""
    if version == "single":
        sum_a = hvx.to_ieee(reduce_one(hvx, a))
        sum_b = hvx.to_ieee(reduce_one(hvx, b))
        both, _ = hvx.shuffle(sum_a, sum_b)
        return hvx.store(both, 2)
    return hvx.store(reduce_two(hvx, a, b) if version == "merged" else reduce_two_as_submitted(hvx, a, b), 2)
