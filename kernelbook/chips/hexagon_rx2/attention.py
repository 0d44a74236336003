"""Flash attention in llama.cpp's all-HVX Hexagon backend of January 2026, and the pull request of notebook 05.

The pull request takes the keys two at a time, so that they share the query's loads and one sum across the lanes
(`dots.dot_rx2`). The loops over rows and blocks are those of `hexagon/hvx_attention.py`. The work of a block is
counted by running this very code on zeros.
"""

from collections import Counter
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from kernelbook.chips.hexagon.hvx_attention import KeyBlock, RowAttention, Running
from kernelbook.chips.hexagon_rx2.backend import LAUNCH, Rx2Kernel
from kernelbook.chips.hexagon_rx2.dots import Version, dot, dot_rx2
from kernelbook.chips.hexagon_rx2.hvx import LANES, Hvx
from kernelbook.design.block import Block
from kernelbook.design.kernel import choice
from kernelbook.sim.operands import Operand


class Attention(Rx2Kernel, RowAttention):
    name = "hvx"
    KEYS = 128

    attention: Version = choice()
    f16_queries: bool = False
    wait_dma: bool = True  # without it the kernel is wrong, which the checker must find

    def solve(self) -> None:
        self.attention = self.attention or self.stock_version

    def body(self, block: Block, *operands: Operand) -> None:
        block.launched_with({LAUNCH: 1})
        super().body(block, *operands)

    def vector_ops(self, keys: int) -> float:
        op = self.op
        query = np.float16 if self.f16_queries else np.float32
        return self.total(
            counted(self.device.size("arch"), keys, op.dk, op.dv, op.logit_softcap, query, self.attention)
        )

    def attend(self, keys: KeyBlock, running: Running, scale: float, softcap: float) -> Running:
        if self.f16_queries:
            keys = keys._replace(q=keys.q.astype(np.float16))
        with jax.enable_x64(True):  # qf32 is modelled in float64
            after = _compiled(keys, running, np.float32(scale), softcap, self.device.size("arch"), self.attention)
            return jax.device_get(after)


def scores(hvx: Hvx, q: Any, k: Any, scale: Any, version: Version) -> Any:
    """(rows, dk), (rows, keys, dk) -> (rows, keys).

    Each full group of 32 keys goes through `dot_rx2` in pairs. The rest, and all keys before, go through `dot`.
    """
    xp = hvx.xp
    q = _padded(hvx, q, 2 * LANES)[:, None]
    k = _padded(hvx, k, 2 * LANES)
    paired = 0 if version == "single" else k.shape[1] // LANES * LANES
    parts = []
    if paired:
        even, odd = k[:, 0:paired:2], k[:, 1:paired:2]
        parts.append(dot_rx2(hvx, xp.broadcast_to(q, even.shape), even, odd, scale, merged=version == "merged"))
    if paired < k.shape[1]:
        rest = k[:, paired:]
        parts.append(dot(hvx, xp.broadcast_to(q, rest.shape), rest, scale))
    return xp.concatenate([part.reshape(len(k), -1) for part in parts], axis=1)


def attend(hvx: Hvx, keys: KeyBlock, running: Running, scale: Any, softcap: float, version: Version) -> Running:
    """One block of keys for each of some rows."""
    xp = hvx.xp
    q, k, v, bias = keys
    sums, largest, total = running
    in_vectors = (len(q), -1, LANES)
    s = _padded(hvx, scores(hvx, q, k, scale, version), LANES).reshape(in_vectors)
    bias = _padded(hvx, bias.astype(np.float32), LANES, -np.inf).reshape(in_vectors)
    # The pull request leaves the softmax alone, so its parts are counted whole, by the device's estimates.
    if softcap:
        s = hvx.did("softcap_ops", softcap * xp.tanh(s / softcap))
    s = hvx.did("mask_ops", xp.where(bias == -np.inf, -np.inf, s + bias))
    now = xp.maximum(largest, hvx.did("maximum_ops", s).max(axis=(1, 2)))
    p = hvx.did("exp_ops", xp.exp(s - now[:, None, None]))
    rescale = xp.exp(largest - now)
    weights = p.reshape(len(q), -1)[:, : v.shape[1]].astype(np.float16)
    return Running(_add_values(hvx, sums, rescale, weights, v), now, total * rescale + p.sum(axis=(1, 2)))


def _add_values(hvx: Hvx, sums: Any, rescale: Any, weights: Any, v: Any) -> Any:
    """rescale x sums + weights x v. A vector's even and odd products come apart, so their sums stay apart."""
    xp = hvx.xp
    rows, dv = sums.shape

    def add_value(sums: Any, weight: Any, row: Any) -> Any:
        halves = hvx.multiply_f16(xp.broadcast_to(weight[:, None, None], row.shape), hvx.did("shuffle", hvx.load(row)))
        return xp.stack([hvx.to_ieee(hvx.add(sums[..., i, :], half)) for i, half in enumerate(halves)], axis=-2)

    sums = _padded(hvx, sums, 2 * LANES).reshape(rows, -1, LANES, 2).swapaxes(2, 3)
    sums = hvx.to_ieee(hvx.multiply(sums, rescale[:, None, None, None]))
    by_key = _padded(hvx, v, 2 * LANES).reshape(*v.shape[:2], -1, 2 * LANES).swapaxes(0, 1)
    sums = hvx.repeat(add_value, sums, weights.T, by_key)
    return sums.swapaxes(2, 3).reshape(rows, -1)[:, :dv]


def _padded(hvx: Hvx, rows: Any, multiple: int, value: float = 0) -> Any:
    return hvx.xp.pad(rows, [(0, 0)] * (rows.ndim - 1) + [(0, -rows.shape[-1] % multiple)], constant_values=value)


@partial(jax.jit, static_argnums=(3, 4, 5))
def _compiled(keys: KeyBlock, running: Running, scale: Any, softcap: float, arch: int, version: Version) -> Any:
    return attend(Hvx(arch, jnp), keys, running, scale, softcap, version)


@cache
def counted(arch: int, keys: int, dk: int, dv: int, softcap: float, query: type, version: Version) -> Counter[str]:
    """The operations for one row and one block."""
    q: Any = np.zeros((1, dk), query)
    k, v = np.zeros((1, keys, dk), np.float16), np.zeros((1, keys, dv), np.float16)
    bias, sums, largest, total = (np.zeros((1, *shape), np.float32) for shape in [(keys,), (dv,), (), ()])
    hvx = Hvx(arch)
    attend(hvx, KeyBlock(q, k, v, bias), Running(sums, largest, total), np.float32(1), softcap, version)
    return hvx.counts
