"""FLASH_ATTN_EXT, step by step."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from kernelbook.cost.steps import Step
from kernelbook.designs.base import Range
from kernelbook.designs.hexagon.hardware import SCALE_BYTES, SIDE, TILE_BYTES, VECTOR
from kernelbook.designs.hexagon.hmx_attention import At, HmxAttention
from kernelbook.designs.hexagon.hvx_attention import HvxAttention
from kernelbook.designs.hexagon.kernels import formats
from kernelbook.designs.hexagon.kernels.formats import Tiles, finish, from_tiles, product, to_tiles
from kernelbook.designs.hexagon.kernels.vtcm import Vtcm
from kernelbook.designs.operands import Attention
from kernelbook.ops.flash_attn import slopes
from kernelbook.shapes import F16, FlashAttn, round_up

LOG2_E = float(np.log2(np.e))
HIDDEN = -16  # on HMX, a mask value at or below this counts as minus infinity
FLOOR = -10000.0  # where the running maximum starts


class _Dram:
    """The operands with all four axes, and the result."""

    def __init__(self, op: FlashAttn, a: Attention) -> None:
        self.q = np.array(a.q, np.float32, ndmin=4)
        self.k, self.v = (np.asarray(w.data).reshape(op.sequences, op.kv_heads, op.kv, -1) for w in (a.k, a.v))
        mask = np.broadcast_to(np.float16(0), (op.tokens, op.kv)) if a.mask is None else np.asarray(a.mask)
        self.masks = mask.reshape((1,) * (4 - mask.ndim) + mask.shape)
        self.sinks = np.full(op.heads, -np.inf, np.float32) if a.sinks is None else np.asarray(a.sinks, np.float32)
        self.slopes, self.scale, self.softcap = slopes(op.heads, a.max_bias), float(a.scale), a.logit_softcap
        self.y, self.batched = np.full((op.sequences, op.tokens, op.heads, op.dv), np.nan, np.float32), a.q.ndim == 4

    def mask(self, sequence: Any, head: Any, token: Any, first: int, keys: int, width: int) -> np.ndarray:
        """Rows of f16, hidden from `keys` up to `width`."""
        rows = self.masks[sequence % len(self.masks), head % self.masks.shape[1], token, first : first + keys]
        with np.errstate(over="ignore"):
            return np.pad(rows.astype(np.float16), ((0, 0), (0, width - keys)), constant_values=-np.inf)

    def result(self) -> jax.Array:
        return jax.device_put(self.y if self.batched else self.y[0])


@partial(jax.jit, static_argnums=(1, 2))
def _tile(raw: jax.Array, width: int, transpose: bool = False) -> Tiles:
    return to_tiles(raw.reshape(-1, width).T if transpose else raw.reshape(-1, width))


@partial(jax.jit, static_argnums=3)
def _scores(q: Tiles, k: Tiles, scales: jax.Array, dk: int) -> Tiles:
    return finish(product(from_tiles(q, dk), from_tiles(k, len(k) // dk)), scales)


@partial(jax.jit, static_argnums=5)
def softmax(
    scores: Tiles, mask: jax.Array, slope: jax.Array, largest: jax.Array, total: jax.Array, softcap: float
) -> tuple[Tiles, jax.Array, jax.Array, jax.Array]:
    """One block, in base 2: its probabilities, the factor for what came before, and the new maximum and sum."""
    s = from_tiles(scores, len(scores) // len(largest))
    s = softcap * jnp.tanh(s / softcap) if softcap else s
    s = jnp.where(mask <= HIDDEN, -jnp.inf, (s + slope[:, None].astype(jnp.float32) * mask) * LOG2_E)
    now = jnp.maximum(largest, s.max(axis=1))
    p, fade = jnp.exp2(s - now[:, None]).astype(jnp.float16), jnp.exp2(largest - now).astype(jnp.float16)
    return to_tiles(p), fade, now, total * fade + p.astype(jnp.float32).sum(axis=1)


def _faded(diagonal: Tiles, o: Tiles, dv: int) -> jax.Array:
    """Each band of 32 rows meets only its own tile of the diagonal."""
    bands = from_tiles(diagonal, SIDE).reshape(-1, SIDE, SIDE), from_tiles(o, dv).reshape(-1, SIDE, dv)
    return product(*bands).reshape(-1, dv)


@partial(jax.jit, static_argnums=5)
def update(diagonal: Tiles, o: Tiles, p: Tiles, v: Tiles, scales: jax.Array, dv: int) -> Tiles:
    return finish(_faded(diagonal, o, dv) + product(from_tiles(p, len(v) // dv), from_tiles(v, dv)), scales)


@partial(jax.jit, static_argnums=3)
def _divide(diagonal: Tiles, o: Tiles, scales: jax.Array, dv: int) -> Tiles:
    return finish(_faded(diagonal, o, dv), scales)


@jax.jit
def _as_diagonal(factors: jax.Array) -> Tiles:
    return to_tiles(jnp.where(jnp.eye(SIDE, dtype=bool), factors.reshape(-1, SIDE, 1), 0).reshape(-1, SIDE))


@jax.jit
def _reciprocal(largest: jax.Array, total: jax.Array, sinks: jax.Array) -> jax.Array:
    """One over each row's sum, its sink included, in base 2. A row that saw nothing gets zero."""
    return jnp.where(total == 0, 0, 1 / (total + jnp.exp2(sinks * LOG2_E - largest)))


