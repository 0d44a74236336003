"""What C has and Numba lacks: raw pointers, atomics, indirect calls, and compiled code that is safe to keep on disk."""

import gc
import hashlib
import pickle
import re
import sys
import uuid
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import FunctionType
from typing import Any

import llvmlite
import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.caching import NullCache
from numba.core.ccallback import CFunc
from numba.core.compiler import CompileResult
from numba.core.registry import cpu_target
from numba.core.serialize import dumps
from numba.extending import intrinsic

from kernelbook import files, formats
from kernelbook.ops import interleaving, sketches

_I64 = ir.IntType(64)
_CHECKSUM_BYTES = hashlib.sha256().digest_size

# Kernels must not raise or allocate: an exception in a cfunc would look like success to XLA.
_OPTIONS = {"error_model": "numpy", "_nrt": False}
inlined = numba.njit(forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)


@intrinsic
def pointer(typing: Any, address: Any, element: Any) -> Any:
    """The memory at `address`, indexed as an array of `element`."""
    result = types.CPointer(element.instance_type)

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(result))

    return result(types.int64, element), build


@inlined
def words(address: int) -> Any:
    return pointer(address, types.int64)


@intrinsic
def fetch_add(typing: Any, address: Any, amount: Any) -> Any:
    """Atomically add to the int64 at `address`, and return what it held."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.atomic_rmw("add", builder.inttoptr(args[0], _I64.as_pointer()), args[1], "acq_rel")

    return types.int64(types.int64, types.int64), build


@intrinsic
def exchange(typing: Any, address: Any, expected: Any, value: Any) -> Any:
    """Atomically set the int64 at `address` if it is as `expected`, and say whether it was."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        outcome = builder.cmpxchg(builder.inttoptr(args[0], _I64.as_pointer()), args[1], args[2], "acq_rel", "acquire")
        return builder.extract_value(outcome, 1)

    return types.boolean(*[types.int64] * 3), build


@intrinsic
def peek(typing: Any, address: Any) -> Any:
    """The int64 at `address`, with all that its writer wrote before it."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load_atomic(builder.inttoptr(args[0], _I64.as_pointer()), "acquire", 8, typ=_I64)

    return types.int64(types.int64), build


@intrinsic
def call(typing: Any, function: Any, a: Any, b: Any, c: Any) -> Any:
    """Call the C function at an address. One that takes fewer than three words ignores the rest."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        target = builder.inttoptr(args[0], ir.FunctionType(_I64, [_I64] * 3).as_pointer())
        return builder.call(target, args[1:])

    return types.int64(*[types.int64] * 4), build


@intrinsic(prefer_literal=True)
def symbol(typing: Any, name: Any) -> Any:
    """The address of a linker symbol. Unlike a number, it stays right in code loaded from the cache."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        declared = cgutils.get_or_insert_function(builder.module, ir.FunctionType(_I64, []), name.literal_value)
        return builder.ptrtoint(declared, _I64)

    return types.int64(name), build


@cache
def cache_folder() -> Path:
    """It is named after all that decides a kernel's machine code, apart from the kernel's own name."""
    paths = sorted(Path(__file__).parent.rglob("*.py"))
    paths += [Path(str(module.__file__)) for module in (formats, interleaving, sketches)]
    sources = b"".join(path.read_bytes() for path in paths)
    processor = cpu_target.target_context.codegen().magic_tuple()
    compilers = sys.implementation.cache_tag, numba.__version__, llvmlite.__version__
    return files.cache_root() / hashlib.sha256(sources + repr((processor, compilers)).encode()).hexdigest()[:16]


class KernelCache(NullCache):
    """What Numba asks for a function before it compiles it, and gives the function to afterwards.

    Numba's own cache runs whatever bytes it finds, and sees edits to a function's own file only. Here a kernel is one
    file, which is replaced whole and starts with a checksum. A file that fails it is compiled and written again.
    """

    def __init__(self, folder: Path, name: str) -> None:
        self.path = folder / f"{name}.nbc"

    def _checksum(self, code: bytes) -> bytes:
        """It covers the names of the file and its folder, so that a whole file of another kernel fails it too."""
        return hashlib.sha256(f"{self.path.parent.name}/{self.path.name}".encode() + code).digest()

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            stored = self.path.read_bytes()
        except OSError:
            return None
        code = stored[_CHECKSUM_BYTES:]
        if stored[:_CHECKSUM_BYTES] != self._checksum(code):
            return None
        context.refresh()
        return CompileResult._rebuild(context, *pickle.loads(code))

    def save_overload(self, signature: Any, compiled: Any) -> None:
        if compiled.library.has_dynamic_globals:  # addresses that hold in this process only
            return
        code = dumps(compiled._reduce())
        draft = self.path.with_name(f".{uuid.uuid4().hex}.part")
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            draft.write_bytes(self._checksum(code) + code)
            draft.replace(self.path)
        except OSError:  # the cache is read-only or full, so each process compiles
            with suppress(OSError):
                draft.unlink()


def compile_c(name: str, body: Any) -> Any:
    """An `inlined` function as a C function from three int64 words to one, compiled now or loaded from the cache.

    The cache knows it by `name` alone, so that must identify it.
    """
    source = body.py_func  # to call `body` would compile it twice
    function = FunctionType(source.__code__, source.__globals__, closure=source.__closure__)
    function.__qualname__ = re.sub(r"\W+", "_", name)  # Numba names its symbols after this
    compiled = CFunc(function, ((types.int64,) * 3, types.int64), locals={}, options=dict(_OPTIONS))
    compiled._cache = KernelCache(cache_folder(), function.__qualname__)  # `numba.cfunc` has no argument for it
    was_collecting = gc.isenabled()
    gc.disable()  # it would take an eighth of the time
    try:
        compiled.compile()
    finally:
        if was_collecting:
            gc.enable()
    return compiled
