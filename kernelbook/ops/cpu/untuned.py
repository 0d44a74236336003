"""An f32 GEMV with the habits of the old ET vector kernel, to measure here what leaving them gains."""

import jax
from numba import types

from kernelbook.ops.cpu import bridge
from kernelbook.ops.cpu.bridge import argument, parameters, result
from kernelbook.ops.cpu.vector import LANES, fma, load, total, zeros


def _kernel(job: int, task: int) -> int:
    w, x, y = argument(job, 0, types.float32), argument(job, 1, types.float32), result(job)
    rows, k = parameters(job)[0], parameters(job)[1]
    whole = k - k % (2 * LANES)
    for row in range(rows):
        y[row] = 0
        for i in range(0, whole, 2 * LANES):
            lanes = fma(load(w, row * k + i), load(x, i), zeros())
            y[row] += total(fma(load(w, row * k + i + LANES), load(x, i + LANES), lanes))
        for i in range(whole, k):
            y[row] += w[row * k + i] * x[i]
    return 0


def gemv(w: jax.Array, x: jax.Array) -> jax.Array:
    """(rows, k), (1, k) -> (1, rows) on one thread, with every block summed across lanes and into memory."""
    return bridge.launch("untuned gemv", _kernel, (w, x), (1, len(w)), 1, w.shape)
