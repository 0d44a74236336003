"""The plan of the GEMV, and the steps of one column: three DMA channels and a core, joined by fifos."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from kernelbook.cost.checker import Finding
from kernelbook.cost.steps import Pipeline, Step
from kernelbook.descriptors.legality import out_of_bounds, violations
from kernelbook.descriptors.pattern import Pattern, Series, equivalent
from kernelbook.designs.aie.overrides import Overrides
from kernelbook.designs.aie.transfers import BF16, Transfers, transfers
from kernelbook.designs.base import Buffer, Plan, Range
from kernelbook.display import Section
from kernelbook.shapes import MulMat, ceil_div

L1 = "L1"
LANES = 64  # of f32 sums


def fifos(k: int, tile_in: int, tile_out: int, depth: int) -> tuple[Buffer, ...]:
    """An object of A is some rows, one of B a whole vector, and one of C some results."""
    sizes = [("A", tile_in * k, depth), ("B", k, 1), ("C", tile_out, depth)]
    buffers: list[Buffer] = []
    for name, elements, count in sizes:
        start = sum(buffer.size for buffer in buffers)
        buffers += [
            Buffer(f"{name} {slot}", L1, start + slot * elements * BF16, elements * BF16) for slot in range(count)
        ]
    return tuple(buffers)


class _Fifo:
    """A producer may fill an object only once the consumer has released it. That wait is the backpressure."""

    def __init__(self, plan: "Gemv", name: str) -> None:
        self.locks = plan.options.locks
        self.objects: deque[tuple[Range, int | None]] = deque(
            (b.whole(), None) for b in plan.buffers if b.name[0] == name
        )

    def acquire(self) -> tuple[Range, int | None]:
        """The next object, and the step that must end before it is filled."""
        return self.objects.popleft()

    def release(self, part: Range, consumer: int) -> None:
        self.objects.append((part, consumer if self.locks else None))


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Gemv(Plan):
    SWITCHES = ("depth", "charge_descriptors", "locks", "batch_stride")

    op: MulMat
    options: Overrides
    columns: int
    tile_in: int
    tile_out: int
    transfers: Transfers

    def sizes(self) -> dict[str, Any]:
        return {"columns": self.columns, "tile_in": self.tile_in, "tile_out": self.tile_out}

    @property
    def descriptor_count(self) -> int:
        return self.columns * sum(series.times for series in self.transfers)

    def of_column(self, column: int) -> Transfers:
        rows, (a, b, c) = column * self.op.rows // self.columns, self.transfers
        return Transfers(a._replace(first=a.first.moved(rows * self.op.k)), b, c._replace(first=c.first.moved(rows)))

    def descriptors(self) -> Iterator[tuple[int, str, Pattern]]:
        """Each with its column and its operand."""
        for column in range(self.columns):
            for name, series in zip("ABC", self.of_column(column), strict=True):
                yield from ((column, name, pattern) for pattern in series.patterns())

    def remarks(self) -> list[Section]:
        def text(series: Series) -> str:
            return f"{series.times:,} of sizes {list(series.first.sizes)}, strides {list(series.first.strides)}"

        each = f"For each column, A has {text(self.transfers.a)}; C has {text(self.transfers.c)}; and B has one"
        return [("Descriptors", f"{self.descriptor_count:,} in all. {each}")]

    def check(self) -> list[Finding]:
        """Besides the steps: the descriptors are legal, in bounds, and visit what the unrolled ones do."""
        op, found = self.op, super().check()
        meant = transfers(op.rows, op.k, op.slices, self.columns, None)[0]
        sizes = [op.slices * size for size in (op.rows * op.k, op.k, op.rows)]
        for name, own, last, plain, size in zip(
            "ABC", self.transfers, self.of_column(self.columns - 1), meant, sizes, strict=True
        ):
            broken = [v for p in (last.first, last.first.moved(last.step)) for v in violations(p, "shim", BF16)]
            for rule, message in dict(broken + out_of_bounds(last.whole(), size)).items():
                found.append(Finding(rule, f"in {name}'s descriptor, {message}"))
            if not equivalent([own.whole()], [plain.whole()]):
                found.append(Finding("access", f"{name}'s descriptor does not visit the addresses that the op needs"))
        if self.tile_out % 2:
            found.append(
                Finding("inner_size_granularity", f"an object of C is {self.tile_out * BF16} B, not whole words")
            )
        return found

    def add_steps(self, pipeline: Pipeline) -> None:
        """A step is `at` its object's place in its channel's stream. A dot's is the place of its first result."""
        op, depth = self.op, self.options.depth
        own_rows = op.rows // self.columns
        outs = own_rows // self.tile_out  # objects of C in a batch
        a, b, c = (_Fifo(self, name) for name in "ABC")
        charged, drained = self.options.charge_descriptors, None

        def move(kind: str, elements: int, **step: Any) -> int:
            size = elements * BF16
            traffic = dict.fromkeys(["npu_bandwidth", "dram_bandwidth"], self.columns * size)
            return pipeline.add(kind, f"{kind[-1]} channel", {"channel_bandwidth": size}, traffic=traffic, **step)

        issued = pipeline.add(
            "issue", "host", {"descriptor": charged * self.columns * (1 + 2 * (self.kernel == "coalesced"))}
        )
        for batch in pipeline.rounds([0] * op.slices, looks_back=ceil_div(depth, outs)):
            if self.kernel == "unrolled":  # the host waits for the last batch's results before it issues this one
                work = {"descriptor": charged * 2 * self.columns, "task_wait": charged * (batch > 0)}
                issued = pipeline.add("issue", "host", work, after=[drained])
            vector, free = b.acquire()
            filled = move("fill B", op.k, writes=[vector], after=[free], at=(batch * op.k,))
            for out in pipeline.rounds([0] * outs, looks_back=depth):
                (results, emptied), first = c.acquire(), batch * own_rows + out * self.tile_out
                for part in pipeline.rounds([0] * (self.tile_out // self.tile_in), looks_back=depth):
                    (rows, free), row = a.acquire(), first + part * self.tile_in
                    arrived = move("fill A", self.tile_in * op.k, writes=[rows], after=[free, issued], at=(row * op.k,))
                    work = {"row": self.tile_in, "core_rate": 2 * self.tile_in * op.k}
                    dot = pipeline.add(
                        "dot",
                        "core",
                        work,
                        reads=[rows, vector],
                        writes=[results],
                        after=[arrived, filled, emptied],
                        at=(row,),
                    )
                    a.release(rows, dot)
                drained = move("drain C", self.tile_out, reads=[results], after=[dot], at=(first,))
                c.release(results, drained)
            b.release(vector, dot)

    def execute(self, steps: Iterable[Step], *arrays: Any) -> Any:
        from kernelbook.designs.aie import kernel  # needs JAX, which planning does not

        return kernel.gemv(self, steps, *arrays)
