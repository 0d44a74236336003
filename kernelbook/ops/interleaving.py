"""The order in which a weight keeps a block format: rows in groups of 16, so that a lane of a vector is a row.

`codes` has, for each *span* of 32 values, as many words as a code has bits, and each word for every row in turn.
A span's codes make eight *quads* of four neighbours. The first quads have the low bits of a word's four bytes to
themselves, and the others fill the bits that are left, so that most quads are unpacked by one mask.

`scales` has, for each block, the scale of every row in turn, then the minimums, and then a byte for each factor.
"""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import UInt8

from kernelbook.formats import BlockFormat
from kernelbook.ops.blocks import Fields, library_of

GROUP = 16  # rows
SPAN = 32  # values
QUADS = SPAN // 4


class Piece(NamedTuple):
    """Some bits of each code of a quad."""

    quad: int
    first_bit: int  # in the code
    width: int
    word: int
    shift: int  # in each of the word's bytes

    @property
    def mask(self) -> int:
        return 2**self.width - 1


@cache
def pieces_of(bits: int) -> list[Piece]:
    pieces = [Piece(quad, 0, bits, word=quad, shift=0) for quad in range(bits)]
    word, shift = 0, bits
    for quad in range(bits, QUADS):
        done = 0
        while done < bits:
            width = min(bits - done, 8 - shift)
            pieces.append(Piece(quad, done, width, word, shift))
            done += width
            word, shift = (word, shift + width) if shift + width < 8 else (word + 1, bits)
    return pieces


def shares_factor_bytes(format: BlockFormat) -> bool:
    """Whether a sub-minimum lies in the high half of its sub-scale's byte."""
    return format.factor_bits == 4 and format.minimum_sign != 0


def code_bytes(format: BlockFormat) -> int:
    """Of one block of a group."""
    return GROUP * format.values * format.bits // 8


def scale_bytes(format: BlockFormat) -> int:
    """Of one block of a group."""
    return GROUP * (format.scale_bytes + (format.groups if shares_factor_bytes(format) else format.factor_count))


def _each_byte(mask: int) -> np.uint32:
    return np.uint32(mask * 0x01010101)


def _as(array: Any, dtype: type) -> Any:
    return (np.ascontiguousarray(array) if isinstance(array, np.ndarray) else array).view(dtype)


def interleaved(fields: Fields, format: BlockFormat) -> tuple[UInt8[Any, "groups bytes"], UInt8[Any, "groups bytes"]]:
    """The scales and the codes, from fields whose first axes are (groups, rows of a group, blocks)."""
    library = library_of(fields.codes)
    groups, _, blocks, _ = fields.codes.shape
    spans = blocks * format.values // SPAN
    quads = _as(fields.codes, np.uint32).reshape(groups, GROUP, spans, QUADS)
    words: list[Any] = [0] * format.bits
    for piece in pieces_of(format.bits):
        words[piece.word] |= (quads[..., piece.quad] >> piece.first_bit & _each_byte(piece.mask)) << piece.shift
    codes = library.stack([word.swapaxes(1, 2) for word in words], axis=2)

    factors = fields.factors
    if shares_factor_bytes(format):
        factors = factors[..., : format.groups] | factors[..., format.groups :] << 4
    scales = fields.scales if format.has_exponent else _as(fields.scales, np.uint16)
    by_row = [_as(library.moveaxis(field, 1, -1), np.uint8) for field in (scales, factors)]
    scales = library.concatenate([one.reshape(groups, blocks, one.shape[2] * one.shape[3]) for one in by_row], axis=-1)
    codes = _as(codes, np.uint8).reshape(groups, blocks * code_bytes(format))
    return scales.reshape(groups, blocks * scale_bytes(format)), codes


def deinterleaved(scales: Any, codes: Any, format: BlockFormat) -> Fields:
    """From (..., bytes) of some groups, fields whose axes are (..., rows of a group, blocks, numbers)."""
    library = library_of(codes)
    outer = codes.shape[:-1]
    blocks = codes.shape[-1] // code_bytes(format)
    words = _as(codes, np.uint32).reshape(*outer, blocks * format.values // SPAN, format.bits, GROUP)
    quads: list[Any] = [0] * QUADS
    for piece in pieces_of(format.bits):
        quads[piece.quad] |= (words[..., piece.word, :] >> piece.shift & _each_byte(piece.mask)) << piece.first_bit
    by_row = library.stack([quad.swapaxes(-1, -2) for quad in quads], axis=-1)

    stored = scales.reshape(*outer, blocks, scale_bytes(format))
    unit = min(format.scale_bytes, 2)
    numbers = stored[..., : GROUP * format.scale_bytes].reshape(*outer, blocks, format.scale_bytes // unit, GROUP, unit)
    numbers = library.moveaxis(numbers, -2, -4).reshape(*outer, GROUP, blocks, format.scale_bytes)
    factors = stored[..., GROUP * format.scale_bytes :]
    factors = library.moveaxis(factors.reshape(*outer, blocks, factors.shape[-1] // GROUP, GROUP), -1, -3)
    if shares_factor_bytes(format):
        factors = library.concatenate([factors & 15, factors >> 4], axis=-1)
    return Fields(_as(by_row, np.uint8).reshape(*outer, GROUP, blocks, format.values), numbers, factors)
