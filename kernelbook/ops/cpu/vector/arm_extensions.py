"""Which integer instructions an Arm CPU has."""

from llvmlite import binding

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


def extensions(cpu: str, features: str) -> tuple[bool, bool]:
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
