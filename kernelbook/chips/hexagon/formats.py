"""The device's formats: repacked weight tiles, f16 tiles for HMX, and int8 activations for HVX."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, UInt8

from kernelbook.chips.hexagon.hardware import QUANTISED, SIDE, VECTOR, tile_in_vtcm
from kernelbook.chips.hexagon.layouts import int8_row
from kernelbook.formats import FORMATS
from kernelbook.shapes import BLOCKS, round_up

Tiles = Float[Array, " f16"]  # a matrix as HMX holds it, flat
MXFP4_DOUBLED = np.array(FORMATS["mxfp4"].table, np.int8)
_SCALE_GROUP = 128  # tiled Q8_0 activations share a scale among this many values


def _payload(weight_type: str) -> int:
    """Bytes of codes in one block. The rest of it is scales."""
    return SIDE if weight_type == "q8_0" else SIDE // 2


def repack(rows: UInt8[np.ndarray, "rows bytes"], weight_type: str) -> UInt8[np.ndarray, "groups tiles bytes"]:
    """From ggml's blocks to tiles of 32 rows x one block, as the host does on loading. Padding decodes to zero."""
    rows, size = np.pad(rows, ((0, -len(rows) % SIDE), (0, 0))), _payload(weight_type)
    blocks = rows.reshape(len(rows) // SIDE, SIDE, -1, BLOCKS[weight_type][1]).swapaxes(1, 2)
    scales, codes, outer = blocks[..., :-size], blocks[..., -size:], blocks.shape[:2]
    if weight_type == "q8_0":
        codes = codes.reshape(*outer, SIDE, SIDE // 2, 2)
    else:  # ggml pairs columns i and i + 16 in a byte, and the tile pairs neighbours
        nibbles = np.concatenate([codes & 0xF, codes >> 4], axis=-1)
        codes = nibbles[..., 0::2] | nibbles[..., 1::2] << 4
    return np.concatenate([codes.swapaxes(2, 3).reshape(*outer, -1), scales.reshape(*outer, -1)], axis=-1)


def as_delivered(rows: np.ndarray, weight_type: str) -> np.ndarray:
    """Rows of a weight as the DMA puts them into VTCM: repacked tiles, each padded to whole vectors, or floats."""
    if weight_type not in QUANTISED:
        return rows
    tiles = repack(rows.reshape(-1, rows.shape[-1]), weight_type)
    return np.pad(tiles, ((0, 0), (0, 0), (0, tile_in_vtcm(weight_type) - tiles.shape[-1])))


def _from_bytes(raw: jax.Array, dtype: Any) -> jax.Array:
    return jax.lax.bitcast_convert_type(raw.reshape(*raw.shape[:-1], -1, np.dtype(dtype).itemsize), dtype)


def unpack(tiles: UInt8[Array, "... bytes"], weight_type: str) -> tuple[Int[Array, "... 32 32"], jax.Array, Any]:
    """Whole numbers by (row, column), and each row's scale and offset. For MXFP4, the scale is its exponent."""
    size, outer = SIDE * _payload(weight_type), tiles.shape[:-1]
    codes, scales = tiles[..., :size], tiles[..., size : SIDE * BLOCKS[weight_type][1]]
    if weight_type == "q8_0":
        pairs = jax.lax.bitcast_convert_type(codes, jnp.int8)
    else:
        pairs = jnp.stack([codes & 0xF, codes >> 4], axis=-1).astype(jnp.int8)
    values = pairs.reshape(*outer, SIDE // 2, SIDE, 2).swapaxes(-3, -2).reshape(*outer, SIDE, SIDE)
    if weight_type == "mxfp4":
        return jnp.asarray(MXFP4_DOUBLED)[values], scales.astype(jnp.int32) - 127, 0
    factors = _from_bytes(scales, jnp.float16)
    if weight_type == "q4_1":
        return values, factors[..., 0::2], factors[..., 1::2]
    if weight_type == "iq4_nl":
        return jnp.asarray(FORMATS[weight_type].table, jnp.int8)[values], factors, 0
    return values - 8 * (weight_type == "q4_0"), factors, 0


def to_tiles(matrix: jax.Array) -> Tiles:
    """32 x 32 tiles of f16, each with neighbouring rows interleaved. The edges are padded with zeros."""
    matrix = jnp.pad(matrix.astype(jnp.float16), [(0, -side % SIDE) for side in matrix.shape])
    return matrix.reshape(len(matrix) // SIDE, SIDE // 2, 2, -1, SIDE).transpose(0, 3, 1, 4, 2).ravel()


def from_tiles(tiles: Tiles, columns: int) -> jax.Array:
    tiles = tiles.reshape(-1, columns // SIDE, SIDE // 2, SIDE, 2)
    return tiles.transpose(0, 2, 4, 1, 3).reshape(-1, columns).astype(jnp.float32)


_widened = jax.jit(from_tiles, static_argnums=1)


def untiled(shape: tuple[int, int, int], tiles: Tiles) -> np.ndarray:
    """As f32, without the rows that pad the last tile."""
    return np.asarray(_widened(tiles, shape[2]))[: shape[0] * shape[1]].reshape(shape)


def product(a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.matmul(a, b, precision=jax.lax.Precision.HIGHEST)


@partial(jax.jit, static_argnums=(1, 2))
def quantise(x: Float[Array, "rows k"], weight_type: str, tiled: bool) -> UInt8[Array, "rows bytes"]:
    """Activations as int8, with scales that are computed in f16."""
    rows, k = x.shape
    group = _SCALE_GROUP if tiled and weight_type != "q4_1" else SIDE
    x = jnp.pad(x, ((0, 0), (0, -k % VECTOR))).astype(jnp.float16).reshape(rows, -1, group)
    scale = jnp.abs(x).max(axis=-1, keepdims=True) / jnp.float16(127)
    codes = jnp.where(scale == 0, 0, jnp.round(x / scale.astype(jnp.float32))).clip(-127, 127).reshape(rows, -1, SIDE)
    factors = [jnp.repeat(scale, group // SIDE, axis=1)]
    if weight_type == "q4_1":
        factors.append((factors[0] * codes.sum(axis=-1, keepdims=True)).astype(jnp.float16))
    codes = jax.lax.bitcast_convert_type(codes.astype(jnp.int8), jnp.uint8)
    pairs = jax.lax.bitcast_convert_type(jnp.concatenate(factors, axis=-1), jnp.uint8)  # (rows, blocks, factors, 2)
    if tiled:  # a lane is an output row, so every lane needs its own copy
        words = jnp.concatenate([codes.reshape(rows, -1, SIDE // 4, 4), jnp.tile(pairs, 2)], axis=2)
        return jnp.tile(words, SIDE).reshape(rows, -1)
    flat = jnp.concatenate([codes.reshape(rows, -1), pairs[:, : k // SIDE].reshape(rows, -1)], axis=1)
    return jnp.pad(flat, ((0, 0), (0, int8_row(k, weight_type, False) - flat.shape[1])))


def quantised(raw: UInt8[Array, "rows bytes"], k: int, weight_type: str, tiled: bool) -> tuple[jax.Array, jax.Array]:
    """What each lane reads: codes (rows, blocks, lanes, 32) and factors (rows, blocks, lanes, 1 or 2)."""
    rows, blocks, count = len(raw), k // SIDE, 2 if weight_type == "q4_1" else 1
    if tiled:
        words = raw.reshape(rows, -1, SIDE // 4 + count, SIDE, 4)[:, :blocks].swapaxes(2, 3)
        codes, pairs = words[..., : SIDE // 4, :], words[..., SIDE // 4 :, :2]
    else:
        codes, pairs = raw[:, :k], raw[:, round_up(k, VECTOR) :][:, : blocks * count * 2]
    lanes = SIDE if tiled else 1
    codes = jax.lax.bitcast_convert_type(codes.reshape(rows, blocks, lanes, SIDE), jnp.int8)
    return codes, _from_bytes(pairs.reshape(rows, blocks, lanes, -1), jnp.float16).astype(jnp.float32)
