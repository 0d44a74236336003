"""ggml's CPU backend, through the optional package ggml-python: a peer in the benchmark, and the tests' oracle."""

import ctypes
import weakref
from contextlib import ExitStack
from functools import cache
from itertools import takewhile
from typing import Any

import numpy as np

from kernelbook.ops.weights import Weight, stored_rows

_MOST_TENSORS = 2048
_FEATURES = (
    "avx2",
    "avx_vnni",
    "avx512",
    "avx512_vnni",
    "amx_int8",
    "neon",
    "dotprod",
    "matmul_int8",
    "sve",
    "llamafile",
)
_quiet = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_char_p, ctypes.c_void_p)(lambda *_: None)


@cache
def library() -> Any:
    """None if it is not installed."""
    try:
        import ggml
    except ImportError:
        return None
    ggml.ggml_log_set(_quiet, None)
    return ggml


def description() -> str | None:
    if not (ggml := library()):
        return None
    features = [name for name in _FEATURES if getattr(ggml, f"ggml_cpu_has_{name}")()]
    return f"{ggml.ggml_version().decode()} with {', '.join(features) or 'no vector extensions'}"


class NoRepacking(Exception):
    """ggml has no repacked kernel for this type and shape on this CPU."""


def _repacking_buffers(ggml: Any, backend: Any) -> list[int]:
    device = ggml.ggml_backend_get_device(backend)
    address = ggml.ggml_backend_reg_get_proc_address(ggml.ggml_backend_cpu_reg(), b"ggml_backend_dev_get_extra_bufts")
    return list(takewhile(bool, ctypes.CFUNCTYPE(ctypes.POINTER(ctypes.c_void_p), ctypes.c_void_p)(address)(device)))


class Graph:
    """Ops that run one after another. With `repack`, weights go where llama.cpp puts them for its fastest kernels."""

    def __init__(self, threads: int, repack: bool = False) -> None:
        self.ggml, self.repack, self._owned = library(), repack, ExitStack()
        weakref.finalize(self, self._owned.close)
        self._backend = self.ggml.ggml_backend_cpu_init()
        self._owned.callback(self.ggml.ggml_backend_free, self._backend)
        self.ggml.ggml_backend_cpu_set_n_threads(self._backend, threads)
        self._plain = self.ggml.ggml_backend_get_default_buffer_type(self._backend)
        self._context = self._new_context(_MOST_TENSORS)
        self._graph = self.ggml.ggml_new_graph(self._context)
        self._results: list[Any] = []

    def _new_context(self, tensors: int) -> Any:
        size = tensors * self.ggml.ggml_tensor_overhead() + self.ggml.ggml_graph_overhead()
        context = self.ggml.ggml_init(self.ggml.ggml_init_params(size, None, True))
        self._owned.callback(self.ggml.ggml_free, context)
        return context

    def _allocate(self, context: Any, kind: Any) -> None:
        buffer = self.ggml.ggml_backend_alloc_ctx_tensors_from_buft(context, kind)
        if not buffer:
            raise MemoryError("ggml could not allocate a buffer")
        self._owned.callback(self.ggml.ggml_backend_buffer_free, buffer)

    def tensor(self, value: Any, weight: bool = False) -> Any:
        """A copy of a `Weight`, or of an array of f32, f16 or int32."""
        ggml, data = self.ggml, np.ascontiguousarray(stored_rows(value) if isinstance(value, Weight) else value)
        name = value.type if isinstance(value, Weight) else f"{data.dtype.kind}{8 * data.itemsize}"
        kinds = _repacking_buffers(ggml, self._backend) if weight and self.repack else [self._plain]
        for kind in kinds:
            context, extents = self._new_context(1), (ctypes.c_int64 * 4)(*value.shape[::-1])
            tensor = ggml.ggml_new_tensor(
                context, getattr(ggml, f"GGML_TYPE_{name.upper()}"), len(value.shape), extents
            )
            self._allocate(context, kind)
            if tensor.contents.extra or not (weight and self.repack):
                ggml.ggml_backend_tensor_set(tensor, data.ctypes.data, 0, data.nbytes)
                return tensor
        raise NoRepacking

    def add(self, op: str, *operands: Any, sinks: Any = None) -> None:
        """`op` is "mul_mat", "mul_mat_id" or "flash_attn_ext", and the operands are as ggml takes them."""
        node = getattr(self.ggml, f"ggml_{op}")(self._context, *operands)
        if op == "flash_attn_ext":
            self.ggml.ggml_flash_attn_ext_set_prec(node, self.ggml.GGML_PREC_F32)  # as llama.cpp does
            if sinks:
                self.ggml.ggml_flash_attn_ext_add_sinks(node, sinks)
        self.ggml.ggml_build_forward_expand(self._graph, node)
        self._results.append(node)

    def __call__(self) -> np.ndarray:
        """Run every op. Gives the last result, with four axes, as a view that lasts as long as the graph."""
        last = self._results[-1].contents
        if not last.data:
            self._allocate(self._context, self._plain)
            self._view = np.ctypeslib.as_array(
                ctypes.cast(last.data, ctypes.POINTER(ctypes.c_float)), tuple(last.ne)[::-1]
            )
        if self.ggml.ggml_backend_graph_compute(self._backend, self._graph):
            raise RuntimeError("ggml could not compute the graph")
        return self._view
