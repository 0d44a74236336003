"""The CPU that Numba is set to, and the vector type."""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import models, register_model

# Sums of products of bytes, for which LLVM picks `sdot` and `usdot` if it may. The second comes with i8mm.
_PROBE = """
define <4 x i32> @probe(<4 x i32> %sums, <16 x i8> %a, <16 x i8> %b) {{
  %wide_a = {} <16 x i8> %a to <16 x i32>
  %wide_b = sext <16 x i8> %b to <16 x i32>
  %products = mul <16 x i32> %wide_a, %wide_b
  %result = call <4 x i32> @llvm.{}.partial.reduce.add(<4 x i32> %sums, <16 x i32> %products)
  ret <4 x i32> %result
}}
"""


def _arm_extensions(cpu: str, features: str) -> tuple[bool, bool]:
    """Whether the CPU has the dot product, and i8mm. LLVM knows that from its name, but does not list them."""
    major = binding.llvm_version_info[0]
    if major < 20:  # it cannot be asked
        return "+dotprod" in features or cpu.startswith("apple-m"), "+i8mm" in features
    family = "vector" if major > 21 else "experimental.vector"
    machine = binding.Target.from_triple("aarch64-unknown-linux-gnu").create_target_machine(cpu, features)
    signed, mixed = (
        machine.emit_assembly(binding.parse_assembly(_PROBE.format(one, family))) for one in ("sext", "zext")
    )
    return "sdot" in signed, "usdot" in mixed


_TRIPLE, _CPU, _FEATURES = cpu_target.target_context.codegen().magic_tuple()
FEATURES = {name[1:] for name in _FEATURES.split(",") if name[:1] == "+"}
# Not `platform.machine()`, which names the processor even where it emulates another for this Python.
ARM = _TRIPLE.startswith(("arm64", "aarch64"))

if "avx512bw" in FEATURES:
    INSTRUCTION_SET, LANES, REGISTERS = "AVX-512", 16, 32
elif "avx2" in FEATURES:
    INSTRUCTION_SET, LANES, REGISTERS = "AVX2", 8, 16
else:
    INSTRUCTION_SET, LANES, REGISTERS = ("NEON", 4, 32) if ARM else ("generic vectors", 4, 16)
VNNI = {16: "avx512vnni", 8: "avxvnni"}.get(LANES) in FEATURES
DOT_PRODUCT, I8MM = _arm_extensions(_CPU, _FEATURES) if ARM else (False, False)
if VNNI:
    INSTRUCTION_SET += " with VNNI"
if DOT_PRODUCT:
    INSTRUCTION_SET += " with the dot product"
if I8MM:
    INSTRUCTION_SET += " and i8mm"

X86_NAMES = {
    16: {"pairs": "avx512.pmaddubs.w.512", "widen": "avx512.pmaddw.d.512", "look up": "avx512.pshuf.b.512"},
    8: {"pairs": "avx2.pmadd.ub.sw", "widen": "avx2.pmadd.wd", "look up": "avx2.pshuf.b"},
}.get(LANES, {})

I8, I16, I32, F32 = ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.FloatType()
_SCALARS = {types.float32: F32, types.int32: I32, types.boolean: ir.IntType(1)}


class Vector(types.Type):
    def __init__(self, element: Any, rows: int, lanes: int) -> None:
        self.element, self.rows, self.lanes = element, rows, lanes
        super().__init__(name=f"{element}x{rows}x{lanes}")

    @property
    def row_type(self) -> Any:
        return ir.VectorType(_SCALARS[self.element], self.lanes)


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, ir.ArrayType(vector.row_type, vector.rows))


def constant(number: Any) -> int:
    """Numba tries a call with literal types first, and moves on if this fails."""
    return number.literal_value


def rows_in(builder: Any, value: Any) -> list[Any]:
    return [builder.extract_value(value, row) for row in range(value.type.count)]


def from_rows(builder: Any, rows: Sequence[Any]) -> Any:
    return cgutils.pack_array(builder, rows)


def pick(builder: Any, a: Any, b: Any, lanes: Sequence[int]) -> Any:
    """Lanes of `a` and then `b`, by their numbers."""
    return builder.shuffle_vector(a, b, ir.VectorType(I32, len(lanes))(list(lanes)))


def repeated(builder: Any, scalar: Any, lanes: int) -> Any:
    single = builder.insert_element(ir.VectorType(scalar.type, 1)(None), scalar, I32(0))
    return pick(builder, single, single, [0] * lanes)


def concatenated(builder: Any, parts: Sequence[Any]) -> Any:
    """Of a power of two of equal parts."""
    while len(parts) > 1:
        parts = [pick(builder, a, b, range(2 * a.type.count)) for a, b in zip(parts[::2], parts[1::2], strict=True)]
    return parts[0]


def by_register(builder: Any, function: Callable[..., Any], *rows: Any) -> Any:
    """For an instruction that takes whole registers, and no wider vectors."""
    spans = [range(first, first + LANES) for first in range(0, rows[0].type.count, LANES)]
    return concatenated(builder, [function(*(pick(builder, row, row, span) for row in rows)) for span in spans])


def call(builder: Any, name: str, returns: Any, *args: Any) -> Any:
    signature = ir.FunctionType(returns, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def x86(builder: Any, name: str, returns: Any, *args: Any) -> Any:
    return call(builder, f"llvm.x86.{X86_NAMES[name]}", returns, *args)
