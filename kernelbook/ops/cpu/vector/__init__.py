"""The vocabulary of the CPU kernels: Numba intrinsics over LLVM vectors.

A vector has a fixed number of rows and lanes, and lives in registers: `zeros(6, 2 * LANES)` is twelve of them.
Operators work lane by lane, and broadcast single rows, single lanes and scalars as NumPy does. Counts of rows and
lanes must be constants. Only this package knows the instruction set.
"""

from kernelbook.ops.cpu.vector.arithmetic import bits, floats, fma, from_bits, maximum, where, zeros
from kernelbook.ops.cpu.vector.bytes import SIGNED_OFFSET, byte_dots, look_up
from kernelbook.ops.cpu.vector.lanes import anywhere, crossed, joined, largest, row_of, total, totals, transposed
from kernelbook.ops.cpu.vector.memory import ELEMENTS, at, listed, load, prefetch, spread, steps, store
from kernelbook.ops.cpu.vector.target import INSTRUCTION_SET, LANES, REGISTERS

__all__ = [
    "ELEMENTS", "INSTRUCTION_SET", "LANES", "REGISTERS", "SIGNED_OFFSET", "anywhere", "at", "bits", "byte_dots",
    "crossed", "floats", "fma", "from_bits", "joined", "largest", "listed", "load", "look_up", "maximum", "prefetch",
    "row_of", "spread", "steps", "store", "total", "totals", "transposed", "where", "zeros",
]  # fmt: skip
