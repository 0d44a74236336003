"""MUL_MAT and MUL_MAT_ID on HVX: the plan and its steps. All threads take each step together."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

from kernelbook.cost.steps import Pipeline, Step, Work
from kernelbook.designs.base import Range
from kernelbook.designs.hexagon import layouts
from kernelbook.designs.hexagon.hardware import QUANTISED, SIDE, VECTOR, raw_row
from kernelbook.designs.hexagon.jobs import ProductPlan
from kernelbook.designs.hexagon.layouts import Layout
from kernelbook.designs.hexagon.program import Caller
from kernelbook.shapes import F32, MulMat, MulMatId, ceil_div, pieces, round_up, row_bytes


class Shape(NamedTuple):
    """How the kernel sees a product. A unit is what a thread fetches at once: 32 quantised rows, or one of floats."""

    op: MulMat | MulMatId
    tiled: bool  # for float weights: whether the activations are kept in VTCM

    @property
    def quantised(self) -> bool:
        return self.op.weight_type in QUANTISED

    @property
    def staged(self) -> bool:
        return self.quantised or self.tiled

    @property
    def parts(self) -> tuple[int, ...]:
        return (self.op.parts if isinstance(self.op, MulMat) else ()) or (self.op.rows,)

    @property
    def inputs(self) -> int:
        """The rows of the activation."""
        return self.op.inputs if isinstance(self.op, MulMatId) else self.op.tokens * self.op.slices

    @property
    def group(self) -> int:
        """The slices of the activation in one job. Those that are kept in VTCM all meet each row of the weight."""
        return self.op.slices if isinstance(self.op, MulMat) and self.staged else 1

    @property
    def unit_rows(self) -> int:
        return SIDE if self.quantised else 1

    @property
    def unit_bytes(self) -> int:
        size = self.unit_rows * raw_row(self.op.weight_type, self.op.k)
        return round_up(size, VECTOR) if self.staged else size

    @property
    def input_bytes(self) -> int:
        if self.quantised:
            return layouts.int8_row(self.op.k, self.op.weight_type, self.tiled)
        return self.unit_bytes if self.tiled else row_bytes(self.op.activation_type, self.op.k)

    @property
    def collects(self) -> bool:
        """Whether the results gather in scratch, and not in DRAM."""
        return isinstance(self.op, MulMat) and self.inputs == len(self.parts) == 1

    def layout(self, threads: int, depth: int) -> Layout:
        output = round_up(round_up(self.op.rows, self.unit_rows) * F32, VECTOR) * self.collects
        scratch = max(round_up(self.op.k * F32, 512) * self.quantised, output)
        # Without staging, each thread still reserves a ring for activations, and reads them from DRAM.
        kept = self.inputs * self.input_bytes if self.staged else threads * round_up(depth * self.input_bytes, 256)
        return layouts.hvx_product(kept, depth * self.unit_bytes, scratch, threads, len(self.parts))


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class HvxProduct(ProductPlan):
    SWITCHES = ("workers_poll", "place", "wait_dma")

    shape: Shape
    depth: int

    def sizes(self) -> dict[str, Any]:
        return {"depth": self.depth}

    def units(self, part: int) -> int:
        return ceil_div(self.shape.parts[part], self.shape.unit_rows)

    def share(self, part: int) -> int:
        """Thread t takes this many units, from t times as many on."""
        return ceil_div(self.units(part), self.threads)

    def add_steps(self, pipeline: Pipeline) -> None:
        """A step is `at` (job, part, unit of each thread's share)."""
        caller, jobs, shape = Caller(self, pipeline), self.jobs, self.shape
        steps = Steps(self, caller)
        caller.fork(self.threads)
        if isinstance(self.op, MulMatId):
            steps.prepare()
        for job in caller.in_turn(jobs):
            if jobs[job]:
                rings = [steps.ring(job, part) for part in range(len(shape.parts))]
                if isinstance(self.op, MulMat) and shape.staged:
                    steps.prepare()  # while the first weights arrive
                for part, ring in enumerate(rings):
                    for unit, slot in ring:
                        steps.dot((job, part, unit), slot, jobs[job] * self.group)
                if shape.collects:
                    steps.store(job)

    def execute(self, steps: Iterable[Step], *arrays: Any) -> Any:
        from kernelbook.designs.hexagon.kernels import products  # needs JAX, which planning does not

        return products.on_hvx(self, steps, *arrays)


class Steps:
    def __init__(self, plan: HvxProduct, caller: Caller) -> None:
        self.plan, self.caller, self.shape, self.op = plan, caller, plan.shape, plan.op
        size = self.shape.unit_bytes
        self.slot = cache(lambda part, slot: plan.per_thread(plan.buffer(f"weight ring {part}"), slot * size, size))
        self.inputs = [plan.buffer("activations").part(0, self.shape.inputs * self.shape.input_bytes)]
        self.outputs: tuple[Range, ...] = ()
        if self.shape.collects:
            self.outputs = plan.per_thread(plan.buffer("scratch"), 0, plan.share(0) * self.shape.unit_rows * F32)

    def _active(self, part: int, unit: int) -> int:
        return ceil_div(self.plan.units(part) - unit, self.plan.share(part))

    def ring(self, job: int, part: int) -> Iterator[tuple[int, int]]:
        kinds = list(map(partial(self._active, part), range(self.plan.share(part))))
        size = self.shape.unit_rows * row_bytes(self.op.weight_type, self.op.k)
        rows = self.op.k // SIDE if self.shape.quantised else 1

        def fetch(unit: int, slot: int) -> int:
            return self.caller.fetch(
                "fetch weights", kinds[unit] * size, rows, self.slot(part, slot), (job, part, unit)
            )

        return self.caller.stream(kinds, self.plan.depth, fetch)

    def prepare(self) -> None:
        """The threads share out the activations, and quantise them through scratch or narrow them."""
        plan, counts = self.plan, pieces(self.shape.inputs, self.plan.threads)
        scratch = plan.per_thread(plan.buffer("scratch"), 0, self.op.k * F32) if self.shape.quantised else ()
        kind, figure = ("quantise", "quantise_vector") if self.shape.quantised else ("convert", "convert_vector")
        for round in self.caller.in_turn(counts):
            count, at = counts[round], (round * plan.threads, counts[round])
            work = dict.fromkeys(["load_vector", figure], ceil_div(count * self.op.k, SIDE * plan.threads))
            self.caller.compute(kind, work, dram=count * self.op.k * F32, writes=[*scratch, *self.inputs], at=at)

    def dot(self, at: tuple[int, int, int], slot: int, tokens: int) -> None:
        shape, (_, part, unit) = self.shape, at
        work: Work = {"dot_vector": tokens * shape.input_bytes / VECTOR, "reduce_row": tokens}
        if shape.quantised:  # a lane is an output row, so there is nothing to reduce
            work = {"dot_tile" if shape.tiled else "flat_dot_tile": tokens * self.op.k // SIDE}
        results = tokens * shape.unit_rows * F32 * (not shape.collects)
        work = {**work, "store_vector": results / VECTOR}
        reads = [*self.slot(part, slot), *self.inputs * shape.staged]
        self.caller.compute(
            "dot", work, dram=results * self._active(part, unit), reads=reads, writes=self.outputs, at=at
        )

    def store(self, job: int) -> None:
        work = {"store_vector": ceil_div(self.plan.share(0) * self.shape.unit_rows, SIDE)}
        self.caller.compute("store", work, dram=self.op.rows * F32, reads=self.outputs, at=(job,))
