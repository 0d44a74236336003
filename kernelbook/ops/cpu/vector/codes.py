"""Unpacking the codes of a span into quads of bytes. `interleaving` has the order."""

from functools import cache
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from kernelbook.ops.cpu.vector.target import (
    ARM,
    I8,
    I32,
    LANES,
    X86_NAMES,
    Vector,
    by_register,
    call,
    from_rows,
    x86,
)
from kernelbook.ops.interleaving import GROUP, QUADS, pieces_of

_BYTES, _WORDS = ir.VectorType(I8, 4 * LANES), ir.VectorType(I32, LANES)


class Packing(NamedTuple):
    bits: int  # of a code, and so the words of a span
    table: bytes = b""  # what each code of four bits becomes
    flip: int = 0  # the bits of each byte that are inverted


def _in_each_byte(byte: int) -> int:
    return int.from_bytes(bytes([byte] * 4), "little", signed=True)


def _looked_up(builder: Any, table: list[int], words: Any) -> Any:
    indices = builder.bitcast(words, _BYTES)
    if ARM:
        return builder.bitcast(call(builder, "llvm.aarch64.neon.tbl1.v16i8", _BYTES, _BYTES(table), indices), _WORDS)
    if X86_NAMES:
        return builder.bitcast(x86(builder, "look up", _BYTES, _BYTES(table * (LANES // 4)), indices), _WORDS)
    choices = [_BYTES(value) for value in table]
    for bit in (1, 2, 4, 8):
        odd = builder.icmp_signed("!=", builder.and_(indices, _BYTES(bit)), _BYTES(None))
        choices = [builder.select(odd, b, a) for a, b in zip(choices[::2], choices[1::2], strict=True)]
    return builder.bitcast(choices[0], _WORDS)


def load_quad(builder: Any, packing: Packing, pointer: Any, quad: int, lanes: int) -> Any:
    """`pointer` points to the first lane's words."""
    kind = ir.VectorType(I32, lanes)
    codes = kind(None)
    for piece in (piece for piece in pieces_of(packing.bits) if piece.quad == quad):
        place = builder.bitcast(builder.gep(pointer, [I32(piece.word * GROUP)]), kind.as_pointer())
        move = piece.shift - piece.first_bit
        moved = (builder.lshr if move > 0 else builder.shl)(builder.load(place, align=1, typ=kind), kind(abs(move)))
        codes = builder.or_(codes, builder.and_(moved, kind(_in_each_byte(piece.mask << piece.first_bit))))
    if packing.table:
        return by_register(builder, lambda words: _looked_up(builder, list(packing.table), words), codes)
    return builder.xor(codes, kind(_in_each_byte(packing.flip)))


@cache
def quads_loader(packing: Packing, lanes: int) -> Any:
    """From a pointer to a span, a row for each of its quads."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return from_rows(builder, [load_quad(builder, packing, args[0], quad, lanes) for quad in range(QUADS)])

    @intrinsic
    def load_quads(typing: Any, pointer: Any) -> Any:
        return Vector(types.int32, QUADS, lanes)(pointer), build

    return load_quads
