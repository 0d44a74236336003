"""Runs every kernel with each operand, result and scratch against a guard page. A stray access ends the process.

XLA would allocate the results itself, so this calls the handler with a frame of its own making.
"""

import ctypes
import mmap
import sys
from itertools import product

import jax
import numpy as np

import kernelbook as kb
from kernelbook.formats import FORMATS
from kernelbook.ops import reference
from kernelbook.ops.cpu import bridge, dispatch, ffi

PAGE, LIBC = mmap.PAGESIZE, ctypes.CDLL(None)


def guarded(array, at_end):
    pages = -(-array.nbytes // PAGE) * PAGE
    memory = np.frombuffer(mmap.mmap(-1, pages + 2 * PAGE), np.uint8)
    for guard in (0, PAGE + pages):
        assert LIBC.mprotect(ctypes.c_void_p(memory.ctypes.data + guard), PAGE, 0) == 0
    copy = memory[PAGE + (pages - array.nbytes) * at_end :][: array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


@ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.POINTER(ctypes.c_int64))
def run_at_once(request):
    """XLA's ThreadPool_Schedule. The helper does every task, in the scratch of worker 1."""
    ctypes.CFUNCTYPE(None, ctypes.c_int64)(request[3])(request[4])
    return 0


def ffi_call(at_end):
    def call(outputs, arrays, settings):
        kept = []

        def struct(fields):
            kept.append(np.array([fields.get(word, 0) for word in range(32)], np.int64))
            return kept[-1].ctypes.data

        def buffers(arrays):
            return struct({i: struct({ffi.BUFFER_DATA: array.ctypes.data}) for i, array in enumerate(arrays)})

        arrays = [guarded(np.asarray(array), at_end) for array in arrays]
        poison = (np.full(np.prod(o.shape) * o.dtype.itemsize, 0xFF, np.uint8).view(o.dtype) for o in outputs)
        results = [guarded(array.reshape(o.shape), at_end) for array, o in zip(poison, outputs, strict=True)]
        frame = {
            ffi.FRAME_API: struct({ffi.API_SCHEDULE: ctypes.cast(run_at_once, ctypes.c_void_p).value}),
            ffi.FRAME_ARGS: ffi.ARGS_BYTES,
            ffi.FRAME_ATTRS: ffi.ATTRS_BYTES,
            ffi.FRAME_ARG_LIST: buffers(arrays),
            ffi.FRAME_RET_LIST: buffers(results),
            ffi.FRAME_ATTR_LIST: struct({0: struct({ffi.ARRAY_DATA: settings.ctypes.data})}),
        }
        assert bridge._compiled["kernelbook"][1].ctypes(struct(frame), 0, 0) == 0
        return [jax.numpy.array(result) for result in results]

    return lambda _, outputs, **__: lambda *arrays, settings: call(outputs, arrays, settings)


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


@jax.disable_jit(False)
def dequantized(w):
    """As one program. Op by op, XLA would compile dozens for each type and shape."""
    return np.asarray(kb.dequantize(w))


def check(result, expected):
    assert reference.nmse(result, expected) < 5e-4


dispatch.mul_mat = dispatch.mul_mat.fun  # its rule for vmap would trace it
for at_end in (False, True):
    jax.ffi.ffi_call, bridge.workers_for = ffi_call(at_end), lambda *_, workers=1 + at_end: workers
    with jax.disable_jit():
        shapes = [(1, 1, 1), (37, 77, 3), (49, 2100, 15), (17, 16400, 27)]
        tall = "q4_0", (2050, 1, 5)  # its sketch has two groups
        for type, (rows, k, tokens) in [*product(sys.argv[1:] or ["f32", "f16", *FORMATS], shapes), tall]:
            k += 0 if type[0] == "f" else -k % FORMATS[type].values
            w, x = kb.quantize(normal(3, rows, k) + 1, type), normal(3, tokens, k) + 1
            values = dequantized(w)
            check(kb.mul_mat(w, x), reference.mul_mat(values, x))
            x, ids = x.swapaxes(0, 1), np.full((tokens, 3), 2) * (normal(tokens, 3) > -1)
            check(kb.mul_mat_id(w, x, ids), reference.mul_mat_id(values, x, ids))
            x[::2, :, 0] *= 1e3  # some tokens need a second round, and NaN a third
            x[0, 0, 0] = np.nan
            assert np.isnan(kb.mul_mat_id(w, x, ids)[0, 0]).all()
        for heads, tokens, kv, dk, dv in [
            (2, 1, 1, 64, 48),
            (6, 1, 301, 64, 48),
            (6, 5, 97, 64, 48),
            (2, 1, 5, 21, 19),
            (6, 47, 203, 21, 37),
        ]:
            k, v, mask = (normal(*shape).astype(np.float16) for shape in [(2, kv, dk), (2, kv, dv), (tokens, kv)])
            operands, sinks = (normal(heads, tokens, dk), k, v, np.where(mask > 1, -np.inf, mask)), normal(heads)
            check(kb.flash_attn_ext(*operands, sinks=sinks), reference.flash_attn_ext(*operands, sinks=sinks))
        for type, (tokens, kv) in product(["q8_0", "q4_0"], [(1, 1), (1, 301), (47, 203)]):
            k, v = (kb.quantize(normal(2, kv, size), type) for size in (64, 96))
            q, mask = normal(6, tokens, 64), np.where(normal(tokens, kv) > 1, -np.inf, 0).astype(np.float16)
            check(kb.flash_attn_ext(q, k, v, mask), reference.flash_attn_ext(q, *map(dequantized, (k, v)), mask))
print("passed")
