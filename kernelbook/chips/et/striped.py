"""The ET-SoC-1's f32 GEMV after the pull request (notebook 01), for up to 2 tokens.

Every hart works, and takes one output in a round. Neighbouring harts then share a line of the incoherent cache, so
the atomic stores, which the old kernel had too, are now needed. An activation of up to 512 KiB is staged in each
shire's scratchpad. The row dot prefetches the weight, and keeps four vectors of sums in registers until the row ends.
"""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float

from kernelbook.chips.et.gemv import SCRATCHPAD, Gemv, Output, Round, add_tail
from kernelbook.chips.et.hardware import HARTS_PER_MINION, LANES, LINE, REGISTERS, TILE_BYTES
from kernelbook.design.block import Block
from kernelbook.design.engine import Engine
from kernelbook.design.kernel import choice
from kernelbook.shapes import F32, ceil_div
from kernelbook.sim.buffers import Buffer, Part
from kernelbook.sim.operands import Operand
from kernelbook.sim.steps import Work

PASS = 4 * LANES  # weights in one pass over the four accumulators
SPAN = 8 * PASS  # weights from one prefetch to the next
PREFETCH_AHEAD = 2  # spans
MOST_STAGED = 512 << 10
_PASS_INSTRUCTIONS = 12  # 8 loads and 4 multiply-adds
_TREE_INSTRUCTIONS = 10  # 3 sums of vectors and 7 of lanes


class Striped(Gemv):
    HARTS = HARTS_PER_MINION
    CHUNK = 1

    stage: bool = choice()
    prefetch: bool = True
    # Without either of these the kernel is wrong, which the checker must find.
    wait_staged: bool | None = True
    atomic_store: bool = True

    def solve(self) -> None:
        if self.stage is None:
            self.stage = self.op.activation_bytes <= MOST_STAGED
        if not self.stage:
            self.wait_staged = None

    def layout(self) -> list[Buffer]:
        buffers = [Buffer("sums", (4, LANES), memory=REGISTERS)]
        if self.stage:
            buffers.append(Buffer("activation", (self.op.tokens, self.op.k), memory=SCRATCHPAD))
        return buffers

    def body(self, block: Block, w: Operand, x: Operand, y: Operand) -> None:
        self.charge_activations_and_peak(block)
        hart = Hart(block, "hart", x)
        if self.stage:
            staged = hart.stage_activation()
            if self.wait_staged:
                hart.barrier(staged)
        rounds = self.rounds()
        for round in block.steady(rounds):
            output = self.output(block, round)
            hart.start(w, output, rounds[round])
            prefetched = {}
            for span, start in enumerate(range(0, self.op.k, SPAN)):
                if self.prefetch and start + (PREFETCH_AHEAD + 1) * SPAN <= self.op.k:
                    prefetched[span + PREFETCH_AHEAD] = hart.prefetch()
                hart.dot(slice(start, min(start + SPAN, self.op.k)), prefetched.get(span))
            hart.sum_lanes()
            result = y[output.token, output.row].where(output.exists)
            hart.store(into=result.uncached() if self.atomic_store else result)


