"""What a trace of an op's function shows: its results, how much of each operand it uses, and its products."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core

from kernelbook.design.counting import count_operations
from kernelbook.design.origin import failing_line, reworded
from kernelbook.design.values import TYPE_NAMES
from kernelbook.errors import InputError, choose
from kernelbook.shapes import BLOCKS, is_integer
from kernelbook.sim.buffers import size_of
from kernelbook.sim.operands import Tensor

_PICKS = ("slice", "split", "unstack", "gather", "dynamic_slice")
_MOVES = ("reshape", "transpose", "squeeze", "convert_element_type", "broadcast_in_dim", "copy", *_PICKS)
_UPDATES = ("scatter", "scatter-add", "dynamic_update_slice")
_LOOPS = ("scan", "while", "cond")


@dataclass(eq=False)
class _Value:
    shape: tuple[int, ...]
    primitive: str = ""  # that makes it
    inputs: Sequence["_Value"] = ()
    parameters: Mapping[str, Any] = field(default_factory=dict)
    operand: Tensor | None = None

    @property
    def size(self) -> int:
        return prod(self.shape)

    def source(self) -> Tensor | None:
        """The operand whose values these are, if they are only moved, picked or scaled."""
        if self.primitive in (*_MOVES, *_UPDATES):
            return self.inputs[0].source()
        arrays = [one for one in self.inputs if one.size > 1]
        return arrays[0].source() if self.primitive in ("mul", "div") and len(arrays) == 1 else self.operand

    def ids(self) -> Tensor | None:
        """The operand with sample values by which these are picked or placed."""
        if self.primitive in ("gather", "dynamic_slice", *_UPDATES):
            places = self.inputs[1:2] if self.primitive.startswith("scatter") else self.inputs[1:]
            return next((one for place in places for one in place.operands() if is_integer(one.type)), None)
        return self.inputs[0].ids() if self.primitive in _MOVES else None

    def operands(self) -> list[Tensor]:
        """Those that it is made from."""
        found, seen = [], [self]
        for value in seen:  # it grows
            found += [value.operand] if value.operand else []
            seen += [one for one in value.inputs if one not in seen]
        return found


class Product(NamedTuple):
    weight: str | None  # the operand that is its narrower or larger side
    other: str | None
    depth: int
    values: int  # of its result
    ids: str | None  # the operand that picks among the weight's matrices


class Traced(NamedTuple):
    tensors: list[Tensor]  # the operands, and then the results that are none of them
    results: list[str]
    flops: int
    products: list[Product]
    picked: set[str]  # the operands of which it uses only a part
    ids: set[str]  # those by which it picks
    counts: set[int]  # of the values in each array that it makes
    largest: int  # the most values that it writes to one result

    @property
    def inputs(self) -> list[Tensor]:
        return [one for one in self.tensors if one.is_in_place or not one.is_result]

    @property
    def activations(self) -> list[Tensor]:
        """All but weights, tables and caches."""
        weights = {product.weight for product in self.products} | self.picked
        return [one for one in self.tensors if one.name not in weights]


def traced(call: Callable[..., Any], inputs: Sequence[Tensor], types: Sequence[str] | None) -> Traced:
    """The function gets every operand as f32, but for whole numbers."""
    names: list[str] = []

    def flat(*operands: Any) -> list[Any]:
        results = results_by_name(call(*operands), [one.name for one in inputs])
        names[:] = results
        return list(results.values())

    examples = [jax.ShapeDtypeStruct(one.shape, np.int32 if is_integer(one.type) else np.float32) for one in inputs]
    try:
        trace = jax.make_jaxpr(flat)(*examples)
    except Exception as error:
        if isinstance(error, InputError) or failing_line(error):
            raise
        raise InputError(f"the function does not take these operands: {reworded(error)}") from None
    operands = [_Value(one.shape, operand=one) for one in inputs]
    values: list[_Value] = []
    results = _followed(trace.jaxpr, operands, values)
    _require_ids_in_range(values)
    if types is not None and len(types) != len(results):
        raise InputError(f"the function gives {len(results)} result(s), and `results` has {len(types)} type(s)")

    updates = {result: _updates_behind(result) for result in results}
    used = _used(values, updates)
    tensors = {
        one.name: one._replace(in_use=min(used[own] / own.size, 1)) for one, own in zip(inputs, operands, strict=True)
    }
    for number, (result, aval) in enumerate(zip(results, trace.out_avals, strict=True)):
        if updates[result]:
            updated = tensors[updates[result][-1].inputs[0].operands()[0].name]
            share = min(_written(updates[result]) / result.size + updated.in_use, 1)
            names[number] = updated.name
            tensors[updated.name] = updated._replace(is_result=True, is_in_place=True, in_use=share)
        else:
            tensors[names[number]] = _result(names[number], aval, types[number] if types else None, inputs)
    for tensor in tensors.values():
        if not tensor.in_use:
            raise InputError(f"no result of the function depends on the operand {tensor.name}")
    gathered = {source.name for one in values if one.ids() and (source := one.source())}
    picked = gathered | {name for name, one in tensors.items() if one.in_use < 1}
    ids = {own.name for one in values if (own := one.ids())}
    products = [_product(one) for one in values if one.primitive == "dot_general"]
    counts = {one.size for one in values}
    largest = max(_written(own) if own else result.size for result, own in updates.items())
    return Traced(list(tensors.values()), names, count_operations(trace.jaxpr), products, picked, ids, counts, largest)


def results_by_name(given: Any, operands: Sequence[str]) -> dict[str, Any]:
    """One result is y, and several are y0, y1 and so on, unless they come in a dict or a named tuple."""
    stem = "result" if "y" in operands else "y"
    if hasattr(given, "_asdict") or isinstance(given, dict):
        results = given if isinstance(given, dict) else given._asdict()
    elif isinstance(given, tuple | list):
        results = {f"{stem}{number}": one for number, one in enumerate(given)}
    else:
        results = {stem: given}
    if not results or not all(isinstance(one, jax.Array) for one in results.values()):
        raise InputError(f"the function returns an array, or a tuple or a dict of them, and not {given!r:.60}")
    return results


def _result(name: str, aval: Any, type: str | None, inputs: Sequence[Tensor]) -> Tensor:
    """A single number has the shape (1,)."""
    if name in (one.name for one in inputs):
        raise InputError(
            f"a result cannot be called {name!r}, which is an operand. To update that, return {name}.at[:].set(...)"
        )
    if not str(name).isidentifier():
        raise InputError(f"a result cannot be called {name!r}, which is no name in Python")
    if type is None and aval.dtype not in TYPE_NAMES:
        raise InputError(f"the result {name} is {aval.dtype}: cast it to one of {', '.join(map(str, TYPE_NAMES))}")
    type = TYPE_NAMES[aval.dtype] if type is None else choose("type of a result", type, BLOCKS)
    shape = aval.shape or (1,)
    size_of(shape, type)
    sizes = {extent: size for one in inputs for extent, size in zip(one.shape, one.sizes, strict=True)}
    return Tensor(name, shape, type, is_result=True, sizes=tuple(sizes.get(extent, extent) for extent in shape))


def _followed(jaxpr: core.Jaxpr, given: Sequence[_Value], made: list[_Value]) -> list[_Value]:
    """Its results. All that it makes is added to `made`, also within the functions that it calls."""
    known = dict(zip(jaxpr.invars, given, strict=True))

    def value_of(variable: Any) -> _Value:
        is_known = not isinstance(variable, core.Literal) and variable in known
        return known[variable] if is_known else _Value(getattr(variable.aval, "shape", ()))

    for equation in jaxpr.eqns:
        name, inputs = equation.primitive.name, list(map(value_of, equation.invars))
        called = next(core.jaxprs_in_params(equation.params), None)
        if called and name not in (*_LOOPS, *_UPDATES) and len(called.invars) == len(inputs):
            results = _followed(called, inputs, made)
        else:
            results = [_Value(value_of(one).shape, name, inputs, equation.params) for one in equation.outvars]
            made += results
        known.update(zip(equation.outvars, results, strict=True))
    return list(map(value_of, jaxpr.outvars))


def _updates_behind(result: _Value) -> list[_Value]:
    """The last first, if the result is an operand with some values replaced. A kernel then writes that in place."""
    updates = []
    while result.primitive in _UPDATES:
        updates.append(result)
        result = result.inputs[0]
    return updates if result.operand else []


def _written(updates: Sequence[_Value]) -> int:
    return sum(one.inputs[1 if one.primitive == "dynamic_update_slice" else 2].size for one in updates)


def _used(values: Sequence[_Value], updates: Mapping[_Value, Sequence[_Value]]) -> Counter[_Value]:
    """How many values of each array the results depend on. What stays in its place is not read."""
    used = Counter({result: result.size for result, own in updates.items() if not own})
    used.update({new: new.size for own in updates.values() for update in own for new in update.inputs[1:]})
    for value in reversed(values):
        wanted = min(used[value], value.size)
        for number, source in enumerate(value.inputs if wanted else ()):
            if number == 0 and value.primitive in _PICKS:
                used[source] += round(wanted * _distinct_share(value))
            else:
                is_one_by_one = source.size == value.size and value.primitive != "dot_general"
                used[source] += wanted if is_one_by_one else source.size
    return used


def _distinct_share(picked: _Value) -> float:
    ids = picked.ids() if picked.primitive == "gather" else None
    sample = ids.steering.values() if ids and ids.steering else np.zeros(1)
    return len(np.unique(sample)) / sample.size


def _require_ids_in_range(values: Sequence[_Value]) -> None:
    """JAX would quietly take the nearest row."""
    for value in values:
        ids = value.ids() if value.primitive in ("gather", "scatter", "scatter-add") else None
        table = value.inputs[0].operand if ids else None
        if ids and ids.steering and table:
            numbers = value.parameters["dimension_numbers"]
            axes = numbers.start_index_map if value.primitive == "gather" else numbers.scatter_dims_to_operand_dims
            sample, extent = ids.steering.values(), max(table.shape[axis] for axis in axes)
            outside = sample[(sample >= extent) | (sample < -extent)]
            if outside.size and _is_as_given(value.inputs[1]):
                raise InputError(
                    f"the sample values of {ids.name} go up to {np.abs(outside).max()}, and {table.name} has {extent}"
                )


def _is_as_given(ids: _Value) -> bool:
    """But for the steps in which JAX counts a negative one from the end."""
    if ids.primitive == "select_n":
        return _is_as_given(ids.inputs[1])
    return bool(ids.operand) or (ids.primitive in _MOVES and _is_as_given(ids.inputs[0]))


def _product(value: _Value) -> Product:
    def weightiness(side: _Value) -> tuple[bool, bool, int]:
        source = side.source()
        return source is not None, source is not None and source.type != "f32", side.size

    other, weight = sorted(value.inputs, key=weightiness)
    (summed, _), _ = value.parameters["dimension_numbers"]
    depth = prod(value.inputs[0].shape[axis] for axis in summed)
    names = (one and one.name for one in (weight.source(), other.source(), weight.ids()))
    weight_name, other_name, ids = names
    return Product(weight_name, other_name, depth, value.size, ids)
