"""Weights, converted once and then passed to the ops."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from kernelbook.errors import InputError, choose
from kernelbook.formats import FORMATS, BlockFormat
from kernelbook.ops import blocks, sketches
from kernelbook.ops.arguments import as_array, as_numbers, copy_rounded, holds_integers, require_range
from kernelbook.ops.blocks import Fields
from kernelbook.ops.interleaving import GROUP, code_bytes, deinterleaved, interleaved, scale_bytes
from kernelbook.shapes import ceil_div, row_bytes

DTYPES = {"f32": jnp.float32, "f16": jnp.float16, "bf16": jnp.bfloat16}
TYPES = (*DTYPES, *FORMATS)
_ALIGNMENT = 64
_VALUES_AT_ONCE = 1 << 19  # so that a conversion's arrays stay in the cache


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Weight:
    """A pytree of shape (..., rows, k). `note` says how it differs from its source, if it does."""

    stored: jax.Array  # the values, or a block format's interleaved codes
    type: str = field(metadata={"static": True})
    note: str = field(default="", metadata={"static": True})
    # Only for a block format:
    scales: Any = None
    rows: int = field(default=0, metadata={"static": True})
    sketch: Any = None  # each matrix's bytes, spread over the groups so that every part has the same axes

    @property
    def shape(self) -> tuple[int, ...]:
        if self.type in DTYPES:
            return self.stored.shape
        format = FORMATS[self.type]
        return (*self.stored.shape[:-2], self.rows, self.stored.shape[-1] // code_bytes(format) * format.values)

    def tobytes(self) -> bytes:
        """The weight as a GGUF file stores it."""
        return stored_rows(self).tobytes()

    def __repr__(self) -> str:
        note = f", {self.note}" if self.note else ""
        return f"Weight({self.type}, shape={self.shape if np.ndim(self.stored) else '?'}{note})"


def quantize(array: Any, type: str) -> Weight:
    """`array`, of shape (..., rows, k), as a weight of a type such as f16, q8_0 or q4_k."""
    return converted(array, choose("weight type", type, TYPES), "the weight")


def converted(array: Any, type: str, name: str) -> Weight:
    """`quantize`, for an argument that messages call `name`."""
    if isinstance(array, Weight):
        return array if array.type == type else replace(converted(dequantize(array), type, name), note=array.note)
    array = as_numbers(name, array)
    _require_rows(array.shape)
    if type in FORMATS:
        row_bytes(type, array.shape[-1])
        return _traced(array, type) if isinstance(array, jax.core.Tracer) else _encoded(array, FORMATS[type], name)
    if isinstance(array, jax.Array):
        require_range(name, array, DTYPES[type])
        return Weight(array.astype(DTYPES[type]), type)
    return Weight(_adopt(array, DTYPES[type], name), type)


def _require_rows(shape: tuple[int, ...]) -> None:
    if len(shape) < 2:
        raise InputError(f"a weight has shape (..., rows, k), not {shape}")


def _in_groups(rows: Any, count: int, size: int) -> Any:
    """(groups, rows of a group, `count` blocks, `size`). Rows of zeros fill each matrix's last group."""
    *leading, height, _ = rows.shape
    if height % GROUP:
        rows = blocks.library_of(rows).pad(rows, [(0, 0)] * len(leading) + [(0, -height % GROUP), (0, 0)])
    return rows.reshape(prod(leading) * ceil_div(height, GROUP), GROUP, count, size)


def _of_groups(scales: Any, codes: Any, sketch: Any, type: str, shape: tuple[int, ...]) -> Weight:
    outer = *shape[:-2], ceil_div(shape[-2], GROUP)
    scales, codes = (part.reshape(*outer, part.shape[-1]) for part in (scales, codes))
    sketch = None if sketch is None else sketch.reshape(*outer, -1)
    return Weight(codes, type, scales=scales, rows=shape[-2], sketch=sketch)


