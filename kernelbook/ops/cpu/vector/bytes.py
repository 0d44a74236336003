"""Integer dots and table look-ups, on vectors whose lanes hold four bytes each."""

from functools import partial
from typing import Any

from llvmlite import binding, ir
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
binding.initialize_native_asmparser()
_NAMES = {
    16: {"pairs": "avx512.pmaddubs.w.512", "widen": "avx512.pmaddw.d.512", "look up": "avx512.pshuf.b.512"},
    8: {"pairs": "avx2.pmadd.ub.sw", "widen": "avx2.pmadd.wd", "look up": "avx2.pshuf.b", "sign": "avx2.psign.b"},
}.get(LANES, {})


def _x86(builder: Any, name: str, returns: Any, *args: Any) -> Any:
    return call(builder, f"llvm.x86.{_NAMES[name]}", returns, *args)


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
        x = _x86(builder, "sign", _BYTES, x, codes) if "sign" in _NAMES else builder.select(negative, builder.neg(x), x)
        codes = builder.select(negative, builder.neg(codes), codes)
    return _x86(builder, "pairs", _HALVES, codes, x)


def _widened_sum(builder: Any, pairs: Any) -> Any:
    if not _NAMES:
        return builder.add(*_halves(builder, builder.bitcast(pairs, _WORDS)))
    return _x86(builder, "widen", _WORDS, pairs, _HALVES(1))


def _added(builder: Any, a: Any, b: Any) -> Any:
    """LLVM would regroup a chain of sums, and spill its terms while they wait. It cannot see through empty assembly."""
    if not _NAMES:
        return builder.add(a, b)
    return builder.asm(ir.FunctionType(a.type, [a.type]), "", "=v,0", [builder.add(a, b)], side_effect=True)


def _dots(builder: Any, sums: list[Any], codes: list[list[Any]], places: list[Any], most: int) -> list[Any]:
    """`codes` has the registers of each row, and `sums` one for each token and register. Tokens share each step."""
    signed, pending = most > 127, list[Any]()
    at_once = (2**15 - 1) // (2 * 127 * most)  # steps whose sum cannot overflow 16 bits
    half = len(codes) // 2  # a row of low nibbles goes beside its row of high ones, so their load is soon done with
    for step, row in enumerate((row for low in range(half) for row in (low, half + low)), 1):
        words = [repeated(builder, builder.load(builder.gep(place, [I32(row)])), LANES) for place in places]
        pairs = [(register, word) for word in words for register in codes[row]]
        if VNNI:
            name, flip = f"llvm.x86.avx512.vpdpbusd.{32 * LANES}", _WORDS(-0x7F7F7F80 * signed)
            sums = [
                call(builder, name, _WORDS, s, builder.xor(w, flip), x) for s, (w, x) in zip(sums, pairs, strict=True)
            ]
            continue
        flush, kept = step % at_once == 0 or step == len(codes), []
        for number, pair in enumerate(pairs):
            products = _pairs(builder, pair[0], pair[1], signed)
            kept.append(_added(builder, pending[number], products) if pending else products)
            if flush:
                sums[number] = _added(builder, sums[number], _widened_sum(builder, kept[-1]))
        pending = [] if flush else kept
    return sums


@intrinsic(prefer_literal=True)
def byte_dots(typing: Any, start: Any, codes: Any, pointer: Any, tokens: Any, most: Any) -> Any:
    """For each token and lane: `start`, plus the dot of the lane's bytes in all rows of `codes` with the token's.

    A token's bytes are signed, above -128, and lie at its offset from `pointer`, which points to int32.
    The codes run from 0 to `most`, or are signed if that is 128.
    """
    result, limit = Vector(types.int32, start.rows, codes.lanes), constant(most)

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        spans = [range(first, first + LANES) for first in range(0, codes.lanes, LANES)]
        rows = [[pick(builder, row, row, span) for span in spans] for row in rows_in(builder, args[1])]
        sums = [pick(builder, row, row, [0] * LANES) for row in rows_in(builder, args[0]) for _ in spans]
        sums = _dots(builder, sums, rows, addresses(builder, args[2], args[3]), limit)
        return from_rows(
            builder, [concatenated(builder, sums[i : i + len(spans)]) for i in range(0, len(sums), len(spans))]
        )

    return result(start, codes, pointer, tokens, most), build


def _looked_up(builder: Any, table: list[int], words: Any) -> Any:
    indices = builder.bitcast(words, _BYTES)
    if _NAMES:
        return builder.bitcast(_x86(builder, "look up", _BYTES, _BYTES(table * (LANES // 4)), indices), _WORDS)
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
