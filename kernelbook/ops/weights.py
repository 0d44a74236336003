"""Weights, converted once and then passed to the ops."""

from dataclasses import dataclass, field, replace
from typing import Any

import gguf
import jax
import jax.numpy as jnp
import numpy as np

from kernelbook.errors import InputError, choose
from kernelbook.ops.arguments import as_array, as_numbers, copy_rounded, require_range
from kernelbook.ops.blocks import BLOCK, DECODERS, GROUP, code_bytes, deinterleave, interleave, scale_bytes
from kernelbook.shapes import ceil_div, row_bytes

DTYPES = {"f32": jnp.float32, "f16": jnp.float16, "bf16": jnp.bfloat16}
TYPES = (*DTYPES, *DECODERS)
_ALIGNMENT = 64


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Weight:
    """A pytree of shape (..., rows, k). `note` says how it differs from its source, if it does."""

    data: jax.Array  # the values, or a block format's interleaved codes
    type: str = field(metadata={"static": True})
    note: str = field(default="", metadata={"static": True})
    # Only for a block format:
    scales: Any = None
    rows: int = field(default=0, metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        if self.type in DTYPES:
            return self.data.shape
        return (*self.data.shape[:-2], self.rows, self.data.shape[-1] // code_bytes(self.type) * BLOCK)

    def tobytes(self) -> bytes:
        """The weight as a GGUF file stores it."""
        return stored_rows(self).tobytes()

    def __repr__(self) -> str:
        note = f", {self.note}" if self.note else ""
        return f"Weight({self.type}, shape={self.shape if np.ndim(self.data) else '?'}{note})"


def quantize(array: Any, type: str) -> Weight:
    """`array`, of shape (..., rows, k), as a weight of type f32, f16, bf16, q4_0, q4_1, q8_0 or mxfp4."""
    return converted(array, choose("weight type", type, TYPES), "the weight")


def converted(array: Any, type: str, name: str) -> Weight:
    """`quantize`, for an argument that messages call `name`."""
    if isinstance(array, Weight):
        return array if array.type == type else replace(converted(dequantize(array), type, name), note=array.note)
    array = as_numbers(name, array)
    if array.ndim < 2:
        raise InputError(f"a weight has shape (..., rows, k), not {array.shape}")
    if type in DECODERS:
        return from_bytes(_encode(array, type, name), type, array.shape)
    if isinstance(array, jax.Array):
        require_range(name, array, DTYPES[type])
        return Weight(array.astype(DTYPES[type]), type)
    return Weight(_adopt(array, DTYPES[type], name), type)


def _encode(array: Any, type: str, name: str) -> np.ndarray:
    row_bytes(type, array.shape[-1])
    if isinstance(array, jax.core.Tracer):
        raise InputError(f"quantize to {type} takes a concrete array: call it once, outside jit and vmap")
    values = np.asarray(as_array(name, array), np.float32)
    if not np.isfinite(values).all():
        raise InputError(f"{type} cannot hold NaN or infinity, and {name} has some")
    if not values.size:
        return np.empty(0, np.uint8)
    with np.errstate(all="ignore"):  # the scales are looked at below
        blocks = gguf.quantize(values, gguf.GGMLQuantizationType[type.upper()]).reshape(-1, row_bytes(type, BLOCK))
    if type == "mxfp4":
        # The exponent of a block that rounds to zeros can wrap round to 255, which would make them NaN.
        blocks[blocks[:, 0] == 255, 0] = 0
    elif not np.isfinite(blocks[:, : scale_bytes(type)].view(np.float16)).all():
        largest = np.abs(values).max()
        raise InputError(f"{name} has values of up to {largest:.5g}, which {type} cannot hold: its scales are float16")
    return blocks


def from_bytes(raw: np.ndarray, type: str, shape: tuple[int, ...]) -> Weight:
    """A weight of one of `TYPES` from its bytes in ggml's layout."""
    data = raw.reshape(*shape[:-1], row_bytes(type, shape[-1])).view(DTYPES.get(type, np.uint8))
    if type in DTYPES:
        return Weight(_adopt(data, data.dtype), type)
    scales, codes = (_adopt(part, np.uint8) for part in interleave(data, type))
    return Weight(codes, type, scales=scales, rows=shape[-2])


def stored_rows(w: Weight) -> np.ndarray:
    """(..., rows, bytes), in ggml's layout."""
    if w.type in DTYPES:
        return np.asarray(w.data).view(np.uint8)
    blocks = deinterleave(np.asarray(w.scales), np.asarray(w.data), w.type)[..., : w.rows, :, :]
    return np.asarray(blocks).reshape(*w.shape[:-1], row_bytes(w.type, w.shape[-1]))


def reshaped(w: Weight, leading: tuple[int, ...]) -> Weight:
    return jax.tree.map(lambda part: part.reshape(*leading, *part.shape[-2:]), w)


def _adopt(array: np.ndarray, dtype: Any, name: str = "the weight") -> jax.Array:
    """A copy. JAX adopts aligned NumPy memory as it is, and NumPy, unlike JAX, asks the system for huge pages."""
    size = array.size * np.dtype(dtype).itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    copy = memory[-memory.ctypes.data % _ALIGNMENT :][:size].view(dtype).reshape(array.shape)
    copy_rounded(name, array, copy)
    return jax.device_put(copy)


def as_weight(w: Any, name: str = "the weight") -> Weight:
    """A plain array keeps its type if the ops have it, and becomes f32 otherwise."""
    if isinstance(w, Weight):
        if w.type in DECODERS and (w.data.ndim < 2 or w.data.shape[-2] != ceil_div(w.rows, GROUP)):
            raise InputError(f"{name} is {w.type}, whose rows are interleaved: slice or vmap only its leading axes")
        return w
    w = as_numbers(name, w)
    return converted(w, next((type for type, dtype in DTYPES.items() if w.dtype == dtype), "f32"), name)


def dequantize(w: Any) -> jax.Array:
    """The values of a weight, as f32."""
    w = as_weight(w)
    return w.data.astype(jnp.float32) if w.type in DTYPES else _decode(w)


@jax.jit
def _decode(w: Weight) -> jax.Array:
    return DECODERS[w.type](deinterleave(w.scales, w.data, w.type)[..., : w.rows, :, :]).reshape(w.shape)


def rows_of(w: Weight, first: Any, count: int) -> jax.Array:
    """Some rows as f32. Of a block format, only the groups that hold them are expanded."""
    axis = w.data.ndim - 2
    if w.type in DTYPES:
        return jax.lax.dynamic_slice_in_dim(w.data, first, count, axis).astype(jnp.float32)
    groups = min(ceil_div(count, GROUP) + 1, w.data.shape[axis])
    start = jnp.minimum(first // GROUP, w.data.shape[axis] - groups)
    some = jax.tree.map(lambda part: jax.lax.dynamic_slice_in_dim(part, start, groups, axis), w)
    return jax.lax.dynamic_slice_in_dim(_decode(replace(some, rows=groups * GROUP)), first - start * GROUP, count, axis)
