"""HVX vectors: 32 lanes of f32, 64 of f16 or 128 bytes, on the last axis. Each operation is counted as it runs."""

from collections import Counter
from collections.abc import Callable
from math import prod
from typing import Any

import jax
import numpy as np

from kernelbook.chips.hexagon_rx2 import qfloat
from kernelbook.chips.hexagon_rx2.qfloat import Qf32

LANES = 32


class Hvx:
    """One version of the unit. `xp` is jax.numpy, with 64-bit types on, or NumPy, which lets a plan count."""

    def __init__(self, arch: int, xp: Any = np) -> None:
        self.xp, self.hidden_bits = xp, arch >= qfloat.HIDDEN_BITS_FROM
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
        return [qfloat.operand(self.xp, vector, self.hidden_bits) for vector in vectors]

    def _rounded(self, exact: Any, exponent: Any) -> Qf32:
        return qfloat.rounded_new(self.xp, exact) if self.hidden_bits else qfloat.rounded_old(self.xp, exact, exponent)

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
