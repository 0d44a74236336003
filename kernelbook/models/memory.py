"""The memory that a model needs, and the longest context that fits."""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import replace

from kernelbook.device.device import Chip, Device
from kernelbook.device.hardware import RESERVE
from kernelbook.models.layers.attention import PADDING
from kernelbook.models.model import Model
from kernelbook.models.options import CacheTypes, Options
from kernelbook.shapes import F16, F32

MOST_TOKENS = 1 << 20


def cache_bytes(model: Model, context: int, options: Options) -> int:
    """Of the KV cache and the recurrent states, for sequences of `context` tokens each."""
    layers = [*model.leading.items(), (model.layers[-1], 1)]
    total = sum(count * mixer.cache_bytes(context, options) for layer, count in layers for mixer in layer.mixers)
    if not options.flash_attn:  # values are then stored transposed, with room in every layer for the widest
        attentions = [(layer.attention, count) for layer, count in layers if layer.attention]
        widest = max((attention.value_bytes(options) for attention, _ in attentions), default=0)
        for attention, count in attentions:
            total += count * attention.cached_positions(context, options) * (widest - attention.value_bytes(options))
    return total


def _copies_the_cache(device: Device, cache_type: str, tokens: int) -> bool:
    """Whether flash attention for so many tokens takes room for one layer's keys and values in 16 bits."""
    if cache_type == "f32":  # the graph itself casts it
        return True
    match device.backend:
        case "cuda" | "rocm":  # `ggml_cuda_flash_attn_ext_get_alloc_size`
            return cache_type != "f16" and tokens > 2
        case "metal":  # `ggml_metal_op_flash_attn_ext_extra_kv_f16` reserves it even where it is not used
            return True
        case "vulkan" if cache_type in ("f16", "bf16"):  # `use_dequant_kv`, here only to put each head in one piece
            return tokens >= 256 and (device.chip or Chip()).architecture.startswith(("rdna3", "cdna"))
        case "vulkan":
            return cache_type == "q8_0" and tokens >= 64
    return False


def _compute_bytes(model: Model, device: Device, context: int, options: Options, all_logits: bool) -> int:
    """Roughly, of a micro-batch's tensors. llama.cpp reserves room for the largest that are alive together."""
    layers = [*model.leading, *model.sharing, model.layers[-1]]
    widest = max(matrix.rows * max(matrix.used, 1) for layer in layers for matrix in layer.matrices)
    candidates = [model.head.rows * all_logits, 3 * widest]  # every token's logits; or a gate, an up and their product
    attentions = [layer.attention for layer in layers if layer.attention]
    tokens = min(options.micro_batch, context * options.parallel)
    copies = []
    if not options.flash_attn:
        candidates += [attention.heads * context for attention in attentions]  # the scores
    elif _copies_the_cache(device, options.cache.key, tokens // options.parallel):
        in_f16 = replace(options, cache=CacheTypes())
        copies = [attention.cache_bytes(context, in_f16) for attention in attentions]
    mask = tokens * context * (F16 if options.flash_attn else F32)
    return tokens * max(candidates) * F32 + mask + max(copies, default=0)


def _is_a_card(device: Device) -> bool:
    """With a memory of its own. A GPU that shares the system's has a reserve."""
    may_be_one = device.backend in ("cuda", "rocm", "vulkan") or device.design.lower() == "et"
    return may_be_one and RESERVE not in device.figures


def host_bytes(model: Model, device: Device) -> int:
    """Of the input embeddings, which llama.cpp never puts on a card. A tied one goes there as the head."""
    embeddings = [table for table in model.tables if table.name.endswith("_embd.weight")]
    return sum(table.bytes for table in embeddings) if _is_a_card(device) else 0


def needs(model: Model, device: Device, context: int, options: Options, all_logits: bool = True) -> dict[str, int]:
    """Bytes of the device's memory, by what they are for."""
    return {
        "weights": model.bytes - sum(matrix.bytes for matrix in model.draft) - host_bytes(model, device),
        "cache": cache_bytes(model, context, options),
        "compute": _compute_bytes(model, device, context, options, all_logits),
    }


def reserve(device: Device) -> int:
    return device.size(RESERVE) if RESERVE in device.figures else 0


def room(device: Device) -> int:
    return device.size("dram_size") - reserve(device)


def largest_context(model: Model, device: Device, needed: Callable[[int], int]) -> int:
    """The tokens of each sequence, up to the model's own limit. It is 0 if not even the least cache fits."""
    limit = model.context or MOST_TOKENS
    contexts = range(PADDING, limit + PADDING, PADDING)
    return min(bisect_right(contexts, room(device), key=needed) * PADDING, limit)
