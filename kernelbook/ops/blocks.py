"""ggml's blocks as plain fields, and those to values and back. Reading takes NumPy's arrays and JAX's alike."""

from typing import Any, NamedTuple

import gguf
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int8, UInt8

from kernelbook.formats import FORMATS, Bits, BlockFormat

_OF_THE_GGUF_PACKAGE = ("q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "mxfp4")


class Fields(NamedTuple):
    """Of some blocks. The last axis is within a block."""

    codes: UInt8[Any, "... values"]
    scales: UInt8[Any, "... bytes"]  # the bytes of the scale, and of the minimum
    factors: UInt8[Any, "... factors"]  # the sub-scales and then the sub-minimums, as the bits of int8


def library_of(array: Any) -> Any:
    return np if isinstance(array, np.ndarray) else jnp


def _shifts(piece: Bits) -> np.ndarray:
    return np.arange(0, 8, piece.width, dtype=np.uint8)[:, None]


def _read(blocks: Any, pieces: tuple[Bits, ...], count: int) -> Any:
    """The `count` numbers of a field."""
    outer = blocks.shape[:-1]
    numbers: Any = 0
    below = 0
    for piece in pieces:
        size = count * piece.width // 8
        runs = blocks[..., piece.start : piece.start + size].reshape(*outer, size // piece.run, 1, piece.run)
        own = runs >> _shifts(piece) & 2**piece.width - 1
        numbers = numbers | own.reshape(*outer, count) << below
        below += piece.width
    return numbers


def _written(numbers: Any, pieces: tuple[Bits, ...]) -> dict[int, Any]:
    """The bytes of a field, by where they start."""
    *outer, count = numbers.shape
    stored = {}
    for piece in pieces:
        size = count * piece.width // 8
        own = (numbers & 2**piece.width - 1).reshape(*outer, size // piece.run, 8 // piece.width, piece.run)
        stored[piece.start] = (own << _shifts(piece)).sum(axis=-2, dtype=np.uint8).reshape(*outer, size)
        numbers = numbers >> piece.width % 8
    return stored


def _unfolded(stored: Any) -> Any:
    """The first four sub-scales and sub-minimums have a byte each. The others' top bits fill those bytes up."""
    scales, minimums, rest = stored[..., :4], stored[..., 4:8], stored[..., 8:]
    factors = [scales & 63, rest & 15 | scales >> 6 << 4, minimums & 63, rest >> 4 | minimums >> 6 << 4]
    return library_of(stored).concatenate(factors, axis=-1)


def _folded(factors: Any) -> Any:
    scales, later_scales, minimums, later_minimums = (factors[..., first : first + 4] for first in range(0, 16, 4))
    rest = later_scales & 15 | later_minimums << 4
    stored = [scales | later_scales >> 4 << 6, minimums | later_minimums >> 4 << 6, rest]
    return library_of(factors).concatenate(stored, axis=-1)


def split(blocks: UInt8[Any, "... bytes"], format: BlockFormat) -> Fields:
    scales = blocks[..., format.scale_at : format.scale_at + format.scale_bytes]
    factors = blocks[..., :0]
    if format.has_folded_factors:
        start = format.factors[0].start
        factors = _unfolded(blocks[..., start : start + 12])
    elif format.factors:
        factors = _read(blocks, format.factors, format.factor_count) - np.uint8(format.factor_offset)
    return Fields(_read(blocks, format.codes, format.values), scales, factors)


def joined(fields: Fields, format: BlockFormat) -> UInt8[Any, "... bytes"]:
    """The inverse of `split`."""
    stored = _written(fields.codes, format.codes) | {format.scale_at: fields.scales}
    if format.has_folded_factors:
        stored[format.factors[0].start] = _folded(fields.factors)
    else:
        stored |= _written(fields.factors + np.uint8(format.factor_offset), format.factors)
    return library_of(fields.codes).concatenate([stored[start] for start in sorted(stored)], axis=-1)


def _levels(codes: Any, format: BlockFormat) -> Any:
    if format.bits == 8:
        return codes.view(np.int8).astype(np.float32)
    if format.table:
        return library_of(codes).asarray(format.table, np.float32)[codes]
    return codes.astype(np.float32) - format.offset


class Coded(NamedTuple):
    """Quantised values, in groups that share a scale. Each is `scale * code + minimum`."""

    codes: Int8[Any, "... groups group"]  # signed, with the format's offset or table applied
    scales: Float[Any, "... groups"]
    minimums: Float[Any, "... groups"]


def _scales_and_minimums(fields: Fields, format: BlockFormat) -> tuple[Any, Any]:
    """Of each group of a block."""
    _, stored, factors = fields
    numbers = stored.view(np.float16).astype(np.float32)
    scales, minimums = numbers[..., :1], numbers[..., 1:]
    if format.factors:
        factors = factors.view(np.int8)
        scales = scales * factors[..., : format.groups]
        minimums = minimums * factors[..., format.groups :] if format.minimum_sign else minimums
    return scales, format.minimum_sign * minimums


def _power(fields: Fields) -> Any:
    """Twice the scale of a format that has an exponent. The least scale itself would be subnormal."""
    return (fields.scales.astype(np.uint32) << 23).view(np.float32)


def decoded(fields: Fields, format: BlockFormat) -> Float[Any, "... values"]:
    codes = fields.codes
    levels = _levels(codes, format).reshape(*codes.shape[:-1], format.groups, format.group)
    if format.has_exponent:
        return (_power(fields)[..., None] * (levels / 2)).reshape(codes.shape)
    scales, minimums = _scales_and_minimums(fields, format)
    values = scales[..., None] * levels
    if format.minimum_sign:
        values += minimums[..., None]
    return values.reshape(codes.shape)


def coded(fields: Fields, format: BlockFormat) -> Coded:
    """From fields whose last axis but one has the blocks of a row."""
    rows = fields.codes.shape[:-2]
    codes = _levels(fields.codes, format).astype(np.int8).reshape(*rows, -1, format.group)
    scales, minimums = (_power(fields) / 2, 0) if format.has_exponent else _scales_and_minimums(fields, format)
    minimums = library_of(codes).zeros_like(scales) + (minimums if format.minimum_sign else 0)
    return Coded(codes, scales.reshape(*rows, -1), minimums.reshape(*rows, -1))


def encoded(blocks: np.ndarray, format: BlockFormat) -> Fields:
    """From finite f32 of shape (..., values). A scale that is too large comes out infinite."""
    with np.errstate(all="ignore"):
        if format.has_sum:
            return _with_sums(blocks)
        if format.name not in _OF_THE_GGUF_PACKAGE:
            return _rounded(blocks, format)
        stored = gguf.quantize(blocks, gguf.GGMLQuantizationType[format.name.upper()])
    if format.has_exponent:  # that of a block that rounds to zeros can wrap round to 255, which would make them NaN
        stored[stored[..., 0] == 255, 0] = 0
    return split(stored, format)


def _with_sums(blocks: np.ndarray) -> Fields:
    """Q8_1 has the codes and the scale of Q8_0. ggml sums the codes, and multiplies by the unrounded scale."""
    codes, scales, factors = encoded(blocks, FORMATS["q8_0"])
    scale = np.abs(blocks).max(axis=-1, keepdims=True) / np.float32(127)
    sums = codes.view(np.int8).sum(axis=-1, keepdims=True, dtype=np.float32) * scale
    return Fields(codes, np.concatenate([scales, sums.astype(np.float16).view(np.uint8)], axis=-1), factors)


def _over(values: np.ndarray, steps: np.ndarray) -> np.ndarray:
    return np.divide(values, steps, out=np.zeros_like(values), where=steps != 0)


def _in_steps(numbers: np.ndarray, most: int) -> tuple[np.ndarray, np.ndarray]:
    """An f16 step for the last axis, and each number as up to `most` of those."""
    step = (np.abs(numbers).max(axis=-1, keepdims=True) / most).astype(np.float16)
    return step, np.rint(_over(numbers, step)).clip(-most, most)


def _rounded(blocks: np.ndarray, format: BlockFormat) -> Fields:
    """Each group's codes span its values, and each value takes the nearest. llama-quantize finds better scales."""
    groups = blocks.reshape(*blocks.shape[:-1], format.groups, format.group)
    levels = np.array(format.levels, np.float32)
    numbers, factors = [], []
    if format.minimum_sign:
        most = 2**format.factor_bits - 1
        minimum, sub_minimums = _in_steps(-groups.min(axis=-1, initial=0), most)
        groups = groups + (minimum * sub_minimums)[..., None]
        steps = groups.max(axis=-1, initial=0) / levels.max()
        numbers, factors = [minimum], [sub_minimums]
    else:  # the largest value gets the lowest level, which is the furthest from 0
        most = 2**format.factor_bits // 2 - 1
        largest = np.take_along_axis(groups, np.abs(groups).argmax(axis=-1, keepdims=True), axis=-1)
        steps = largest[..., 0] / levels.min()
    scale, sub_scales = _in_steps(steps, most) if format.factors else (steps.astype(np.float16), np.ones_like(steps))
    codes = np.searchsorted((levels[1:] + levels[:-1]) / 2, _over(groups, (scale * sub_scales)[..., None]))
    return Fields(
        codes.astype(np.uint8).reshape(blocks.shape),
        np.concatenate([scale, *numbers], axis=-1).view(np.uint8),
        np.concatenate([sub_scales, *factors], axis=-1).astype(np.int8).view(np.uint8)[..., : format.factor_count],
    )


def traced_q8_0(blocks: jax.Array) -> Fields:
    """As ggml rounds. A block with NaN or infinity, or too large for its scale, decodes to NaN or infinity."""
    largest = jnp.abs(blocks).view(np.int32).max(axis=-1, keepdims=True).view(np.float32)  # as integers, NaN wins
    # XLA would multiply by the rounded reciprocal of a constant.
    scale = largest / jax.lax.optimization_barrier(jnp.float32(127))
    codes = jax.lax.round(blocks * jnp.where(scale == 0, 0, 1 / scale), jax.lax.RoundingMethod.AWAY_FROM_ZERO)
    stored = codes.astype(np.int8).view(np.uint8)
    return Fields(stored, scale.astype(np.float16).view(np.uint8), stored[..., :0])
