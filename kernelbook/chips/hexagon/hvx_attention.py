"""Hexagon's FLASH_ATTN_EXT on the vector unit (HVX), for decode and for the head sizes that HMX cannot take.

Each thread takes rows, a token with a head, one at a time. For every row it streams all of K and V through a ring of
two blocks, and keeps an online softmax. Heads that share a KV head do not share its loads. Of the changes in the pull
request of notebook 02, only `workers_poll` alters its time.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from kernelbook.chips.hexagon import layouts
from kernelbook.chips.hexagon.hardware import SIDE, VECTOR
from kernelbook.chips.hexagon.hmx_arithmetic import FLOOR, LOG2_E, mask_in_f16, reciprocal
from kernelbook.chips.hexagon.npu import HexagonKernel, Npu, shared_out
from kernelbook.design.block import Block
from kernelbook.design.kernel import choice
from kernelbook.ops.flash_attn import slopes
from kernelbook.shapes import F16, F32, FlashAttn, ceil_div, pieces
from kernelbook.sim.buffers import Buffer, Memory
from kernelbook.sim.operands import Operand

REGISTERS = "registers"
RUNNING = Buffer("maximum and total", (2,), memory=REGISTERS, offset=0)


class KeyBlock(NamedTuple):
    """A block of keys and the row that attends to it. Each array has an item for each thread."""

    q: Any
    k: Any
    v: Any
    bias: Any  # the mask, times the head's slope


class Running(NamedTuple):
    """The state of each thread's online softmax."""

    sums: Any  # of the weighted values
    largest: Any  # score
    total: Any  # of the weights


