"""Hexagon's MUL_MAT and MUL_MAT_ID on the vector unit (HVX), for decode and for what HMX cannot take.

Each thread streams its own rows of the weight through a ring in VTCM, a unit at a time: 32 quantised rows, or one row
of floats. With a quantised weight the activations are put into VTCM as int8: in the tiled kernel with a copy for each
lane, and in the slower flat one only once. With floats, the tiled kernel keeps them in VTCM and the flat one in DRAM.

The pull request of notebook 02 gave this kernel a layout function too. The one change in its time is `workers_poll`.
"""

from collections.abc import Iterator
from functools import partial
from itertools import accumulate
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from kernelbook.chips.hexagon import formats, layouts
from kernelbook.chips.hexagon.hardware import QUANTISED, SIDE, VECTOR
from kernelbook.chips.hexagon.jobs import Job, jobs
from kernelbook.chips.hexagon.layouts import Layout, Shape
from kernelbook.chips.hexagon.npu import FEW_TOKENS, HexagonKernel, Npu, joins, shared_out
from kernelbook.design.block import Block
from kernelbook.design.kernel import choice
from kernelbook.ops.weights import DTYPES
from kernelbook.shapes import F32, MulMat, MulMatId, ceil_div, pieces, row_bytes
from kernelbook.sim.buffers import Part
from kernelbook.sim.operands import Operand
from kernelbook.sim.steps import Work


class HvxProduct(HexagonKernel):
    TILED: ClassVar[bool]

    op: MulMat | MulMatId
    depth: int = choice(least=1, most=256)  # units that each thread fetches ahead
    workers_poll: bool = choice()
    # These can make the kernel wrong, which the checker must find.
    place: str | None = None
    wait_dma: bool = True

    shape: Shape

    def body(self, block: Block, *operands: Operand) -> None:
        shape = self.shape
        npu = DotSteps(block, self)
        x = operands[1].reshape(shape.inputs, self.op.k)
        npu.fork(self.threads)
        if isinstance(self.op, MulMatId):
            npu.prepare(x)
        for job in jobs(npu, self.op, shape.group, operands):
            streams = [npu.start_fetching(job, part) for part in range(len(shape.parts))]
            if isinstance(self.op, MulMat) and shape.staged:
                npu.prepare(x)  # while the first weights arrive
            for stream in streams:
                for unit in stream:
                    npu.dot(job, unit)
            if shape.collects:
                npu.store(job)

    def declines(self) -> str | None:
        is_left_apart = isinstance(self.op, MulMat) and self.op.parts and not joins(self.op)
        return "the backend does not fuse these products" if is_left_apart else None

    def solve(self) -> str | None:
        """Unless the user has set it, the ring is the deepest that fits."""
        self.follow_the_variant()
        self.shape = Shape(self.op, self.TILED)
        if self.depth:
            return None
        if self.shape.quantised and self.TILED:
            depths = [16, 8, 4, 2] if self.shape.inputs <= FEW_TOKENS else [2]
        else:
            depths = [2] if len(self.shape.parts) > 1 else [16]
        for depth in depths:
            excess = self.excess(layouts.hvx_product(self.shape, self.threads, depth))
            if not excess:
                self.depth = depth
                return None
        return f"at depth {depth} {excess}"

    def why(self) -> str:
        form = "as int8" if self.shape.quantised else "in VTCM" if self.TILED else "in DRAM"
        return f"it fits with the activations {form}, and weights fetched {self.depth} ahead"

    def layout(self) -> Layout:
        return layouts.placed(layouts.hvx_product(self.shape, self.threads, self.depth), self.place)

    def blocks(self) -> int:
        return self.threads


class HvxTiled(HvxProduct):
    TILED = True

    def refusal(self) -> str | None:
        is_batched = isinstance(self.op, MulMat) and self.op.batch != (1, 1)
        return super().refusal() or ("it takes one weight, and not a batch of them" if is_batched else None)


class HvxFlat(HvxProduct):
    TILED = False

    def refusal(self) -> str | None:
        return super().refusal() or ("MUL_MAT_ID has no flat kernel" if isinstance(self.op, MulMatId) else None)


class Unit(NamedTuple):
    """One unit of the weight for each thread, once it has arrived."""

    number: int  # within a thread's share
    weights: Part
    part: slice  # the rows of its weight, among those that are fused
    rows: slice  # its own rows, within that weight
    threads: int  # that still have a unit


