"""Builds of ggml, loaded as shared libraries, and ops in their graphs: a peer in the benchmark, and the tests' oracle.

The benchmark uses only functions, and no field of a struct, since those of ggml and of ik_llama.cpp differ.
"""

import ctypes
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from ctypes import CFUNCTYPE, POINTER, c_bool, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p
from functools import cache, lru_cache
from importlib.util import find_spec
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np

from kernelbook.errors import InputError
from kernelbook.ops.weights import Weight, stored_rows
from kernelbook.shapes import TYPE_NAMES

_FEATURES = "avx2 avx_vnni avx512 avx512_vnni amx_int8 neon dotprod matmul_int8 sve llamafile"
_MOST_TENSORS = 2048
_TYPE_NUMBERS = {name: number for number, name in TYPE_NAMES.items()}
_stored_rows = lru_cache(1)(stored_rows)  # one weight goes into many tensors
_quiet = CFUNCTYPE(None, c_int, c_char_p, c_void_p)(lambda *_: None)


class _ContextOptions(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("memory", c_void_p), ("no_alloc", c_bool))


_P = c_void_p
# What each returns, and then what it takes.
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "ggml_init": (_P, _ContextOptions),
    "ggml_free": (None, _P),
    "ggml_log_set": (None, _P, _P),
    "ggml_version": (c_char_p,),
    "ggml_tensor_overhead": (c_size_t,),
    "ggml_graph_overhead": (c_size_t,),
    "ggml_new_graph": (_P, _P),
    "ggml_new_tensor": (_P, _P, c_int, c_int, _P),
    "ggml_get_data": (_P, _P),
    "ggml_nelements": (c_int64, _P),
    "ggml_mul_mat": (_P, _P, _P, _P),
    "ggml_mul_mat_id": (_P, _P, _P, _P, _P),
    "ggml_flash_attn_ext": (_P, _P, _P, _P, _P, _P, c_float, c_float, c_float),
    "ggml_flash_attn_ext_set_prec": (None, _P, c_int),
    "ggml_prec_set_acc": (c_bool, _P, c_int),
    "ggml_flash_attn_ext_add_sinks": (None, _P, _P),
    "ggml_build_forward_expand": (None, _P, _P),
    "ggml_backend_cpu_init": (_P,),
    "ggml_backend_cpu_reg": (_P,),
    "ggml_backend_cpu_set_n_threads": (None, _P, c_int),
    "ggml_backend_free": (None, _P),
    "ggml_backend_get_device": (_P, _P),
    "ggml_backend_reg_get_proc_address": (_P, _P, c_char_p),
    "ggml_backend_get_default_buffer_type": (_P, _P),
    "ggml_backend_alloc_ctx_tensors_from_buft": (_P, _P, _P),
    "ggml_backend_buffer_free": (None, _P),
    "ggml_backend_tensor_set": (None, _P, _P, c_size_t, c_size_t),
    "ggml_backend_dev_supports_op": (c_bool, _P, _P),
    "ggml_backend_graph_compute": (c_int, _P, _P),
    "iqk_repacked_type": (c_int, _P),
    "iqk_repack_tensor": (None, _P),
}


def _first(folder: Path, *patterns: str) -> Path | None:
    """The nearest to the top."""
    paths = (path for pattern in patterns for path in folder.rglob(pattern) if path.is_file())
    return min(paths, key=lambda path: (len(path.parts), path), default=None)


def _library(folder: Path, name: str) -> ctypes.CDLL | None:
    path = _first(folder, f"lib{name}.so*", f"lib{name}.dylib", f"{name}.dll")
    try:
        return ctypes.CDLL(str(path)) if path else None
    except OSError as error:
        raise InputError(f"cannot load {path}: {error}") from None


