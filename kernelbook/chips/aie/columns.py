"""The GEMV's share-out among the columns: what it takes, its tiles and fifos, and the check of its descriptors."""

from collections.abc import Iterator
from typing import Any

from kernelbook.chips.aie.transfers import BF16, Transfers, transfers
from kernelbook.descriptors.legality import out_of_bounds, violations
from kernelbook.descriptors.pattern import Pattern, Series, equivalent
from kernelbook.design.kernel import Kernel, choice
from kernelbook.errors import InputError
from kernelbook.formulas.roofline import layout_refusal
from kernelbook.shapes import MulMat
from kernelbook.sim.buffers import Buffer, Memory
from kernelbook.sim.checker import Finding
from kernelbook.text import Section

L1 = "L1"
LANES = 64  # of f32 sums
_LONGEST_OUT = 64  # results in an object of C, unless the user says


class Columns(Kernel):
    batched = True

    op: MulMat
    columns: int = choice(least=1)
    tile_in: int = choice(least=1)  # rows in an object of A's fifo
    tile_out: int = choice(least=1)  # results in an object of C's
    depth: int = choice(2, least=1, most=16)  # objects in each of those fifos
    charge_descriptors: bool = False  # count the host's time for each descriptor
    # These can make the kernel wrong, which the checker must find.
    locks: bool = True
    batch_stride: int | None = choice(least=1)

    transfers: Transfers  # of the first column

    def refusal(self) -> str | None:
        op = self.op
        if op.weight_type != "bf16" or op.activation_type not in ("bf16", "f32"):
            return "the AIE design models MUL_MAT with bf16 weights only"
        if op.tokens > 1 or op.repeat != (1, 1):
            return "the AIE design is a GEMV: each matrix takes one vector"
        return f"the kernel takes k in multiples of {LANES}, not {op.k:,}" if op.k % LANES else layout_refusal(op)

    def layout(self) -> list[Buffer]:
        return fifos(self.op.k, self.tile_in, self.tile_out, self.depth)

    def solve_tiles(self) -> None:
        """A column's results must be whole words, so its rows are an even number if they can be."""
        most = self.device.size("column_count")
        if self.columns is None:
            self.columns = next((count for count in range(most, 0, -1) if self.op.rows % (2 * count) == 0), 1)
        if self.columns > most:
            raise InputError(f"columns={self.columns} is more than the {most} of {self.device.name}")
        if self.op.rows % self.columns:
            raise InputError(f"{self.columns} columns do not divide the {self.op.rows:,} rows")

        rows = self.own_rows
        room = self.device.size("l1_size") - self.device.size("stack_size")
        if self.tile_in is None:
            pairs_fit = self._needed(2, self.tile_out or _LONGEST_OUT) <= room
            self.tile_in = 2 if pairs_fit and (self.tile_out or rows) % 2 == 0 else 1
        if self.tile_out is None:
            even = range(max(_LONGEST_OUT, 2 * self.tile_in), 0, -2)
            self.tile_out = next((size for size in even if rows % size == 0 and size % self.tile_in == 0), self.tile_in)

        if rows % self.tile_in or self.tile_out % self.tile_in:
            raise InputError(
                f"tile_in={self.tile_in} must divide a column's {rows:,} rows, and tile_out={self.tile_out}"
            )
        if rows % self.tile_out:
            raise InputError(f"tile_out={self.tile_out} does not divide a column's {rows:,} rows")
        needed = self._needed(self.tile_in, self.tile_out)
        if needed > room:
            sizes = f"tile_in={self.tile_in}, tile_out={self.tile_out} and depth={self.depth}"
            raise InputError(f"with {sizes}, the fifos need {needed:,} B, and L1 has {room:,} beside its stack")

    def _needed(self, tile_in: int, tile_out: int) -> int:
        return sum(fifo.size * (fifo.copies or 1) for fifo in fifos(self.op.k, tile_in, tile_out, self.depth))

    @property
    def own_rows(self) -> int:
        return self.op.rows // self.columns

    def memories(self) -> list[Memory]:
        return [Memory(L1, self.device.size("l1_size"))]

    def blocks(self) -> int:
        return self.columns

    def resident(self) -> int:
        return self.columns

    def of_column(self, column: Any) -> Transfers:
        a, b, c = self.transfers
        rows = column * self.own_rows
        return Transfers(a._replace(first=a.first.moved(rows * self.op.k)), b, c._replace(first=c.first.moved(rows)))

    @property
    def descriptor_count(self) -> int:
        return self.columns * sum(series.times for series in self.transfers)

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
        """The descriptors are legal, in bounds, and visit what the unrolled ones do."""
        op = self.op
        found = []
        unrolled, _ = transfers(op.rows, op.k, op.slices, self.columns, rule=None)
        of_last_column = self.of_column(self.columns - 1)
        sizes = {"A": op.slices * op.rows * op.k, "B": op.slices * op.k, "C": op.slices * op.rows}
        for name, own, last, meant in zip("ABC", self.transfers, of_last_column, unrolled, strict=True):
            broken = violations(last.first, "shim", BF16) + violations(last.first.moved(last.step), "shim", BF16)
            broken += out_of_bounds(last.whole(), sizes[name])
            found += [Finding(rule, f"in {name}'s descriptor, {message}") for rule, message in dict(broken).items()]
            if not equivalent([own.whole()], [meant.whole()]):
                found.append(Finding("access", f"{name}'s descriptor does not visit the addresses that the op needs"))
        if self.tile_out % 2:
            message = f"an object of C is {self.tile_out * BF16} B, not whole words"
            found.append(Finding("inner_size_granularity", message))
        return found


def fifos(k: int, tile_in: int, tile_out: int, depth: int) -> list[Buffer]:
    """An object of A is some rows, one of B a whole vector, and one of C some results."""
    return [
        Buffer("A", (tile_in * k,), "bf16", copies=depth, memory=L1),
        Buffer("B", (k,), "bf16", copies=1, memory=L1),
        Buffer("C", (tile_out,), "bf16", copies=depth, memory=L1),
    ]
