"""qf32, the format of HVX's float results, as far as it is public. `docs/hexagon.md` says what is assumed.

A number is held as its exact value in float64, with the exponent that the format gives it. `xp` is NumPy or jax.numpy.
"""

from typing import Any, NamedTuple

HIDDEN_BITS_FROM = 79  # the version of the NPU
_FRACTION, _LEAST, _MOST = 23, -127, 128


class Qf32(NamedTuple):
    value: Any
    exponent: Any  # the last place of `value` is 2 ** (exponent - 23)
    visible: Any  # what is left of `value` without the hidden bits


def _exponent(xp: Any, value: Any) -> Any:
    """Infinity and NaN get the first exponent that eight bits cannot hold."""
    return xp.clip((value.view(xp.int64) >> 52 & 0x7FF) - 1023, _LEAST, _MOST + 1)


def _scaled(xp: Any, value: Any, power: Any) -> Any:
    """As `ldexp`, which takes XLA far longer to compile."""
    return value * ((power + 1023) << 52).view(xp.float64)


def operand(xp: Any, x: Any, hidden_bits: bool) -> Qf32:
    """An IEEE number as an input. The old format has no infinity or NaN, and reads their bits as a large number."""
    if isinstance(x, Qf32):
        return x
    value = x.astype(xp.float64)
    if not hidden_bits:
        value = xp.nan_to_num(value, nan=1.5 * 2.0**_MOST, posinf=2.0**_MOST, neginf=-(2.0**_MOST))
    return Qf32(value, _exponent(xp, value), value)


def _odd(xp: Any, units: Any) -> Any:
    """The last bit is not stored, and is always 1."""
    return 2 * xp.floor(units / 2) + 1


def rounded_old(xp: Any, exact: Any, exponent: Any) -> Qf32:
    """Up to v75. The exponent comes from the inputs, and is never lowered after a cancellation."""
    exponent = xp.clip(xp.maximum(exponent, _exponent(xp, exact)), _LEAST, _MOST)
    units = xp.clip(_scaled(xp, exact, _FRACTION - exponent), 1 - 2**24, 2**24 - 1)
    even = 4 * xp.floor(units / 4) + 2  # half of this is odd, so the next exponent can hold it
    halved = (xp.abs(units - even) < 0.5) & (exponent < _MOST)
    value = _scaled(xp, xp.where(halved, even, _odd(xp, units)), exponent - _FRACTION)
    return Qf32(value, exponent + halved, value)


def rounded_new(xp: Any, exact: Any) -> Qf32:
    """From v79. With its hidden bits it rounds as IEEE does, and without them it reads as the old format."""
    exponent = _exponent(xp, exact)
    units = _scaled(xp, exact, _FRACTION - exponent)
    kept = (exponent - _LEAST) % 256 + _LEAST  # the ninth bit of the exponent is hidden too
    visible = _scaled(xp, _odd(xp, xp.where(xp.isfinite(units), units, 0)), kept - _FRACTION)
    return Qf32(_scaled(xp, xp.rint(units), exponent - _FRACTION), exponent, visible)
