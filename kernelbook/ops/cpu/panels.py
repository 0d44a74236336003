"""Products of f32, f16 and bf16 weights with many tokens.

Each worker transposes a panel of the weight, and reads the activations where they lie. A library GEMM copies both
operands, which costs as much as the arithmetic when the weight has few rows.

With many tokens it is bound by arithmetic, as XLA is. Taller tiles were measured to gain nothing, and prefetch to lose.
"""

import jax
from numba import types

from kernelbook.ops.cpu import bridge
from kernelbook.ops.cpu.bridge import argument, parameters, result
from kernelbook.ops.cpu.native import inlined, pointer, words
from kernelbook.ops.cpu.outer import HEIGHT, WIDTH, accumulate, transpose_in
from kernelbook.ops.cpu.routing import MORE, ROWS, RUNS, VALUES, K, Product, X, own_scratch, route, run_at
from kernelbook.ops.cpu.team import note
from kernelbook.ops.cpu.vector import ELEMENTS, LANES, at, listed, load, steps, store, zeros
from kernelbook.shapes import F32, ceil_div, round_up

_DEEPEST = 2048  # values of k in a panel, which then stays in L2
_TASKS_PER_WORKER = 8


def _kernel(dtype: str, lanes: int) -> bridge.Kernel:
    element = ELEMENTS[dtype]

    @inlined
    def kernel(job: int, task: int, worker: int) -> int:
        if task == 0:
            route(job)
            return 0
        p, y = parameters(job), result(job)
        rows, k, deepest = p[ROWS], p[K], p[MORE]
        number, run = divmod(task - 1, p[RUNS])
        matrix, _, count, inputs, outputs = run_at(job, run)
        panel, row = pointer(own_scratch(job) + worker * deepest * WIDTH * F32, types.float32), number * WIDTH
        for start in range(0, k if count else 0, deepest):
            depth, first, held = min(deepest, k - start), (matrix * rows + row) * k + start, words(note(job, worker))
            if held[0] != first + 1:  # the worker's last task may have had the same panel
                held[0] = first + 1
                for lane in range(0, min(WIDTH, rows - row), LANES):
                    w = at(argument(job, VALUES, element), first + lane * k)
                    transpose_in(at(panel, lane), w, steps(LANES, k, rows - row - lane), depth)
            x = at(argument(job, X, types.float32), start)
            for token in range(0, count, HEIGHT):
                some = steps(HEIGHT, 1, count - token)
                own, results = listed(at(inputs, token), some), listed(at(outputs, token), some)
                sums = load(at(y, row), results, lanes, rows - row) if start else zeros(HEIGHT, lanes)
                sums = accumulate(sums, panel, x, own, 1, depth, lanes)
                store(at(y, row), results, sums, rows - row)
        return 0

    return kernel


def launch(w: jax.Array, product: Product) -> bridge.Launch:
    panels, workers = ceil_div(product.rows, WIDTH), bridge.workers_for(product.flops, 0)
    deepest = round_up(ceil_div(product.k, ceil_div(product.k, _DEEPEST)), LANES)
    pieces = ceil_div(_TASKS_PER_WORKER * workers, panels * product.touched)  # of each matrix's tokens
    longest = round_up(ceil_div(product.typical, pieces), HEIGHT) * (1 if product.ids is None else 2)
    common = product.integers(longest)
    return bridge.Launch(
        _kernel,
        (w.dtype.name, WIDTH if product.rows > LANES else LANES),
        stages=[1, panels * product.runs(longest)],
        workers=workers,
        integers=[*common, deepest],
        scratch_bytes=common[-1] + workers * deepest * WIDTH * F32,
    )
