"""Integer dots and table look-ups, on vectors whose lanes hold four bytes each."""

from functools import partial
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.extending import intrinsic

from kernelbook.ops.cpu.vector.target import (
    ARM,
    DOT_PRODUCT,
    I8,
    I8MM,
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
from kernelbook.ops.interleaving import QUADS, pieces_of

# VNNI multiplies unsigned bytes only, so signed codes must have this added.
SIGNED_OFFSET = 128 if VNNI else 0
PAIRS_TOKENS = I8MM
DOTS_IN_PLACE = VNNI or DOT_PRODUCT  # one instruction adds to a sum, so a sum needs no second register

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


def _added(builder: Any, a: Any, b: Any, in_order: bool) -> Any:
    """LLVM would regroup a chain of sums, and spill its terms while they wait. It cannot see through empty assembly.

    If that is `in_order`, no load moves across it either.
    """
    if not _NAMES:
        return builder.add(a, b)
    return builder.asm(ir.FunctionType(a.type, [a.type]), "", "=v,0", [builder.add(a, b)], side_effect=in_order)


def _in_order(codes: list[list[Any]]) -> list[int]:
    """A quad of low nibbles goes beside its quad of high ones, so that their load is soon done with."""
    half = len(codes) // 2
    return [quad for low in range(half) for quad in (low, half + low)]


def _quad_of(builder: Any, pointer: Any, token: int, quad: int) -> Any:
    """In every lane."""
    return repeated(builder, builder.load(builder.gep(pointer, [I32(QUADS * token + quad)])), LANES)


def _vnni_dots(builder: Any, sums: list[list[Any]], codes: list[list[Any]], pointer: Any) -> list[list[Any]]:
    """Each instruction waits for the last that added to its sum, so a few sums are each split in two."""
    is_split = len(sums) * len(sums[0]) <= 2
    chains = [sums, [[_WORDS(None)] * len(own) for own in sums]] if is_split else [sums]
    for step, quad in enumerate(_in_order(codes)):
        for token, own in enumerate(chains[step % len(chains)]):
            x = _quad_of(builder, pointer, token, quad)
            name = f"llvm.x86.avx512.vpdpbusd.{32 * LANES}"
            own[:] = [call(builder, name, _WORDS, total, w, x) for total, w in zip(own, codes[quad], strict=True)]
    if not is_split:
        return sums
    return [[builder.add(a, b) for a, b in zip(*pair, strict=True)] for pair in zip(*chains, strict=True)]


def _dots(builder: Any, sums: list[list[Any]], codes: list[list[Any]], pointer: Any, most: int) -> list[list[Any]]:
    """`codes` has the registers of each quad, and `sums` those of each token. Tokens share each step."""
    signed, in_order = most > 127, len(sums) > 1  # one token is better off loading its codes as it needs them
    at_once = (2**15 - 1) // (2 * 127 * most)  # steps whose sum cannot overflow 16 bits
    pending: dict[tuple[int, int], Any] = {}
    for step, quad in enumerate(_in_order(codes), 1):
        for token, own in enumerate(sums):
            x = _quad_of(builder, pointer, token, quad)
            for number, w in enumerate(codes[quad]):
                products = _pairs(builder, w, x, signed)
                if (token, number) in pending:
                    products = _added(builder, pending.pop((token, number)), products, in_order)
                if step % at_once and step < len(codes):
                    pending[token, number] = products
                else:
                    own[number] = _added(builder, own[number], _widened_sum(builder, products), in_order)
    return sums


def _arm_registers(builder: Any, pointer: Any, first: int, count: int) -> list[Any]:
    """Of the words from `first` on. A register has four lanes of four bytes."""
    places = (builder.gep(pointer, [I32(first + 4 * number)]) for number in range(count))
    return [builder.load(builder.bitcast(place, _WORDS.as_pointer()), align=4, typ=_WORDS) for place in places]


def _neon(builder: Any, instruction: str, sums: Any, a: Any, b: Any) -> Any:
    name = f"llvm.aarch64.neon.{instruction}.v4i32.v16i8"
    return call(builder, name, _WORDS, sums, builder.bitcast(a, _BYTES), builder.bitcast(b, _BYTES))


def _sdot_dots(builder: Any, sums: list[list[Any]], codes: list[list[Any]], pointer: Any) -> list[list[Any]]:
    """`sdot` takes a token's quad from any lane of a register, so one load serves four of them."""
    for token, own in enumerate(sums):
        loaded = _arm_registers(builder, pointer, 8 * token, len(codes) // 4)
        for quad, registers in enumerate(codes):
            x = pick(builder, loaded[quad // 4], loaded[quad // 4], [quad % 4] * 4)
            own[:] = [_neon(builder, "sdot", total, w, x) for total, w in zip(own, registers, strict=True)]
    return sums


def _smmla_dots(builder: Any, sums: list[list[Any]], codes: list[list[Any]], pointer: Any) -> list[list[Any]]:
    """`smmla` multiplies eight bytes of each of two tokens by eight of each of two rows: twice the work of `sdot`."""
    halves = [0, 1, 4, 5], [2, 3, 6, 7]
    for token in range(0, len(sums), 2):
        loaded = _arm_registers(builder, pointer, 8 * token, len(codes) // 2)
        for register, (first, second) in enumerate(zip(sums[token], sums[token + 1], strict=True)):
            squares = [pick(builder, first, second, half) for half in halves]
            for step, x in enumerate(loaded):
                low, high = codes[2 * step][register], codes[2 * step + 1][register]
                rows = [pick(builder, low, high, lanes) for lanes in ([0, 4, 1, 5], [2, 6, 3, 7])]
                squares = [_neon(builder, "smmla", total, x, w) for total, w in zip(squares, rows, strict=True)]
            for own, half in zip(sums[token : token + 2], halves, strict=True):
                own[register] = pick(builder, squares[0], squares[1], half)
    return sums


@intrinsic(prefer_literal=True)
def byte_dots(typing: Any, start: Any, codes: Any, pointer: Any, most: Any) -> Any:
    """For each token and lane: `start`, plus the dot of the lane's bytes in all rows of `codes` with the token's.

    `pointer` points to int32: eight for each token in turn, whose bytes are signed and above -128. With `PAIRS_TOKENS`,
    an even number of tokens lie in pairs, which take turns at every two words.
    The codes run from 0 to `most`. If that is 128, they are signed bytes plus `SIGNED_OFFSET`.
    """
    result, limit = Vector(types.int32, start.rows, codes.lanes), constant(most)

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        spans = [range(first, first + LANES) for first in range(0, codes.lanes, LANES)]
        quads = [[pick(builder, row, row, span) for span in spans] for row in rows_in(builder, args[1])]
        sums = [[pick(builder, row, row, [0] * LANES) for _ in spans] for row in rows_in(builder, args[0])]
        if PAIRS_TOKENS and start.rows % 2 == 0:
            sums = _smmla_dots(builder, sums, quads, args[2])
        elif DOT_PRODUCT:
            sums = _sdot_dots(builder, sums, quads, args[2])
        elif VNNI:
            sums = _vnni_dots(builder, sums, quads, args[2])
        else:
            sums = _dots(builder, sums, quads, args[2], limit)
        return from_rows(builder, [concatenated(builder, own) for own in sums])

    return result(start, codes, pointer, most), build


@intrinsic(prefer_literal=True)
def unpacked(typing: Any, words: Any) -> Any:
    """The eight quads of a span, from a row for each bit of its codes. `interleaving` has the order."""
    kind = words.row_type

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        rows = rows_in(builder, args[0])
        quads = [kind(None)] * QUADS
        for piece in pieces_of(words.rows):
            move = piece.shift - piece.first_bit
            moved = (builder.lshr if move > 0 else builder.shl)(rows[piece.word], kind(abs(move)))
            mask = int.from_bytes(bytes([piece.mask << piece.first_bit] * 4), "little", signed=True)
            quads[piece.quad] = builder.or_(quads[piece.quad], builder.and_(moved, kind(mask)))
        return from_rows(builder, quads)

    return Vector(types.int32, QUADS, words.lanes)(words), build


@intrinsic
def signed_bytes(typing: Any, words: Any) -> Any:
    """Each byte in a lane of its own."""
    result = Vector(types.int32, words.rows, 4 * words.lanes)

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        narrow = [builder.bitcast(row, ir.VectorType(I8, result.lanes)) for row in rows_in(builder, args[0])]
        return from_rows(builder, [builder.sext(row, result.row_type) for row in narrow])

    return result(words), build


def _looked_up(builder: Any, table: list[int], words: Any) -> Any:
    indices = builder.bitcast(words, _BYTES)
    if ARM:
        return builder.bitcast(call(builder, "llvm.aarch64.neon.tbl1.v16i8", _BYTES, _BYTES(table), indices), _WORDS)
    if _NAMES:
        return builder.bitcast(_x86(builder, "look up", _BYTES, _BYTES(table * (LANES // 4)), indices), _WORDS)
    choices = [_BYTES(value) for value in table]
    for bit in (1, 2, 4, 8):
        odd = builder.icmp_signed("!=", builder.and_(indices, _BYTES(bit)), _BYTES(None))
        choices = [builder.select(odd, b, a) for a, b in zip(choices[::2], choices[1::2], strict=True)]
    return builder.bitcast(choices[0], _WORDS)


@intrinsic(prefer_literal=True)
def look_up(typing: Any, low: Any, high: Any, indices: Any) -> Any:
    """Each byte, which is under 16, becomes that byte of a table. `low` and `high` are its halves, as int64."""
    table = [byte for half in (low, high) for byte in constant(half).to_bytes(8, "little", signed=True)]

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        rule = partial(_looked_up, builder, table)
        return from_rows(builder, [by_register(builder, rule, row) for row in rows_in(builder, args[2])])

    return indices(low, high, indices), build
