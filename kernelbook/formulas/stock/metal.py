"""Metal's dispatch. It has no library, and its matrices run on the same units as its vectors."""

from kernelbook.design import MulMatId
from kernelbook.formulas.stock.rules import Product, ProductKernel, Rules


class Metal(Rules):
    GENERATIONS = (5000,)
    TILE_TOKENS = 32
    FEW_ATTENDING = 19

    def kernel_for(self, op: Product) -> ProductKernel:
        if isinstance(op, MulMatId):
            return "vector" if op.tokens < self.TILE_TOKENS else "tile"
        return super().kernel_for(op)

    def skips_masked_tiles(self) -> bool:
        return True
