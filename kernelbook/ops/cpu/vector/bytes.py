"""Integer dots, on vectors whose lanes hold four bytes each."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.extending import intrinsic

from kernelbook.ops.cpu.vector.codes import Packing, load_quad
from kernelbook.ops.cpu.vector.target import (
    DOT_PRODUCT,
    I8,
    I8MM,
    I16,
    I32,
    LANES,
    VNNI,
    X86_NAMES,
    Vector,
    call,
    concatenated,
    constant,
    from_rows,
    pick,
    repeated,
    rows_in,
    x86,
)
from kernelbook.ops.interleaving import GROUP, QUADS

PAIRS_TOKENS = I8MM
DOTS_IN_PLACE = VNNI or DOT_PRODUCT  # one instruction adds to a sum, so a sum needs no second register

_BYTES, _HALVES, _WORDS = ir.VectorType(I8, 4 * LANES), ir.VectorType(I16, 2 * LANES), ir.VectorType(I32, LANES)
_Sums = list[list[Any]]  # the registers of each token
_Codes = Callable[[int], list[Any]]  # loads the registers of a quad
binding.initialize_native_asmparser()
# x86 multiplies unsigned bytes only, so signed codes must have this added.
SIGNED_OFFSET = 128 if X86_NAMES else 0
# Without VNNI, the products of two neighbours are summed in 16 bits, where two whole bytes would saturate.
SATURATES = bool(X86_NAMES) and not VNNI


def _halves(builder: Any, vector: Any) -> list[Any]:
    """The signed low and high half of each lane, widened in place."""
    shift = vector.type(vector.type.element.width // 2)
    return [builder.ashr(builder.shl(vector, shift), shift), builder.ashr(vector, shift)]


def _pairs(builder: Any, codes: Any, x: Any) -> Any:
    """Bytes times bytes, with neighbours summed in 16 bits."""
    if not X86_NAMES:
        a, b = (_halves(builder, builder.bitcast(v, _HALVES)) for v in (codes, x))
        return builder.add(builder.mul(a[0], b[0]), builder.mul(a[1], b[1]))
    return x86(builder, "pairs", _HALVES, builder.bitcast(codes, _BYTES), builder.bitcast(x, _BYTES))


def _widened_sum(builder: Any, pairs: Any) -> Any:
    if not X86_NAMES:
        return builder.add(*_halves(builder, builder.bitcast(pairs, _WORDS)))
    return x86(builder, "widen", _WORDS, pairs, _HALVES(1))


def _added(builder: Any, a: Any, b: Any) -> Any:
    """LLVM would regroup a chain of sums, and spill its terms while they wait. It cannot see through empty assembly.

    No ordinary load moves across it either.
    """
    if not X86_NAMES:
        return builder.add(a, b)
    return builder.asm(ir.FunctionType(a.type, [a.type]), "", "=v,0", [builder.add(a, b)], side_effect=True)


def _quad_of(builder: Any, pointer: Any, token: int, quad: int) -> Any:
    """In every lane."""
    return repeated(builder, builder.load(builder.gep(pointer, [I32(QUADS * token + quad)])), LANES)


def _vnni_dots(builder: Any, sums: _Sums, codes: _Codes, pointer: Any, quads: range) -> _Sums:
    """Each instruction waits for the last that added to its sum, so a few sums are each split in two."""
    is_split = len(sums) * len(sums[0]) <= 2
    chains = [sums, [[_WORDS(None)] * len(own) for own in sums]] if is_split else [sums]
    for quad in quads:
        registers = codes(quad)
        for token, own in enumerate(chains[quad % len(chains)]):
            x = _quad_of(builder, pointer, token, quad)
            name = f"llvm.x86.avx512.vpdpbusd.{32 * LANES}"
            own[:] = [call(builder, name, _WORDS, total, w, x) for total, w in zip(own, registers, strict=True)]
    if not is_split:
        return sums
    return [[builder.add(a, b) for a, b in zip(*pair, strict=True)] for pair in zip(*chains, strict=True)]


def _in_turn(codes: _Codes, quads: range, in_pairs: bool) -> Iterator[tuple[int, list[Any]]]:
    """Where there are registers to spare, a quad of low nibbles shares its load with the quad of high ones."""
    half = len(quads) // 2
    for together in zip(quads[:half], quads[half:], strict=True) if in_pairs else zip(quads):
        yield from [(quad, codes(quad)) for quad in together]


def _dots(builder: Any, sums: _Sums, codes: _Codes, pointer: Any, quads: range, most: int) -> _Sums:
    """Tokens share each step, whose codes are loaded only then."""
    at_once = (2**15 - 1) // (2 * 127 * most)  # steps whose sum cannot overflow 16 bits
    pending: dict[tuple[int, int], Any] = {}
    for step, (quad, registers) in enumerate(_in_turn(codes, quads, in_pairs=len(sums) <= 2), 1):
        for token, own in enumerate(sums):
            x = _quad_of(builder, pointer, token, quad)
            for number, w in enumerate(registers):
                products = _pairs(builder, w, x)
                if (token, number) in pending:
                    products = _added(builder, pending.pop((token, number)), products)
                if step % at_once and step < len(quads):
                    pending[token, number] = products
                else:
                    own[number] = _added(builder, own[number], _widened_sum(builder, products))
    return sums


def _arm_registers(builder: Any, pointer: Any, first: int, count: int) -> list[Any]:
    """Of the words from `first` on. A register has four lanes of four bytes."""
    places = (builder.gep(pointer, [I32(first + 4 * number)]) for number in range(count))
    return [builder.load(builder.bitcast(place, _WORDS.as_pointer()), align=4, typ=_WORDS) for place in places]


def _neon(builder: Any, instruction: str, sums: Any, a: Any, b: Any) -> Any:
    name = f"llvm.aarch64.neon.{instruction}.v4i32.v16i8"
    return call(builder, name, _WORDS, sums, builder.bitcast(a, _BYTES), builder.bitcast(b, _BYTES))


def _sdot_dots(builder: Any, sums: _Sums, codes: _Codes, pointer: Any, quads: range) -> _Sums:
    """`sdot` takes a token's quad from any lane of a register, so one load serves four of them."""
    unpacked = [codes(quad) for quad in quads]
    for token, own in enumerate(sums):
        loaded = _arm_registers(builder, pointer, QUADS * token + quads[0], len(quads) // 4)
        for step, registers in enumerate(unpacked):
            x = pick(builder, loaded[step // 4], loaded[step // 4], [step % 4] * 4)
            own[:] = [_neon(builder, "sdot", total, w, x) for total, w in zip(own, registers, strict=True)]
    return sums


def _smmla_dots(builder: Any, sums: _Sums, codes: _Codes, pointer: Any, quads: range) -> _Sums:
    """`smmla` multiplies eight bytes of each of two tokens by eight of each of two rows: twice the work of `sdot`."""
    halves, unpacked = ([0, 1, 4, 5], [2, 3, 6, 7]), [codes(quad) for quad in quads]
    for token in range(0, len(sums), 2):
        loaded = _arm_registers(builder, pointer, QUADS * token + 2 * quads[0], len(quads) // 2)
        for register, (first, second) in enumerate(zip(sums[token], sums[token + 1], strict=True)):
            squares = [pick(builder, first, second, half) for half in halves]
            for step, x in enumerate(loaded):
                low, high = unpacked[2 * step][register], unpacked[2 * step + 1][register]
                rows = [pick(builder, low, high, lanes) for lanes in ([0, 4, 1, 5], [2, 6, 3, 7])]
                squares = [_neon(builder, "smmla", total, x, w) for total, w in zip(squares, rows, strict=True)]
            for own, half in zip(sums[token : token + 2], halves, strict=True):
                own[register] = pick(builder, squares[0], squares[1], half)
    return sums


@cache
def dotter(packing: Packing, most: int, lanes: int, quads: range) -> Any:
    """For each token and lane: `start`, plus the dot of these quads of the lane's span with the token's.

    More lanes than a group has come from a second group, whose `words` lie `apart`.
    `x` points to int32: eight for each token in turn, whose bytes are signed and above -128. With `PAIRS_TOKENS`,
    an even number of tokens lie in pairs, which take turns at every two words.
    The codes run from 0 to `most`. If that is 128, they are signed bytes plus `SIGNED_OFFSET`, and
    where that `SATURATES`, no pair of a token's bytes may add up to more than 128 in size.
    """

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        start, words, apart, x = args
        groups = words, builder.gep(words, [apart])
        places = [builder.gep(groups[first // GROUP], [I32(first % GROUP)]) for first in range(0, lanes, LANES)]
        sums = [[pick(builder, row, row, [0] * LANES) for _ in places] for row in rows_in(builder, start)]

        def codes(quad: int) -> list[Any]:
            return [load_quad(builder, packing, place, quad, LANES) for place in places]

        if PAIRS_TOKENS and len(sums) % 2 == 0:
            sums = _smmla_dots(builder, sums, codes, x, quads)
        elif DOT_PRODUCT:
            sums = _sdot_dots(builder, sums, codes, x, quads)
        elif VNNI:
            sums = _vnni_dots(builder, sums, codes, x, quads)
        else:
            sums = _dots(builder, sums, codes, x, quads, most)
        return from_rows(builder, [concatenated(builder, own) for own in sums])

    @intrinsic
    def dots(typing: Any, start: Any, words: Any, apart: Any, x: Any) -> Any:
        return Vector(types.int32, start.rows, lanes)(start, words, types.int64, x), build

    return dots


@intrinsic(prefer_literal=True)
def top_bytes(typing: Any, words: Any, count: Any) -> Any:
    """A row for each of the first bytes of every lane, which is then the lane's top byte, over zeros."""
    size = 4 * words.lanes

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        row = builder.bitcast(rows_in(builder, args[0])[0], ir.VectorType(I8, size))
        orders = [[i - 3 + byte if i % 4 == 3 else size for i in range(size)] for byte in range(constant(count))]
        moved = [pick(builder, row, row.type(None), order) for order in orders]
        return from_rows(builder, [builder.bitcast(one, words.row_type) for one in moved])

    return Vector(types.int32, constant(count), words.lanes)(words, count), build


@intrinsic
def signed_bytes(typing: Any, words: Any) -> Any:
    """Each byte in a lane of its own."""
    result = Vector(types.int32, words.rows, 4 * words.lanes)

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        narrow = [builder.bitcast(row, ir.VectorType(I8, result.lanes)) for row in rows_in(builder, args[0])]
        return from_rows(builder, [builder.sext(row, result.row_type) for row in narrow])

    return result(words), build
