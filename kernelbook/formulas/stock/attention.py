"""Flash attention: a vector kernel for a few tokens, and tiles for more."""

from kernelbook.design import FlashAttn
from kernelbook.formulas.stock.kernel import Costs, StockKernel, added
from kernelbook.shapes import F16, F32, is_quantised


class VectorAttention(StockKernel):
    """Each token of each block of heads reads the whole cache, the first of them from the memory."""

    LABEL = "vector attention"

    op: FlashAttn

    def refusal(self) -> str | None:
        return None if self.op.tokens <= self.rules.FEW_ATTENDING else "it is for a few tokens"

    def costs(self) -> Costs:
        op = self.op
        together = self.rules.heads_in_a_block(op)
        rereads = op.tokens * op.group / together - 1
        return {
            "attention_bandwidth": op.cache_bytes,
            "reread_bandwidth": rereads * op.cache_bytes,
            "decode_attention_rate": op.flops,
        }


class TileAttention(StockKernel):
    """Each tile of tokens walks the cache, as far as the mask lets it see."""

    LABEL = "tile attention"

    op: FlashAttn

    def costs(self) -> Costs:
        op = self.op
        tile = self.constants.attention_tile
        tokens = op.sequences * op.heads * max(op.tokens, tile)
        hidden = min(op.tokens, op.kv) / 2 if op.mask and self.rules.skips_masked_tiles() else 0
        scores = tokens * (op.kv - hidden)
        width = op.dk + op.dv
        costs = {
            "attention_bandwidth": op.cache_bytes,
            self.rules.attention_rate(op): 2 * width * scores,
            "softmax_rate": scores,
            "spill_bandwidth": scores / tile * width * F16 * self.missed(op.cache_bytes),
        }
        if is_quantised(op.key_type) and self.rules.CONVERTS:
            costs["convert_bandwidth"] = 2 * F16 * op.sequences * op.kv_heads * op.kv * width
        return added(costs, self.streamed(op.sequences * op.heads * op.tokens * width * F32))
