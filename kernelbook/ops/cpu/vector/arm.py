"""Integer dots and look-ups on 64-bit Arm, as LLVM instructions. A register has four lanes of four bytes."""

from collections.abc import Sequence
from typing import Any

from llvmlite import ir

from kernelbook.ops.cpu.vector.target import I8, I32, call, pick

_BYTES, _WORDS = ir.VectorType(I8, 16), ir.VectorType(I32, 4)


def _registers(builder: Any, pointer: Any, first: int, count: int) -> list[Any]:
    """Of the words from `first` on."""
    places = (builder.gep(pointer, [I32(first + 4 * number)]) for number in range(count))
    return [builder.load(builder.bitcast(place, _WORDS.as_pointer()), align=4, typ=_WORDS) for place in places]


def _multiplied(builder: Any, instruction: str, sums: Any, a: Any, b: Any) -> Any:
    name = f"llvm.aarch64.neon.{instruction}.v4i32.v16i8"
    return call(builder, name, _WORDS, sums, builder.bitcast(a, _BYTES), builder.bitcast(b, _BYTES))


def dots(builder: Any, sums: list[list[Any]], codes: Sequence[Sequence[Any]], pointer: Any) -> list[list[Any]]:
    """`sdot` takes a token's quad from any lane of a register, so one load serves four of them."""
    for token, own in enumerate(sums):
        loaded = _registers(builder, pointer, 8 * token, len(codes) // 4)
        for quad, registers in enumerate(codes):
            x = pick(builder, loaded[quad // 4], loaded[quad // 4], [quad % 4] * 4)
            own[:] = [_multiplied(builder, "sdot", total, w, x) for total, w in zip(own, registers, strict=True)]
    return sums


def paired_dots(builder: Any, sums: list[list[Any]], codes: Sequence[Sequence[Any]], pointer: Any) -> list[list[Any]]:
    """`smmla` multiplies eight bytes of each of two tokens by eight of each of two rows: twice the work of `sdot`."""
    halves = [0, 1, 4, 5], [2, 3, 6, 7]
    for token in range(0, len(sums), 2):
        loaded = _registers(builder, pointer, 8 * token, len(codes) // 2)
        for register, (first, second) in enumerate(zip(sums[token], sums[token + 1], strict=True)):
            squares = [pick(builder, first, second, half) for half in halves]
            for step, x in enumerate(loaded):
                low, high = codes[2 * step][register], codes[2 * step + 1][register]
                rows = [pick(builder, low, high, lanes) for lanes in ([0, 4, 1, 5], [2, 6, 3, 7])]
                squares = [_multiplied(builder, "smmla", total, x, w) for total, w in zip(squares, rows, strict=True)]
            for own, half in zip(sums[token : token + 2], halves, strict=True):
                own[register] = pick(builder, squares[0], squares[1], half)
    return sums


def looked_up(builder: Any, table: list[int], indices: Any) -> Any:
    return call(builder, "llvm.aarch64.neon.tbl1.v16i8", _BYTES, _BYTES(table), indices)