class Build:
    """The libraries in a folder, or anywhere below it. Its attributes are their functions."""

    def __init__(self, folder: Path, name: str) -> None:
        self.name = name
        self.llama_bench = _first(folder, "llama-bench", "llama-bench.exe")
        base = _library(folder, "ggml-base")
        cpu = _library(folder, "ggml-cpu") if base else _library(folder, "ggml")
        self._libraries = [library for library in (cpu, base) if library]
        if not self.has("ggml_backend_cpu_init"):
            needs = "BUILD_SHARED_LIBS=ON and without GGML_BACKEND_DL"
            raise InputError(f"{folder} holds no shared library with ggml's CPU backend: build it with {needs}")
        starts = {ctypes.cast(one.ggml_init, c_void_p).value for one in self._libraries if hasattr(one, "ggml_init")}
        if len(starts) > 1:
            raise InputError(f"the libraries in {folder} have the names of another build's: time one build in each run")
        if self.has("ggml_log_set"):
            self.ggml_log_set(_quiet, None)

    def has(self, function: str) -> bool:
        return any(hasattr(library, function) for library in self._libraries)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        for library in self._libraries:
            if hasattr(library, name):
                function = getattr(library, name)
                function.restype, *function.argtypes = _SIGNATURES.get(name, (c_int,))
                return function
        raise InputError(f"{self.name} has no function {name}")

    @property
    def is_ik(self) -> bool:
        return self.has("iqk_repack_tensor")

    def accumulate_in_f32(self, attention: int) -> None:
        """Newer builds have one function for the precision of any op."""
        name = "ggml_prec_set_acc" if self.has("ggml_prec_set_acc") else "ggml_flash_attn_ext_set_prec"
        getattr(self, name)(attention, 1 if self.is_ik else 10)  # GGML_PREC_F32

    def description(self) -> str:
        asked = {feature: f"ggml_cpu_has_{feature}" for feature in _FEATURES.split()}
        features = [feature for feature, name in asked.items() if self.has(name) and getattr(self, name)()]
        version = self.ggml_version().decode() if self.has("ggml_version") else "a build"
        return f"{version} with {', '.join(features) or 'no vector extensions'}"


@cache
def installed() -> Build | None:
    """That of the optional package ggml-python."""
    package = find_spec("ggml")
    return Build(Path(package.origin).parent, "ggml") if package and package.origin else None


def with_the_users(folders: tuple[str, ...]) -> list[Build]:
    """The installed build, if there is one, and then these."""
    builds = list(filter(None, [installed()]))
    for folder in dict.fromkeys(Path(name).expanduser().absolute() for name in folders):
        if not folder.is_dir():
            raise InputError(f"--ggml takes the folder of a build, and {folder} is no folder")
        build = Build(folder, "your-ggml")
        name = "ik_llama.cpp" if build.is_ik else build.name
        build.name = f"{name}-{len(builds) + 1}" if any(name == other.name for other in builds) else name
        builds.append(build)
    return builds


class NoRepacking(Exception):
    """The build has no repacked kernel for this type and shape on this CPU."""


