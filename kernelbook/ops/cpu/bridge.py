"""The one bridge from XLA to the Numba kernels.

A kernel is a function `(job, task, worker)` that does one of a call's tasks. The handler works on them with
helpers from XLA's own thread pool. Numba's threads are no option: its fallback layer aborts the process when two
calls overlap.
"""

import ctypes
import threading
import warnings
import zlib
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import numpy as np
from llvmlite import binding
from numba import types

from kernelbook import machine
from kernelbook.ops.cpu import ffi, team
from kernelbook.ops.cpu.native import call, compile_c, inlined, pointer, symbol, words
from kernelbook.ops.cpu.team import FRAME, MOST_STAGES

Kernel = Callable[[int, int, int], int]

_TARGET = "kernelbook"
# The words of a call's one attribute; the kernel's own parameters follow.
_KERNEL_ID, _WORKERS, _TASKS, _PARAMETERS = 0, 1, 2, 2 + MOST_STAGES
# The words of the table that the handler finds by its symbol; (id, address) pairs of kernels follow.
_HELPER, _VERSION, _MESSAGE, _KERNELS = 0, 1, 2, 3
_LEAST_SHARE = 4e-6  # seconds of work that are worth another thread

_table = (ctypes.c_int64 * 1024)()
_spare = (ctypes.c_int64 * 5)()
_lobby = (ctypes.c_int64 * team.LOBBY_WORDS)()
_message = ctypes.create_string_buffer(b"kernelbook's CPU kernel could not start; use implementation='xla'")
_compiled: dict[Any, Any] = {}  # keeps the machine code alive
_lock = threading.RLock()


@inlined
def _attribute(frame: int) -> int:
    return words(words(words(frame)[ffi.FRAME_ATTR_LIST])[0])[ffi.ARRAY_DATA]


@inlined
def parameters(job: int) -> Any:
    """The integers given to `launch`."""
    return words(_attribute(words(job)[FRAME]) + 8 * _PARAMETERS)


@inlined
def address_of_argument(job: int, index: int) -> int:
    buffers = words(words(words(job)[FRAME])[ffi.FRAME_ARG_LIST])
    return words(buffers[index])[ffi.BUFFER_DATA]


@inlined
def argument(job: int, index: int, element: Any) -> Any:
    return pointer(address_of_argument(job, index), element)


@inlined
def _output(job: int, index: int) -> int:
    return words(words(words(words(job)[FRAME])[ffi.FRAME_RET_LIST])[index])[ffi.BUFFER_DATA]


@inlined
def result(job: int) -> Any:
    return pointer(_output(job, 0), types.float32)


@inlined
def scratch(job: int) -> int:
    """The address of the call's scratch memory, which starts on a cache line and holds anything."""
    return (_output(job, 1) + 63) & -64


@inlined
def _ask(frame: int, function: int, request: int, size: int, a: int, b: int, c: int) -> int:
    """Call one of XLA's functions with a struct of up to three fields. Returns its error, or 0."""
    fields = words(request)
    fields[ffi.SIZE], fields[ffi.EXTENSION], fields[2], fields[3], fields[4] = size, 0, a, b, c
    return call(words(words(frame)[ffi.FRAME_API])[function], request, 0, 0)


@inlined
def _recruit(job: int, frame: int, helper: int, wanted: int) -> None:
    """Ask the pool for helpers. If it has none, this thread does every task itself."""
    context, request = words(frame)[ffi.FRAME_CONTEXT], job + 8 * team.REQUEST
    for _ in range(wanted):
        team.share(job, 1)
        error = _ask(frame, ffi.API_SCHEDULE, request, 40, context, helper, job)
        if error:
            team.share(job, -1)
            _ask(frame, ffi.API_ERROR_DESTROY, request, 24, error, 0, 0)
            return
    if wanted:
        team.give_way()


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