class DotSteps(Npu):
    """The steps that all threads take together, with what each costs."""

    def __init__(self, block: Block, kernel: HvxProduct) -> None:
        super().__init__(block, kernel)
        self.depth = kernel.depth
        self.shape = shape = kernel.shape
        self.op = kernel.op
        self.inputs = block.buffers["activations"].part(0, (shape.inputs, shape.input_bytes))
        if shape.collects:
            self.collected = self._scratch(ceil_div(self.op.rows, self.threads * shape.unit_rows) * shape.unit_rows)

    def _scratch(self, values: int) -> Part:
        return self.block.buffers["scratch"].shares(self.threads, 0, (values,), "f32")

    def prepare(self, x: Operand) -> None:
        """The threads share out the activations, and quantise them through scratch or narrow them."""
        k = self.op.k
        counts = pieces(self.shape.inputs, self.threads)
        kind = "quantise" if self.shape.quantised else "convert"
        scratch = [self._scratch(k)] if self.shape.quantised else []
        for round in self.in_turn(counts):
            rows = slice(round * self.threads, round * self.threads + counts[round])
            vectors = ceil_div(counts[round] * k, SIDE * self.threads)
            self.work(
                kind,
                {"load_vector": vectors, f"{kind}_vector": vectors},
                dram=counts[round] * k * F32,
                does=partial(_prepared, self.shape, rows, self.threads),
                reads=[x[rows]],
                updates=[self.inputs],
                writes=scratch,
            )

    def start_fetching(self, job: Job, part: int) -> Iterator[Unit]:
        """Fill each thread's ring for one of the fused weights. The units come as they arrive."""
        shape, op = self.shape, self.op
        edges = [0, *accumulate(shape.parts)]
        own = slice(edges[part], edges[part + 1])
        w = job.w[own].masked()
        active = shared_out(ceil_div(shape.parts[part], shape.unit_rows), self.threads)
        ring = f"weight ring {part}"
        slots = layouts.slots(self.block.buffers[ring], self.threads, min(self.depth, len(active)), shape.unit_bytes)
        unit_in_dram = shape.unit_rows * row_bytes(op.weight_type, op.k)
        height = op.k // SIDE if shape.quantised else 1  # a descriptor has a row for each tile
        does = partial(formats.as_delivered, weight_type=op.weight_type)

        def rows(unit: int) -> slice:
            first = (self.block.index * len(active) + unit) * shape.unit_rows
            return slice(first, first + shape.unit_rows)

        def fetch(unit: int) -> None:
            size = active[unit] * unit_in_dram
            source, slot = w[rows(unit)], slots[unit % self.depth]
            self.queue_dma(
                "fetch weights", size=size, rows=height, queue=ring, does=does, reads=[source], writes=[slot]
            )

        arrivals = self.stream(ring, active, self.depth, fetch)
        return (Unit(unit, slots[unit % self.depth], own, rows(unit), active[unit]) for unit in arrivals)

    def dot(self, job: Job, unit: Unit) -> None:
        shape = self.shape
        every_token = slice(0, job.tokens)
        tokens = job.tokens * shape.group
        work: Work = {"dot_vector": tokens * shape.input_bytes / VECTOR, "reduce_row": tokens}
        if shape.quantised:  # a lane is an output row, so there is nothing to reduce
            work = {"dot_tile" if shape.tiled else "flat_dot_tile": tokens * self.op.k // SIDE}
        reads = [unit.weights, self.inputs if shape.staged else job.activations(every_token)]
        if shape.collects:
            does = partial(_collected, shape, unit.number)
            self.work("dot", work, does=does, reads=reads, updates=[self.collected])
            return
        stored = tokens * shape.unit_rows * F32
        self.work(
            "dot",
            {**work, "store_vector": stored / VECTOR},
            dram=stored * unit.threads,
            does=partial(_results, shape, job.inputs),
            reads=reads,
            writes=[job.results(every_token)[:, :, unit.part][:, :, unit.rows].masked()],
        )

    def store(self, job: Job) -> None:
        rows = self.collected.shape[1]
        results = job.y[0, 0, self.block.index * rows : (self.block.index + 1) * rows].masked()
        work = {"store_vector": ceil_div(rows, SIDE)}
        self.work("store", work, dram=self.op.rows * F32, reads=[self.collected], writes=[results])


def _prepared(shape: Shape, rows: slice, threads: int, x: np.ndarray, inputs: np.ndarray) -> Any:
    """The activations with these rows put in, and what is left in the threads' scratch if they pass through it."""
    weight_type = shape.op.weight_type
    ready = formats.quantise(x, weight_type, shape.tiled) if shape.quantised else jnp.asarray(x, DTYPES[weight_type])
    raw = np.asarray(ready).view(np.uint8)
    inputs[rows, : raw.shape[1]] = raw
    return (inputs, np.resize(x, (threads, shape.op.k))) if shape.quantised else inputs


def _results(shape: Shape, rows: np.ndarray | None, weights: np.ndarray, inputs: np.ndarray) -> np.ndarray:
    """(threads, slices, tokens, rows of a unit). `rows` are those of the staged activations that an expert takes."""
    inputs = inputs.reshape(-1, inputs.shape[-1])
    inputs = inputs if rows is None else inputs[rows]
    sums = np.asarray(dot(weights, inputs, shape.op.weight_type, shape.op.k, shape.tiled))
    return sums.swapaxes(0, 1).reshape(len(weights), shape.group, -1, shape.unit_rows)


def _collected(shape: Shape, unit: int, weights: np.ndarray, inputs: np.ndarray, results: np.ndarray) -> np.ndarray:
    results[:, unit * shape.unit_rows : (unit + 1) * shape.unit_rows] = _results(shape, None, weights, inputs)[:, 0, 0]
    return results


@partial(jax.jit, static_argnums=(2, 3, 4))
def dot(raw: jax.Array, inputs: jax.Array, kind: str, k: int, tiled: bool) -> jax.Array:
    """Each thread's unit of the weight times each activation: (tokens, threads, rows of a unit)."""
    if kind not in QUANTISED:
        x = inputs.view(DTYPES[kind])[:, :k] if tiled else inputs.astype(DTYPES[kind])
        return formats.product(x.astype(jnp.float32), raw.view(DTYPES[kind])[:, :k].astype(jnp.float32).T)[..., None]
    values, scale, offset = formats.unpack(raw.reshape(len(raw), k // SIDE, -1), kind)
    scale = jnp.ldexp(0.5, scale) if kind == "mxfp4" else scale
    codes, factors = formats.quantised(inputs, k, kind, tiled)
    # A lane is an output row. Each tile gives it an exact int32, and the tiles are summed in f32.
    exact = (values.astype(jnp.int32) * codes[:, None]).sum(axis=-1)
    return (exact * factors[:, None, ..., 0] * scale + factors[:, None, ..., -1] * offset).sum(axis=2)
