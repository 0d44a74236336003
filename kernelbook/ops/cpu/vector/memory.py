"""Loads and stores. `rows` is a tuple with the offset of each row of a vector, or one offset for a single row."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from kernelbook.ops.cpu.vector.target import (
    ARM,
    F32,
    FEATURES,
    I32,
    Vector,
    call,
    constant,
    from_rows,
    repeated,
    rows_in,
)

# Numba has no 16-bit floats on a CPU, so two integer types stand for their bits.
ELEMENTS = {"float32": types.float32, "float16": types.uint16, "bfloat16": types.int16}
# Without this, LLVM would call a run-time routine for f16 that Numba does not link.
_CONVERTS_F16 = ARM or "f16c" in FEATURES


def _loaded(pointer: Any, rows: Any, lanes: int) -> Vector:
    element = types.float32 if pointer.dtype in ELEMENTS.values() else types.int32
    return Vector(element, getattr(rows, "count", 1), lanes)


def addresses(builder: Any, pointer: Any, rows: Any) -> list[Any]:
    offsets = rows_in(builder, rows) if isinstance(rows.type, ir.ArrayType) else [rows]
    return [builder.gep(pointer, [offset]) for offset in offsets]


def _widened(builder: Any, raw: Any, element: Any) -> Any:
    """Any of `ELEMENTS` as f32, and bytes as int32."""
    if element in (types.float32, types.int32):
        return raw
    ints, floats, halves = (ir.VectorType(kind, raw.type.count) for kind in (I32, F32, ir.HalfType()))
    if element == ELEMENTS["float16"] and _CONVERTS_F16:
        return builder.fpext(builder.bitcast(raw, halves), floats)
    if element == types.int8:
        return builder.sext(raw, ints)
    bits = builder.zext(raw, ints)
    if element == types.uint8:
        return bits
    if element == ELEMENTS["bfloat16"]:
        return builder.bitcast(builder.shl(bits, ints(16)), floats)
    # In integers, because XLA's threads flush subnormal floats to zero.
    size = builder.and_(bits, ints(0x7FFF))
    moved = builder.shl(size, ints(13))
    normal = builder.add(moved, ints((127 - 15) << 23))
    tiny = builder.bitcast(builder.fmul(builder.sitofp(size, floats), floats(2.0**-24)), ints)
    special = builder.or_(moved, ints(0xFF << 23))
    value = builder.select(builder.icmp_signed("<", size, ints(0x0400)), tiny, normal)
    value = builder.select(builder.icmp_signed(">=", size, ints(0x7C00)), special, value)
    sign = builder.shl(builder.xor(bits, size), ints(16))
    return builder.bitcast(builder.or_(value, sign), floats)


def _up_to(builder: Any, count: Any, lanes: int, whole: Any, first: Any) -> list[Any]:
    """The values of `whole()`, or of `first(mask)` if `count` is under `lanes`. Without AVX-512, masks are slow."""
    ways = []
    with builder.if_else(builder.icmp_signed("<", count, count.type(lanes)), likely=False) as (ragged, full):
        with ragged:
            limit = repeated(builder, builder.trunc(count, I32), lanes)
            ways.append((first(builder.icmp_signed("<", limit.type(list(range(lanes))), limit)), builder.block))
        with full:
            ways.append((whole(), builder.block))
    merged = [builder.phi(value.type) for value in ways[0][0]]
    for values, block in ways:
        for phi, value in zip(merged, values, strict=True):
            phi.add_incoming(value, block)
    return merged


def _masked(verb: str, raw: Any) -> str:
    return f"llvm.masked.{verb}.v{raw.count}{'f32' if raw.element == F32 else raw.element}.p0"


@intrinsic(prefer_literal=True)
def steps(typing: Any, count: Any, stride: Any, real: Any = None) -> Any:
    """(0, stride, 2 * stride, ...). If only `real` of those rows exist, the last of them stands in for the rest."""
    result = types.UniTuple(types.int64, constant(count))

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        rows = [args[1].type(row) for row in range(result.count)]
        if isinstance(real, types.Integer):
            last = builder.sub(args[2], args[2].type(1))
            rows[1:] = [builder.select(builder.icmp_signed("<", row, last), row, last) for row in rows[1:]]
        return from_rows(builder, [builder.mul(row, args[1]) for row in rows])

    return result(count, types.int64, real or types.Omitted(None)), build


@intrinsic
def listed(typing: Any, pointer: Any, rows: Any) -> Any:
    """Offsets that are themselves in memory, as int64."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return from_rows(builder, [builder.load(address) for address in addresses(builder, *args)])

    return rows(pointer, rows), build


