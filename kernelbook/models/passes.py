"""The ops that llama.cpp runs for a prompt or a generated token, with their call counts."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from kernelbook.cost.device import Device
from kernelbook.cost.workload import Workload
from kernelbook.designs import plan
from kernelbook.designs.base import Habits
from kernelbook.designs.explanation import packed
from kernelbook.errors import require_count
from kernelbook.models.layers import LayerOps, product, row_wise
from kernelbook.models.shapes import Layer, Model
from kernelbook.shapes import HostWork, Op, round_up

_KV_PADDING = 256  # llama.cpp attends over the used cache, rounded up to this
BATCH = 2048  # llama.cpp cuts a prompt into batches of this first, and each of those into micro-batches
_PLAIN = Habits()


def micro_batches(tokens: int, ubatch: int) -> list[int]:
    require_count("the prompt length", tokens)
    require_count("ubatch", ubatch)
    batches = (min(BATCH, tokens - start) for start in range(0, tokens, BATCH))
    return [min(ubatch, batch - start) for batch in batches for start in range(0, batch, ubatch)]


def prompt_ops(
    model: Model, tokens: int, *, ubatch: int = 512, depth: int = 0, habits: Habits = _PLAIN, all_logits: bool = False
) -> Counter[Op]:
    """A prompt fed after `depth` cached tokens, with logits for its last token. Decode is a prompt of one."""
    calls: Counter[Op] = Counter()
    done = 0
    for count in micro_batches(tokens, ubatch):
        done += count
        wanted = count if all_logits else int(done % BATCH == 0 or done == tokens)  # the last token of each batch
        calls.update(_pass(model, count, depth + done, wanted, ubatch, habits))
    return calls


def generation_ops(
    model: Model, tokens: int, *, ubatch: int = 512, depth: int = 0, habits: Habits = _PLAIN
) -> Counter[Op]:
    """`tokens` steps of decode after `depth` cached tokens."""
    calls: Counter[Op] = Counter()
    for cached, steps in Counter(round_up(depth + n + 1, _KV_PADDING) for n in range(tokens)).items():
        for op in _pass(model, 1, cached, 1, ubatch, habits):
            calls[op] += steps
    return calls


def attended(layer: Layer, cached: int, ubatch: int) -> int:
    """The positions that a layer's attention covers. A window's cache has room for a micro-batch beside it."""
    return round_up(min(cached, layer.window + ubatch) if layer.window else cached, _KV_PADDING)


def _pass(model: Model, tokens: int, cached: int, wanted: int, ubatch: int, habits: Habits) -> list[Op]:
    """Past the last layer's attention, only the `wanted` tokens, whose logits are needed, go on."""
    width = model.head.k
    calls: list[Op] = [row_wise(tokens, width)]  # the embedding look-up
    for number, layer in enumerate(model.layers, 1):
        ops = LayerOps(layer, width, habits)
        calls += ops.mix(tokens, attended(layer, cached, ubatch))
        if going_on := wanted if number == len(model.layers) else tokens:
            calls += ops.feed_forward(going_on)
    if wanted:
        calls += [row_wise(wanted, width), product(model.head, wanted)]  # with the last norm
    if habits.host_work:
        calls.append(HostWork(len(calls), sum(matrix.bytes for matrix in model.matrices[:-1])))
    return calls


def workload(
    calls: Mapping[Op, float], device: Device, variant: str, design: str | None = None, **overrides: Any
) -> Workload:
    """The calls, one after another. `overrides` are the design's, and apply to every op."""
    return Workload([(packed(plan(op, device, design, variant, **overrides)), n) for op, n in calls.items()])
