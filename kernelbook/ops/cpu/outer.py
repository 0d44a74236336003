"""What the kernels for many tokens share: a product as a sum of outer products, and the transposing that it needs.

One operand is a *panel*: `WIDTH` of its rows, transposed, so that a lane is a row. The other is read a number at a
time, from wherever it lies. No sum crosses lanes, and each load of the panel serves `HEIGHT` rows of the other.
"""

from typing import Any

from kernelbook.ops.cpu.native import inlined
from kernelbook.ops.cpu.vector import LANES, REGISTERS, at, fma, load, spread, steps, store, transposed

WIDTH, HEIGHT = 2 * LANES, 8 if REGISTERS > 16 else 6


@inlined
def accumulate(sums: Any, panel: Any, other: Any, rows: Any, stride: int, depth: int, lanes: int) -> Any:
    """sums[r, lane] += other[rows[r] + i * stride] * panel[i, lane], for i under `depth`. `lanes` is that of `sums`."""
    whole = depth - depth % 4
    for i in range(0, whole, 4):  # LLVM does not unroll a body this large by itself
        own, values = at(other, i * stride), at(panel, i * WIDTH)
        sums = fma(spread(own, rows), load(values, 0, lanes), sums)
        sums = fma(spread(at(own, stride), rows), load(values, WIDTH, lanes), sums)
        sums = fma(spread(at(own, 2 * stride), rows), load(values, 2 * WIDTH, lanes), sums)
        sums = fma(spread(at(own, 3 * stride), rows), load(values, 3 * WIDTH, lanes), sums)
    for i in range(whole, depth):
        sums = fma(spread(at(other, i * stride), rows), load(panel, i * WIDTH, lanes), sums)
    return sums


@inlined
def transpose_in(panel: Any, source: Any, rows: Any, depth: int) -> None:
    """`LANES` rows of any float type into as many lanes of a panel, which has room for `depth` rounded up to those."""
    whole = depth - depth % LANES
    for i in range(0, whole, LANES):
        store(at(panel, i * WIDTH), steps(LANES, WIDTH), transposed(load(at(source, i), rows, LANES)))
    if whole < depth:
        store(
            at(panel, whole * WIDTH),
            steps(LANES, WIDTH),
            transposed(load(at(source, whole), rows, LANES, depth - whole)),
        )
