"""Inputs for a user's `Op`, and what its function gives on them. That also shows how much rounding may matter."""

from collections.abc import Iterator, Mapping
from math import inf
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from kernelbook.design.ops.form import ROUGHEST, Expected, Precision
from kernelbook.design.ops.function import results_by_name
from kernelbook.design.ops.op import Op
from kernelbook.design.origin import blaming_the_author
from kernelbook.design.values import decoded, encoded
from kernelbook.errors import InputError
from kernelbook.ops.reference import nmse
from kernelbook.shapes import is_integer
from kernelbook.sim.operands import Tensor

_LARGE = 512  # overflows a softmax that has no maximum, even behind attention's scale
_SMALL = 2**-10  # its square is less than a norm's eps
_FINITE = 1e30  # as a tolerance
_F32_ROUNDOFF = 2**-24
_MARGIN = 4  # over the error that rounding was seen to cause, in root mean square
_F32_MARGIN = 32  # over the function's own error in f32. A kernel may well round once in each of 64 frequencies
_OUTLIER = 16  # times the error that is allowed on average


class Inputs(NamedTuple):
    about: str
    stored: dict[str, np.ndarray]
    size: float = 1  # of the activations


def examples_of(op: Op, precision: Precision) -> Iterator[tuple[Inputs, list[Expected]]]:
    is_narrow = precision.roundoff > _F32_ROUNDOFF
    for number, inputs in enumerate(_inputs_of(op)):
        expected = _expected(op, inputs.stored, precision)
        if not (expected or number):
            raise InputError(f"{op.name} gives NaN or overflows on random inputs: give it sample values")
        if is_narrow and inputs.size in (_LARGE, _SMALL) and not all(map(_suits_f16, expected)):
            continue
        if inputs.size in (_LARGE, _SMALL):  # values then tie, so ids may differ
            types = (op.tensors[name].type for name in op.traced.results)
            expected = [
                one._replace(slack=inf) if is_integer(type) else one for one, type in zip(expected, types, strict=False)
            ]
        if is_narrow and inputs.size == _LARGE:
            # Rounding may then decide a result, and only an overflow is sure to be wrong.
            expected = [Expected(one.values, _FINITE) for one in expected]
        if expected:
            yield inputs, expected


def _random_activations(op: Op) -> list[Tensor]:
    return [one for one in op.traced.activations if one in op.traced.inputs and not one.steering]


def _inputs_of(op: Op) -> Iterator[Inputs]:
    random, tensors = np.random.default_rng(0), op.traced.inputs
    normal = {one.name: random.standard_normal(one.shape, np.float32) for one in tensors if not one.steering}

    def drawn(tensor: Tensor, size: float) -> np.ndarray:
        return encoded(tensor.steering.values() if tensor.steering else size * normal[tensor.name], tensor.type)

    depth = max((product.depth for product in op.traced.products), default=1)
    for size in dict.fromkeys([depth**-0.25, 1]):  # a product is first about 1, where activation functions bend
        usual = {one.name: drawn(one, size) for one in tensors}
        yield Inputs(f"random inputs of about {size:.2g}", usual, size)

    activations = _random_activations(op)
    rank = max((len(one.shape) for one in activations), default=0)  # a norm's weight or a bias has a lower one
    varied = [one for one in activations if len(one.shape) == rank]
    for size in (_LARGE, _SMALL) if varied else ():
        yield Inputs(f"activations of about {size:.3g}", usual | {one.name: drawn(one, size) for one in varied}, size)
    if negative := {one.name: encoded(-1 - np.abs(normal[one.name]), one.type) for one in varied}:
        yield Inputs("activations that are all negative", usual | negative)
    if flipped := {name: np.flip(own) for name, own in usual.items() if _counts_up(own)}:
        yield Inputs(f"{' and '.join(flipped)} in reverse", usual | flipped)


def _counts_up(sample: np.ndarray) -> bool:
    """A kernel could then take a block's index for it."""
    return sample.dtype.kind == "i" and sample.size > 1 and np.array_equal(sample.ravel(), np.arange(sample.size))


def _suits_f16(expected: Expected) -> bool:
    largest = np.abs(expected.values[np.isfinite(expected.values)]).max(initial=0)
    return bool(_SMALL * 16 <= largest <= _LARGE * 16)


def _expected(op: Op, stored: Mapping[str, np.ndarray], precision: Precision) -> list[Expected]:
    """Nothing if a result is NaN, or overflows its type.

    A function may magnify errors, as a sharp softmax does. So it is also run in f32, as it is and on activations that
    are a little off, and a kernel may be some times as far out as that.
    """
    values = {one.name: np.asarray(decoded(stored[one.name], one.type)) for one in op.traced.inputs}
    random, noise = np.random.default_rng(1), np.float32(precision.tolerance**0.5 / _MARGIN**2)
    shaken = {
        one.name: values[one.name] * (1 + noise * random.standard_normal(one.shape, np.float32))
        for one in _random_activations(op)
    }
    runs = _results(op, values, np.float64), _results(op, values | shaken, np.float32), _results(op, values, np.float32)
    expected = []
    for name, exact, rough, in_f32 in zip(op.traced.results, *runs, strict=True):
        tensor = op.tensors[name]
        is_new = exact != values[name] if tensor.is_in_place else np.ones(tensor.shape, bool)
        counted = is_new & np.isfinite(exact)
        least = 0 if is_integer(tensor.type) else _F32_MARGIN**2 * _error(in_f32, exact, counted)
        exact, rough = (np.where(is_new, _as_held(tensor, own), exact) for own in (exact, rough))
        if np.isnan(exact).any() or np.isposinf(exact).any():
            return []
        expected.append(_allowing(tensor, exact, rough, counted, max(precision.tolerance, min(least, ROUGHEST))))
    return expected


def _results(op: Op, values: Mapping[str, np.ndarray], dtype: type) -> list[np.ndarray]:
    with blaming_the_author(), jax.enable_x64(dtype is np.float64), jax.default_matmul_precision("highest"):
        operands = [
            jnp.asarray(values[one.name], np.int32 if is_integer(one.type) else dtype) for one in op.traced.inputs
        ]
        return [np.array(one, ndmin=1) for one in results_by_name(op.call(*operands), ()).values()]


def _as_held(tensor: Tensor, values: np.ndarray) -> np.ndarray:
    rounded = values if tensor.type == "f32" else decoded(encoded(values, tensor.type), tensor.type)
    return np.asarray(rounded, np.float64)


def _error(result: np.ndarray, exact: np.ndarray, counted: np.ndarray) -> float:
    """An overflow says nothing of rounding."""
    error = nmse(result[counted], exact[counted])
    return error if np.isfinite(error) else 0


def _allowing(tensor: Tensor, exact: np.ndarray, rough: np.ndarray, counted: np.ndarray, least: float) -> Expected:
    """The tolerance is for the values that are `counted`, so the rest of a cache does not water an error down."""
    if is_integer(tensor.type):  # codes may round either way, and the rest are ids
        return Expected(exact, inf, np.abs(rough - exact) + (tensor.type == "i8"))
    tolerance = max(least, _MARGIN**2 * _error(rough, exact, counted))
    squares = np.where(np.isfinite(exact), exact, 0) ** 2
    own = squares[counted].sum()
    slack = _OUTLIER * np.sqrt(tolerance * np.maximum(squares, own / max(counted.sum(), 1)))
    share = own / squares.sum() if own else 1
    return Expected(exact, tolerance * share, inf if least > ROUGHEST else slack)
