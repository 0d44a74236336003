"""ggml's block formats. One record says how large a type's block is, where its fields lie, and what they mean.

A value is `scale * sub_scale * (code - offset) + minimum * sub_minimum`. A block has one scale and perhaps one minimum.
A block of 256 is cut into groups, each with a small integer as its sub-scale and perhaps another as its sub-minimum.
"""

from typing import NamedTuple


class Bits(NamedTuple):
    """`width` bits of each number of a field, stored from byte `start` on.

    The bytes come in runs. The low bits of a run's bytes belong to as many successive numbers, and the next bits to
    the numbers after those.
    """

    start: int
    width: int
    run: int


class BlockFormat(NamedTuple):
    name: str
    values: int  # in a block
    scale_at: int  # the byte at which its scale lies, and after that its minimum
    codes: tuple[Bits, ...]  # from their lowest bits up
    offset: int = 0
    table: tuple[int, ...] = ()  # what each code stands for, if not for itself less the offset
    minimum_sign: int = 0  # whether the minimum is added or taken away, if there is one
    group: int = 32  # values that share a sub-scale
    factors: tuple[Bits, ...] = ()  # the sub-scales, and then the sub-minimums
    factor_offset: int = 0  # what a sub-scale is stored above its value
    has_exponent: bool = False  # its scale is a byte that stands for 2 ** (byte - 128), and not an f16
    has_sum: bool = False  # after its scale comes the sum of its values, which spares a product with minimums some work

    @property
    def bits(self) -> int:
        """Of a code."""
        return sum(piece.width for piece in self.codes)

    @property
    def factor_bits(self) -> int:
        return sum(piece.width for piece in self.factors)

    @property
    def groups(self) -> int:
        return self.values // self.group

    @property
    def factor_count(self) -> int:
        return self.groups * (2 if self.minimum_sign else 1) if self.factors else 0

    @property
    def scale_bytes(self) -> int:
        """Of the scale, and the minimum or the sum."""
        return 1 if self.has_exponent else 4 if self.minimum_sign or self.has_sum else 2

    @property
    def bytes(self) -> int:
        return self.scale_bytes + (self.values * self.bits + self.factor_count * self.factor_bits) // 8

    @property
    def levels(self) -> tuple[int, ...]:
        """What each code stands for."""
        return self.table or tuple(code - self.offset for code in range(2**self.bits))

    @property
    def has_folded_factors(self) -> bool:
        """Q4_K and Q5_K store their sixteen factors of six bits in a pattern of their own."""
        return self.factor_bits == 6 and self.minimum_sign != 0


_E2M1 = tuple(sign * size for sign in (1, -1) for size in (0, 1, 2, 3, 4, 6, 8, 12))  # 4-bit floats, doubled
_NON_LINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_SIGNED_BYTES = (*range(128), *range(-128, 0))
_FOLDED = (Bits(4, 6, 0),)

_ALL = [
    BlockFormat("q4_0", 32, 0, (Bits(2, 4, 16),), offset=8),
    BlockFormat("q4_1", 32, 0, (Bits(4, 4, 16),), minimum_sign=1),
    BlockFormat("q5_0", 32, 0, (Bits(6, 4, 16), Bits(2, 1, 1)), offset=16),
    BlockFormat("q5_1", 32, 0, (Bits(8, 4, 16), Bits(4, 1, 1)), minimum_sign=1),
    BlockFormat("q8_0", 32, 0, (Bits(2, 8, 32),), table=_SIGNED_BYTES),
    BlockFormat("q8_1", 32, 0, (Bits(4, 8, 32),), table=_SIGNED_BYTES, has_sum=True),
    BlockFormat("mxfp4", 32, 0, (Bits(1, 4, 16),), table=_E2M1, has_exponent=True),
    BlockFormat("iq4_nl", 32, 0, (Bits(2, 4, 16),), table=_NON_LINEAR),
    BlockFormat(
        "iq4_xs", 256, 0, (Bits(8, 4, 16),), table=_NON_LINEAR, factors=(Bits(4, 4, 1), Bits(2, 2, 1)), factor_offset=32
    ),
    BlockFormat("q2_k", 256, 80, (Bits(16, 2, 32),), minimum_sign=-1, group=16, factors=(Bits(0, 4, 16),)),
    BlockFormat(
        "q3_k",
        256,
        108,
        (Bits(32, 2, 32), Bits(0, 1, 32)),
        offset=4,
        group=16,
        factors=(Bits(96, 4, 8), Bits(104, 2, 4)),
        factor_offset=32,
    ),
    BlockFormat("q4_k", 256, 0, (Bits(16, 4, 32),), minimum_sign=-1, factors=_FOLDED),
    BlockFormat("q5_k", 256, 0, (Bits(48, 4, 32), Bits(16, 1, 32)), minimum_sign=-1, factors=_FOLDED),
    BlockFormat("q6_k", 256, 208, (Bits(0, 4, 64), Bits(128, 2, 32)), offset=32, group=16, factors=(Bits(192, 8, 16),)),
]
FORMATS = {one.name: one for one in _ALL}
