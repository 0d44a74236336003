"""What a thread does in both GPU backends. Of Q4_0, each of its loads takes one word of each of four rows."""

from collections.abc import Callable
from functools import reduce
from math import gcd
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from kernelbook.ops.interleaving import GROUP, SPAN
from kernelbook.ops.weights import Weight

VECTOR = 4  # words in a load
WORDS = 4  # of a span
MANY_GROUPS = 512  # that keep a large card busy with one small block each
_OFFSET = 8


def sum_of_steps(steps: int, most: int, size: int, load: Any, product: Any, start: jax.Array) -> jax.Array:
    """`start`, plus `product(first, *load(first))` for the first place of each step. Up to `most` load together."""
    together = gcd(steps, most)

    def add(turn: jax.Array, sums: jax.Array) -> jax.Array:
        firsts = [(turn * together + number) * size for number in range(together)]
        for first, loaded in [(first, load(first)) for first in firsts]:
            sums += product(first, *loaded)
        return sums

    return jax.lax.fori_loop(0, steps // together, add, start)


class Operands(NamedTuple):
    codes: jax.Array  # (batch, group, span, word, row)
    scales: jax.Array  # (batch, group, span, row)
    x: jax.Array  # (batch, token, span, half of a byte, word, byte)
    ones: jax.Array  # in the high half of a word. As a constant, it would become a second instruction for each code


def q4_0_operands(w: Weight, x: jax.Array) -> Operands:
    """XLA copies none of them."""
    spans = w.shape[2] // SPAN
    outer = *w.stored.shape[:2], spans
    return Operands(
        codes=jax.lax.bitcast_convert_type(w.stored.reshape(*outer, WORDS, GROUP, 4), jnp.int32),
        scales=jax.lax.bitcast_convert_type(w.scales.reshape(*outer, GROUP, 2), jnp.float16),
        x=x.reshape(*x.shape[:2], spans, 2, WORDS, 4),
        ones=jnp.array([-1 << 16], jnp.int32),
    )


def q4_0_dots(words: jax.Array, ones: jax.Array, x_at: Callable[[int, int], jax.Array]) -> jax.Array:
    """Of each word's eight levels with their activations, which `x_at(half, byte)` gives.

    A card converts integers at an eighth of the rate at which it adds. So one mask keeps a code where it lies, and
    makes the ones above it an exponent under which it counts in units.
    """
    terms = []
    for pair, two_bytes in enumerate([words | ones, words >> 16 | ones]):
        for shift in range(0, 16, 4):
            power = 23 - shift
            mask = (127 + power) << 23 | 15 << shift
            levels = jax.lax.bitcast_convert_type(two_bytes & mask, jnp.float32) - (2.0**power + _OFFSET)
            terms.append(levels * x_at(shift // 4 % 2, 2 * pair + shift // 8))
    return reduce(jnp.add, terms)