@inlined
def _handler(frame: int, _: int, __: int) -> int:
    table = words(symbol("kernelbook_table"))
    extension = words(frame)[ffi.EXTENSION]
    if extension and words(extension)[ffi.EXTENSION_TYPE] & 0xFFFFFFFF == ffi.METADATA_QUERY:
        metadata = words(words(extension)[ffi.EXTENSION_METADATA])
        metadata[ffi.METADATA_VERSION] = ffi.VERSION_BYTES
        metadata[ffi.METADATA_VERSION_NUMBERS] = table[_VERSION]
        metadata[ffi.METADATA_TRAITS] = 0
        return 0
    kernel = _find_kernel(frame, table)
    settings = words(_attribute(frame)) if kernel else table
    round, again = 0, 1
    while again:
        job = team.new_job(settings[_WORKERS]) if kernel else 0
        if not job:
            spare = symbol("kernelbook_spare")  # racing threads write the same request here
            return _ask(frame, ffi.API_ERROR_CREATE, spare, 28, table[_MESSAGE], ffi.INTERNAL_ERROR, 0)
        fields = words(job)
        fields[FRAME], fields[team.KERNEL], fields[team.ROUND] = frame, kernel, round
        for stage in range(MOST_STAGES):
            fields[team.TASKS + stage] = settings[_TASKS + stage]
        if settings[_WORKERS] > 1:
            fields[team.CORE] = team.current_core()
            _recruit(job, frame, table[_HELPER], team.hand_out(job, symbol("kernelbook_lobby"), settings[_WORKERS] - 1))
        team.work(job, np.int64(0))  # Numba would compile it again for a literal
        round, again = round + 1, fields[team.AGAIN]
        team.share(job, -1)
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
    for name, memory in {"table": _table, "spare": _spare, "lobby": _lobby}.items():
        binding.add_symbol(f"kernelbook_{name}", ctypes.addressof(memory))
    helper, handler = compile_c("helper", team.helper), compile_c("handler", _handler)
    # A helper may still be waiting in the lobby when Python exits, so none of this is ever freed.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((helper, _lobby)))
    major, minor = ffi.version(ffi.header())
    _table[:_KERNELS] = [helper.address, major | minor << 32, ctypes.addressof(_message)]
    jax.ffi.register_ffi_target(_TARGET, jax.ffi.pycapsule(handler.ctypes), platform="cpu")
    _compiled[_TARGET] = helper, handler


def _register(name: str, build: Callable[[], Kernel]) -> int:
    """Compile on first use. The id is the same in every process, so JAX's own caches stay valid."""
    kernel_id = zlib.crc32(name.encode()) + 1
    with _lock:
        if _TARGET not in _compiled:
            _register_handler()
        if name not in _compiled:
            compiled = compile_c(name, build())
            entry = _KERNELS + 2 * (len(_compiled) - 1)
            _table[entry + 1], _table[entry] = compiled.address, kernel_id
            _compiled[name] = compiled
    return kernel_id


def cores() -> int:
    """How many threads a call may use."""
    return min(machine.cores(), team.MOST_WORKERS)


def workers_for(flops: float, size: float) -> int:
    """For a call of so many operations and bytes, from rough rates of one core."""
    return int(min(max((flops / 1e11 + size / 3e10) / _LEAST_SHARE, 1), cores()))


class Launch(NamedTuple):
    """A kernel, and the sizes of one call. The caller has checked the shapes."""

    build: Callable[..., Kernel]
    variant: tuple[Any, ...]  # the arguments of `build`: each set is compiled once
    stages: Sequence[int]  # their tasks are numbered on from one stage to the next
    workers: int
    integers: Sequence[int]
    scratch_bytes: int = 0

    def __call__(self, shape: Sequence[int], *arrays: Any) -> jax.Array:
        """Run the tasks, to fill an f32 array of `shape`."""
        name = " ".join(map(str, [self.build.__module__.rpartition(".")[2], self.build.__name__, *self.variant]))
        stages = [*self.stages, *[0] * MOST_STAGES][:MOST_STAGES]
        kernel = _register(name, partial(self.build, *self.variant))
        settings = np.array([kernel, min(self.workers, max(*stages, 1)), *stages, *self.integers], np.int64)
        outputs = jax.ShapeDtypeStruct(shape, np.float32), jax.ShapeDtypeStruct([self.scratch_bytes + 64], np.uint8)
        return jax.ffi.ffi_call(_TARGET, outputs, vmap_method="sequential")(*arrays, settings=settings)[0]
