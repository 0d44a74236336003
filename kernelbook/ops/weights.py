"""Weights, converted once and then passed to the ops."""

from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from kernelbook.errors import InputError, choose

DTYPES = {"f32": jnp.float32, "f16": jnp.float16, "bf16": jnp.bfloat16}
_ALIGNMENT = 64


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Weight:
    """A pytree of shape (..., rows, k). `note` says how it differs from its source, if it does."""

    data: jax.Array
    type: str = field(metadata={"static": True})
    note: str = field(default="", metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        return self.data.shape

    def __repr__(self) -> str:
        note = f", {self.note}" if self.note else ""
        return f"Weight({self.type}, shape={np.shape(self.data)}{note})"


def as_array(name: str, value: Any) -> Any:
    """`value` as a NumPy or JAX array of real numbers."""
    try:
        array = value if isinstance(value, jax.Array) else np.asarray(value)
    except ValueError as error:
        raise InputError(f"{name} is not an array: {error}") from None
    if not any(jnp.issubdtype(array.dtype, kind) for kind in (jnp.floating, jnp.integer, jnp.bool_)):
        raise InputError(f"{name} must hold real numbers, not {array.dtype}")
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder())


def quantize(array: Any, type: str) -> Weight:
    """`array`, of shape (..., rows, k), as a weight of type f32, f16 or bf16."""
    type = choose("weight type", type, DTYPES)
    if isinstance(array, Weight):
        return Weight(array.data.astype(DTYPES[type]), type, array.note)
    array = as_array("the weight", array)
    if array.ndim < 2:
        raise InputError(f"a weight has shape (..., rows, k), not {array.shape}")
    if isinstance(array, jax.Array):
        return Weight(array.astype(DTYPES[type]), type)
    return Weight(jax.device_put(_aligned_copy(array, DTYPES[type])), type)


def _aligned_copy(array: np.ndarray, dtype: Any) -> np.ndarray:
    """JAX adopts aligned NumPy memory as it is, and NumPy, unlike JAX, asks the system for huge pages."""
    size = array.size * np.dtype(dtype).itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    copy = memory[-memory.ctypes.data % _ALIGNMENT :][:size].view(dtype).reshape(array.shape)
    copy[...] = array
    return copy


def as_weight(w: Any) -> Weight:
    """A plain array keeps its type if the ops have it, and becomes f32 otherwise."""
    if isinstance(w, Weight):
        return w
    w = as_array("the weight", w)
    return quantize(w, next((name for name, dtype in DTYPES.items() if w.dtype == dtype), "f32"))


def dequantize(w: Any) -> jax.Array:
    """The values of a weight, as f32."""
    return as_weight(w).data.astype(jnp.float32)
