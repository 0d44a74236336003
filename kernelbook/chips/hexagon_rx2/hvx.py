"""HVX vectors: 32 lanes of f32, 64 of f16 or 128 bytes, on the last axis. Each operation is counted as it runs.

Its float results are in qf32, as far as that format is public: notebook 05 says what is assumed. A number is held
as its exact value in float64, with the exponent that the format gives it. `xp` is NumPy or jax.numpy.
"""

from collections import Counter
from collections.abc import Callable
from math import prod
from typing import Any, NamedTuple

import jax
import numpy as np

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


LANES = 32


class Hvx:
    """One version of the unit. `xp` is jax.numpy, with 64-bit types on, or NumPy, which lets a plan count."""

    def __init__(self, arch: int, xp: Any = np) -> None:
        self.xp, self.hidden_bits = xp, arch >= HIDDEN_BITS_FROM
        self.counts: Counter[str] = Counter()  # of vector operations
        self.accesses: Counter[str] = Counter()  # of loads and stores

    def did(self, name: str, result: Any, times: int = 1) -> Any:
        """Leading axes hold vectors that the device takes one after another."""
        self.counts[name] += times * prod(np.shape(result.value if isinstance(result, Qf32) else result)[:-1])
        return result

    def load(self, vector: Any) -> Any:
        self.accesses["load"] += prod(vector.shape[:-1])
        return vector

    def store(self, vector: Any, lanes: int) -> Any:
        self.accesses["store"] += prod(vector.shape[:-1])
        return vector[..., :lanes]

    def _operands(self, *vectors: Any) -> list[Qf32]:
        return [operand(self.xp, vector, self.hidden_bits) for vector in vectors]

    def _rounded(self, exact: Any, exponent: Any) -> Qf32:
        return rounded_new(self.xp, exact) if self.hidden_bits else rounded_old(self.xp, exact, exponent)

    def _product(self, a: Any, b: Any) -> Qf32:
        a, b = self._operands(a, b)
        return self._rounded(a.value * b.value, a.exponent + b.exponent)

    def add(self, a: Any, b: Any) -> Qf32:
        a, b = self._operands(a, b)
        return self.did("add", self._rounded(a.value + b.value, self.xp.maximum(a.exponent, b.exponent)))

    def add_ieee(self, a: Any, b: Any) -> Any:
        """Only from v79."""
        return self.did("add", a + b)

    def multiply(self, a: Any, b: Any) -> Qf32:
        return self.did("multiply", self._product(a, b))

    def multiply_f16(self, a: Any, b: Any) -> tuple[Qf32, Qf32]:
        """One operation gives the products of the even lanes, and of the odd."""
        even, odd = (self._product(a[..., first::2], b[..., first::2]) for first in (0, 1))
        return self.did("multiply", even), odd

    def to_ieee(self, vector: Qf32) -> Any:
        return self.did("convert", vector.value.astype(np.float32))

    def narrow(self, low: Any, high: Any) -> Any:
        """Two vectors of f32 to one of f16: each becomes qf32, they narrow together, and the lanes are put in order."""
        return self.did("narrow", self.xp.concatenate([low, high], axis=-1).astype(np.float16), 4)

    def _moved(self, move: Callable[..., Any], *vectors: Any) -> Any:
        """Whatever moves lanes sees only the 32 bits of each."""
        if not isinstance(vectors[0], Qf32):
            return move(*vectors)
        visible = move(*(vector.visible for vector in vectors))
        return Qf32(visible, move(*(vector.exponent for vector in vectors)), visible)

    def rotate(self, vector: Any, lanes: int) -> Any:
        return self.did("rotate", self._moved(lambda v: self.xp.roll(v, -lanes, axis=-1), vector))

    def shuffle(self, a: Any, b: Any) -> tuple[Any, Any]:
        """One operation gives [a0 b0 a2 b2 ...] and [a1 b1 a3 b3 ...]."""

        def woven(first: int) -> Any:
            return self._moved(lambda *v: self.xp.stack([x[..., first::2] for x in v], -1).reshape(v[0].shape), a, b)

        return self.did("shuffle", woven(0)), woven(1)

    def repeat(self, step: Callable[..., Any], state: Any, *sequences: Any) -> Any:
        """`state = step(state, *items)` along the first axis of each sequence."""
        if self.xp is np:
            for items in zip(*sequences, strict=True):
                state = step(state, *items)
            return state
        return jax.lax.scan(lambda state, items: (step(state, *items), None), state, sequences)[0]