@np.errstate(all="ignore")  # a file's scales may be infinite
def _built(groups: np.ndarray, fields_of: Callable[[np.ndarray], Fields], type: str, shape: tuple[int, ...]) -> Weight:
    format = FORMATS[type]
    matrices, height, k = prod(shape[:-2]), ceil_div(shape[-2], GROUP), shape[-1]
    count = k // format.values
    scales, codes = (_aligned((len(groups), count * size(format)), np.uint8) for size in (scale_bytes, code_bytes))
    mixture, sketched = sketches.mixture(shape[-2]), []
    at_once = ceil_div(_VALUES_AT_ONCE, GROUP * k + 1)
    together = max(at_once // max(height, 1), 1)  # a step takes some groups of one matrix, or several whole matrices
    for first in range(0, matrices if groups.size else 0, together):
        stop, sums = min(first + together, matrices), np.float32(0)
        for group in range(0, height, at_once):
            end = min(group + at_once, height)
            some = slice(first * height + group, (stop - 1) * height + end)
            fields = fields_of(groups[some])
            scales[some], codes[some] = interleaved(fields, format)
            sums = sums + sketches.combined(fields, format, mixture[:, group * GROUP : end * GROUP])
        sketched.append(sketches.encoded(sums, format, shape[-2]))
    sketch = np.concatenate(sketched) if sketched else None
    return jax.device_put(_of_groups(scales, codes, sketch, type, shape))


def _encoded(array: Any, format: BlockFormat, name: str) -> Weight:
    values = np.asarray(as_array(name, array), np.float32)
    if not np.isfinite(values).all():
        raise InputError(f"{format.name} cannot hold NaN or infinity, and {name} has some")

    def fields_of(some: np.ndarray) -> Fields:
        fields = blocks.encoded(some, format)
        if not format.has_exponent and not np.isfinite(fields.scales.view(np.float16)).all():
            size = f"{name} has values of up to {np.abs(values).max():.5g}"
            raise InputError(f"{size}, which {format.name} cannot hold: its scales are float16")
        return fields

    groups = _in_groups(values, values.shape[-1] // format.values, format.values)
    return _built(groups, fields_of, format.name, values.shape)


def _traced(array: jax.Array, type: str) -> Weight:
    if type != "q8_0":
        raise InputError(f"quantize to {type} takes a concrete array: call it once, outside jit and vmap, or use q8_0")
    format = FORMATS[type]
    groups = _in_groups(array.astype(jnp.float32), array.shape[-1] // format.values, format.values)
    fields, sketch = blocks.traced_q8_0(groups), None
    if array.size:
        rows = array.shape[-2]
        sketch = sketches.encoded(sketches.combined(fields, format, sketches.mixture(rows)), format, rows)
    return _of_groups(*interleaved(fields, format), sketch, type, array.shape)


def from_bytes(raw: np.ndarray, type: str, shape: tuple[int, ...]) -> Weight:
    """A weight of one of `TYPES` from its bytes in ggml's layout."""
    rows = raw.reshape(*shape[:-1], row_bytes(type, shape[-1]))
    if type in DTYPES:
        return Weight(_adopt(rows.view(DTYPES[type]), DTYPES[type]), type)
    format = FORMATS[type]
    groups = _in_groups(rows, shape[-1] // format.values, format.bytes)
    return _built(groups, lambda some: blocks.split(some, format), type, shape)


def _as_rows(groups: Any, w: Weight) -> Any:
    """From (..., groups, rows of a group, blocks, size), without the rows that fill the last group."""
    *leading, count, _, length, size = groups.shape
    return groups.reshape(*leading, count * GROUP, length * size)[..., : w.rows, :]


def stored_rows(w: Weight) -> np.ndarray:
    """(..., rows, bytes), in ggml's layout."""
    if w.type in DTYPES:
        return np.asarray(w.stored).view(np.uint8)
    format = FORMATS[w.type]
    return _as_rows(blocks.joined(deinterleaved(np.asarray(w.scales), np.asarray(w.stored), format), format), w)


def reshaped(w: Weight, leading: tuple[int, ...]) -> Weight:
    return jax.tree.map(lambda part: part.reshape(*leading, *part.shape[-2:]), w)


def _aligned(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """JAX adopts aligned NumPy memory as it is, and NumPy, unlike JAX, asks the system for huge pages."""
    size = prod(shape) * np.dtype(dtype).itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % _ALIGNMENT :][:size].view(dtype).reshape(shape)


def _adopt(array: np.ndarray, dtype: Any, name: str = "the weight") -> jax.Array:
    copy = _aligned(array.shape, dtype)
    copy_rounded(name, array, copy)
    return jax.device_put(copy)


def as_weight(w: Any, name: str = "the weight") -> Weight:
    """A plain array keeps its type if the ops have it, and becomes f32 otherwise."""
    if isinstance(w, Weight):
        if w.type in FORMATS and (w.stored.ndim < 2 or w.stored.shape[-2] != ceil_div(w.rows, GROUP)):
            raise InputError(f"{name} is {w.type}, whose rows are interleaved: slice or vmap only its leading axes")
        _require_rows(w.shape)
        return w
    w = as_numbers(name, w)
    return converted(w, next((type for type, dtype in DTYPES.items() if w.dtype == dtype), "f32"), name)


def dequantize(w: Any, rows: Any = None) -> jax.Array:
    """The values of a weight, as f32. With `rows`, an array of integers, only those rows of a matrix are expanded.

    A row out of range raises if `rows` is concrete, and gives NaN under `jit`.
    """
    if rows is not None:
        w = as_weight(w)
        return _gathered(w, _checked_rows(rows, w.shape))
    w = w if isinstance(w, Weight) and w.type in DTYPES else as_weight(w)
    return w.stored.astype(jnp.float32) if w.type in DTYPES else _decode(w)


def _checked_rows(rows: Any, shape: tuple[int, ...]) -> Any:
    rows = as_numbers("rows", rows)
    if len(shape) != 2:
        raise InputError(f"rows can be taken from one matrix, and the weight has shape {shape}")
    if rows.size and not holds_integers(rows):
        raise InputError(f"rows must be integers, not {rows.dtype}")
    if isinstance(rows, jax.core.Tracer):
        return rows
    rows = np.asarray(rows)
    outside = rows[(rows < 0) | (rows >= shape[0])]
    if outside.size:
        raise InputError(f"there is no row {outside[0]}: the weight has {shape[0]}")
    return rows.astype(np.int32)


@jax.jit
def _decode(w: Weight) -> jax.Array:
    format = FORMATS[w.type]
    return _as_rows(blocks.decoded(deinterleaved(w.scales, w.stored, format), format), w)


@jax.jit
def _gathered(w: Weight, rows: jax.Array) -> jax.Array:
    def one(row: jax.Array) -> jax.Array:
        if w.type in DTYPES:
            return w.stored[row].astype(jnp.float32)
        format = FORMATS[w.type]
        fields = deinterleaved(w.scales[row // GROUP], w.stored[row // GROUP], format)
        return blocks.decoded(Fields(*(part[row % GROUP] for part in fields)), format).ravel()

    values = jax.lax.map(one, rows.ravel().astype(jnp.int32)).reshape(*rows.shape, w.shape[1])
    return jnp.where(((rows >= 0) & (rows < jnp.int32(w.shape[0])))[..., None], values, jnp.nan)


def rows_of(w: Weight, first: Any, count: int) -> jax.Array:
    """Some rows as f32. Of a block format, only the groups that hold them are expanded."""
    axis = w.stored.ndim - 2
    if w.type in DTYPES:
        return jax.lax.dynamic_slice_in_dim(w.stored, first, count, axis).astype(jnp.float32)
    groups = min(ceil_div(count, GROUP) + 1, w.stored.shape[axis])
    start = jnp.minimum(first // GROUP, w.stored.shape[axis] - groups)
    some = jax.tree.map(lambda part: jax.lax.dynamic_slice_in_dim(part, start, groups, axis), w)
    return jax.lax.dynamic_slice_in_dim(_decode(replace(some, rows=groups * GROUP)), first - start * GROUP, count, axis)
