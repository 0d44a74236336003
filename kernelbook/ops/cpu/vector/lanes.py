"""Operations across lanes and rows."""

from collections.abc import Callable
from functools import reduce
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from kernelbook.ops.cpu.vector.arithmetic import added, larger
from kernelbook.ops.cpu.vector.target import Vector, concatenated, constant, from_rows, pick, rows_in


def _rearranging(result: Vector, rule: Callable[..., list[Any]], *operands: Any) -> Any:
    """`rule` takes a builder and the rows of each vector among the operands, and gives the result's."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vectors = [arg for kind, arg in zip(operands, args, strict=True) if isinstance(kind, Vector)]
        return from_rows(builder, rule(builder, *(rows_in(builder, vector) for vector in vectors)))

    return result(*operands), build


@intrinsic
def beside(typing: Any, a: Any, b: Any) -> Any:
    """Each row has the lanes of `a`, and then those of `b`."""

    def rule(builder: Any, left: list[Any], right: list[Any]) -> list[Any]:
        return [concatenated(builder, pair) for pair in zip(left, right, strict=True)]

    return _rearranging(Vector(a.element, a.rows, 2 * a.lanes), rule, a, b)


@intrinsic
def neighbours(typing: Any, vector: Any) -> Any:
    """Each even lane changes places with the next."""
    order = [lane ^ 1 for lane in range(vector.lanes)]
    return _rearranging(vector, lambda builder, rows: [pick(builder, row, row, order) for row in rows], vector)


@intrinsic(prefer_literal=True)
def in_rows(typing: Any, vector: Any, lanes: Any) -> Any:
    """Its lanes in the same order, cut into shorter rows."""
    width = constant(lanes)

    def rule(builder: Any, rows: list[Any]) -> list[Any]:
        return [pick(builder, row, row, range(i, i + width)) for row in rows for i in range(0, vector.lanes, width)]

    return _rearranging(Vector(vector.element, vector.rows * vector.lanes // width, width), rule, vector, lanes)


@intrinsic
def crossed(typing: Any, a: Any, b: Any) -> Any:
    """Both, with their rows repeated so that each of `a` meets every one of `b` in turn."""
    result = types.UniTuple(Vector(a.element, a.rows * b.rows, a.lanes), 2)

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pairs = [(x, y) for x in rows_in(builder, args[0]) for y in rows_in(builder, args[1])]
        return from_rows(builder, [from_rows(builder, side) for side in zip(*pairs, strict=True)])

    return result(a, b), build


@intrinsic
def row_of(typing: Any, vector: Any, row: Any) -> Any:
    """`row` need not be a constant, but only one that LLVM can work out is free."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        chosen, *others = rows_in(builder, args[0])
        for number, other in enumerate(others, 1):
            chosen = builder.select(builder.icmp_signed("==", args[1], args[1].type(number)), other, chosen)
        return from_rows(builder, [chosen])

    return Vector(vector.element, 1, vector.lanes)(vector, row), build


def _folded(builder: Any, row: Any, combine: Callable[..., Any], lanes: int = 1) -> Any:
    while (width := row.type.count) > lanes:
        row = combine(builder, *(pick(builder, row, row, range(i, i + width // 2)) for i in (0, width // 2)))
    return row


def _reduction(vector: Any, combine: Callable[..., Any]) -> Any:
    result = Vector(vector.element, vector.rows, 1)
    return _rearranging(result, lambda builder, rows: [_folded(builder, row, combine) for row in rows], vector)


@intrinsic
def total(typing: Any, vector: Any) -> Any:
    """The sum of each row's lanes, by folding it in halves."""
    return _reduction(vector, added)


@intrinsic
def largest(typing: Any, vector: Any) -> Any:
    return _reduction(vector, larger)


@intrinsic
def anywhere(typing: Any, condition: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        lanes = builder.bitcast(reduce(builder.or_, rows_in(builder, args[0])), ir.IntType(condition.lanes))
        return builder.icmp_unsigned("!=", lanes, lanes.type(0))

    return types.boolean(condition), build


def _exchanged(builder: Any, a: Any, b: Any, run: int) -> list[Any]:
    """The even runs of `run` lanes from both, in turn, and then the odd ones."""
    width = a.type.count
    evens = [lane if lane // run % 2 == 0 else width + lane - run for lane in range(width)]
    return [pick(builder, a, b, [lane + odd * run for lane in evens]) for odd in (0, 1)]


@intrinsic(prefer_literal=True)
def totals(typing: Any, vector: Any, lanes: Any) -> Any:
    """The sum of each row's lanes, laid out as rows of `lanes`, which is a power of two.

    Two rows share every addition: each step sends half of each one's lanes to the other, and adds.
    """
    width = constant(lanes)
    together = max(n for n in (1, 2, 4, 8, 16) if n <= vector.lanes and vector.rows % n == 0)

    def rule(builder: Any, rows: list[Any]) -> list[Any]:
        run = 1
        while run < together:
            rows = [builder.fadd(*_exchanged(builder, *pair, run)) for pair in zip(rows[::2], rows[1::2], strict=True)]
            run *= 2
        sums = [_folded(builder, row, added, together) for row in rows]
        return [pick(builder, row, row, range(i, i + width)) for row in sums for i in range(0, together, width)]

    return _rearranging(Vector(vector.element, vector.rows // width, width), rule, vector, lanes)


@intrinsic
def transposed(typing: Any, square: Any) -> Any:
    def rule(builder: Any, rows: list[Any]) -> list[Any]:
        for run in (1 << step for step in range(len(rows).bit_length() - 1)):
            for i in (i for i in range(len(rows)) if not i & run):
                rows[i], rows[i + run] = _exchanged(builder, rows[i], rows[i + run], run)
        return rows

    return _rearranging(square, rule, square)
