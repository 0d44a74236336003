"""What the steps of the two HMX kernels compute, in the device's number formats."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from kernelbook.chips.hexagon import formats
from kernelbook.chips.hexagon.formats import Tiles, from_tiles, product, to_tiles
from kernelbook.chips.hexagon.hardware import QUANTISED, SCALE_BYTES, SIDE, TILE_BYTES, tile_in_vtcm
from kernelbook.ops.flash_attn import slopes
from kernelbook.ops.weights import DTYPES
from kernelbook.shapes import F16, FlashAttn, round_up

LOG2_E = float(np.log2(np.e))
FLOOR = -10000.0  # where the running maximum starts
HIDDEN = -16  # on HMX, a mask value at or below this counts as minus infinity


def scale_blocks(*scales: float) -> np.ndarray:
    """A block is what HMX applies to each column of a finished tile: a scale, then a bias."""
    blocks = np.zeros((len(scales), 2, SCALE_BYTES // 4), np.float16)
    blocks[:, 0] = np.array(scales)[:, None]
    return blocks.reshape(len(scales), -1)


def _finish(sums: jax.Array, block: jax.Array) -> Tiles:
    """HMX sums in a wide accumulator, and rounds to f16 once, after the scale and the bias."""
    scale, bias = (jnp.tile(half, sums.shape[1] // SIDE) for half in block.reshape(2, -1)[:, :SIDE])
    return to_tiles(sums * scale + bias)


@partial(jax.jit, static_argnames="k")
def multiply(a: Tiles, b: Tiles, scales: jax.Array, k: int) -> Tiles:
    """With the last of the blocks of scales."""
    return _finish(product(from_tiles(a, k), from_tiles(b, len(b) // k)), scales[-1])


def put_rows(first: int, stride: int, count: int, groups: np.ndarray, tiles: np.ndarray) -> np.ndarray:
    """Narrow groups of rows into their places among a matrix's tiles. Group g starts at row first + g * stride."""
    number, each, k = groups.shape
    rows = first + stride * np.arange(number)[:, None] + np.arange(each)
    rows, values = rows[rows < count], groups[rows < count]
    places = tiles.reshape(-1, k // SIDE, SIDE // 2, SIDE, 2)
    with np.errstate(over="ignore"):
        places[rows // SIDE, :, rows % SIDE // 2, :, rows % 2] = values.reshape(-1, k // SIDE, SIDE)
    return tiles


@partial(jax.jit, static_argnames=("weight_type", "k"))
def dequantise(raw: jax.Array, weight_type: str, k: int) -> Tiles:
    """A chunk of the weight as it arrived, to f16 tiles of its transpose."""
    if weight_type not in QUANTISED:
        return to_tiles(raw.view(DTYPES[weight_type]).reshape(-1, k).T)
    values, scale, offset = formats.unpack(raw.reshape(-1, k // SIDE, tile_in_vtcm(weight_type)), weight_type)
    if weight_type == "mxfp4":  # f16 cannot hold every exponent
        scale = jnp.where(scale < -14, 0, jnp.ldexp(0.5, jnp.minimum(scale, 15)))
    weights = values * scale[..., None].astype(jnp.float32) + jnp.asarray(offset)[..., None]
    return to_tiles(weights.swapaxes(1, 2).reshape(-1, k).T)


# The rest is attention's. Its kernel on HVX shares the first two.


@jax.jit
def reciprocal(largest: jax.Array, total: jax.Array, sinks: jax.Array) -> jax.Array:
    """One over each row's sum, its sink included, in base 2. A row that saw nothing gets zero."""
    return jnp.where(total == 0, 0, 1 / (total + jnp.exp2(sinks * LOG2_E - largest)))


def mask_in_f16(mask: np.ndarray, width: int) -> np.ndarray:
    """Rows of a mask, with what lies past their keys hidden."""
    with np.errstate(over="ignore"):
        return np.pad(mask.astype(np.float16), ((0, 0), (0, width - mask.shape[1])), constant_values=-np.inf)


def as_rows(by_head: np.ndarray) -> np.ndarray:
    """(heads, tokens, n) as a block's rows, in which the heads of a token are neighbours."""
    return by_head.swapaxes(0, 1).reshape(-1, by_head.shape[-1])


def _padded(rows: np.ndarray, height: int) -> np.ndarray:
    """The rows that fill the last tile repeat the last real one."""
    return rows.take(np.arange(height), axis=0, mode="clip")


def cleared(op: FlashAttn, max_bias: float, heads: slice, tokens: int, room: int) -> tuple[Any, ...]:
    """O, the statistics, and each row's slope."""
    own = np.tile(slopes(op.heads, max_bias)[heads], tokens)
    return 0, [[FLOOR], [0], [0], [0]], _padded(own, room)


tiled = jax.jit(to_tiles)


def tiled_rows(by_head: np.ndarray) -> Tiles:
    return tiled(as_rows(by_head))


@jax.jit
def tiled_transpose(matrix: jax.Array) -> Tiles:
    return to_tiles(matrix.T)


def softmax(group: int, softcap: float, rows: int, keys: int, room: int, *arrays: Any) -> tuple[Any, ...]:
    """The diagonal, what the scores leave in row buffers of so much `room`, the probabilities, and the statistics."""
    scores, statistics, slopes, *_, mask, diagonal = arrays
    height, width = round_up(rows, SIDE), round_up(keys, SIDE)
    mask = mask_in_f16(as_rows(mask), width) if mask.ndim == 3 else mask.repeat(group, axis=0)[:, :width]
    largest, total = statistics[:2, :height].copy()
    p, rescale, largest, total = _softmax(scores, _padded(mask, height), slopes[0, :height], largest, total, softcap)
    statistics[:2, :height] = largest, total
    return _with_diagonal(diagonal, rescale), np.resize(scores, room), p, statistics


@partial(jax.jit, static_argnums=5)
def _softmax(
    scores: Tiles, mask: jax.Array, slope: jax.Array, largest: jax.Array, total: jax.Array, softcap: float
) -> tuple[Tiles, jax.Array, jax.Array, jax.Array]:
    """One block, in base 2: its probabilities, the factor for what came before, and the new maximum and sum."""
    s = from_tiles(scores, len(scores) // len(largest))
    if softcap:
        s = softcap * jnp.tanh(s / softcap)
    s = jnp.where(mask <= HIDDEN, -jnp.inf, (s + slope[:, None].astype(jnp.float32) * mask) * LOG2_E)
    now = jnp.maximum(largest, s.max(axis=1))
    p = jnp.exp2(s - now[:, None]).astype(jnp.float16)
    rescale = jnp.exp2(largest - now).astype(jnp.float16)
    return to_tiles(p), rescale, now, total * rescale + p.astype(jnp.float32).sum(axis=1)


def _used_tiles(diagonal: Any, rows: int) -> Any:
    """Each band of 32 rows meets only its own tile of the diagonal. A buffer that is not compact has the rest too."""
    tiles = diagonal.reshape(-1, TILE_BYTES // F16)
    bands = rows // SIDE
    return tiles if len(tiles) == bands else tiles[:: bands + 1]


@jax.jit
def _as_diagonal(factors: jax.Array) -> jax.Array:
    bands = jnp.where(jnp.eye(SIDE, dtype=bool), factors.reshape(-1, SIDE, 1), 0)
    return to_tiles(bands.reshape(-1, SIDE)).reshape(len(bands), -1)


def _with_diagonal(diagonal: np.ndarray, factors: jax.Array) -> np.ndarray:
    _used_tiles(diagonal, len(factors))[...] = _as_diagonal(factors)
    return diagonal


def _rescaled(diagonal: Tiles, o: Tiles, dv: int) -> jax.Array:
    factors = from_tiles(_used_tiles(diagonal, len(o) // dv).ravel(), SIDE)
    return product(factors.reshape(-1, SIDE, SIDE), from_tiles(o, dv).reshape(-1, SIDE, dv)).reshape(-1, dv)


@partial(jax.jit, static_argnames="dv")
def update(diagonal: Tiles, o: Tiles, p: Tiles, v: Tiles, scales: jax.Array, dv: int) -> Tiles:
    return _finish(_rescaled(diagonal, o, dv) + product(from_tiles(p, len(v) // dv), from_tiles(v, dv)), scales[0])


def inverted_sums(rows: int, statistics: np.ndarray, sinks: np.ndarray, diagonal: np.ndarray) -> np.ndarray:
    height = round_up(rows, SIDE)
    largest, total = statistics[:2, :height]
    return _with_diagonal(diagonal, reciprocal(largest, total, _padded(np.resize(sinks, rows), height)))


@partial(jax.jit, static_argnames="dv")
def divide(diagonal: Tiles, o: Tiles, scales: jax.Array, dv: int) -> Tiles:
    return _finish(_rescaled(diagonal, o, dv), scales[0])
