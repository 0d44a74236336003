"""The one bridge from XLA to the Numba kernels.

A kernel is a function `(job, task)` that does one of a call's independent tasks. The handler offers the
tasks to XLA's own thread pool and works on them too, so it finishes even when the pool is busy. Numba's
threads are no option: its fallback layer aborts the process when two calls overlap.
"""

import ctypes
import threading
import warnings
import zlib
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import jax
import numpy as np
from llvmlite import binding
from numba import types

from kernelbook.ops.cpu import ffi
from kernelbook.ops.cpu.cores import current_core, give_way, leave_core
from kernelbook.ops.cpu.native import call, compile_c, fetch_add, inlined, pointer, symbol, words

Kernel = Callable[[int, int], int]

_TARGET = "kernelbook"
# The words of a job, with the two contended counters on lines of their own. It lives on the heap, since a
# helper may start after the call has returned.
_NEXT, _DONE, _JOB_WORDS = 0, 8, 27
_OWNERS, _TASKS, _KERNEL, _FRAME, _THREADS, _CORE, _REQUEST = range(16, 23)
# The words of a call's one attribute; the kernel's own parameters follow.
_KERNEL_ID, _TASK_COUNT, _PARAMETERS = 0, 1, 2
# The words of the table that the handler finds by its symbol; (id, address) pairs of kernels follow.
_HELPER, _VERSION, _MESSAGE, _KERNELS = 0, 1, 2, 3

_table = (ctypes.c_int64 * 512)()
_spare = (ctypes.c_int64 * 5)()
_message = ctypes.create_string_buffer(b"kernelbook's CPU kernel could not start; use implementation='xla'")
_compiled: dict[Any, Any] = {}  # keeps the machine code alive
_lock = threading.RLock()


@inlined
def _attribute(frame: int) -> int:
    return words(words(words(frame)[ffi.FRAME_ATTR_LIST])[0])[ffi.ARRAY_DATA]


@inlined
def parameters(job: int) -> Any:
    """The integers given to `launch`."""
    return words(_attribute(words(job)[_FRAME]) + 8 * _PARAMETERS)


@inlined
def argument(job: int, index: int, element: Any) -> Any:
    buffers = words(words(words(job)[_FRAME])[ffi.FRAME_ARG_LIST])
    return pointer(words(buffers[index])[ffi.BUFFER_DATA], element)


@inlined
def result(job: int) -> Any:
    buffers = words(words(words(job)[_FRAME])[ffi.FRAME_RET_LIST])
    return pointer(words(buffers[0])[ffi.BUFFER_DATA], types.float32)


@inlined
def _work(job: int) -> None:
    while True:
        task = fetch_add(job + 8 * _NEXT, 1)
        if task >= words(job)[_TASKS]:
            return
        call(words(job)[_KERNEL], job, task, 0)
        fetch_add(job + 8 * _DONE, 1)


@inlined
def _release(job: int) -> None:
    if fetch_add(job + 8 * _OWNERS, -1) == 1:
        call(symbol("free"), job, 0, 0)


def _helper(job: int) -> int:
    if fetch_add(job + 8 * _NEXT, 0) < words(job)[_TASKS]:
        leave_core(words(job)[_CORE])
    _work(job)
    _release(job)
    return 0


@inlined
def _ask(frame: int, function: int, request: int, size: int, a: int, b: int, c: int) -> int:
    """Call one of XLA's functions with a struct of up to three fields. Returns its error, or 0."""
    fields = words(request)
    fields[ffi.SIZE], fields[ffi.EXTENSION], fields[2], fields[3], fields[4] = size, 0, a, b, c
    return call(words(words(frame)[ffi.FRAME_API])[function], request, 0, 0)


@inlined
def _recruit(job: int, frame: int, helper: int) -> None:
    """Ask the pool for helpers. If it has none, this thread does every task itself."""
    context, request = words(frame)[ffi.FRAME_CONTEXT], job + 8 * _REQUEST
    error = _ask(frame, ffi.API_NUM_THREADS, request, 32, context, job + 8 * _THREADS, 0)
    for _ in range(min(words(job)[_THREADS], words(job)[_TASKS]) - 1):
        fetch_add(job + 8 * _OWNERS, 1)
        error = _ask(frame, ffi.API_SCHEDULE, request, 40, context, helper, job)
        if error:
            fetch_add(job + 8 * _OWNERS, -1)
            break
    if error:
        _ask(frame, ffi.API_ERROR_DESTROY, request, 24, error, 0, 0)


