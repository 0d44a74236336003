"""IRON's batched GEMV, C = A x B, before and after the pull request that coalesced its descriptors (notebook 04).

Each column of the array takes a run of A's rows. Three DMA channels and a core are joined by ObjectFifos in the core's
L1. The host used to issue buffer descriptors (BDs) for A and C once for each batch, and wait for that batch's results.
Now it issues one iterated BD for each, and only the fifos' locks hold the channels back. The same bytes move in the
same order, so the run time stays as it was. What shrinks is the number of BDs, and with it the time of a build.
`transfers.py` builds the BDs.
"""

from dataclasses import replace
from functools import partial
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from kernelbook.chips.aie.columns import LANES, Columns
from kernelbook.chips.aie.transfers import RULES, transfers
from kernelbook.descriptors.pattern import Series
from kernelbook.design.block import Block
from kernelbook.design.engine import Engine
from kernelbook.design.kernel import choice
from kernelbook.errors import InputError
from kernelbook.shapes import ceil_div
from kernelbook.sim.buffers import Part
from kernelbook.sim.operands import Operand


class Gemv(Columns):
    def body(self, block: Block, w: Operand, x: Operand, y: Operand) -> None:
        host, core = Host(block, self), Core(block, "core")
        descriptors = self.of_column(block.index)
        a = Fifo(block, self, "A", w, descriptors.a)
        b = Fifo(block, self, "B", x, descriptors.b)
        c = Fifo(block, self, "C", y, descriptors.c)
        output_tiles = self.own_rows // self.tile_out  # in a batch
        self.start(host)
        for batch in block.steady(self.op.slices, looks_back=ceil_div(self.depth, output_tiles)):
            self.start_batch(host, drained=c.last)
            vector, vector_arrived = b.fetch(at=batch * self.op.k)
            for output_tile in block.steady(output_tiles, looks_back=self.depth):
                first_row = batch * self.own_rows + output_tile * self.tile_out
                results, results_free = c.acquire()
                for input_tile in block.steady(self.tile_out // self.tile_in, looks_back=self.depth):
                    row = input_tile * self.tile_in
                    a.wait(host.last)
                    rows, rows_arrived = a.fetch(at=(first_row + row) * self.op.k)
                    core.wait(rows_arrived, vector_arrived, results_free)
                    multiplied = core.dot(rows, vector, into=results, first=row)
                    a.release(multiplied)
                c.wait(multiplied)
                drained = c.drain(results, at=first_row)
                c.release(drained)
            b.release(multiplied)

    def start(self, host: "Host") -> None:
        """What the host does before the first batch."""
        raise NotImplementedError

    def start_batch(self, host: "Host", drained: int | None) -> None:
        """What the host does before each batch. `drained` is the step that ends the batch before."""


class Unrolled(Gemv):
    """Before the pull request. After it, for a single batch, and for the shapes that one BD cannot hold."""

    def solve(self) -> None:
        self.solve_tiles()
        self.transfers, _ = transfers(self.op.rows, self.op.k, self.op.slices, self.columns, rule=None)
        if self.batch_stride:
            self.transfers = self.transfers._replace(a=self.transfers.a._replace(step=self.batch_stride))

    def why(self) -> str:
        return "one descriptor for each batch"

    def start(self, host: "Host") -> None:
        host.issue("B")

    def start_batch(self, host: "Host", drained: int | None) -> None:
        """The host waits for the last batch's results before it issues this one."""
        host.issue("A", "C", once_drained=drained)


class Coalesced(Gemv):
    """After the pull request: the host issues one iterated BD for each operand, and never waits between batches."""

    rule: Literal["pr", "hardware"] = choice("pr", for_dispatch=True)  # whose limits a descriptor must keep

    def declines(self) -> str | None:
        return "it does not exist yet" if self.variant == "before" else None

    def solve(self) -> str | None:
        self.solve_tiles()
        self.transfers, refusal = transfers(self.op.rows, self.op.k, self.op.slices, self.columns, RULES[self.rule])
        if refusal:
            return refusal
        if self.depth < 2:
            cause = "coalesced transfers are paced by the fifos alone"
            raise InputError(f"{cause}, so the design requires depth=2 or more for overlap")
        if self.batch_stride:
            a = self.transfers.a
            first = replace(a.first, strides=(0, self.batch_stride, *a.first.strides[2:]))
            self.transfers = self.transfers._replace(a=a._replace(first=first))
        return None

    def why(self) -> str:
        return "each column's batches fit one descriptor"

    def start(self, host: "Host") -> None:
        host.issue("A", "B", "C")


class Host(Engine):
    def __init__(self, block: Block, kernel: Gemv) -> None:
        super().__init__(block, "host")
        self.is_charged = kernel.charge_descriptors

    def issue(self, *operands: str, once_drained: int | None = None) -> None:
        """Write a descriptor for each of these operands, in every column."""
        work = {"descriptor": len(operands) * self.block.count, "task_wait": 0 if once_drained is None else 1}
        self.wait(once_drained)
        self.step("issue", work if self.is_charged else {})


class Fifo(Engine):
    """A ring of objects in L1, and the DMA channel that moves them as its descriptors say.

    A producer may fill an object only once the consumer has released it. That lock is the backpressure.
    """

    def __init__(self, block: Block, kernel: Gemv, name: str, operand: Operand, descriptors: Series) -> None:
        super().__init__(block, f"{name} channel")
        self.letter = name
        self.ring = block.ring(name)
        self.locks = kernel.locks
        self.dram = operand.reshape(int(np.prod(operand.tensor.shape)))
        self.start = descriptors.first.offset  # of each column
        self.stream = replace(descriptors.whole(), offset=0).simplest()
        size = self.ring.slots[0].size
        self.work = {"channel_bandwidth": size}
        self.traffic = {"npu_bandwidth": block.count * size, "dram_bandwidth": block.count * size}

    def acquire(self) -> tuple[Part, int | None]:
        """The next object, and the step that must end before it is filled."""
        return self.ring.next(), self.ring.released if self.locks else None

    def release(self, consumer: int) -> None:
        self.ring.release(consumer)

    def _in_dram(self, at: int, part: Part) -> Operand:
        """`at` is an object's place in the channel's stream. None straddles two runs, so its values are neighbours."""
        address = self.start + self.stream.address(at)
        return self.dram[address : address + part.shape[0]]

    def fetch(self, at: int) -> tuple[Part, int]:
        """The next object, and the step that fills it."""
        part, free = self.acquire()
        self.wait(free)
        source = self._in_dram(at, part)
        return part, self.step(f"fill {self.letter}", self.work, traffic=self.traffic, reads=[source], writes=[part])

    def drain(self, part: Part, at: int) -> int:
        results = self._in_dram(at, part)
        return self.step(f"drain {self.letter}", self.work, traffic=self.traffic, reads=[part], writes=[results])


class Core(Engine):
    def dot(self, rows: Part, vector: Part, into: Part, first: int) -> int:
        """Multiply an object of A by the vector, and put the results at `first` in an object of C."""
        values = rows.shape[0]
        work = {"row": values // vector.shape[0], "core_rate": 2 * values}
        return self.step("dot", work, does=partial(_dot_into, first), reads=[rows, vector], updates=[into])


def _dot_into(first: int, rows: np.ndarray, vector: np.ndarray, results: np.ndarray) -> np.ndarray:
    sums = dot(rows, vector)
    results[:, first : first + sums.shape[1]] = sums
    return results


@jax.jit
def dot(rows: Float[Array, "columns elements"], vector: Float[Array, "columns k"]) -> Float[Array, "columns rows"]:
    """Lane j sums the products of k = j, j + 64 and so on in f32. The lanes are folded in halves, and rounded once."""
    columns, k = vector.shape
    products = rows.reshape(columns, -1, k).astype(jnp.float32) * vector[:, None].astype(jnp.float32)
    turns = jnp.moveaxis(products.reshape(columns, -1, k // LANES, LANES), 2, 0)
    sums, _ = jax.lax.scan(lambda sums, turn: (sums + turn, None), jnp.zeros(turns.shape[1:], jnp.float32), turns)
    while sums.shape[-1] > 1:
        low, high = jnp.split(sums, 2, axis=-1)
        sums = low + high
    return sums[..., 0].astype(jnp.bfloat16)