@intrinsic
def at(typing: Any, pointer: Any, index: Any) -> Any:
    return pointer(pointer, types.int64), lambda context, builder, signature, args: builder.gep(args[0], args[1:])


@intrinsic(prefer_literal=True)
def load(typing: Any, pointer: Any, rows: Any, lanes: Any, count: Any = None) -> Any:
    """If `count` is given, only so many elements of each row are touched, and its other lanes are zero."""
    result = _loaded(pointer, rows, constant(lanes))

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        raw = ir.VectorType(context.get_value_type(pointer.dtype), result.lanes)
        places = [builder.bitcast(address, raw.as_pointer()) for address in addresses(builder, *args[:2])]

        def whole() -> list[Any]:
            return [builder.load(place, align=1, typ=raw) for place in places]

        def first(mask: Any) -> list[Any]:
            return [call(builder, _masked("load", raw), raw, place, I32(1), mask, raw(None)) for place in places]

        loaded = _up_to(builder, args[3], result.lanes, whole, first) if isinstance(count, types.Integer) else whole()
        return from_rows(builder, [_widened(builder, row, pointer.dtype) for row in loaded])

    return result(pointer, rows, lanes, count or types.Omitted(None)), build


@intrinsic
def spread(typing: Any, pointer: Any, rows: Any) -> Any:
    """One 32-bit element for each row, which an operation then broadcasts over the lanes."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return from_rows(builder, [repeated(builder, builder.load(a), 1) for a in addresses(builder, *args)])

    return _loaded(pointer, rows, 1)(pointer, rows), build


@intrinsic
def store(typing: Any, pointer: Any, rows: Any, vector: Any, count: Any = None) -> Any:
    """If `count` is given, only so many lanes of each row. Integers go to a pointer to bytes as their low bytes.

    Of rows with one offset, the first is kept, so a stand-in may hold anything.
    """

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        raw = ir.VectorType(context.get_value_type(pointer.dtype), vector.lanes)
        places = [builder.bitcast(address, raw.as_pointer()) for address in addresses(builder, *args[:2])]
        values = [row if row.type == raw else builder.trunc(row, raw) for row in rows_in(builder, args[2])]
        pairs = [*zip(values, places, strict=True)][::-1]

        def whole() -> list[Any]:
            for row, place in pairs:
                builder.store(row, place, align=1)
            return []

        def first(mask: Any) -> list[Any]:
            for row, place in pairs:
                call(builder, _masked("store", raw), ir.VoidType(), row, place, I32(1), mask)
            return []

        _up_to(builder, args[3], vector.lanes, whole, first) if isinstance(count, types.Integer) else whole()

    return types.void(pointer, rows, vector, count or types.Omitted(None)), build


@intrinsic(prefer_literal=True)
def prefetch(typing: Any, pointer: Any, rows: Any, level: Any) -> Any:
    """Start bringing the first line of each row into cache `level`, 1 or 2. It cannot fault, wherever it points."""
    read, closeness, data = I32(0), I32(4 - constant(level)), I32(1)

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        for address in addresses(builder, *args[:2]):
            line = builder.bitcast(address, cgutils.voidptr_t)
            call(builder, "llvm.prefetch.p0", ir.VoidType(), line, read, closeness, data)

    return types.void(pointer, rows, level), build
