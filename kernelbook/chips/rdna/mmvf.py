"""ggml's vector kernel, which takes the few tokens that the pull request leaves alone. This is a plain model of it."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from kernelbook.chips.rdna.gpu import BUTTERFLY, RdnaKernel, first_touch, reduce_lanes
from kernelbook.chips.rdna.hardware import LANES, WAVES
from kernelbook.design.block import Block
from kernelbook.design.engine import Engine
from kernelbook.shapes import F32, ceil_div
from kernelbook.sim.operands import Operand
from kernelbook.text import Section

MOST_TOKENS = 8
TURN = 2 * WAVES * LANES  # values of k in a turn of the loop: two for each thread
_TREE_INSTRUCTIONS = 20  # two butterflies of five stages, with LDS between them


class Mmvf(RdnaKernel):
    """A block takes one row of the weight, and multiplies it by every token."""

    def declines(self) -> str | None:
        return self.why() if self.op.k % 2 or self.op.tokens > MOST_TOKENS else None

    def why(self) -> str:
        return f"it takes up to {MOST_TOKENS} tokens, if k is even"

    def remarks(self) -> list[Section]:
        return [("Model", "a plain one, which leaves out the kernel's registers")]

    def blocks(self) -> int:
        return self.op.rows

    def resident(self) -> int:
        device = self.device
        return device.size("processors") * device.size("simds") * device.size("waves_per_simd") // WAVES

    def body(self, block: Block, w: Operand, x: Operand, y: Operand) -> None:
        self.row_dots(block, w[block.index], x, y[:, block.index], self.missed(self.hot_weights))

    def row_dots(self, block: Block, row: Operand, columns: Operand, results: Operand, missed: float) -> None:
        """The model has no registers, so the last step does the sums of all the turns, in their order."""
        loads = Engine(block, "loads")
        simds = Engine(block, "SIMDs")
        count = columns.tensor.shape[0]
        waves = ceil_div(block.count, self.device.size("processors")) * WAVES / self.device.size("simds")
        size = block.count * min(TURN, self.op.k) * F32
        load = first_touch(size, missed).through_l1(size * (1 + count))
        for _ in block.steady(ceil_div(self.op.k, TURN)):
            loads.wait(simds.last)
            simds.wait(loads.step("load weights", load.latency, traffic=load.traffic))
            simds.step("multiply", {"instruction": waves * 2 * count})
        work = {"instruction": waves * count * _TREE_INSTRUCTIONS, "barrier": 2 * count}
        simds.step("reduce", work, does=dots, reads=[row, columns], writes=[results])


class MmvfSwapped(Mmvf):
    """With a weight of one row, the operands change places: a block takes one token."""

    def declines(self) -> str | None:
        return self.why() if self.op.k % 2 or self.op.rows > 1 else None

    def why(self) -> str:
        return "it takes a weight of one row, as if that were the token"

    def blocks(self) -> int:
        return self.op.tokens

    def body(self, block: Block, w: Operand, x: Operand, y: Operand) -> None:
        self.row_dots(block, x[block.index], w, y[block.index], self.missed(self.hot_activations))


def _by_turn(rows: Float[Array, "rows k"]) -> Float[Array, "turns rows 8 32 2"]:
    padded = jnp.pad(rows, ((0, 0), (0, -rows.shape[1] % TURN)))
    return padded.reshape(len(rows), -1, WAVES, LANES, 2).swapaxes(0, 1)


@jax.jit
def dots(rows: Float[Array, "blocks k"], columns: Float[Array, "*blocks count k"]) -> Float[Array, "blocks count"]:
    """Each of a block's 256 threads sums its own pairs. Then each wave sums its lanes, and one sums the waves."""

    def add(sums: jax.Array, turn: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        own, shared = turn
        products = own[:, None] * shared
        return sums + products[..., 0] + products[..., 1], None

    columns = columns[0] if columns.ndim == 3 else columns  # every block reads the same
    zeros = jnp.zeros((len(rows), len(columns), WAVES, LANES), jnp.float32)
    sums, _ = jax.lax.scan(add, zeros, (_by_turn(rows), _by_turn(columns)))
    waves = reduce_lanes(sums, BUTTERFLY)[..., 0]
    return reduce_lanes(jnp.pad(waves, ((0, 0), (0, 0), (0, LANES - WAVES))), BUTTERFLY)[..., 0]
