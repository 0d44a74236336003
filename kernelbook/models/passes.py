"""The ops that llama.cpp runs for a prompt or a generated token, with their call counts."""

from collections import Counter
from collections.abc import Mapping
from itertools import chain
from typing import Any

from kernelbook.design.dispatch import Habits
from kernelbook.errors import require_count
from kernelbook.models.layers import CacheTypes, LayerOps, Node, product_node, small
from kernelbook.models.shapes import Layer, Model
from kernelbook.shapes import HostWork, Op, ceil_div, round_up

_KV_PADDING = 256  # llama.cpp attends over the used cache, rounded up to this
BATCH = 2048  # llama.cpp cuts a prompt into batches of this first, and each of those into micro-batches
_MOST_DEPTHS = 32  # at which one test is costed
_PLAIN = Habits()
_F16 = CacheTypes()


def micro_batches(tokens: int, ubatch: int, batch: int = BATCH) -> list[int]:
    require_count("the prompt length", tokens)
    require_count("ubatch", ubatch)
    sizes = (min(batch, tokens - start) for start in range(0, tokens, batch))
    return [min(ubatch, size - start) for size in sizes for start in range(0, size, ubatch)]


def prompt_nodes(
    model: Model,
    tokens: int,
    *,
    ubatch: int = 512,
    depth: int = 0,
    habits: Habits = _PLAIN,
    all_logits: bool = False,
    cache: CacheTypes = _F16,
    batch: int = BATCH,
) -> Counter[Node]:
    """A prompt fed after `depth` cached tokens, with logits for its last token. Decode is a prompt of one."""
    passes, done = [], 0
    for count in micro_batches(tokens, ubatch, batch):
        done += count
        wanted = count if all_logits else int(done % batch == 0 or done == tokens)  # the last token of each batch
        passes.append((count, wanted, depth + done))
    return _nodes(model, passes, ubatch, habits, cache)


def generation_nodes(
    model: Model, tokens: int, *, ubatch: int = 512, depth: int = 0, habits: Habits = _PLAIN, cache: CacheTypes = _F16
) -> Counter[Node]:
    """`tokens` steps of decode after `depth` cached tokens."""
    return _nodes(model, [(1, 1, depth + n + 1) for n in range(tokens)], ubatch, habits, cache)


def ops_of(nodes: Mapping[Node, int]) -> Counter[Op]:
    """The calls of each op, whatever its roles."""
    calls: Counter[Op] = Counter()
    for node, count in nodes.items():
        calls[node.op] += count
    return calls


def prompt_ops(model: Model, tokens: int, **options: Any) -> Counter[Op]:
    return ops_of(prompt_nodes(model, tokens, **options))


def generation_ops(model: Model, tokens: int, **options: Any) -> Counter[Op]:
    return ops_of(generation_nodes(model, tokens, **options))


def _nodes(
    model: Model, passes: list[tuple[int, int, int]], ubatch: int, habits: Habits, cache: CacheTypes
) -> Counter[Node]:
    """From each pass's tokens, wanted logits and cached tokens. Passes at nearly one depth count as their middle."""
    span = round_up(passes[-1][2] - passes[0][2] + 1, _KV_PADDING * _MOST_DEPTHS) // _MOST_DEPTHS
    alike: dict[tuple[int, int, int], list[int]] = {}
    for tokens, wanted, cached in passes:
        alike.setdefault((tokens, wanted, ceil_div(cached, span)), []).append(cached)
    calls: Counter[Node] = Counter()
    for (tokens, wanted, _), depths in alike.items():
        for node, count in _pass(model, tokens, sum(depths) // len(depths), wanted, ubatch, habits, cache).items():
            calls[node] += count * len(depths)
    return calls


def attended(layer: Layer, cached: int, ubatch: int) -> int:
    """The positions that a layer's attention covers. A window's cache has room for a micro-batch beside it."""
    return round_up(min(cached, layer.window + ubatch) if layer.window else cached, _KV_PADDING)


def _unmasked(layer: Layer, tokens: int, cached: int) -> int:
    """The positions that the average token sees."""
    return min(cached - tokens // 2, layer.window or cached)


def _pass(
    model: Model, tokens: int, cached: int, wanted: int, ubatch: int, habits: Habits, cache: CacheTypes
) -> Counter[Node]:
    """Past the last layer's attention, only the `wanted` tokens, whose logits are needed, go on."""
    width = model.head.k
    calls: Counter[Node] = Counter([small(tokens, width)])  # the embedding look-up
    for layer, count, going_on in [*((*same, tokens) for same in model.alike.items()), (model.layers[-1], 1, wanted)]:
        ops = LayerOps(layer, width, habits, cache)
        kv = _unmasked(layer, tokens, cached) if habits.skips_masked else attended(layer, cached, ubatch)
        for node in chain(ops.mix(tokens, kv), ops.feed_forward(going_on) if going_on else ()):
            calls[node] += count
    if wanted:
        calls.update([small(wanted, width), product_node(model.head, wanted)])  # with the last norm
    if habits.host_work:
        mapped = model.bytes - model.head.bytes - sum(table.bytes for table in model.tables) - model.vector_bytes
        calls[Node(HostWork(calls.total(), mapped), ("host",))] += 1
    return calls
