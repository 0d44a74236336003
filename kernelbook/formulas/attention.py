"""The work of a GPU backend's kernels for attention."""

from kernelbook.device.backends import common
from kernelbook.formulas.rules import Gpu
from kernelbook.formulas.work import Costs, added
from kernelbook.shapes import F16, F32, FlashAttn, is_quantised, row_bytes

_WIDE = 256  # the queries and sums of a wider head no longer fit in registers


def _crowding(op: FlashAttn, gpu: Gpu) -> float:
    """How many times fewer of the memory's channels one head's keys lie in.

    The cache holds all the heads of a position together. If that stride has a large power of two in it, and the
    memory does not hash its addresses, a head's positions keep landing in the same channels.
    """
    even = gpu.rules.facts.even_stride
    stride = op.kv_heads * row_bytes(op.key_type, op.dk)
    return max((stride & -stride) / even, 1) if even else 1


def vector_attention(op: FlashAttn, gpu: Gpu) -> Costs:
    """Each token of each block of heads reads the whole cache, the first of them from the memory."""
    rereads = op.tokens * op.group / gpu.rules.heads_in_a_block(op) - 1
    return {
        "attention_bandwidth": op.cache_bytes,
        "channel_bandwidth": op.cache_bytes * gpu.missed(op.cache_bytes) * (_crowding(op, gpu) - 1),
        "reread_bandwidth": rereads * op.cache_bytes,
        "decode_attention_rate": op.flops,
        "wide_decode_rate": op.flops * (op.dk > _WIDE),
    }


def tile_attention(op: FlashAttn, gpu: Gpu) -> Costs:
    """Each tile of queries walks the cache, as far as the mask lets it see."""
    constants = common().constants
    queries = op.sequences * op.heads * max(op.tokens, constants.fewest_queries / gpu.rules.heads_in_a_block(op))
    hidden = min(op.tokens, op.kv) / 2 if op.mask and gpu.rules.skips_masked_tiles() else 0
    scores = queries * (op.kv - hidden)
    width = op.dk + op.dv
    read_again = max(scores / constants.attention_tile * width * F16 - op.cache_bytes, 0)
    lost = read_again * gpu.missed(op.cache_bytes / op.sequences)
    costs = {
        "attention_bandwidth": op.cache_bytes,
        gpu.rules.attention_rate(op): 2 * width * scores / gpu.rules.gain(op),
        "wide_attention_rate": 2 * width * scores * (op.dk > _WIDE),
        "softmax_rate": scores,
        "spill_bandwidth": lost * _crowding(op, gpu) ** constants.crowding_exponent,
    }
    if is_quantised(op.key_type) and gpu.rules.CONVERTS:
        costs["convert_bandwidth"] = 2 * F16 * op.sequences * op.kv_heads * op.kv * width
    return added(costs, gpu.streamed(op.sequences * op.heads * op.tokens * width * F32))
