"""Values as the fields of a block format."""

import gguf
import jax
import jax.numpy as jnp
import numpy as np

from kernelbook.formats import BlockFormat
from kernelbook.ops.blocks import Fields, split

_OF_THE_GGUF_PACKAGE = ("q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "mxfp4")


def encoded(blocks: np.ndarray, format: BlockFormat) -> Fields:
    """From finite f32 of shape (..., values). A scale that is too large comes out infinite."""
    with np.errstate(all="ignore"):
        if format.name not in _OF_THE_GGUF_PACKAGE:
            return _rounded(blocks, format)
        stored = gguf.quantize(blocks, gguf.GGMLQuantizationType[format.name.upper()])
    if format.has_exponent:  # that of a block that rounds to zeros can wrap round to 255, which would make them NaN
        stored[stored[..., 0] == 255, 0] = 0
    return split(stored, format)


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
