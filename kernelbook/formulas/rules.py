"""Which of its kernels a GPU backend gives an op to.

The thresholds are those of llama.cpp f5e6915c2, unless a build is named.
"""

from functools import lru_cache
from typing import ClassVar, Literal

from kernelbook.device import builds
from kernelbook.device.device import Device
from kernelbook.formulas.roofline import FEW_TOKENS
from kernelbook.shapes import FlashAttn, MulMat, MulMatId, is_quantised

DP4A_TOKENS = 64  # without integer matrix units, MMQ wins only below this
_MANY_EXPERTS = 64  # a call of hipBLAS for each would then cost more than MMQ loses
Product = MulMat | MulMatId
ProductKernel = Literal["vector", "tile", "library"]


class Rules:
    TILE_TOKENS: ClassVar[int]
    LEAST_TILE_TOKENS: ClassVar[int] = 16
    FEW_ATTENDING: ClassVar[int] = 2  # up to so many tokens, attention has a vector kernel
    CONVERTS: ClassVar[bool] = False  # kernels of their own quantise activations, and dequantise a cache for prefill

    def __init__(self, device: Device) -> None:
        self.build = builds.build_of(device)
        self.architecture = device.chip.architecture if device.chip else ""

    def kernel_for(self, op: Product) -> ProductKernel:
        return "vector" if op.tokens <= FEW_TOKENS else "tile"

    def tile_tokens(self, op: Product) -> int:
        return self.TILE_TOKENS

    def has_matrix_units_for(self, type: str) -> bool:
        return type != "f32"

    def skips_masked_tiles(self) -> bool:
        return self.build >= builds.SKIPPED_MASKED_TILES

    def attention_rate(self, op: FlashAttn) -> str:
        """The parameter of the kernel for many tokens."""
        return "attention_rate"

    def heads_in_a_block(self, op: FlashAttn) -> int:
        """Those that share one reading of their keys and values, in the kernel for few tokens."""
        return 1


class Cuda(Rules):
    """MMVQ and MMVF for a few tokens, then MMQ's integer tiles for quantised weights, or else cuBLAS."""

    TILE_TOKENS = 128
    CONVERTS = True
    PACKS_HEADS_FROM = builds.CUDA_PACKS_HEADS

    def kernel_for(self, op: Product) -> ProductKernel:
        if op.tokens <= self._most_for_the_vector_kernel(op):
            return "vector"
        return "tile" if is_quantised(op.weight_type) and self.uses_mmq(op) else "library"

    def _most_for_the_vector_kernel(self, op: Product) -> int:
        if isinstance(op, MulMatId):
            return FEW_TOKENS if self.build >= builds.EXPERT_VECTORS_FOR_A_FEW_TOKENS else 1
        takes_a_few = is_quantised(op.weight_type) or self.build >= builds.FLOAT_VECTORS_FOR_A_FEW_TOKENS
        return FEW_TOKENS if takes_a_few else 1

    def uses_mmq(self, op: Product) -> bool:
        if self.build < builds.MMQ_ON_TENSOR_CORES:
            return op.tokens <= 32
        if self.architecture in ("pascal", "volta"):
            return op.tokens < DP4A_TOKENS or isinstance(op, MulMatId)
        return True

    def heads_in_a_block(self, op: FlashAttn) -> int:
        if is_quantised(op.key_type) or self.build < self.PACKS_HEADS_FROM:
            return 1
        power_of_two = op.group & -op.group
        return min(power_of_two, 16 if op.dk > 512 else 8)


class Rocm(Cuda):
    """ROCm's dispatch. It has CUDA's kernels, which came to use AMD's matrix units much later."""

    TILE_TOKENS = 64
    PACKS_HEADS_FROM = builds.ROCM_PACKS_HEADS

    def uses_mmq(self, op: Product) -> bool:
        if self.build < builds.MMQ_ON_MATRIX_UNITS.get(self.architecture, builds.MMQ_ON_RDNA3):
            return op.tokens < DP4A_TOKENS
        has_many_experts = isinstance(op, MulMatId) and op.experts >= _MANY_EXPERTS
        if has_many_experts or self.architecture in ("cdna3", "rdna4"):
            return True
        if self.architecture == "cdna2":
            return op.tokens <= 128 or op.weight_type in ("q4_0", "q4_1", "q5_0", "q5_1")
        most_tokens = {"q2_k": 128, "q6_k": 256}.get(op.weight_type, op.tokens)
        return op.tokens <= most_tokens or self.build < builds.HIPBLAS_FOR_LONG_K_QUANTS

    def attention_rate(self, op: FlashAttn) -> str:
        first_with_wmma = builds.WMMA_ATTENTION_ON_RDNA4 if self.architecture == "rdna4" else builds.WMMA_ATTENTION
        has_wmma = self.architecture != "gcn5" and self.build >= first_with_wmma
        if self.architecture.startswith("cdna") or (has_wmma and op.dk <= 256):
            return "attention_rate"
        return "tiled_attention_rate" if self.build >= builds.ROCM_TILED_ATTENTION else "early_attention_rate"


class Vulkan(Rules):
    """Vulkan's dispatch, on Mesa's RADV. It has no library: one shader's tiles take every type."""

    TILE_TOKENS = 64
    LEAST_TILE_TOKENS = 32

    def kernel_for(self, op: Product) -> ProductKernel:
        if isinstance(op, MulMatId) and op.weight_type == "bf16":  # it has no vector kernel for these
            return "tile"
        return super().kernel_for(op)

    def tile_tokens(self, op: Product) -> int:
        return self.LEAST_TILE_TOKENS if isinstance(op, MulMatId) else self.TILE_TOKENS

    def has_matrix_units_for(self, type: str) -> bool:
        return type not in ("f32", "bf16")

    def heads_in_a_block(self, op: FlashAttn) -> int:
        return op.group


class Metal(Rules):
    """Metal's dispatch. It has no library, and its matrices run on the same units as its vectors."""

    TILE_TOKENS = 32
    FEW_ATTENDING = 19

    def kernel_for(self, op: Product) -> ProductKernel:
        if isinstance(op, MulMatId):
            return "vector" if op.tokens < self.TILE_TOKENS else "tile"
        return super().kernel_for(op)

    def skips_masked_tiles(self) -> bool:
        return True


RULES: dict[str, type[Rules]] = {"cuda": Cuda, "rocm": Rocm, "vulkan": Vulkan, "metal": Metal}


@lru_cache(maxsize=256)
def rules_of(device: Device) -> Rules:
    return RULES[str(device.backend)](device)
