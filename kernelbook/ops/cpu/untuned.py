"""An f32 GEMV with the habits of the old ET vector kernel, to measure here what leaving them gains."""

import jax
from numba import types

from kernelbook.ops.cpu import bridge
from kernelbook.ops.cpu.bridge import argument, parameters, result
from kernelbook.ops.cpu.native import inlined
from kernelbook.ops.cpu.vector import load, store, total

_BLOCK = 16


def _kernel() -> bridge.Kernel:
    @inlined
    def kernel(job: int, task: int, worker: int) -> int:
        w, x, y = argument(job, 0, types.float32), argument(job, 1, types.float32), result(job)
        rows, k = parameters(job)[0], parameters(job)[1]
        whole = k - k % _BLOCK
        for row in range(rows):
            y[row] = 0
            for i in range(0, whole, _BLOCK):
                store(y, row, total(load(w, row * k + i, _BLOCK) * load(x, i, _BLOCK)) + y[row])
            for i in range(whole, k):
                y[row] += w[row * k + i] * x[i]
        return 0

    return kernel


def gemv(w: jax.Array, x: jax.Array) -> jax.Array:
    """(rows, k), (1, k) -> (1, rows) on one thread, with every block summed across lanes and into memory."""
    return bridge.Launch(_kernel, (), [1], 1, w.shape)((1, len(w)), w, x)
