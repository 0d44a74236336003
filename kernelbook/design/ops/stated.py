"""The form of a user's `Op`. Its function is the reference, and also says how much rounding may matter."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from math import inf, lcm
from typing import Any

import jax
import jax.numpy as jnp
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
_LARGE = 512  # overflows a softmax that has no maximum, even behind attention's scale
_SMALL = 2**-10  # its square is less than a norm's eps
_FINITE = 1e30  # as a tolerance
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
        is_narrow = precision.roundoff > _F32_ROUNDOFF
        for number, (about, stored, size) in enumerate(self._trials()):
            expected = self._expected(stored, precision)
            if not (expected or number):
                raise InputError(f"{self.op.name} gives NaN or overflows on random inputs: give it sample values")
            if is_narrow and size in (_LARGE, _SMALL) and not all(map(_suits_f16, expected)):
                continue
            if (
                is_narrow and size == _LARGE
            ):  # rounding may then decide a result, and only an overflow is sure to be wrong
                expected = [Expected(one.values, _FINITE) for one in expected]
            if expected:
                yield Example(about, self._given(stored), expected)

    def _trials(self) -> Iterator[tuple[str, list[np.ndarray], float]]:
        """The inputs in words, as they are stored, and the size of the activations."""
        random = np.random.default_rng(0)
        normal = {one.name: random.standard_normal(one.shape, np.float32) for one in self._inputs if not one.steering}

        def drawn(tensor: Tensor, size: float) -> np.ndarray:
            return encoded(tensor.steering.values() if tensor.steering else size * normal[tensor.name], tensor.type)

        depth = max((product.depth for product in self.op.traced.products), default=1)
        for size in dict.fromkeys([depth**-0.25, 1]):  # a product is first about 1, where activation functions bend
            usual = {one.name: drawn(one, size) for one in self._inputs}
            yield f"random inputs of about {size:.2g}", list(usual.values()), size

        activations = [one for one in self._inputs if one.name in self.activations and not one.steering]
        rank = max((len(one.shape) for one in activations), default=0)  # a norm's weight or a bias has a lower one
        varied = [one for one in activations if len(one.shape) == rank]
        for size in (_LARGE, _SMALL) if varied else ():
            changed = {one.name: drawn(one, size) for one in varied}
            yield f"activations of about {size:.3g}", list((usual | changed).values()), size
        if changed := {one.name: encoded(-1 - np.abs(normal[one.name]), one.type) for one in varied}:
            yield "activations that are all negative", list((usual | changed).values()), 1
        if changed := {name: np.flip(own) for name, own in usual.items() if _counts_up(own)}:
            yield f"{' and '.join(changed)} in reverse", list((usual | changed).values()), 1

    def _expected(self, stored: Sequence[np.ndarray], precision: Precision) -> list[Expected]:
        """Nothing if a result is NaN, or overflows its type.

        A function may magnify errors, as a sharp softmax does. So it is also run in f32, on activations that are a
        little off, and a kernel may be a few times as far out as that.
        """
        values = {one.name: np.asarray(decoded(own, one.type)) for one, own in zip(self._inputs, stored, strict=True)}
        random, noise = np.random.default_rng(1), np.float32(precision.tolerance**0.5 / _MARGIN**2)
        shaken = {
            one.name: values[one.name] * (1 + noise * random.standard_normal(one.shape, np.float32))
            for one in self._inputs
            if one.name in self.activations and not one.steering
        }
        both = self._results(values, np.float64), self._results(values | shaken, np.float32)
        expected = []
        for name, exact, rough in zip(self.op.traced.results, *both, strict=True):
            tensor = self.op.tensors[name]
            is_new = exact != values[name] if tensor.is_in_place else np.ones(tensor.shape, bool)
            exact, rough = (np.where(is_new, _as_held(tensor, own), exact) for own in (exact, rough))
            if np.isnan(exact).any() or np.isposinf(exact).any():
                return []
            expected.append(_allowing(tensor, exact, rough, is_new & np.isfinite(exact), precision))
        return expected

    def _results(self, values: Mapping[str, np.ndarray], dtype: type) -> list[np.ndarray]:
        with blaming_the_author(), jax.enable_x64(dtype is np.float64), jax.default_matmul_precision("highest"):
            operands = [
                jnp.asarray(values[one.name], np.int32 if is_integer(one.type) else dtype) for one in self._inputs
            ]
            return [np.array(one, ndmin=1) for one in results_by_name(self.op.call(*operands), ()).values()]


def _counts_up(sample: np.ndarray) -> bool:
    """A kernel could then take a block's index for it."""
    return sample.dtype.kind == "i" and sample.size > 1 and np.array_equal(sample.ravel(), np.arange(sample.size))


def _suits_f16(expected: Expected) -> bool:
    largest = np.abs(expected.values[np.isfinite(expected.values)]).max(initial=0)
    return bool(_SMALL * 16 <= largest <= _LARGE * 16)


def _resized(op: Any, size: Size, extents: Sequence[int]) -> Iterator[Any]:
    for extent in extents:
        try:
            yield op.with_size(size, extent)
        except InputError:  # its function or its types need another
            continue


def _as_held(tensor: Tensor, values: np.ndarray) -> np.ndarray:
    rounded = values if tensor.type == "f32" else decoded(encoded(values, tensor.type), tensor.type)
    return np.asarray(rounded, np.float64)


def _allowing(
    tensor: Tensor, exact: np.ndarray, rough: np.ndarray, counted: np.ndarray, precision: Precision
) -> Expected:
    """The tolerance is for the values that are `counted`, so the rest of a cache does not water an error down."""
    if is_integer(tensor.type):  # codes may round either way, and the rest are ids
        return Expected(exact, inf, np.abs(rough - exact) + (tensor.type == "i8"))
    error = nmse(rough[counted], exact[counted])
    tolerance = max(precision.tolerance, _MARGIN**2 * error if np.isfinite(error) else 0)
    squares = np.where(np.isfinite(exact), exact, 0) ** 2
    own = squares[counted].sum()
    slack = _OUTLIER * np.sqrt(tolerance * np.maximum(squares, own / max(counted.sum(), 1)))
    share = own / squares.sum() if own else 1
    return Expected(exact, tolerance * share, inf if precision.tolerance > ROUGHEST else slack)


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
