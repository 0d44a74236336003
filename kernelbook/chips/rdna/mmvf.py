"""ggml's vector kernel, which takes the few tokens that the pull request leaves alone. This is a plain model of it."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from kernelbook.chips.rdna.gpu import BUTTERFLY, RdnaKernel, reduce_lanes
from kernelbook.chips.rdna.hardware import LANES, WAVES
from kernelbook.design.block import Block
from kernelbook.design.engine import Engine
from kernelbook.shapes import F32, pieces
from kernelbook.sim.buffers import REGISTERS, Buffer
from kernelbook.sim.operands import Operand

MOST_TOKENS = 8
TURN = 2 * WAVES * LANES  # values of k in a turn of the loop: two for each thread
Sums = Float[Array, "count 8 32"]


class Mmvf(RdnaKernel):
    """A block takes one row of the weight, and multiplies it by every token."""

    def declines(self) -> str | None:
        return self.why() if self.op.k % 2 or self.op.tokens > MOST_TOKENS else None

    def why(self) -> str:
        return f"it takes up to {MOST_TOKENS} tokens, if k is even"

    def blocks(self) -> int:
        return self.op.rows

    def layout(self) -> list[Buffer]:
        return [Buffer("sums", (self.op.rows * self.op.tokens // self.blocks(), WAVES, LANES), memory=REGISTERS)]

    def body(self, block: Block, w: Operand, x: Operand, y: Operand) -> None:
        self.row_dots(block, w[block.index], x, y[:, block.index])

    def row_dots(self, block: Block, row: Operand, columns: Operand, results: Operand) -> None:
        waves, sums = Engine(block, "waves"), block.buffer("sums")
        waves.fill(sums, 0)
        for turn in block.steady(pieces(self.op.k, TURN), looks_back=1):
            k = slice(turn * TURN, (turn + 1) * TURN)
            waves.compute(multiply, sums, row[k].masked(), columns[:, k].masked(), into=sums, lanes="k", vector=2 * F32)
        block.barrier()  # the waves' sums meet in LDS
        waves.compute(sum_threads, sums, into=results, kind="reduce")


class MmvfSwapped(Mmvf):
    """With a weight of one row, the operands change places: a block takes one token."""

    def declines(self) -> str | None:
        return self.why() if self.op.k % 2 or self.op.rows > 1 else None

    def why(self) -> str:
        return "it takes a weight of one row, as if that were the token"

    def blocks(self) -> int:
        return self.op.tokens

    def body(self, block: Block, w: Operand, x: Operand, y: Operand) -> None:
        self.row_dots(block, x[block.index], w, y[block.index])


@jax.jit
def multiply(sums: Sums, row: Float[Array, " 512"], columns: Float[Array, "count 512"]) -> Sums:
    """Each of a block's 256 threads sums its own pairs."""
    products = (row[None] * columns).reshape(*sums.shape, 2)
    return sums + products[..., 0] + products[..., 1]


@jax.jit
def sum_threads(sums: Sums) -> Float[Array, " count"]:
    """Each wave sums its lanes, and one sums the waves."""
    waves = reduce_lanes(sums, BUTTERFLY)[..., 0]
    return reduce_lanes(jnp.pad(waves, ((0, 0), (0, LANES - WAVES))), BUTTERFLY)[..., 0]
