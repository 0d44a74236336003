"""The form of a user's `Op`. Its function is the reference, and also says how much rounding may matter."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from math import inf, lcm
from typing import Any

import jax
import numpy as np

from kernelbook.design.ops.arrays import held, in_its_type
from kernelbook.design.ops.form import ROUGHEST, Example, Expected, Form, Given, Precision, Side
from kernelbook.design.ops.function import results_by_name
from kernelbook.design.ops.op import Size
from kernelbook.design.origin import blaming_the_author
from kernelbook.design.values import DTYPES, decoded, encoded
from kernelbook.errors import InputError, unknown
from kernelbook.ops.arguments import as_numbers, holds_integers
from kernelbook.ops.reference import nmse
from kernelbook.ops.weights import Weight
from kernelbook.shapes import BLOCKS, is_integer
from kernelbook.sim.operands import Operand, Tensor

_HEAD = 128  # up to this, a size is a count or a head's, and is not cut into tiles
# Of the inputs, after the ordinary ones. Only a kernel that is all in f32 has the range for the last two.
_MAGNITUDES = (1, 8, 64, 2**-10)
_F32_ROUNDOFF = 2**-24
_MARGIN = 4  # over the error that rounding was seen to cause, in root mean square
_OUTLIER = 16  # times the error that is allowed on average
# Each has a value that is in step with no tile, and then rounder ones for kernels that refuse that.
_LONG = ((1100, 1120, 1280, 1024), (203, 300, 288, 256), (2336, 2304, 2048))
_SHORT = ((3, 2), (37, 38, 40, 96, 64))


class Stated(Form):
    def __init__(self, op: Any) -> None:
        self.op = op
        self.tensors = list(op.tensors.values())
        self._inputs = [one for one in self.tensors if one.is_in_place or not one.is_result]
        weights = {one.weight for one in op.traced.products} | op.traced.picked
        self.activations = [one.name for one in self.tensors if one.name not in weights]

    def needed(self, consulted: set[str]) -> list[Operand]:
        """What known values steer a kernel past cannot be told from what it forgets. `verify` shows that."""
        windows = [] if consulted & self._of_masks() else super().needed(consulted)
        return [window for window in windows if window.name not in self.op.traced.picked]

    def _of_masks(self) -> set[str]:
        """The operands with sample values that are no ids."""
        return {one.name for one in self._inputs if one.steering} - self.op.traced.ids

    def _block_of(self, size: Size) -> int:
        return lcm(*(BLOCKS[one.type][0] for one in self.tensors if one.sizes[-1] == size))

    def sides(self) -> dict[Any, Side]:
        sides = {}
        last_axes = [one.sizes[-1] for one in self._inputs]
        for size, extent in self.op.sizes.items():
            is_tiled = extent > _HEAD or size == "tokens"
            if is_tiled or (isinstance(size, str) and size not in last_axes):
                grain = lcm(self._block_of(size), 32 if size == "tokens" else 64) if is_tiled else 1
                resized = partial(self.op.with_size, size)
                sides[size] = Side(extent, self._axes_of(size), resized, grain, 3 if is_tiled else 2)
        summed = next((size for size in last_axes if size in sides), None)
        if summed is not None:
            sides[summed] = sides.pop(summed)._replace(least_tiles=16)
        return sides

    def awkward(self, is_taken: Callable[[Any], bool]) -> Iterator[Any]:
        """The op with other values for the sizes that it names, where its function and a kernel take those."""
        named = [(size, extent) for size, extent in self.op.sizes.items() if isinstance(size, str)]
        for turn in range(len(_SHORT) + 1 if named else 0):
            op = self.op
            for number, (size, extent) in enumerate(named):
                if extent > _HEAD and size != "tokens":
                    extents: Sequence[int] = _LONG[(turn + number) % len(_LONG)]
                else:
                    extents = _SHORT[turn] if turn < len(_SHORT) else [1] * (size == "tokens")
                op = next(filter(is_taken, _resized(op, size, extents)), op)
            yield op

    def given(self, arrays: tuple[Any, ...], options: dict[str, Any]) -> Given:
        """Operands that have sample values may be left out."""
        names = [one.name for one in self._inputs]
        for name in options.keys() - names[len(arrays) :]:
            raise unknown("operand", name, names[len(arrays) :])
        values = {one.name: one.steering.values() for one in self._inputs if one.steering}
        values |= dict(zip(names, arrays, strict=False)) | options
        if len(arrays) > len(names) or len(values) < len(names):
            raise InputError(f"{self.op.name} takes {', '.join(names)}, and was given {len(arrays) + len(options)}")
        return self._given([_held(one, values[one.name]) for one in self._inputs])

    def _given(self, stored: Sequence[np.ndarray]) -> Given:
        shapes = {name: self.op.tensors[name].shape for name in self.op.traced.results}
        return Given({one.name: own for one, own in zip(self._inputs, stored, strict=True)}, shapes, self.op.call)

    def examples(self, precision: Precision) -> Iterator[Example]:
        random = np.random.default_rng(0)
        normal = [random.standard_normal(one.shape, np.float32) for one in self._inputs]
        depth = max((product.depth for product in self.op.traced.products), default=1)
        ordinary = depth**-0.25  # a product is then about 1, where activation functions bend
        magnitudes = _MAGNITUDES if precision.roundoff <= _F32_ROUNDOFF else _MAGNITUDES[:2]
        is_first = True
        for magnitude in dict.fromkeys([ordinary, *magnitudes]):
            stored = [
                encoded(one.steering.values() if one.steering else magnitude * own, one.type)
                for one, own in zip(self._inputs, normal, strict=True)
            ]
            expected = self._expected(stored, precision)
            if expected:
                yield Example(f"random inputs of about {magnitude:.2g}", self._given(stored), expected)
            elif is_first:
                raise InputError(f"{self.op.name} gives NaN or overflows on random inputs: give it sample values")
            is_first = False

    def _expected(self, stored: Sequence[np.ndarray], precision: Precision) -> list[Expected]:
        """Nothing if a result is NaN, or overflows its type.

        A function may magnify errors, as a sharp softmax does. So it is also run in f32, on inputs that are a little
        off, and a kernel may be a few times as far out as that.
        """
        random = np.random.default_rng(1)
        values = [np.asarray(decoded(own, one.type)) for one, own in zip(self._inputs, stored, strict=True)]
        exact = self._results(values, np.float64)
        if any(np.isnan(one).any() or np.isposinf(one).any() for one in exact):
            return []
        noise = np.float32(precision.tolerance**0.5 / _MARGIN**2)
        shaken = [
            own if one.steering else own * (1 + noise * random.standard_normal(own.shape, np.float32))
            for one, own in zip(self._inputs, values, strict=True)
        ]
        results = (self.op.tensors[name] for name in self.op.traced.results)
        rough = self._results(shaken, np.float32)
        return [_allowing(*each, precision) for each in zip(results, exact, rough, strict=True)]

    def _results(self, values: Sequence[np.ndarray], dtype: type) -> list[np.ndarray]:
        """Each as its own type holds it."""
        with blaming_the_author(), jax.enable_x64(dtype is np.float64), jax.default_matmul_precision("highest"):
            pairs = zip(self._inputs, values, strict=True)
            operands = [jax.numpy.asarray(own, np.int32 if is_integer(one.type) else dtype) for one, own in pairs]
            results = list(map(np.asarray, results_by_name(self.op.call(*operands), ()).values()))
        tensors = (self.op.tensors[name] for name in self.op.traced.results)
        return [_as_held(one, own.reshape(one.shape)) for one, own in zip(tensors, results, strict=True)]


def _resized(op: Any, size: Size, extents: Sequence[int]) -> Iterator[Any]:
    for extent in extents:
        try:
            yield op.with_size(size, extent)
        except InputError:  # its function or its types need another
            continue


def _as_held(tensor: Tensor, values: np.ndarray) -> np.ndarray:
    rounded = values if tensor.type == "f32" else decoded(encoded(values, tensor.type), tensor.type)
    return np.asarray(rounded, np.float64)


def _allowing(tensor: Tensor, exact: np.ndarray, rough: np.ndarray, precision: Precision) -> Expected:
    if is_integer(tensor.type):  # codes may round either way, and the rest are ids
        return Expected(exact, inf, np.abs(rough - exact) + (tensor.type == "i8"))
    is_finite = np.isfinite(exact)
    error = nmse(rough[is_finite], exact[is_finite])
    tolerance = max(precision.tolerance, _MARGIN**2 * error if np.isfinite(error) else 0)
    if precision.tolerance > ROUGHEST:
        return Expected(exact, tolerance)
    sizes = np.abs(np.where(is_finite, exact, 0))
    return Expected(exact, tolerance, _OUTLIER * tolerance**0.5 * np.maximum(sizes, np.sqrt(np.mean(sizes**2))))


def _held(tensor: Tensor, value: Any) -> np.ndarray:
    value = value if isinstance(value, Weight) else as_numbers(tensor.name, value)
    if [extent for extent in value.shape if extent > 1] != [extent for extent in tensor.shape if extent > 1]:
        raise InputError(f"the plan is for a {tensor.shape} {tensor.name}, not {value.shape}")
    if is_integer(tensor.type):
        if isinstance(value, Weight) or not holds_integers(value):
            raise InputError(f"{tensor.name} is {tensor.type}, so it takes whole numbers")
        return np.asarray(value, DTYPES[tensor.type]).reshape(tensor.shape)
    rows = value if isinstance(value, Weight) else value.reshape(-1, tensor.shape[-1])
    return held(in_its_type(rows, tensor.type, tensor.name)).reshape(*tensor.shape[:-1], -1)