class Hart(Engine):
    def __init__(self, block: Block, name: str, x: Operand) -> None:
        super().__init__(block, name)
        self.prefetcher = Engine(block, "prefetcher")
        self.sums = block.buffer("sums")
        self.total = self.sums[0, 0]
        self.x = x
        self.staged: Part | None = None

    def stage_activation(self) -> int | None:
        """One hart of each shire copies the activation into the scratchpad, a tile's worth at a time."""
        self.staged = self.block.buffer("activation")
        copier = Engine(self.block, "staging hart")
        count = self.staged.size // F32
        values = self.x.reshape(count)
        for first in range(0, count, TILE_BYTES // F32):
            length = min(TILE_BYTES // F32, count - first)
            place = self.staged.buffer.part(first * F32, (length,), "f32")
            copier.step("stage", {"tile_load_l3": 1}, reads=[values[first : first + length]], writes=[place])
        return copier.last

    def barrier(self, after: int | None) -> None:
        self.wait(after)
        self.step("barrier", {"barrier": 1})

    def start(self, w: Operand, output: Output, round: Round) -> None:
        self.row = w[output.row].where(output.exists)
        self.output = output
        self.round = round
        self.step("clear", does=lambda: 0, writes=[self.sums])

    def prefetch(self) -> int:
        self.prefetcher.wait(self.last)
        return self.prefetcher.step("prefetch", {self.round.latency: 1}, traffic=self.round.traffic(SPAN * F32))

    def dot(self, k: slice, prefetch: int | None) -> None:
        """The core is in order, so it waits out every line: one of the weight, and one of the activation."""
        width = k.stop - k.start
        lines = ceil_div(width, LINE)
        work = Counter(instruction=ceil_div(width, PASS) * _PASS_INSTRUCTIONS)
        work[self.round.latency if prefetch is None else "l2_latency"] += lines
        work["l2_latency" if self.staged else "l3_latency"] += lines
        traffic = self.round.traffic(width * F32) if prefetch is None else {}
        self.wait(prefetch)
        self._step_on_row_and_token("dot", work, traffic, accumulate, k, into=self.sums)

    def sum_lanes(self) -> None:
        """It reads the last span again, for the values that did not fill a pass."""
        k = self.x.tensor.shape[-1]
        last_span = slice((k - 1) // SPAN * SPAN, k)
        self._step_on_row_and_token(
            "sum lanes", {"instruction": _TREE_INSTRUCTIONS}, {}, sum_lanes, last_span, into=self.total
        )

    def _step_on_row_and_token(
        self, kind: str, work: Work, traffic: Work, function: Callable[..., Any], k: slice, into: Part
    ) -> None:
        """A step on the sums, and on values `k` of each hart's row and token."""
        x: Operand | Part
        if self.staged:
            x = self.staged
            function = partial(_with_staged, function, self.output.token, k)
        else:
            x = self.x[self.output.token, k].where(self.output.exists)
        self.step(kind, work, traffic=traffic, does=function, reads=[self.sums, self.row[k], x], writes=[into])

    def store(self, into: Operand) -> None:
        work = {"l2_latency" if into.store == "cached" else "global_store": 1}
        self.step("store", work, reads=[self.total], writes=[into])


def _with_staged(function: Callable[..., Any], token: np.ndarray, k: slice, sums: Any, w: Any, staged: Any) -> Any:
    """Each hart picks its own token out of the staged activation."""
    return function(sums, w, staged[:, k].take(token, axis=0, mode="clip"))


@jax.jit
def accumulate(
    sums: Float[Array, "harts 4 8"], w: Float[Array, "harts span"], x: Float[Array, "harts span"]
) -> Float[Array, "harts 4 8"]:
    """Element k goes to accumulator k // 8 % 4, lane k % 8. Nothing leaves the registers."""
    for first in range(0, w.shape[1] - PASS + 1, PASS):
        products = w[:, first : first + PASS] * x[:, first : first + PASS]
        sums = sums + products.reshape(sums.shape)
    return sums


@jax.jit
def sum_lanes(
    sums: Float[Array, "harts 4 8"], w: Float[Array, "harts span"], x: Float[Array, "harts span"]
) -> Float[Array, " harts"]:
    """Once for each row: the four accumulators in pairs, then the eight lanes in pairs, and then the tail of k."""
    lanes = (sums[:, 0] + sums[:, 1]) + (sums[:, 2] + sums[:, 3])
    while lanes.shape[1] > 1:
        lanes = lanes[:, 0::2] + lanes[:, 1::2]
    whole = w.shape[1] // PASS * PASS
    return add_tail(lanes[:, 0], w[:, whole:], x[:, whole:])
