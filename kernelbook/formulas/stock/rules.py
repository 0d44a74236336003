"""What a backend decides about an op. The thresholds are those of llama.cpp f5e6915c2, unless a build is named."""

from typing import ClassVar, Literal

from kernelbook.design import FlashAttn, MulMat, MulMatId
from kernelbook.device.assumed import FEW_TOKENS
from kernelbook.device.device import Device

Product = MulMat | MulMatId
ProductKernel = Literal["vector", "tile", "library"]


class Rules:
    # The builds at which its published rates step. The fit gives the builds before each their own speeds.
    GENERATIONS: ClassVar[tuple[int, ...]]
    TILE_TOKENS: ClassVar[int]
    LEAST_TILE_TOKENS: ClassVar[int] = 16
    FEW_ATTENDING: ClassVar[int] = 2  # up to so many tokens, attention has a vector kernel
    CONVERTS: ClassVar[bool] = False  # kernels of their own quantise activations, and dequantise a cache for prefill

    def __init__(self, device: Device) -> None:
        self.build = device.build or float("inf")
        self.architecture = device.chip.architecture if device.chip else ""

    def kernel_for(self, op: Product) -> ProductKernel:
        return "vector" if op.tokens <= FEW_TOKENS else "tile"

    def tile_tokens(self, op: Product) -> int:
        return self.TILE_TOKENS

    def has_matrix_units_for(self, type: str) -> bool:
        return type != "f32"

    def fuses_gate_and_up(self) -> bool:
        """For one token."""
        return False

    def skips_masked_tiles(self) -> bool:
        return self.build > 6000

    def attention_rate(self, op: FlashAttn) -> str:
        """The parameter of the kernel for many tokens."""
        return "attention_rate"

    def heads_in_a_block(self, op: FlashAttn) -> int:
        """Those that share one reading of their keys and values, in the kernel for few tokens."""
        return 1
