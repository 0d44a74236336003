"""Kernels that only read, or only multiply: the ceilings of this machine's roofline."""

import jax
import numpy as np
from numba import types

from kernelbook.ops.cpu import bridge
from kernelbook.ops.cpu.bridge import argument, parameters, result
from kernelbook.ops.cpu.native import inlined
from kernelbook.ops.cpu.routing import task_bytes
from kernelbook.ops.cpu.vector import (
    LANES,
    REGISTERS,
    Packing,
    at,
    bits,
    dotter,
    floats,
    fma,
    load,
    prefetch,
    steps,
    store,
    total,
    totals,
    zeros,
)
from kernelbook.shapes import F32, ceil_div, round_up

_LINE, _AHEAD = 16, 1024  # floats. The streams share the distance of the prefetch
_CHAINS, _TURNS, _TASKS = 12 if REGISTERS > 16 else 8, 1 << 14, 256


def _reader(count: int) -> bridge.Kernel:
    @inlined
    def kernel(job: int, task: int, worker: int) -> int:
        length, piece = parameters(job)[0], parameters(job)[1]
        data, streams, sums = argument(job, 0, types.float32), steps(count, length), zeros(count, _LINE)
        for i in range(task * piece, min((task + 1) * piece, length), _LINE):
            prefetch(at(data, i + _AHEAD // count), streams, 1)
            sums = sums + load(at(data, i), streams, _LINE)
        store(result(job), task, total(totals(sums, count)))
        return 0

    return kernel


def read(data: jax.Array, after: jax.Array, streams: int = 4) -> jax.Array:
    """Sums that add up to that of `data`, whose length is a multiple of 64. It waits for `after`."""
    length, workers = len(data) // streams, bridge.cores()
    piece = round_up(task_bytes(data.nbytes, workers) // (F32 * streams), _LINE)
    tasks = ceil_div(length, piece)
    return bridge.Launch(_reader, (streams,), [tasks], workers, [length, piece])((tasks,), data, after)


def _multiplier(integers: bool, lanes: int) -> bridge.Kernel:
    dots_of = dotter(Packing(8), 15, LANES, range(8))

    @inlined
    def kernel(job: int, task: int, worker: int) -> int:
        data, words = argument(job, 0, types.float32), argument(job, 0, types.int32)
        sums, factor = load(data, steps(_CHAINS, 1), lanes), load(data, 0, lanes)
        if integers:
            for turn in range(_TURNS // 8):
                start = bits(zeros(_CHAINS, 1))
                sums = sums + floats(dots_of(start, words, 0, at(words, turn & 7)))
        else:
            for _ in range(_TURNS):
                sums = fma(sums, factor, factor)
        store(at(result(job), task * _CHAINS), steps(_CHAINS, 1), total(sums))
        return 0

    return kernel


def operations(integers: bool, lanes: int = LANES) -> int:
    """Those of one call of `multiply`."""
    return 2 * _TASKS * _TURNS * _CHAINS * lanes * (4 if integers else 1)


def multiply(integers: bool, lanes: int = LANES) -> jax.Array:
    """Multiply-adds of f32, or dots of blocks of 4-bit and 8-bit integers that are added up in f32."""
    launch = bridge.Launch(_multiplier, (integers, lanes), [_TASKS], bridge.cores(), [])
    return launch((_TASKS * _CHAINS,), np.full(256, 0.5, np.float32))
