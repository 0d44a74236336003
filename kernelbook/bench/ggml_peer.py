"""Ops in a graph of ggml's CPU backend: a peer in the benchmark, and the tests' oracle."""

import ctypes
import weakref
from contextlib import ExitStack
from ctypes import CFUNCTYPE, POINTER, c_float, c_int64, c_void_p
from itertools import takewhile
from typing import Any

import numpy as np

from kernelbook.bench.ggml_builds import Build, ContextOptions
from kernelbook.ops.weights import Weight, stored_rows
from kernelbook.shapes import TYPE_NAMES

_MOST_TENSORS = 2048
_TYPE_NUMBERS = {name: number for number, name in TYPE_NAMES.items()}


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
        context = self.build.ggml_init(ContextOptions(size, None, True))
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
        data = np.ascontiguousarray(stored_rows(value) if isinstance(value, Weight) else value)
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