class Graph:
    """Ops that run one after another. With `repack`, weights are put in the order of the build's fastest kernels."""

    def __init__(self, build: Build, threads: int, repack: bool = False) -> None:
        self.build = build
        self.repack = repack
        self._owned = ExitStack()
        weakref.finalize(self, self._owned.close)
        self._backend = build.ggml_backend_cpu_init()
        self._owned.callback(build.ggml_backend_free, self._backend)
        build.ggml_backend_cpu_set_n_threads(self._backend, threads)
        self._plain = build.ggml_backend_get_default_buffer_type(self._backend)
        self._context = self._new_context(_MOST_TENSORS)
        self._operands = self._new_context(_MOST_TENSORS)  # ik_llama.cpp has room for few contexts
        self._graph = build.ggml_new_graph(self._context)
        self._compute = build.ggml_backend_graph_compute
        self._last = 0
        self._view: np.ndarray | None = None

    def _new_context(self, tensors: int) -> int:
        size = tensors * self.build.ggml_tensor_overhead() + self.build.ggml_graph_overhead()
        context = self.build.ggml_init(_ContextOptions(size, None, True))
        if not context:
            raise MemoryError("ggml could not make a context")
        self._owned.callback(self.build.ggml_free, context)
        return context

    def _allocate(self, context: int, buffer_type: int) -> None:
        buffer = self.build.ggml_backend_alloc_ctx_tensors_from_buft(context, buffer_type)
        if not buffer:
            raise MemoryError("ggml could not allocate a buffer")
        self._owned.callback(self.build.ggml_backend_buffer_free, buffer)

    def _new_tensor(self, context: int, type: str, *shape: int) -> int:
        return self.build.ggml_new_tensor(context, _TYPE_NUMBERS[type], len(shape), (c_int64 * 4)(*shape[::-1]))

    def _placed(self, type: str, shape: tuple[int, ...], buffer_type: int, context: int) -> int:
        tensor = self._new_tensor(context, type, *shape)
        self._allocate(context, buffer_type)
        return tensor

    def _in_a_repacking_buffer(self, type: str, shape: tuple[int, ...]) -> int:
        """The first whose kernels take a product with such a weight."""
        build = self.build
        if not build.has("ggml_backend_reg_get_proc_address"):
            raise NoRepacking
        device = build.ggml_backend_get_device(self._backend)
        lister = build.ggml_backend_reg_get_proc_address(
            build.ggml_backend_cpu_reg(), b"ggml_backend_dev_get_extra_bufts"
        )
        for buffer_type in takewhile(bool, CFUNCTYPE(POINTER(c_void_p), c_void_p)(lister)(device)):
            context = self._new_context(4)
            tensor = self._placed(type, shape, buffer_type, context)
            x = self._new_tensor(context, "f32", 1, 1, shape[-1])
            if len(shape) == 2:
                product = build.ggml_mul_mat(context, tensor, x)
            else:
                product = build.ggml_mul_mat_id(context, tensor, x, self._new_tensor(context, "i32", 1, 1))
            if build.ggml_backend_dev_supports_op(device, product):
                return tensor
        raise NoRepacking

    def tensor(self, value: Any, weight: bool = False) -> int:
        """A copy of a `Weight`, or of an array of f32, f16 or int32."""
        data = np.ascontiguousarray(_stored_rows(value) if isinstance(value, Weight) else value)
        type = value.type if isinstance(value, Weight) else f"{data.dtype.kind}{8 * data.itemsize}"
        repacks = weight and self.repack
        if repacks and not self.build.is_ik:
            tensor = self._in_a_repacking_buffer(type, value.shape)
        else:
            tensor = self._placed(type, value.shape, self._plain, self._operands)
        self.build.ggml_backend_tensor_set(tensor, data.ctypes.data, 0, data.nbytes)
        if repacks and self.build.is_ik:
            if self.build.iqk_repacked_type(tensor) == _TYPE_NUMBERS[type]:
                raise NoRepacking
            self.build.iqk_repack_tensor(tensor)
        return tensor

    def add(self, op: str, *operands: Any, sinks: int | None = None) -> None:
        """`op` is "mul_mat", "mul_mat_id" or "flash_attn_ext", and the operands are as ggml takes them."""
        self._last = getattr(self.build, f"ggml_{op}")(self._context, *operands)
        if op == "flash_attn_ext":
            self.build.accumulate_in_f32(self._last)  # as llama.cpp does
            if sinks:
                self.build.ggml_flash_attn_ext_add_sinks(self._last, sinks)
        self.build.ggml_build_forward_expand(self._graph, self._last)

    def shape(self) -> tuple[int, ...]:
        """Of the last result, in four axes. Its extents follow the type and the buffer, in ggml's own struct."""
        assert not self.build.is_ik
        return tuple((c_int64 * 4).from_address(self._last + 16))[::-1]

    def __call__(self) -> np.ndarray:
        """Run every op. Gives the last result, flat, as a view that lasts as long as the graph."""
        if self._view is None:
            self._allocate(self._context, self._plain)
            values = ctypes.cast(self.build.ggml_get_data(self._last), POINTER(c_float))
            self._view = np.ctypeslib.as_array(values, (self.build.ggml_nelements(self._last),))
        if self._compute(self._backend, self._graph):
            raise RuntimeError("ggml could not compute the graph")
        return self._view
