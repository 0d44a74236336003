"""A matrix's *sketch*: 16 or 32 random combinations of its rows, in its own block format.

The sketch times any vector is about as long as the matrix times that vector, whatever the two hold: the ratio of
their squares is chi-squared, with as many degrees of freedom. So a kernel that rounds an activation can measure the
error of its result for the price of a few more rows, by multiplying the sketch by what it rounded away.
It needs to, since an outlier sets its block's step: with 8 activations 30 times larger, on columns as much smaller,
int8 alone has an NMSE of 7e-4, and with 1,000 times 0.09. A second round leaves 1e-8 and 1e-5.

A sketch's bytes are its codes, its scales, padding to a multiple of the matrix's groups, and two f32: the *gain* that
multiplies its values, and its *norm*, the most that it lengthens any vector. A matrix of few rows is its own sketch,
and keeps only those two.
"""

from typing import Any

import numpy as np
from jaxtyping import Float, UInt8

from kernelbook.formats import BlockFormat
from kernelbook.ops import blocks
from kernelbook.ops.blocks import Fields, library_of
from kernelbook.ops.interleaving import GROUP, interleaved
from kernelbook.shapes import ceil_div, round_up

MOST_ROWS = 2 * GROUP
_TALL = 2048  # rows, beside which a second group costs under 1%
_LARGEST = 2.0**14  # of a sketch's values, so that its f16 scales neither overflow nor vanish


def height(rows: int) -> int:
    """Of the sketch of so many rows."""
    if rows <= MOST_ROWS:
        return rows
    return GROUP if rows < _TALL else MOST_ROWS


def mixture(rows: int) -> Float[np.ndarray, "combinations rows"]:
    """What each row, in whole groups, adds to each combination. It is fixed, so that results repeat."""
    if height(rows) == rows:
        return np.eye(rows, round_up(rows, GROUP), dtype=np.float32)
    normal = np.random.default_rng(0x5CE7C4).standard_normal((round_up(rows, GROUP), height(rows)), np.float32)
    return normal.T / height(rows) ** 0.5


def combined(fields: Fields, format: BlockFormat, shares: np.ndarray) -> Float[Any, "matrices combinations k"]:
    """What some groups of each matrix add to its combinations. `shares` is their part of the `mixture`."""
    values = blocks.decoded(fields, format)
    return shares @ values.reshape(-1, shares.shape[1], values.shape[-2] * format.values)


def encoded(sums: Float[Any, "matrices combinations k"], format: BlockFormat, rows: int) -> UInt8[Any, "matrices _"]:
    """A matrix with NaN or infinity gets such a norm, and so fails every measurement."""
    library = library_of(sums)
    gain = library.maximum(abs(sums).max(axis=(1, 2)) / _LARGEST, np.finfo(np.float32).tiny)
    values = sums / gain[:, None, None]
    norm = gain * abs(values @ values.swapaxes(1, 2)).sum(axis=2).max(axis=1) ** 0.5  # by Gershgorin's circles
    if height(rows) == rows:
        return library.stack([library.ones_like(gain), norm], axis=1).view(np.uint8)
    groups = values.reshape(-1, GROUP, sums.shape[2] // format.values, format.values)
    fields = blocks.encoded(groups, format) if library is np else blocks.traced_q8_0(groups)
    scales, codes = interleaved(fields, format)
    numbers = library.stack([gain, norm], axis=1).view(np.uint8)
    padding = -((scales.size + codes.size + numbers.size) // len(sums)) % ceil_div(rows, GROUP)
    return packed(scales, codes, library.pad(numbers, [(0, 0), (padding, 0)]))


def packed(scales: Any, codes: Any, numbers: Any) -> UInt8[Any, "matrices bytes"]:
    parts = [part.reshape(len(numbers), -1) for part in (codes, scales, numbers)]
    return library_of(codes).concatenate(parts, axis=1)
