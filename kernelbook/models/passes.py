"""The ops that llama.cpp runs for a prompt or a generated token, with their call counts."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from kernelbook.cost.device import Device
from kernelbook.cost.workload import Workload
from kernelbook.designs import plan
from kernelbook.designs.explanation import packed
from kernelbook.errors import require_count
from kernelbook.models.dense import Layer, Matrix, Model
from kernelbook.shapes import F16, F32, FlashAttn, MulMat, Op, SmallOp

_KV_PADDING = 256  # llama.cpp attends over the used cache, rounded up to this
BATCH = 2048  # llama.cpp cuts a prompt into batches of this first, and each of those into micro-batches


def micro_batches(tokens: int, ubatch: int) -> list[int]:
    require_count("the prompt length", tokens)
    require_count("ubatch", ubatch)
    batches = (min(BATCH, tokens - start) for start in range(0, tokens, BATCH))
    return [min(ubatch, batch - start) for batch in batches for start in range(0, batch, ubatch)]


def prompt_ops(model: Model, tokens: int, *, ubatch: int = 512, depth: int = 0) -> Counter[Op]:
    """A prompt fed after `depth` cached tokens, with logits for its last token. Decode is a prompt of one."""
    calls: Counter[Op] = Counter()
    done = 0
    for count in micro_batches(tokens, ubatch):
        done += count
        wanted = int(done % BATCH == 0 or done == tokens)  # the last token of each batch
        calls.update(_pass(model, count, depth + done, wanted))
    return calls


def _mul_mat(matrix: Matrix, tokens: int) -> MulMat:
    return MulMat(matrix.rows, matrix.k, tokens, matrix.type)


def _pass(model: Model, tokens: int, cached: int, wanted: int) -> Iterator[Op]:
    """Past the last layer's attention, only the `wanted` tokens, whose logits are needed, go on."""
    width = model.head.k
    yield SmallOp(2 * tokens * width * F32)  # the embedding look-up
    for number, layer in enumerate(model.layers, 1):
        yield from _attention(layer, width, tokens, -(-cached // _KV_PADDING) * _KV_PADDING)
        if going_on := wanted if number == len(model.layers) else tokens:
            yield from _feed_forward(layer, width, going_on)
    if wanted:
        yield SmallOp(2 * wanted * width * F32)  # the last norm
        yield _mul_mat(model.head, wanted)


def _attention(layer: Layer, width: int, tokens: int, kv: int) -> Iterator[Op]:
    yield SmallOp(2 * tokens * width * F32)  # norm
    yield from (_mul_mat(matrix, tokens) for matrix in layer.matrices if matrix.role.startswith("attn"))
    for heads in (layer.heads, layer.kv_heads):
        yield SmallOp(2 * tokens * heads * layer.dk * F32)  # rotation of q and of k
    for size in (layer.dk, layer.dv):
        yield SmallOp(tokens * layer.kv_heads * size * (F32 + F16))  # k and v into the cache
    yield FlashAttn(layer.heads, layer.kv_heads, tokens, kv, layer.dk, layer.dv)


def _feed_forward(layer: Layer, width: int, tokens: int) -> Iterator[Op]:
    matrices = [matrix for matrix in layer.matrices if matrix.role.startswith("ffn")]
    yield from [SmallOp(3 * tokens * width * F32)] * 2  # the residual sums before and after it
    yield SmallOp(2 * tokens * width * F32)  # norm
    yield from (_mul_mat(matrix, tokens) for matrix in matrices)
    yield SmallOp(tokens * (sum(matrix.rows for matrix in matrices[:-1]) + matrices[-1].k) * F32)  # activation


def workload(calls: Mapping[Op, int], device: Device, variant: str, **overrides: Any) -> Workload:
    """The calls, one after another. `overrides` are the design's, and apply to every op."""
    return Workload([(packed(plan(op, device, None, variant, **overrides)), n) for op, n in calls.items()])
