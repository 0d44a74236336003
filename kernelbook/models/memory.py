"""The memory that a model needs, and the longest context that fits."""

from bisect import bisect_right

from kernelbook.cost.device import Device
from kernelbook.design.hardware import RESERVE
from kernelbook.models.layers.attention import PADDING
from kernelbook.models.model import Model
from kernelbook.models.options import Options
from kernelbook.shapes import F32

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


def _compute_bytes(model: Model, context: int, options: Options) -> int:
    """Roughly, of a micro-batch's tensors. llama.cpp reserves room for the largest that are alive together."""
    layers = [*model.leading, *model.sharing, model.layers[-1]]
    widest = max(matrix.rows * max(matrix.used, 1) for layer in layers for matrix in layer.matrices)
    candidates = [model.head.rows, 3 * widest]  # every token's logits; or a gate, an up and their product
    if not options.flash_attn:
        candidates += [layer.attention.heads * context for layer in layers if layer.attention]  # the scores
    tokens = min(options.micro_batch, context * options.parallel)
    mask = context
    return tokens * (max(candidates) + mask) * F32


def needs(model: Model, context: int, options: Options) -> dict[str, int]:
    """Bytes, by what they are for."""
    return {
        "weights": model.bytes - sum(matrix.bytes for matrix in model.draft),
        "cache": cache_bytes(model, context, options),
        "compute": _compute_bytes(model, context, options),
    }


def reserve(device: Device) -> int:
    return device.size(RESERVE) if RESERVE in device.figures else 0


def room(device: Device) -> int:
    return device.size("dram_size") - reserve(device)


def largest_context(model: Model, device: Device, options: Options) -> int:
    """The tokens of each sequence, up to the model's own limit. It is 0 if not even the least cache fits."""
    limit = model.context or MOST_TOKENS
    contexts = range(PADDING, limit + PADDING, PADDING)
    fitting = bisect_right(contexts, room(device), key=lambda context: sum(needs(model, context, options).values()))
    return min(fitting * PADDING, limit)
