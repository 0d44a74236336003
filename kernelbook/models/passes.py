"""The ops that llama.cpp runs for a prompt or a generated token, with their call counts."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from kernelbook.design.graph import Node, fused, norm, small
from kernelbook.device import builds
from kernelbook.errors import require_count
from kernelbook.models.layers.attention import PADDING
from kernelbook.models.layers.block import MicroBatch, product
from kernelbook.models.model import Model
from kernelbook.models.options import BATCH, Options
from kernelbook.shapes import AnyOp, HostWork, ceil_div, pieces, round_up

_MOST_DEPTHS = 32  # at which one test is costed
_USUAL = Options()


class _Pass(NamedTuple):
    """The counts are those of each sequence."""

    new: int
    wanted: int  # of the new tokens, those whose logits are needed
    cached: int  # once it is over


def micro_batches(tokens: int, ubatch: int, batch: int = BATCH) -> list[int]:
    require_count("the prompt length", tokens)
    require_count("ubatch", ubatch)
    return [size for whole in pieces(tokens, batch) for size in pieces(whole, ubatch)]


def prompt_nodes(
    model: Model, tokens: int, options: Options = _USUAL, *, depth: int = 0, all_logits: bool = False
) -> Counter[Node]:
    """A prompt fed after `depth` cached tokens, with logits for each batch's last token. Decode is a prompt of one."""
    return step_nodes(model, tokens, [depth], options, depth, logits="all" if all_logits else "last")


def step_nodes(
    model: Model, tokens: int, starts: Sequence[int], options: Options, depth: int, logits: str = "last"
) -> Counter[Node]:
    """`tokens` fed at each of the positions `starts`, with `logits` for "all", "none" or each batch's "last"."""
    batch = options.batch // options.parallel
    passes = []
    for start in starts:
        done = 0
        for new in micro_batches(tokens, options.micro_batch // options.parallel, batch):
            done += new
            ends_a_batch = done % batch == 0 or done == tokens
            passes.append(_Pass(new, {"all": new, "last": int(ends_a_batch), "none": 0}[logits], start + done))
    return _nodes(model, passes, depth, options)


def generation_nodes(
    model: Model, tokens: int, options: Options = _USUAL, *, depth: int = 0, prompt: int = 0
) -> Counter[Node]:
    """`tokens` steps of decode, after `depth` cached tokens and then a `prompt`."""
    passes = [_Pass(1, 1, depth + prompt + step + 1) for step in range(tokens)]
    return _nodes(model, passes, depth, options)


def ops_of(nodes: Mapping[Node, int]) -> Counter[AnyOp]:
    """The calls of each op, whatever its roles."""
    calls: Counter[AnyOp] = Counter()
    for node, count in nodes.items():
        calls[node.op] += count
    return calls


def prompt_ops(
    model: Model, tokens: int, options: Options = _USUAL, *, depth: int = 0, all_logits: bool = False
) -> Counter[AnyOp]:
    return ops_of(prompt_nodes(model, tokens, options, depth=depth, all_logits=all_logits))


def generation_ops(model: Model, tokens: int, options: Options = _USUAL, *, depth: int = 0) -> Counter[AnyOp]:
    return ops_of(generation_nodes(model, tokens, options, depth=depth))


def _nodes(model: Model, passes: list[_Pass], depth: int, options: Options) -> Counter[Node]:
    """Passes at nearly one depth count as their middle."""
    span = round_up(passes[-1].cached - passes[0].cached + 1, PADDING * _MOST_DEPTHS) // _MOST_DEPTHS
    alike: dict[_Pass, list[int]] = {}
    for one in passes:
        alike.setdefault(one._replace(cached=ceil_div(one.cached, span)), []).append(one.cached)
    calls: Counter[Node] = Counter()
    for kind, lengths in alike.items():
        batch = MicroBatch(kind.new, sum(lengths) // len(lengths), depth, options)
        for node, count in _one_pass(model, batch, kind.wanted).items():
            calls[node] += count * len(lengths)
    return calls


class Stretch(NamedTuple):
    """Ops that follow one another."""

    nodes: list[Node]
    times: int = 1
    is_a_loop: bool = False  # a whole layer, which another follows


def stretches_of(model: Model, everyone: MicroBatch, wanted: int) -> Iterator[Stretch]:
    """Of one pass. Once no later layer has a cache to fill, only the `wanted` tokens go on."""
    width = model.width
    chosen = everyone._replace(new=wanted)
    rest = chosen if model.sharing_layers and everyone.options.has(builds.DROPPED_TOKENS) else everyone
    yield Stretch([small("get_rows", everyone.tokens, width)])  # the embedding
    for layers, batch in ((model.leading, everyone), (model.sharing, rest)):
        for layer, count in layers.items() if batch.new else ():
            yield Stretch([*layer.mix(batch, width), *layer.finish(batch, width)], count, is_a_loop=True)

    last = list(model.layers[-1].mix(rest, width)) if rest.new else []
    at_the_end = rest if model.family.finishes_every_token else chosen
    if at_the_end.new:
        last += model.layers[-1].finish(at_the_end, width)
    if wanted:
        last += [*norm(chosen.tokens, width), product(model.head, chosen.tokens)]
    yield Stretch(last)


def _one_pass(model: Model, everyone: MicroBatch, wanted: int) -> Counter[Node]:
    """A user's ops take their places first, and the backend fuses what is left."""
    options = everyone.options
    calls: Counter[Node] = Counter()
    for nodes, times, is_a_loop in stretches_of(model, everyone, wanted):
        for node in fused(options.with_users_ops(nodes, is_a_loop), options.habits):
            calls[node] += times
    if options.habits.host_work:
        mapped = sum(matrix.bytes for matrix in model.matrices[:-1])
        calls[Node(HostWork(calls.total(), mapped), ("host",))] += 1
    return calls
