"""The ET-SoC-1's f32 GEMV, before the pull request that rewrote it (notebook 01).

Only one hart of each minion works. It takes 16 neighbouring outputs, a whole cache line of the result, so a weight
of 4,096 rows fills only 8 of the 32 shires. Its row dot adds up the lanes after every 16 values, and prefetches
nothing. It was meant for decode. But the dispatch tested k in place of the tokens (`EtKernel.takes_gemv`), so only
shapes that are not multiples of 16 reached it.
"""

from functools import reduce
from operator import add

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from kernelbook.chips.et.gemv import Gemv, Round, add_tail
from kernelbook.chips.et.hardware import LANES, LINE, REGISTERS
from kernelbook.design.block import Block
from kernelbook.design.engine import Engine
from kernelbook.shapes import F32, ceil_div
from kernelbook.sim.buffers import Buffer, Part
from kernelbook.sim.operands import Operand


class Chunked(Gemv):
    HARTS = 1
    CHUNK = LINE

    def layout(self) -> list[Buffer]:
        return [Buffer("sums", (), memory=REGISTERS)]

    def body(self, block: Block, w: Operand, x: Operand, y: Operand) -> None:
        self.charge_activations_and_peak(block)
        hart = Hart(block, "hart")
        total = block.buffer("sums")
        rounds = self.rounds()
        for round in block.steady(rounds):
            for within_chunk in range(min(rounds[round].outputs, self.CHUNK)):
                token, row, exists = self.output(block, round, within_chunk)
                hart.dot_row(w[row].where(exists), x[token].where(exists), into=total, round=rounds[round])
                hart.store(total, into=y[token, row].where(exists))


class Hart(Engine):
    def dot_row(self, w: Operand, x: Operand, into: Part, round: Round) -> None:
        """The core is in order, so it waits out every line: one of the weight, and one of the activation."""
        k = w.tensor.shape[-1]
        lines = ceil_div(k, LINE)
        work = {"chunked_block": lines, "l2_latency": lines, round.latency: lines}
        traffic = round.traffic(k * F32 / min(round.outputs, LINE))  # the round's rows are spread over its chunk
        self.step("dot row", work, traffic=traffic, does=row_dot, reads=[w, x], writes=[into])

    def store(self, total: Part, into: Operand) -> None:
        self.step("store", {"global_store": 1}, reads=[total], writes=[into.uncached()])


@jax.jit
def row_dot(w: Float[Array, "harts k"], x: Float[Array, "harts k"]) -> Float[Array, " harts"]:
    """For every 16 values, the eight lanes are added from left to right, into a scalar total."""
    whole = w.shape[1] // LINE * LINE
    products = (w * x)[:, :whole].reshape(len(w), -1, 2, LANES)
    lanes = products[:, :, 0] + products[:, :, 1]
    lines = reduce(add, (lanes[:, :, lane] for lane in range(LANES)))
    total, _ = jax.lax.scan(lambda total, line: (total + line, None), jnp.zeros(len(w), w.dtype), lines.T)
    return add_tail(total, w[:, whole:], x[:, whole:])
