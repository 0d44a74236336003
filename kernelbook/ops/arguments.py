"""The ops' arguments as arrays, with no value changed by more than rounding.

`jit` would narrow 64-bit integers to 32 bits, which wraps them. So NumPy converts them first.
"""

import sys
from numbers import Integral, Real
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from kernelbook.errors import InputError

_BFLOAT16 = np.dtype(jnp.bfloat16)


def as_array(name: str, value: Any, *, logits: bool = False) -> Any:
    """`value` as a NumPy or JAX array that can enter `jit`. A type of over 32 bits becomes f32.

    `logits` are added before a softmax, where one that is too low for f32 does what -inf does.
    """
    array = as_numbers(name, value)
    if array.dtype.itemsize <= 4:
        return array
    if isinstance(array, jax.Array):
        require_range(name, array, np.float32, logits=logits)
        return array
    narrow = np.empty(array.shape, np.float32)
    copy_rounded(name, array, narrow, logits=logits)
    return narrow


def as_numbers(name: str, value: Any) -> Any:
    """`value` as a NumPy or JAX array of real numbers of any width. Integers of over 64 bits stay Python's."""
    try:
        array = value if isinstance(value, jax.Array) else np.asarray(value)
    except ValueError as error:
        raise InputError(f"{name} is not an array: {error}") from None
    if not _holds_reals(array):
        raise InputError(f"{name} must hold real numbers, not {array.dtype}")
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder())


def _holds_reals(array: Any) -> bool:
    if array.dtype.kind in "biuf":  # the usual types, which every call of an op pays to recognise
        return True
    if array.dtype == object:
        return all(isinstance(item, Real) for item in array.flat)
    return jnp.issubdtype(array.dtype, jnp.floating) or holds_integers(array)


def holds_integers(array: Any) -> bool:
    if array.dtype == object:
        return all(isinstance(item, Integral) for item in array.flat)
    # NumPy counts durations among the integers.
    return jnp.issubdtype(array.dtype, jnp.integer) and array.dtype.type is not np.timedelta64


def copy_rounded(name: str, array: np.ndarray, into: np.ndarray, *, logits: bool = False) -> None:
    """Copy `array` into one of another type. A finite value that would become infinite is refused."""
    if array.dtype == object:
        array = _as_float64(array)
    try:
        _copy_or_overflow(array, into)
    except FloatingPointError:
        with np.errstate(over="ignore", under="ignore"):
            into[...] = array
    else:
        # NumPy reports an overflow at no cost, but only between its own types.
        if array.dtype == into.dtype or _BFLOAT16 not in (array.dtype, into.dtype):
            return
    lost = np.isinf(into) & np.isfinite(array)
    if logits:
        lost &= array > 0
    if lost.any():
        place = f" at {np.argwhere(lost)[0].tolist()}" if array.ndim else ""
        largest = float(jnp.finfo(into.dtype).max)
        raise InputError(f"{name} has a value{place} that {into.dtype} cannot hold: its range ends at {largest:.5g}")


@np.errstate(over="raise", under="ignore", invalid="ignore")
def _copy_or_overflow(array: np.ndarray, into: np.ndarray) -> None:
    into[...] = array


def _as_float64(array: np.ndarray) -> np.ndarray:
    """An integer that is too large even for float64 becomes the largest, and so stays finite."""
    largest = sys.float_info.max
    items = [min(max(item, -largest), largest) if isinstance(item, int) else item for item in array.flat]
    return np.array(items, np.float64).reshape(array.shape)


def require_range(name: str, array: Any, dtype: Any, *, logits: bool = False) -> None:
    """Refuse a finite value that `dtype` cannot hold. A traced array has no values to look at."""
    if array.dtype != dtype and not isinstance(array, jax.core.Tracer):
        copy_rounded(name, np.asarray(array), np.empty(array.shape, dtype), logits=logits)
