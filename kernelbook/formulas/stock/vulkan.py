"""Vulkan's dispatch, on Mesa's RADV. It has no library: one shader's tiles take every type."""

from kernelbook.design import FlashAttn, MulMatId
from kernelbook.formulas.stock.rules import Product, ProductKernel, Rules


class Vulkan(Rules):
    GENERATIONS = (6400, 7150, 7800, 8700, 9500)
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
