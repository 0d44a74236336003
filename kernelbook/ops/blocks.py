"""ggml's block formats in JAX: the bytes of blocks of 32 values, to f32."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, UInt8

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
