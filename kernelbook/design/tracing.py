"""A user's JAX function as a step's arithmetic: traced, to count its operations and to run it on every block."""

from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from kernelbook.design.block import Block
from kernelbook.design.counting import count_operations, equations
from kernelbook.design.factors import products_of
from kernelbook.design.kernel import Kernel
from kernelbook.design.tiling import Products
from kernelbook.design.values import DTYPES, TYPE_NAMES, coded, decoded, format_of
from kernelbook.errors import InputError
from kernelbook.ops.blocks import Coded
from kernelbook.shapes import AnyOp
from kernelbook.sim.buffers import Part
from kernelbook.sim.operands import Operand
from kernelbook.sim.steps import Access

_PLACES = (Part, Operand)
_SHARED: ContextVar[dict[Hashable, "Arithmetic"] | None] = ContextVar("shared traces", default=None)


class _Input(NamedTuple):
    shape: tuple[int, ...]
    type: str
    is_coded: bool = False

    def example(self) -> Any:
        if not self.is_coded:
            return jax.ShapeDtypeStruct(self.shape, DTYPES.get(self.type, np.float32))
        group = format_of(self.type).group
        groups = jax.ShapeDtypeStruct((*self.shape[:-1], self.shape[-1] // group), np.float32)
        return Coded(jax.ShapeDtypeStruct((*groups.shape, group), np.int8), groups, groups)

    def leaves(self, stored: Any) -> Sequence[Any]:
        return coded(stored, self.type) if self.is_coded else [decoded(stored, self.type)]


class Arithmetic:
    def __init__(self, function: Callable[..., Any], inputs: Sequence[_Input], shapes: Sequence[Any]) -> None:
        """`shapes` are those of the places for the results."""
        self._inputs = inputs
        self.coded = frozenset(number for number, one in enumerate(inputs) if one.is_coded)
        # The wrapper is new each time, or JAX would reuse a trace that holds old values of the function's closure.
        trace = jax.make_jaxpr(lambda *values: function(*values))(*(one.example() for one in inputs))
        # While its own copy of an array lives, JAX takes the array not to have changed.
        self._trace = core.ClosedJaxpr(trace.jaxpr, [np.array(constant) for constant in trace.consts])
        results = [value.shape for value in self._trace.out_avals]
        if len(results) != len(shapes):
            raise InputError(f"the function gives {len(results)} array(s), and `into` has {len(shapes)}")
        for result, shape in zip(results, shapes, strict=True):
            if result not in ((), shape):
                raise InputError(f"the function gives the shape {result}, and `into` has {shape}")
        self._shapes = shapes

    @cached_property
    def flops(self) -> int:
        return count_operations(self._trace.jaxpr)

    @cached_property
    def products(self) -> Products:
        return products_of(self._trace.jaxpr, self.coded)

    @cached_property
    def types(self) -> set[str]:
        """Those that it rounds to. Rounding to a whole number counts as a step in quantising."""
        found = set()
        for equation in equations(self._trace.jaxpr):
            dtypes = (getattr(variable.aval, "dtype", None) for variable in equation.outvars)
            found |= {TYPE_NAMES[dtype] for dtype in dtypes if dtype in TYPE_NAMES}
            if equation.primitive.name in ("round", "floor", "reduce_precision"):
                found.add("i8")
        return found

    @cached_property
    def _key(self) -> Hashable:
        """What was traced. The text of a trace leaves out its arrays."""
        arrays = (np.asarray(array).tobytes() for array in _constants(self._trace))
        return self._inputs, self._shapes, str(self._trace), *arrays

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Arithmetic) and self._key == other._key

    def _on_one_block(self, *stored: Any) -> tuple[Any, ...]:
        values = [leaf for array, one in zip(stored, self._inputs, strict=True) for leaf in one.leaves(array)]
        values = [value.astype(wanted.dtype) for value, wanted in zip(values, self._trace.in_avals, strict=True)]
        with jax.default_matmul_precision("highest"):
            results = core.jaxpr_as_fun(self._trace)(*values)
        return tuple(jnp.broadcast_to(result, shape) for result, shape in zip(results, self._shapes, strict=True))

    def on_all_blocks(self, *stored: Any) -> Any:
        axes = [0 if array.ndim > len(one.shape) else None for array, one in zip(stored, self._inputs, strict=True)]
        return jax.vmap(self._on_one_block, axes)(*stored) if 0 in axes else self._on_one_block(*stored)


@dataclass(frozen=True, eq=False)
class Bound:
    """Arithmetic as a function of the values of the buffers and operands among its arguments."""

    arithmetic: Arithmetic
    arguments: Sequence[Any]

    def __call__(self, *read: Any) -> Any:
        values = iter(read)
        given = (next(values) if isinstance(one, Part | Operand) else one for one in self.arguments)
        return _compiled(self.arithmetic)(*given)


@lru_cache(maxsize=1024)
def _compiled(arithmetic: Arithmetic) -> Callable[..., Any]:
    return jax.jit(arithmetic.on_all_blocks)


def _constants(trace: core.ClosedJaxpr) -> Iterator[Any]:
    yield from trace.consts
    for equation in equations(trace.jaxpr):
        yield from (variable.val for variable in equation.invars if isinstance(variable, core.Literal))
        for called in jax.tree.leaves(equation.params):
            yield from called.consts if isinstance(called, core.ClosedJaxpr) else ()


def _identity(value: Any, depth: int = 4) -> Hashable:
    """A body makes its lambdas anew in every round, so a function is known by its code and by what it holds now."""
    if value is None or type(value) is ModuleType:  # most of what a function names
        return value
    if isinstance(value, FunctionType) and depth and not str(value.__module__).startswith("jax."):
        held = [cell.cell_contents for cell in value.__closure__ or ()]
        used = [value.__globals__.get(name) for name in value.__code__.co_names]
        return value.__code__, _identity((*held, *used, value.__defaults__, value.__kwdefaults__), depth - 1)
    if isinstance(value, MethodType):
        return _identity((value.__func__, value.__self__), depth)
    if isinstance(value, partial):
        return _identity((value.func, value.args, value.keywords), depth)
    if isinstance(value, dict):
        return _identity(tuple(value.items()), depth)
    if isinstance(value, tuple | list):
        return tuple(_identity(item, depth) for item in value)
    if isinstance(value, slice):
        return _identity((value.start, value.stop, value.step), depth)
    if isinstance(value, np.ndarray | jax.Array):
        return value.shape, str(value.dtype), value.tobytes()
    is_constant = (
        not hasattr(value, "__dict__") or callable(value) or isinstance(value, ModuleType | Kernel | Block | AnyOp)
    )
    return (type(value), value) if is_constant and isinstance(value, Hashable) else object()


def _described(argument: Any, is_coded: bool) -> _Input:
    if isinstance(argument, _PLACES):
        return _Input(argument.shape, argument.type, is_coded)
    if not isinstance(argument, int | float | np.number | np.ndarray | jax.Array) or np.ndim(argument) > 1:
        kinds = "buffers, operands, numbers and arrays with a number for each block"
        raise InputError(f"the arguments of compute are {kinds}, not {type(argument).__name__}")
    return _Input((), "f32" if np.asarray(argument).dtype.kind == "f" else "i32")


def traced(
    block: Block,
    function: Callable[..., Any],
    arguments: Sequence[Any],
    results: Sequence[Access],
    coded: Collection[int],
) -> Arithmetic:
    """To be run, a function is traced at every call. To be counted, once in a body for each state that it is in."""
    if not callable(function):
        raise InputError(f"the first argument of compute is a function, not {type(function).__name__}")
    inputs = tuple([_described(one, number in coded) for number, one in enumerate(arguments)])
    shapes = tuple(result.shape for result in results)
    is_traced_anew = block.pipeline.is_run and not isinstance(function, jax.stages.Wrapped)  # a jit keeps its trace
    key = object() if is_traced_anew else (_identity(function), inputs, shapes)
    shared = _SHARED.get()
    traces = block.traces if shared is None or block.pipeline.is_run else shared
    if key not in traces:
        traces[key] = Arithmetic(function, inputs, shapes)
    return traces[key]


@contextmanager
def sharing_traces() -> Iterator[None]:
    """Among many plans that are made in a row, so that no code can be edited between them."""
    token = _SHARED.set({})
    try:
        yield
    finally:
        _SHARED.reset(token)
