"""Builds of ggml, loaded as shared libraries.

The benchmark uses only functions, and no field of a struct, since those of ggml and of ik_llama.cpp differ.
"""

import ctypes
from collections.abc import Callable
from ctypes import CFUNCTYPE, c_bool, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from kernelbook.errors import InputError

_FEATURES = "avx2 avx_vnni avx512 avx512_vnni amx_int8 neon dotprod matmul_int8 sve llamafile"
_quiet = CFUNCTYPE(None, c_int, c_char_p, c_void_p)(lambda *_: None)


class ContextOptions(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("memory", c_void_p), ("no_alloc", c_bool))


_P = c_void_p
# What each returns, and then what it takes.
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "ggml_init": (_P, ContextOptions),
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
