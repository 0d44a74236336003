"""FLASH_ATTN_EXT on HVX: each thread takes rows (a token and a head), and streams K and V for every one."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

from kernelbook.cost.steps import Pipeline, Step
from kernelbook.designs.base import Range
from kernelbook.designs.hexagon.hardware import SIDE, VECTOR
from kernelbook.designs.hexagon.layouts import KEY_BLOCK
from kernelbook.designs.hexagon.program import Caller, HexagonPlan
from kernelbook.shapes import F16, F32, FlashAttn, ceil_div, pieces, round_up

# Vector operations for one key, counted in the kernel: for each vector of K and of V, and half a paired reduction.
_PER_VECTOR, _PER_KEY = 6, 8.5


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class HvxAttention(HexagonPlan):
    SWITCHES: ClassVar[tuple[str, ...]] = ("workers_poll", "place", "wait_dma")

    KEYS: ClassVar[int] = KEY_BLOCK

    op: FlashAttn

    @property
    def rows(self) -> int:
        return self.op.sequences * self.op.tokens * self.op.heads

    @property
    def share(self) -> int:
        """Thread t takes this many rows, from t times as many on."""
        return ceil_div(self.rows, self.threads)

    def _slot(self, slot: int) -> list[Range]:
        """Every thread's block of K, then of V, and then of the mask."""
        sizes = {
            f"{name} blocks": self.KEYS * round_up(size * F16, VECTOR)
            for name, size in zip("KV", self._sizes, strict=True)
        }
        sizes |= {"masks": self.KEYS * F16} if self.op.mask else {}
        return [part for name, size in sizes.items() for part in self.per_thread(self.buffer(name), slot * size, size)]

    @property
    def _sizes(self) -> tuple[int, int]:
        return self.op.dk, self.op.dv

    def vector_ops(self, keys: int) -> float:
        """For one row and one block."""
        return keys * (_PER_VECTOR * sum(ceil_div(size * F16, VECTOR) for size in self._sizes) + _PER_KEY)

    def add_steps(self, pipeline: Pipeline) -> None:
        """A step is `at` (row of each thread's share, first key, keys)."""
        op, caller, lengths = self.op, Caller(self, pipeline), pieces(self.op.kv, self.KEYS)
        q, sums = (self.per_thread(self.buffer(name)) for name in ("Q rows", "sums"))
        slots, active = [self._slot(0), self._slot(1)], [ceil_div(self.rows - r, self.share) for r in range(self.share)]

        def fetch(row: int, j: int, slot: int) -> int:
            size, at = active[row] * lengths[j] * (op.dk + op.dv + op.mask) * F16, (row, j * self.KEYS, lengths[j])
            return caller.fetch("fetch keys", size, 2 * lengths[j] + op.mask, slots[slot], at)

        caller.fork(active[0])
        for row in caller.in_turn(active):
            fetched = caller.fetch("fetch Q", active[row] * op.dk * F32, 1, q, (row,))
            blocks = caller.stream(lengths, 2, partial(fetch, row))
            caller.wait(fetched)
            caller.compute("clear", writes=sums)
            for j, slot in blocks:
                work, at = {"attention_op": self.vector_ops(lengths[j])}, (row, j * self.KEYS, lengths[j])
                caller.compute("attend", work, reads=[*q, *sums, *slots[slot]], writes=sums, at=at)
            work = {"store_vector": ceil_div(op.dv, SIDE)}
            caller.compute("store", work, dram=active[row] * op.dv * F32, reads=sums, at=(row,))

    def execute(self, steps: Iterable[Step], *arrays: Any) -> Any:
        from kernelbook.designs.hexagon.kernels import attention  # needs JAX, which planning does not

        return attention.on_hvx(self, steps, *arrays)
