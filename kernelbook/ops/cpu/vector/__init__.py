"""The vocabulary of the CPU kernels: Numba intrinsics over LLVM vectors.

A vector has a fixed number of rows and lanes, and lives in registers: `zeros(6, 2 * LANES)` is twelve of them.
Operators work lane by lane, and broadcast single rows, single lanes and scalars as NumPy does. Counts of rows and
lanes must be constants. Only this package knows the instruction set.
"""

from kernelbook.ops.cpu.vector.arithmetic import bits, floats, fma, from_bits, maximum, where, zeros
from kernelbook.ops.cpu.vector.bytes import (
    DOTS_IN_PLACE,
    PAIRS_TOKENS,
    SATURATES,
    SIGNED_OFFSET,
    dotter,
    signed_bytes,
    top_bytes,
)
from kernelbook.ops.cpu.vector.codes import Packing, quads_loader
from kernelbook.ops.cpu.vector.lanes import (
    anywhere,
    beside,
    crossed,
    in_rows,
    largest,
    neighbours,
    row_of,
    total,
    totals,
    transposed,
)
from kernelbook.ops.cpu.vector.memory import ELEMENTS, at, listed, load, prefetch, spread, steps, store
from kernelbook.ops.cpu.vector.target import INSTRUCTION_SET, LANES, REGISTERS

__all__ = [
    "DOTS_IN_PLACE", "ELEMENTS", "INSTRUCTION_SET", "LANES", "PAIRS_TOKENS", "REGISTERS", "SATURATES", "SIGNED_OFFSET",
    "Packing", "anywhere", "at", "beside", "bits", "crossed", "dotter", "floats", "fma", "from_bits", "in_rows",
    "largest", "listed", "load", "maximum", "neighbours", "prefetch", "quads_loader", "row_of", "signed_bytes",
    "spread", "steps", "store", "top_bytes", "total", "totals", "transposed", "where", "zeros",
]  # fmt: skip