@inlined
def _find_kernel(frame: int, table: Any) -> int:
    """The address of the call's kernel, or 0 if it is unknown or the frame is not as described."""
    f = words(frame)
    if f[ffi.FRAME_ARGS] != ffi.ARGS_BYTES or f[ffi.FRAME_ATTRS] != ffi.ATTRS_BYTES:
        return 0
    entry = _KERNELS
    while table[entry] and table[entry] != words(_attribute(frame))[_KERNEL_ID]:
        entry += 2
    return table[entry + 1]


def _handler(frame: int) -> int:
    table = words(symbol("kernelbook_table"))
    extension = words(frame)[ffi.EXTENSION]
    if extension and words(extension)[ffi.EXTENSION_TYPE] & 0xFFFFFFFF == ffi.METADATA_QUERY:
        metadata = words(words(extension)[ffi.EXTENSION_METADATA])
        metadata[ffi.METADATA_VERSION] = ffi.VERSION_BYTES
        metadata[ffi.METADATA_VERSION_NUMBERS] = table[_VERSION]
        metadata[ffi.METADATA_TRAITS] = 0
        return 0
    kernel = _find_kernel(frame, table)
    job = call(symbol("calloc"), _JOB_WORDS, 8, 0) if kernel else 0
    if not job:
        spare = symbol("kernelbook_spare")  # racing threads write the same request here
        return _ask(frame, ffi.API_ERROR_CREATE, spare, 28, table[_MESSAGE], ffi.INTERNAL_ERROR, 0)
    tasks = words(_attribute(frame))[_TASK_COUNT]
    fields = words(job)
    fields[_OWNERS], fields[_TASKS], fields[_KERNEL], fields[_FRAME] = 1, tasks, kernel, frame
    if tasks > 1:
        fields[_CORE] = current_core()
        _recruit(job, frame, table[_HELPER])
        give_way()
    _work(job)
    while fetch_add(job + 8 * _DONE, 0) < tasks:
        give_way()
    _release(job)
    return 0


@cache
def _mismatch() -> str | None:
    if reason := ffi.mismatch(ffi.header()):
        warnings.warn(f"kernelbook's tuned CPU kernels are off, and XLA runs instead: {reason}", stacklevel=2)
    return reason


def refusal() -> str | None:
    """Why the tuned kernels cannot run here, if they cannot."""
    if jax.default_backend() != "cpu":
        return f"JAX's default back end is {jax.default_backend()}; set JAX_PLATFORMS=cpu"
    return _mismatch()


def _register_handler() -> None:
    binding.add_symbol("kernelbook_table", ctypes.addressof(_table))
    binding.add_symbol("kernelbook_spare", ctypes.addressof(_spare))
    helper, handler = compile_c(_helper, 1), compile_c(_handler, 1)
    major, minor = ffi.version(ffi.header())
    _table[:_KERNELS] = [helper.address, major | minor << 32, ctypes.addressof(_message)]
    jax.ffi.register_ffi_target(_TARGET, jax.ffi.pycapsule(handler.ctypes), platform="cpu")
    _compiled[_TARGET] = helper, handler


def _register(name: str, kernel: Kernel) -> int:
    """Compile on first use. The id is the same in every process, so JAX's own caches stay valid."""
    kernel_id = zlib.crc32(name.encode()) + 1
    with _lock:
        if _TARGET not in _compiled:
            _register_handler()
        if name not in _compiled:
            compiled = compile_c(kernel, 2)
            entry = _KERNELS + 2 * (len(_compiled) - 1)
            _table[entry + 1], _table[entry] = compiled.address, kernel_id
            _compiled[name] = compiled
    return kernel_id


def launch(
    name: str, kernel: Kernel, arrays: Sequence[jax.Array], shape: Sequence[int], tasks: int, integers: Sequence[int]
) -> jax.Array:
    """Run `kernel` once for each task, to fill an f32 array of `shape`. The caller has checked the shapes."""
    settings = np.array([_register(name, kernel), tasks, *integers], np.int64)
    return jax.ffi.ffi_call(_TARGET, jax.ShapeDtypeStruct(shape, np.float32))(*arrays, settings=settings)