class RowAttention(HexagonKernel):
    """The loops, which the backend of January 2026 had too. A subclass says what happens to a block of keys."""

    KEYS: ClassVar[int]  # in a block

    op: FlashAttn

    def body(self, block: Block, q: Operand, k: Operand, v: Operand, mask: Operand, sinks: Operand, y: Operand) -> None:
        op = self.op
        npu = RowSteps(block, self)
        rows = op.sequences * op.tokens * op.heads
        active = shared_out(rows, self.threads)
        npu.fork(active[0])
        for turn in npu.in_turn(active):
            row = block.index * len(active) + turn
            exists = row < rows
            position, head = divmod(row, op.heads)
            sequence, token = divmod(position, op.tokens)
            own = [k[sequence, head // op.group], v[sequence, head // op.group], mask[sequence, head, token]]
            npu.fetch_q(q[sequence, head, token].where(exists), active[turn])
            arrivals = npu.start_fetching([one.where(exists) for one in own], active[turn])
            npu.wait_for("fetch Q")
            npu.clear()
            for j in arrivals:
                npu.attend(j, head)
            npu.store(sinks[head], active[turn], into=y[sequence, token, head].where(exists))

    def vector_ops(self, keys: int) -> float:
        """For one row and one block of keys."""
        raise NotImplementedError

    def attend(self, keys: KeyBlock, running: Running, scale: float, softcap: float) -> Running:
        """The arithmetic of one block of keys."""
        raise NotImplementedError

    def blocks(self) -> int:
        return self.threads

    def memories(self) -> list[Memory]:
        return [*super().memories(), Memory(REGISTERS, VECTOR)]

    def layout(self) -> layouts.Layout:
        return layouts.hvx_attention(self.op, self.threads, self.KEYS)


class HvxAttention(RowAttention):
    name = "hvx"
    KEYS = 64

    workers_poll: bool = choice()
    # These can make the kernel wrong, which the checker must find.
    place: str | None = None
    wait_dma: bool = True

    def solve(self) -> str | None:
        self.follow_the_variant()
        return self.excess(super().layout())

    def why(self) -> str:
        return "each thread's blocks of K and V fit"

    def layout(self) -> layouts.Layout:
        return layouts.placed(super().layout(), self.place)

    def vector_ops(self, keys: int) -> float:
        """Two keys share one sum across the lanes."""
        vectors = ceil_div(self.op.dk * F16, VECTOR) + ceil_div(self.op.dv * F16, VECTOR)
        return keys * (vectors * self.device.size("key_vector_ops") + self.device.size("key_pair_ops") / 2)

    def attend(self, keys: KeyBlock, running: Running, scale: float, softcap: float) -> Running:
        return attend(keys, running, scale, softcap)


class RowSteps(Npu):
    """The steps that all threads take together, with what each costs. So many of them are `active`."""

    kernel: RowAttention

    def __init__(self, block: Block, kernel: RowAttention) -> None:
        super().__init__(block, kernel)
        self.op = op = kernel.op
        self.lengths = pieces(op.kv, kernel.KEYS)
        self.q = block.buffers["Q rows"].shares(self.threads, 0, (op.dk,), "f32")
        self.sums = block.buffers["sums"].shares(self.threads, 0, (op.dv,), "f32")
        self.running = RUNNING.whole()
        self.slots = layouts.key_slots(block.buffers, op, self.threads, kernel.KEYS)

    def fetch_q(self, q: Operand, active: int) -> None:
        self.queue_dma("fetch Q", size=active * self.op.dk * F32, rows=1, reads=[q], writes=[self.q])

    def start_fetching(self, sources: list[Operand], active: int) -> Iterator[int]:
        """Blocks of K, of V, and of the mask if there is one. Their numbers come as they arrive."""
        op = self.op

        def fetch(j: int) -> None:
            first, count, slot = j * self.kernel.KEYS, self.lengths[j], self.slots[j % 2]
            windows = [source[first : first + count] for source in sources[: len(slot)]]
            size = active * count * (op.dk + op.dv + op.mask) * F16
            rows = 2 * count + op.mask
            self.queue_dma("fetch keys", size=size, rows=rows, does=_as_delivered, reads=windows, writes=slot)

        return self.stream("fetch keys", self.lengths, 2, fetch)

    def clear(self) -> None:
        self.work("clear", does=lambda: (0, [FLOOR, 0]), writes=[self.sums, self.running])

    def attend(self, j: int, head: Any) -> None:
        self.work(
            "attend",
            {"attention_op": self.kernel.vector_ops(self.lengths[j])},
            does=partial(self._attend, self.lengths[j], head),
            reads=[self.q, self.sums, self.running, *self.slots[j % 2]],
            writes=[self.sums, self.running],
        )

    def _attend(self, keys: int, head: Any, q: Any, sums: Any, running: Any, *raw: np.ndarray) -> tuple[Any, Any]:
        op, options = self.op, self.block.softmax
        k, v, *masks = (one.view(np.float16).reshape(len(q), self.kernel.KEYS, -1)[:, :keys] for one in raw)
        mask = masks[0][..., 0] if masks else np.zeros((len(q), keys), np.float16)
        with np.errstate(invalid="ignore"):  # a wrong plan's mask may hold anything
            bias = slopes(op.heads, options.max_bias)[head, None] * mask
        block = KeyBlock(q, k[..., : op.dk], v[..., : op.dv], bias)
        before = Running(sums, *running.T)
        sums, largest, total = self.kernel.attend(block, before, options.scale, options.logit_softcap)
        return sums, np.stack([largest, total], axis=1)

    def store(self, sinks: Operand, active: int, into: Operand) -> None:
        work = {"store_vector": ceil_div(self.op.dv, SIDE)}
        reads = [self.sums, self.running, sinks]
        self.work("store", work, dram=active * self.op.dv * F32, does=_divided, reads=reads, writes=[into])


def _as_delivered(k: np.ndarray, v: np.ndarray, *masks: np.ndarray) -> tuple[np.ndarray, ...]:
    padded = [np.pad(rows, ((0, 0), (0, 0), (0, -rows.shape[2] % (VECTOR // F16)))) for rows in (k, v)]
    return *padded, *(mask_in_f16(mask, mask.shape[1]) for mask in masks)


def _divided(sums: np.ndarray, running: np.ndarray, sinks: np.ndarray) -> Any:
    largest, total = running.T
    return sums * reciprocal(largest * LOG2_E, total, sinks)[:, None]


def _narrowed(values: jax.Array) -> jax.Array:
    return values.astype(jnp.float16).astype(jnp.float32)


@partial(jax.jit, static_argnames="softcap")
def attend(keys: KeyBlock, running: Running, scale: float, softcap: float) -> Running:
    """One block of keys for each thread's row. Products are of f16 values, and sums are in f32."""
    q, k, v, bias = keys
    sums, largest, total = running
    s = jnp.einsum("td,tkd->tk", _narrowed(q), _narrowed(k), precision="highest") * scale
    if softcap:
        s = softcap * jnp.tanh(s / softcap)
    s = jnp.where(bias == -jnp.inf, -jnp.inf, s + bias)
    now = jnp.maximum(largest, s.max(axis=1))
    p = jnp.exp(s - now[:, None])
    rescale = jnp.exp(largest - now)
    sums = sums * rescale[:, None] + jnp.einsum("tk,tkd->td", _narrowed(p), _narrowed(v), precision="highest")
    return Running(sums, now, total * rescale + p.sum(axis=1))
