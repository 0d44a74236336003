"""ROCm's dispatch. It has CUDA's kernels, which came to use AMD's matrix units much later."""

from kernelbook.design import FlashAttn, MulMatId
from kernelbook.formulas.stock.cuda import DP4A_TOKENS, Cuda
from kernelbook.formulas.stock.rules import Product

# The builds from which MMQ uses the matrix units.
_MMQ_FROM = {"cdna2": 6000, "cdna3": 6000, "rdna4": 7150}
_ON_RDNA3 = 7290
_MANY_EXPERTS = 64  # a call of hipBLAS for each would then cost more than MMQ loses


class Rocm(Cuda):
    GENERATIONS = (5000, 6400, 7150, 7600, 8400, 9500)
    TILE_TOKENS = 64
    PACKS_HEADS_FROM = 6750

    def uses_mmq(self, op: Product) -> bool:
        if self.build < _MMQ_FROM.get(self.architecture, _ON_RDNA3):
            return op.tokens < DP4A_TOKENS
        has_many_experts = isinstance(op, MulMatId) and op.experts >= _MANY_EXPERTS
        if has_many_experts or self.architecture in ("cdna3", "rdna4"):
            return True
        if self.architecture == "cdna2":
            return op.tokens <= 128 or op.weight_type in ("q4_0", "q4_1", "q5_0", "q5_1")
        most_tokens = {"q2_k": 128, "q6_k": 256}.get(op.weight_type, op.tokens)
        return op.tokens <= most_tokens or self.build < 7600

    def attention_rate(self, op: FlashAttn) -> str:
        first_with_wmma = 7700 if self.architecture == "rdna4" else 9300
        if self.architecture.startswith("cdna") or (self.build > first_with_wmma and op.dk <= 256):
            return "attention_rate"
        return "tiled_attention_rate" if self.build > 6700 else "early_attention_rate"
