"""CUDA's dispatch: MMVQ and MMVF for a few tokens, then MMQ's integer tiles for quantised weights, or else cuBLAS."""

from typing import ClassVar

from kernelbook.design import FlashAttn, MulMatId
from kernelbook.device.assumed import FEW_TOKENS
from kernelbook.formulas.stock.rules import Product, ProductKernel, Rules
from kernelbook.shapes import is_quantised

DP4A_TOKENS = 64  # without integer matrix units, MMQ wins only below this


class Cuda(Rules):
    GENERATIONS: ClassVar[tuple[int, ...]] = (3200, 7000)
    TILE_TOKENS = 128
    CONVERTS = True
    PACKS_HEADS_FROM = 4800

    def kernel_for(self, op: Product) -> ProductKernel:
        if op.tokens <= self._most_for_the_vector_kernel(op):
            return "vector"
        return "tile" if is_quantised(op.weight_type) and self.uses_mmq(op) else "library"

    def _most_for_the_vector_kernel(self, op: Product) -> int:
        if isinstance(op, MulMatId):
            return FEW_TOKENS if self.build >= 7900 else 1
        return FEW_TOKENS if is_quantised(op.weight_type) or self.build > 5700 else 1

    def uses_mmq(self, op: Product) -> bool:
        if self.build < 3200:  # it did not use the tensor cores yet
            return op.tokens <= 32
        if self.architecture in ("pascal", "volta"):
            return op.tokens < DP4A_TOKENS or isinstance(op, MulMatId)
        return True

    def fuses_gate_and_up(self) -> bool:
        return self.build > 6850

    def heads_in_a_block(self, op: FlashAttn) -> int:
        if is_quantised(op.key_type) or self.build < self.PACKS_HEADS_FROM:
            return 1
        power_of_two = op.group & -op.group
        return min(power_of_two, 16 if op.dk > 512 else 8)
