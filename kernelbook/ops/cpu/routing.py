"""The first stage of every matrix product: which tokens meet which matrix.

A *pair* is a token and its matrix: a slice of a batched weight, or an expert. Pairs are sorted by matrix and cut into
*runs*, so that a matrix is read once for each run, and an idle expert never.
"""

from typing import Any, NamedTuple

import jax
import numpy as np
from numba import types

from kernelbook.ops.cpu.bridge import argument, parameters, result, scratch
from kernelbook.ops.cpu.native import inlined, words
from kernelbook.shapes import ceil_div, round_up

X, IDS, VALUES, SCALES, SKETCH = range(5)  # a product's arguments
# Its parameters. The last few are places in scratch, and the kernel's own parameters follow.
ROWS, K, _PAIRS, _MATRICES, _ROUTED, _SHARING, LONGEST, RUNS, _ENDS, _INPUTS, _OUTPUTS, _OWN, MORE = range(13)
SETTLED = -1  # in place of a pair's input, once its result is final
_LEAST_TASK_BYTES, _TASKS_PER_WORKER = 48 << 10, 24


class Product(NamedTuple):
    """`matrices` of `rows` x `k`, times `x`. Without `ids`, each matrix takes an equal share of the rows of `x`."""

    matrices: int
    rows: int
    x: jax.Array  # (inputs, k)
    ids: jax.Array | None = None  # (pairs,), where neighbours may share an input

    @property
    def k(self) -> int:
        return self.x.shape[1]

    @property
    def pairs(self) -> int:
        return len(self.x if self.ids is None else self.ids)

    @property
    def touched(self) -> int:
        """The most matrices that are read."""
        return min(self.matrices, self.pairs)

    @property
    def typical(self) -> int:
        """Tokens for each matrix."""
        return ceil_div(self.pairs, self.touched)

    @property
    def flops(self) -> int:
        return 2 * self.pairs * self.rows * self.k

    @property
    def arguments(self) -> tuple[jax.Array, jax.Array]:
        return self.x, self.x if self.ids is None else self.ids

    def runs(self, longest: int) -> int:
        """The most that there can be."""
        if self.ids is None:
            return self.matrices * ceil_div(self.typical, longest)
        return self.touched + (self.pairs - self.touched) // longest

    def integers(self, longest: int) -> list[int]:
        """The parameters before `MORE`. The last is where the kernel's own scratch starts."""
        runs, routed = self.runs(longest), self.ids is not None
        places = np.cumsum([round_up(8 * n, 64) for n in (3 * runs, self.matrices, self.pairs, self.pairs)]).tolist()
        return [self.rows, self.k, self.pairs, self.matrices, routed, self.pairs // len(self.x), longest, runs, *places]


def task_bytes(weight_bytes: int, workers: int) -> int:
    """Of weights. Each task interrupts the stream from memory, and the last leaves other workers idle."""
    return max(_LEAST_TASK_BYTES, weight_bytes // (_TASKS_PER_WORKER * workers))


@inlined
def route(job: int) -> None:
    """A counting sort. A pair whose id is out of range gets a row of NaN, and no place in any run."""
    p, ids, y = parameters(job), argument(job, IDS, types.int32), result(job)
    runs, ends = words(scratch(job)), words(scratch(job) + p[_ENDS])
    inputs, outputs = words(scratch(job) + p[_INPUTS]), words(scratch(job) + p[_OUTPUTS])
    pairs, matrices = p[_PAIRS], p[_MATRICES]
    for matrix in range(matrices):
        ends[matrix] = 0 if p[_ROUTED] else pairs // matrices
    for pair in range(pairs * p[_ROUTED]):
        if 0 <= ids[pair] < matrices:
            ends[ids[pair]] += 1
    run, first = 0, 0
    for matrix in range(matrices):
        stop, ends[matrix] = first + ends[matrix], first
        while first < stop:
            count = min(p[LONGEST], stop - first)
            runs[3 * run], runs[3 * run + 1], runs[3 * run + 2] = matrix, first, count
            run, first = run + 1, first + count
    for spare in range(3 * run, 3 * p[RUNS]):
        runs[spare] = 0
    for pair in range(pairs):
        matrix = ids[pair] if p[_ROUTED] else pair // (pairs // matrices)
        if 0 <= matrix < matrices:
            inputs[ends[matrix]], outputs[ends[matrix]] = pair // p[_SHARING] * p[K], pair * p[ROWS]
            ends[matrix] += 1
        else:
            for row in range(p[ROWS]):
                y[pair * p[ROWS] + row] = np.nan


@inlined
def drop_settled(job: int) -> None:
    """Each run keeps the pairs that need another round."""
    base, p = scratch(job), parameters(job)
    runs, inputs, outputs = words(base), words(base + p[_INPUTS]), words(base + p[_OUTPUTS])
    for run in range(p[RUNS]):
        first = kept = runs[3 * run + 1]
        for pair in range(first, first + runs[3 * run + 2]):
            if inputs[pair] != SETTLED:
                inputs[kept], outputs[kept] = inputs[pair], outputs[pair]
                kept += 1
        runs[3 * run + 2] = kept - first


@inlined
def run_at(job: int, run: int) -> tuple[int, int, int, Any, Any]:
    """Its matrix, the number of its first pair and its length, and where its pairs are in x and in the result."""
    base, p = scratch(job), parameters(job)
    matrix, first, count = words(base)[3 * run], words(base)[3 * run + 1], words(base)[3 * run + 2]
    return matrix, first, count, words(base + p[_INPUTS] + 8 * first), words(base + p[_OUTPUTS] + 8 * first)


@inlined
def own_scratch(job: int) -> int:
    return scratch(job) + parameters(job)[_OWN]
