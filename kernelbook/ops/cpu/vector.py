"""The vocabulary of the CPU kernels: Numba intrinsics over LLVM vectors of f32.

Only this file knows the instruction set. LLVM turns the same operations into AVX2, AVX-512, NEON or
scalar code, for whichever CPU Numba is set to.
"""

import platform
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic, models, register_model

_FEATURES = set(cpu_target.target_context.codegen().magic_tuple()[2].split(","))
_ARM = platform.machine().lower() in ("arm64", "aarch64")
# Without this, LLVM would call a run-time routine for f16 that Numba does not link.
_CONVERTS_F16 = _ARM or "+f16c" in _FEATURES

if "+avx512f" in _FEATURES:
    INSTRUCTION_SET, LANES = "AVX-512", 16
elif "+avx2" in _FEATURES:
    INSTRUCTION_SET, LANES = "AVX2", 8
else:
    INSTRUCTION_SET, LANES = "NEON" if _ARM else "generic vectors", 4

# Numba has no 16-bit floats on a CPU, so two integer types stand for their bits.
ELEMENTS = {"float32": types.float32, "float16": types.uint16, "bfloat16": types.int16}

_I32 = ir.IntType(32)
_FLOATS = ir.VectorType(ir.FloatType(), LANES)
_INTS = ir.VectorType(_I32, LANES)


class Vector(types.Type):
    def __init__(self) -> None:
        super().__init__(name=f"f32x{LANES}")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _FLOATS)


VECTOR = Vector()


def _call(builder: Any, name: str, returns: Any, *args: Any) -> Any:
    signature = ir.FunctionType(returns, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def _widen(builder: Any, raw: Any, element: Any) -> Any:
    """A vector of any of `ELEMENTS`, as f32."""
    if element == types.float32:
        return raw
    if element == ELEMENTS["float16"] and _CONVERTS_F16:
        return builder.fpext(builder.bitcast(raw, ir.VectorType(ir.HalfType(), LANES)), _FLOATS)
    bits = builder.zext(raw, _INTS)
    if element == ELEMENTS["bfloat16"]:
        return builder.bitcast(builder.shl(bits, _INTS(16)), _FLOATS)
    # In integers, because XLA's threads flush subnormal floats to zero.
    size = builder.and_(bits, _INTS(0x7FFF))
    moved = builder.shl(size, _INTS(13))
    normal = builder.add(moved, _INTS((127 - 15) << 23))
    tiny = builder.bitcast(builder.fmul(builder.sitofp(size, _FLOATS), _FLOATS(2.0**-24)), _INTS)
    special = builder.or_(moved, _INTS(0xFF << 23))
    value = builder.select(builder.icmp_signed("<", size, _INTS(0x0400)), tiny, normal)
    value = builder.select(builder.icmp_signed(">=", size, _INTS(0x7C00)), special, value)
    sign = builder.shl(builder.xor(bits, size), _INTS(16))
    return builder.bitcast(builder.or_(value, sign), _FLOATS)


def _vector_at(builder: Any, pointer: Any, index: Any, element: Any) -> tuple[Any, Any]:
    raw = _FLOATS if element == types.float32 else ir.VectorType(ir.IntType(16), LANES)
    return builder.bitcast(builder.gep(pointer, [index]), raw.as_pointer()), raw


@intrinsic
def zeros(typing: Any) -> Any:
    return VECTOR(), lambda *_: _FLOATS(0.0)


@intrinsic
def load(typing: Any, pointer: Any, index: Any) -> Any:
    """`LANES` elements from pointer[index], as f32."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address, raw = _vector_at(builder, args[0], args[1], pointer.dtype)
        return _widen(builder, builder.load(address, align=1, typ=raw), pointer.dtype)

    return VECTOR(pointer, types.int64), build


@intrinsic
def load_first(typing: Any, pointer: Any, index: Any, count: Any) -> Any:
    """As `load`, but touches only `count` elements. The other lanes are zero."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address, raw = _vector_at(builder, args[0], args[1], pointer.dtype)
        limit = builder.insert_element(_INTS(None), builder.trunc(args[2], _I32), _I32(0))
        limit = builder.shuffle_vector(limit, limit, _INTS(0))
        mask = builder.icmp_signed("<", _INTS(list(range(LANES))), limit)
        name = f"llvm.masked.load.v{LANES}{'f32' if raw == _FLOATS else 'i16'}.p0"
        return _widen(builder, _call(builder, name, raw, address, _I32(1), mask, raw(None)), pointer.dtype)

    return VECTOR(pointer, types.int64, types.int64), build


@intrinsic
def fma(typing: Any, a: Any, b: Any, c: Any) -> Any:
    """a * b + c, fused where the CPU can."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _call(builder, f"llvm.fmuladd.v{LANES}f32", _FLOATS, *args)

    return VECTOR(VECTOR, VECTOR, VECTOR), build


@intrinsic
def total(typing: Any, vector: Any) -> Any:
    """The sum of the lanes, by folding in halves."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        value, width = args[0], LANES
        while width > 1:
            width //= 2
            halves = (ir.VectorType(_I32, width)(list(range(i, i + width))) for i in (0, width))
            value = builder.fadd(*(builder.shuffle_vector(value, value, half) for half in halves))
        return builder.extract_element(value, _I32(0))

    return types.float32(VECTOR), build


@intrinsic
def prefetch(typing: Any, pointer: Any, index: Any) -> Any:
    """Start bringing pointer[index] into cache. It cannot fault, so it may point past the array."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address = builder.bitcast(builder.gep(args[0], [args[1]]), cgutils.voidptr_t)
        read, keep_close, data = _I32(0), _I32(3), _I32(1)
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), address, read, keep_close, data)

    return types.void(pointer, types.int64), build