_widen = jax.jit(from_tiles, static_argnums=1)


class _Hmx:
    """A method for each kind of step."""

    def __init__(self, plan: HmxAttention, dram: _Dram) -> None:
        self.plan, self.op, self.dram, self.vtcm = plan, plan.op, dram, Vtcm(plan.capacities[0][1])

    def rows(self, at: At, padded: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """The head and the token of each row. Padding repeats the last."""
        count = at.tokens * self.op.group
        token, head = np.divmod(
            np.minimum(np.arange(round_up(count, SIDE) if padded else count), count - 1), self.op.group
        )
        return at.kv_head * self.op.group + head, at.first_token + token

    def f16(self, part: Range) -> np.ndarray:
        return self.vtcm.read(part, np.float16)

    def diagonal(self, part: Range, at: At) -> np.ndarray:
        """A view of the only tiles that are used."""
        tiles = self.vtcm.view(part, np.float16).reshape(-1, TILE_BYTES // F16)
        return tiles if self.plan.options.compact_diagonal else tiles[:: len(self.rows(at, True)[0]) // SIDE + 1]

    def put_diagonal(self, part: Range, at: At, factors: Any) -> None:
        self.diagonal(part, at)[...] = np.asarray(_as_diagonal(factors)).reshape(-1, TILE_BYTES // F16)

    def statistics(self, part: Range, at: At) -> np.ndarray:
        return self.vtcm.view(part, np.float32).reshape(4, -1)[:2, : len(self.rows(at, True)[0])]

    def set_scales(self, step: Step, _: At) -> None:
        self.vtcm.write(step.writes[0], [formats.scale_block(1), formats.scale_block(self.dram.scale)])

    def fetch_q(self, step: Step, at: At) -> None:
        self.vtcm.write(step.writes[0], self.dram.q[at.sequence, *self.rows(at)])

    def fetch_k(self, step: Step, at: At) -> None:
        self.vtcm.write(step.writes[0], self.dram.k[at.sequence, at.kv_head, at.first_key :][: at.keys])

    def fetch_v(self, step: Step, at: At) -> None:
        self.vtcm.write(step.writes[0], self.dram.v[at.sequence, at.kv_head, at.first_key :][: at.keys])

    def fetch_mask(self, step: Step, at: At) -> None:
        tokens, width = at.first_token + np.arange(at.tokens), round_up(at.keys, VECTOR // F16)
        self.vtcm.write(step.writes[0], self.dram.mask(at.sequence, 0, tokens, at.first_key, at.keys, width))

    def tile_q(self, step: Step, at: At) -> None:
        q = self.vtcm.read(step.reads[0], np.float32) if step.reads else self.dram.q[at.sequence, *self.rows(at)]
        self.vtcm.write(step.writes[0], _tile(q, self.op.dk))

    def tile_k(self, step: Step, _: At) -> None:
        self.vtcm.write(step.writes[0], _tile(self.f16(step.reads[0]), self.op.dk, True))

    def tile_v(self, step: Step, _: At) -> None:
        self.vtcm.write(step.writes[0], _tile(self.f16(step.reads[0]), self.op.dv))

    def clear(self, step: Step, at: At) -> None:
        self.vtcm.view(step.writes[0])[...] = 0
        self.statistics(step.writes[1], at)[...] = [[FLOOR], [0]]
        self.vtcm.write(step.writes[2], self.dram.slopes[self.rows(at, True)[0]].astype(np.float16))

    def scores(self, step: Step, _: At) -> None:
        q, k, scales = map(self.f16, step.reads)
        self.vtcm.write(step.writes[0], _scores(q, k, scales[SCALE_BYTES // F16 :], self.op.dk))

    def softmax(self, step: Step, at: At) -> None:
        (heads, tokens), width = self.rows(at, True), round_up(at.keys, SIDE)
        if self.op.mask and self.dram.masks.shape[1] == 1:
            mask = self.f16(step.reads[3]).reshape(at.tokens, -1)[tokens - at.first_token, :width]
        else:  # a slot has no room for a mask for each head
            mask = self.dram.mask(at.sequence, heads, tokens, at.first_key, at.keys, width)
        scores, slope = self.f16(step.reads[0]), self.f16(step.reads[2])[: len(heads)]
        p, fade, *now = softmax(scores, mask, slope, *self.statistics(step.reads[1], at).copy(), self.dram.softcap)
        scratch = self.vtcm.view(step.writes[0], np.float16)
        scratch[...] = np.resize(scores, len(scratch))  # rows pass through here
        self.vtcm.write(step.writes[1], p)
        self.put_diagonal(step.writes[2], at, fade)
        self.statistics(step.writes[3], at)[...] = now

    def update(self, step: Step, at: At) -> None:
        (o, p, v, scales), diagonal = map(self.f16, step.reads[1:]), self.diagonal(step.reads[0], at).flatten()
        self.vtcm.write(step.writes[0], update(diagonal, o, p, v, scales[: SCALE_BYTES // F16], self.op.dv))

    def invert_sums(self, step: Step, at: At) -> None:
        sinks = self.dram.sinks[self.rows(at, True)[0]]
        self.put_diagonal(step.writes[0], at, _reciprocal(*self.statistics(step.reads[0], at).copy(), sinks))

    def divide(self, step: Step, at: At) -> None:
        (o, scales), diagonal = map(self.f16, step.reads[1:]), self.diagonal(step.reads[0], at).flatten()
        self.vtcm.write(step.writes[0], _divide(diagonal, o, scales[: SCALE_BYTES // F16], self.op.dv))

    def store(self, step: Step, at: At) -> None:
        heads, tokens = self.rows(at)
        self.dram.y[at.sequence, tokens, heads] = np.asarray(_widen(self.f16(step.reads[0]), self.op.dv))[: len(heads)]


def on_hmx(plan: HmxAttention, steps: Iterable[Step], *arrays: Any) -> jax.Array:
    dram = _Dram(plan.op, Attention(*arrays))
    hmx = _Hmx(plan, dram)
    for step in steps:
        if step.writes or step.reads:  # waking a thread and taking a lock have no arithmetic
            getattr(hmx, step.kind.lower().replace(" ", "_"))(step, At(*step.at or (0, 0, 0, 0)))
    return dram.result()


@partial(jax.jit, static_argnums=8)
def attend(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    bias: jax.Array,
    sums: jax.Array,
    largest: jax.Array,
    total: jax.Array,
    scale: float,
    softcap: float,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """One block of keys for each thread's row. Products are of f16 values, and sums are in f32."""
    narrow, exact = (lambda a: a.astype(jnp.float16).astype(jnp.float32)), jax.lax.Precision.HIGHEST
    s = jnp.einsum("td,tkd->tk", narrow(q), narrow(k), precision=exact) * scale
    s = jnp.where(bias == -jnp.inf, -jnp.inf, (softcap * jnp.tanh(s / softcap) if softcap else s) + bias)
    now = jnp.maximum(largest, s.max(axis=1))
    p, fade = jnp.exp(s - now[:, None]), jnp.exp(largest - now)
    sums = sums * fade[:, None] + jnp.einsum("tk,tkd->td", narrow(p), narrow(v), precision=exact)
    return sums, now, total * fade + p.sum(axis=1)


def on_hvx(plan: HvxAttention, steps: Iterable[Step], *arrays: Any, block: Callable[..., Any] = attend) -> jax.Array:
    op, threads = plan.op, plan.threads
    dram, vtcm = _Dram(op, Attention(*arrays)), Vtcm(plan.capacities[0][1])
    largest = total = np.full(threads, np.nan, np.float32)  # in registers

    def by_buffer(parts: tuple[Range, ...]) -> list[tuple[Range, ...]]:
        return [parts[first : first + threads] for first in range(0, len(parts), threads)]

    for step in steps:
        row, first, keys = (*step.at, 0, 0, 0)[:3]
        # A thread with no row left repeats the last one.
        own = np.minimum(np.arange(threads) * plan.share + row, plan.rows - 1)
        sequence, token, head = np.unravel_index(own, (op.sequences, op.tokens, op.heads))
        match step.kind:
            case "fetch Q":
                vtcm.write_each(step.writes, dram.q[sequence, head, token])
            case "clear":
                vtcm.write_each(step.writes, np.zeros((threads, op.dv), np.float32))
                largest, total = np.full(threads, FLOOR, np.float32), np.zeros(threads, np.float32)
            case "fetch keys":
                parts = by_buffer(step.writes)
                for slots, cache in zip(parts, (dram.k, dram.v), strict=False):
                    rows = cache[sequence, head // op.group, first : first + keys]
                    vtcm.write_each(slots, np.pad(rows, ((0, 0), (0, 0), (0, -rows.shape[2] % (VECTOR // F16)))))
                if op.mask:
                    vtcm.write_each(parts[2], dram.mask(sequence, head, token, first, keys, keys))
            case "attend":
                parts = by_buffer(step.reads)
                q, sums = (
                    vtcm.read_each(p, np.float32)[:, :size] for p, size in zip(parts, (op.dk, op.dv), strict=False)
                )
                k, v = (
                    vtcm.read_each(slots, np.float16).reshape(threads, plan.KEYS, -1)[:, :keys, :size]
                    for slots, size in zip(parts[2:], (op.dk, op.dv), strict=False)
                )
                mask = (
                    vtcm.read_each(parts[4], np.float16)[:, :keys] if op.mask else np.zeros((threads, keys), np.float16)
                )
                with np.errstate(invalid="ignore"):  # a wrong plan's mask may hold anything
                    bias = dram.slopes[head, None] * mask
                sums, largest, total = block(q, k, v, bias, sums, largest, total, dram.scale, dram.softcap)
                vtcm.write_each(step.writes, sums)
            case "store":
                factors = _reciprocal(largest * LOG2_E, total, dram.sinks[head])
                dram.y[sequence, token, head] = vtcm.read_each(step.reads, np.float32)[:, : op.dv] * factors[:, None]
    return dram.result()
