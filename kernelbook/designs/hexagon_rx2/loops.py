"""The loops around the dots: a block of flash attention, and two rows of a quantised weight."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from kernelbook.designs.hexagon_rx2.dots import Version, dot, dot_rx2, tail
from kernelbook.designs.hexagon_rx2.hvx import LANES, Hvx

GROUP = LANES * LANES  # weights in a turn of the quantised loop, which leaves one block's sum in each lane
# Operations on a vector of scores. The pull request leaves these alone, and their counts are our estimates.
_CAP, _MASK, _MAXIMUM, _EXP = 30, 4, 2, 24
_MXFP4_DOUBLED = np.array([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12], np.int32)


def _padded(hvx: Hvx, rows: Any, multiple: int, value: float = 0) -> Any:
    return hvx.xp.pad(rows, [(0, 0)] * (rows.ndim - 1) + [(0, -rows.shape[-1] % multiple)], constant_values=value)


def scores(hvx: Hvx, q: Any, k: Any, scale: Any, version: Version) -> Any:
    """(rows, dk), (rows, keys, dk) -> (rows, keys). Keys go 32 at a time, and those left over take the single dot."""
    xp, q, k = hvx.xp, _padded(hvx, q, 2 * LANES)[:, None], _padded(hvx, k, 2 * LANES)
    paired, parts = (version != "single") * (k.shape[1] // LANES * LANES), []
    if paired:
        k0, k1 = k[:, 0:paired:2], k[:, 1:paired:2]
        parts.append(dot_rx2(hvx, xp.broadcast_to(q, k0.shape), k0, k1, scale, version == "merged"))
    if paired < k.shape[1]:
        parts.append(dot(hvx, xp.broadcast_to(q, k[:, paired:].shape), k[:, paired:], scale))
    return xp.concatenate([part.reshape(len(k), -1) for part in parts], axis=1)


def attend(hvx: Hvx, operands: tuple[Any, ...], scale: Any, softcap: float, version: Version) -> tuple[Any, Any, Any]:
    """One block of keys for each of some rows. It takes and gives their sums of values, largest scores and totals."""
    xp, (q, k, v, bias, sums, largest, total) = hvx.xp, operands
    s, bias = scores(hvx, q, k, scale, version), _padded(hvx, bias.astype(np.float32), LANES, -np.inf)
    s, bias = (a.reshape(len(q), -1, LANES) for a in (_padded(hvx, s, LANES), bias))
    if softcap:
        s = hvx.did("softmax", softcap * xp.tanh(s / softcap), _CAP)
    s = hvx.did("softmax", xp.where(bias == -np.inf, -np.inf, s + bias), _MASK + _MAXIMUM)
    now = xp.maximum(largest, s.max(axis=(1, 2)))
    p, fade = hvx.did("softmax", xp.exp(s - now[:, None, None]), _EXP), xp.exp(largest - now)

    def add_value(sums: Any, weight: Any, row: Any) -> Any:
        halves = hvx.multiply_f16(xp.broadcast_to(weight[:, None, None], row.shape), hvx.did("shuffle", hvx.load(row)))
        return xp.stack([hvx.to_ieee(hvx.add(sums[..., i, :], half)) for i, half in enumerate(halves)], axis=-2)

    # The products of a vector's even and odd lanes come apart, so the sums are kept apart too.
    dv, v = sums.shape[1], _padded(hvx, v, 2 * LANES)
    sums = _padded(hvx, sums, 2 * LANES).reshape(len(q), -1, LANES, 2).swapaxes(2, 3)
    sums = hvx.to_ieee(hvx.multiply(sums, fade[:, None, None, None]))
    weights = p.reshape(len(q), -1)[:, : v.shape[1]].astype(np.float16)
    rows = v.reshape(*v.shape[:2], -1, 2 * LANES).swapaxes(0, 1)
    sums = hvx.repeat(add_value, sums, weights.T, rows)
    return sums.swapaxes(2, 3).reshape(len(q), -1)[:, :dv], now, total * fade + p.sum(axis=(1, 2))


def _unpacked(hvx: Hvx, codes: Any, type: str) -> Iterator[Any]:
    """Vectors of 128 whole numbers. A byte of 4-bit codes holds one from each of two such vectors."""
    for first in range(0, codes.shape[-1], 4 * LANES):
        raw = hvx.load(codes[..., first : first + 4 * LANES])
        if type == "q8_0":
            yield raw.astype(np.int8).astype(np.int32)
            continue
        for nibbles in (hvx.did("unpack", raw & 0xF), hvx.did("unpack", raw >> 4)):
            yield hvx.did(
                "unpack", hvx.xp.asarray(_MXFP4_DOUBLED)[nibbles] if type == "mxfp4" else nibbles.astype(np.int32) - 8
            )


def _block_sums(hvx: Hvx, codes: Any, x: Any, type: str) -> Any:
    """The exact dot of each of 32 blocks, one to a lane."""
    vectors = [
        hvx.did("multiply", (w * x[..., 4 * LANES * i :][..., : 4 * LANES]).reshape(*w.shape[:-1], LANES, 4).sum(-1))
        for i, w in enumerate(_unpacked(hvx, codes, type))
    ]
    while len(vectors) > 1:  # deal two vectors into their even and odd lanes, and add those
        dealt = [hvx.did("shuffle", hvx.xp.concatenate(vectors[i : i + 2], -1)) for i in range(0, len(vectors), 2)]
        vectors = [hvx.did("add", both[..., 0::2] + both[..., 1::2]) for both in dealt]
    return hvx.did("convert", vectors[0].astype(np.float32))


def two_rows(hvx: Hvx, codes: Any, scales: Any, x: Any, x_scales: Any, type: str, version: Version) -> Any:
    """(..., 2, bytes) and (..., 2, blocks) of a weight, times (..., k) int8 and (..., blocks): (..., 2).

    k is a whole number of groups. The pull request changed only the type of the sums, and the tail.
    """
    rows, size = [], GROUP if type == "q8_0" else GROUP // 2
    for row in (0, 1):
        sums = hvx.xp.zeros((*codes.shape[:-2], LANES), np.float32)
        for group in range(x.shape[-1] // GROUP):
            exact = _block_sums(hvx, codes[..., row, group * size :][..., :size], x[..., group * GROUP :], type)
            own, theirs = (
                hvx.did("shuffle", s[..., group * LANES :][..., :LANES]) for s in (scales[..., row, :], x_scales)
            )
            sums = hvx.add(sums, hvx.multiply(exact, hvx.to_ieee(hvx.multiply(own, theirs))))
            sums = hvx.to_ieee(sums) if version == "merged" else sums
        rows.append(sums)
    return tail(hvx, rows[0], rows[1], version)
