"""Integer dots and table look-ups, on vectors whose lanes hold four bytes each."""

from functools import partial
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from kernelbook.ops.cpu.vector.memory import addresses
from kernelbook.ops.cpu.vector.target import (
    I8,
    I16,
    I32,
    LANES,
    VNNI,
    Vector,
    by_register,
    call,
    concatenated,
    constant,
    from_rows,
    pick,
    repeated,
    rows_in,
)

# VNNI multiplies unsigned bytes only, so `byte_dots` adds this to signed codes.
SIGNED_OFFSET = 128 * VNNI

_BYTES, _HALVES, _WORDS = ir.VectorType(I8, 4 * LANES), ir.VectorType(I16, 2 * LANES), ir.VectorType(I32, LANES)
_NAMES = {
    16: {name: f"llvm.x86.avx512.{name}.512" for name in ("pmaddubs.w", "pshuf.b")},
    8: {name: f"llvm.x86.avx2.{name}" for name in ("pmaddubs.w", "pshuf.b")},
}.get(LANES, {})


def _halves(builder: Any, vector: Any) -> list[Any]:
    """The signed low and high half of each lane, widened in place."""
    shift = vector.type(vector.type.element.width // 2)
    return [builder.ashr(builder.shl(vector, shift), shift), builder.ashr(vector, shift)]


def _pairs(builder: Any, codes: Any, x: Any, signed: bool) -> Any:
    """Bytes times bytes, with neighbours summed in 16 bits."""
    if not _NAMES:
        a, b = (_halves(builder, builder.bitcast(v, _HALVES)) for v in (codes, x))
        return builder.add(builder.mul(a[0], b[0]), builder.mul(a[1], b[1]))
    codes, x = builder.bitcast(codes, _BYTES), builder.bitcast(x, _BYTES)
    if signed:  # the instruction takes unsigned codes, so their signs move over
        negative = builder.icmp_signed("<", codes, _BYTES(None))
        x = (
            call(builder, "llvm.x86.avx2.psign.b", _BYTES, x, codes)
            if LANES == 8
            else builder.select(negative, builder.neg(x), x)
        )
        codes = builder.select(negative, builder.neg(codes), codes)
    return call(builder, _NAMES["pmaddubs.w"], _HALVES, codes, x)


def _widened_sum(builder: Any, pairs: Any) -> Any:
    if not _NAMES:
        return builder.add(*_halves(builder, builder.bitcast(pairs, _WORDS)))
    name = "llvm.x86.avx2.pmadd.wd" if LANES == 8 else "llvm.x86.avx512.pmaddw.d.512"
    return call(builder, name, _WORDS, pairs, _HALVES(1))


def _dots(builder: Any, sums: list[Any], codes: list[Any], xs: list[list[Any]], most: int) -> list[Any]:
    """For one register of lanes. Tokens are the inner loop, so that neighbouring steps are independent."""
    signed, partial_sums = most > 127, [_HALVES(None)] * len(sums)
    at_once = (2**15 - 1) // (2 * 127 * most)  # steps whose sum cannot overflow 16 bits
    for step, (row, words) in enumerate(zip(codes, xs, strict=True), 1):
        if VNNI:
            row = builder.xor(row, _WORDS(-0x7F7F7F80)) if signed else row
            name = f"llvm.x86.avx512.vpdpbusd.{32 * LANES}"
            sums = [call(builder, name, _WORDS, own, row, x) for own, x in zip(sums, words, strict=True)]
            continue
        products = [_pairs(builder, row, x, signed) for x in words]
        partial_sums = list(map(builder.add, partial_sums, products))
        if step % at_once == 0 or step == len(codes):
            sums = [builder.add(own, _widened_sum(builder, p)) for own, p in zip(sums, partial_sums, strict=True)]
            partial_sums = [_HALVES(None)] * len(sums)
    return sums


@intrinsic(prefer_literal=True)
def byte_dots(typing: Any, start: Any, codes: Any, pointer: Any, tokens: Any, most: Any) -> Any:
    """For each token and lane: `start`, plus the dot of the lane's bytes in all rows of `codes` with the token's.

    A token's bytes are signed, above -128, and lie at its offset from `pointer`, which points to int32.
    The codes run from 0 to `most`, or are signed if that is 128.
    """
    result, limit = Vector(types.int32, start.rows, codes.lanes), constant(most)

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        rows, places = rows_in(builder, args[1]), addresses(builder, args[2], args[3])
        starts = [pick(builder, row, row, [0] * LANES) for row in rows_in(builder, args[0])]
        xs = [
            [repeated(builder, builder.load(builder.gep(p, [I32(i)])), LANES) for p in places] for i in range(len(rows))
        ]
        spans = [range(first, first + LANES) for first in range(0, codes.lanes, LANES)]
        parts = [_dots(builder, starts, [pick(builder, row, row, span) for row in rows], xs, limit) for span in spans]
        return from_rows(builder, [concatenated(builder, own) for own in zip(*parts, strict=True)])

    return result(start, codes, pointer, tokens, most), build


def _looked_up(builder: Any, table: list[int], words: Any) -> Any:
    indices = builder.bitcast(words, _BYTES)
    if _NAMES:
        return builder.bitcast(call(builder, _NAMES["pshuf.b"], _BYTES, _BYTES(table * (LANES // 4)), indices), _WORDS)
    choices = [_BYTES(value) for value in table]
    for bit in (1, 2, 4, 8):
        odd = builder.icmp_signed("!=", builder.and_(indices, _BYTES(bit)), _BYTES(None))
        choices = [builder.select(odd, b, a) for a, b in zip(choices[::2], choices[1::2], strict=True)]
    return builder.bitcast(choices[0], _WORDS)


@intrinsic(prefer_literal=True)
def look_up(typing: Any, low: Any, high: Any, indices: Any) -> Any:
    """Each byte, which is under 16, becomes that byte of a table. `low` and `high` are its halves, little-endian."""
    table = [byte for half in (low, high) for byte in constant(half).to_bytes(8, "little")]

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        rule = partial(_looked_up, builder, table)
        return from_rows(builder, [by_register(builder, rule, row) for row in rows_in(builder, args[2])])

    return indices(low, high, indices), build
