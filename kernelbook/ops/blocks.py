"""ggml's block formats: the bytes of blocks of 32 values to f32, and to the order in which weights keep them.

A weight keeps its rows in groups of 16, interleaved, so that a lane of a vector is a row. For each block of a group,
`codes` has four bytes of every row in turn, and `scales` has one scale of every row in turn.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, UInt8

from kernelbook.shapes import BLOCKS, ceil_div

GROUP = 16  # rows
BLOCK = 32  # values

Blocks = UInt8[Array, "... bytes"]
Values = Float[Array, "... 32"]


def _f16(blocks: Blocks, at: int) -> Float[Array, "... 1"]:
    return jax.lax.bitcast_convert_type(blocks[..., at : at + 2], jnp.float16).astype(jnp.float32)[..., None]


def _nibbles(blocks: Blocks) -> UInt8[Array, "... 32"]:
    """The last 16 bytes hold the first half of the values in their low bits, and the second in their high."""
    return jnp.concatenate([blocks[..., -16:] & 0xF, blocks[..., -16:] >> 4], axis=-1)


def _q4_0(blocks: Blocks) -> Values:
    return _f16(blocks, 0) * (_nibbles(blocks).astype(jnp.float32) - 8)


def _q4_1(blocks: Blocks) -> Values:
    return _f16(blocks, 0) * _nibbles(blocks) + _f16(blocks, 2)


def _q8_0(blocks: Blocks) -> Values:
    return _f16(blocks, 0) * jax.lax.bitcast_convert_type(blocks[..., 2:], jnp.int8)


def _mxfp4(blocks: Blocks) -> Values:
    """A shared power of two, times 4-bit floats with a sign, two bits of exponent and one of fraction."""
    scale = jax.lax.bitcast_convert_type(blocks[..., :1].astype(jnp.uint32) << 23, jnp.float32)
    codes = _nibbles(blocks)
    exponent, fraction = codes >> 1 & 3, codes & 1
    size = jnp.where(exponent == 0, fraction * 2, (2 + fraction) << exponent).astype(jnp.float32) / 4
    return scale * jnp.where(codes & 8, -size, size)


DECODERS: dict[str, Callable[[Blocks], Values]] = {"q4_0": _q4_0, "q4_1": _q4_1, "q8_0": _q8_0, "mxfp4": _mxfp4}


def _fields(type: str) -> list[tuple[int, int]]:
    """For a block's scales and then its codes: how many units there are, and the bytes of each."""
    words = 8 if type == "q8_0" else 4
    scales = BLOCKS[type][1] - 4 * words
    return [(ceil_div(scales, 2), min(scales, 2)), (words, 4)]


def code_bytes(type: str) -> int:
    """Of one block of a group."""
    return GROUP * 4 * _fields(type)[1][0]


def scale_bytes(type: str) -> int:
    """Those at the start of one of ggml's blocks."""
    count, unit = _fields(type)[0]
    return count * unit


def interleave(raw: UInt8[np.ndarray, "... rows bytes"], type: str) -> list[UInt8[np.ndarray, "... groups bytes"]]:
    """The scales and the codes of rows in ggml's layout. Rows of zeros fill the last group."""
    *leading, rows, size = raw.shape
    if rows % GROUP:
        raw = np.pad(raw, [(0, 0)] * len(leading) + [(0, -rows % GROUP), (0, 0)])
    outer, blocks, start, parts = (*leading, ceil_div(rows, GROUP)), size // BLOCKS[type][1], 0, []
    for count, unit in _fields(type):
        field = raw.reshape(*outer, GROUP, blocks, BLOCKS[type][1])[..., start : start + count * unit]
        units = np.ascontiguousarray(np.moveaxis(field.view(f"u{unit}"), -3, -1))
        parts.append(units.view(np.uint8).reshape(*outer, blocks * count * GROUP * unit))
        start += count * unit
    return parts


def deinterleave(scales: Any, codes: Any, type: str) -> UInt8[Array, "... rows blocks bytes"]:
    """Back to ggml's blocks, in NumPy or JAX, with the rows that fill the last group."""
    *leading, groups, size = codes.shape
    blocks, library, parts = size // code_bytes(type), np if isinstance(codes, np.ndarray) else jnp, []
    for field, (count, unit) in zip((scales, codes), _fields(type), strict=True):
        units = library.moveaxis(field.reshape(*leading, groups, blocks, count, GROUP, unit), -2, -4)
        parts.append(units.reshape(*leading, groups * GROUP, blocks, count * unit))
    return library.concatenate(parts, axis=-1)
