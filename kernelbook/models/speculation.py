"""Speculative decoding, as llama-server runs it in the newest build.

In a step, the draft guesses `length` tokens one by one. The target checks them in one pass, and keeps those before the
first wrong one, with a token of its own. The draft then reads that pass's tokens too, to bring its cache up to date.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache
from math import nan

from kernelbook.design.graph import Node, norm, small
from kernelbook.device.device import Device
from kernelbook.errors import InputError, require_count
from kernelbook.models import memory
from kernelbook.models.layers.block import Block, MicroBatch
from kernelbook.models.layers.recurrent import Recurrent
from kernelbook.models.matrix import Matrix
from kernelbook.models.model import Layer, Model
from kernelbook.models.options import CacheTypes, Options
from kernelbook.models.passes import prompt_nodes, step_nodes
from kernelbook.models.pricing import Priced
from kernelbook.models.sources import ModelLike, load_model
from kernelbook.shapes import F32, ceil_div
from kernelbook.text import plain

DRAFT = "draft"  # the group of its ops, and the first word of their names
LENGTHS = range(1, 17)  # among which the best is looked for
_MOST_LENGTH = 64
_MOST_STARTS = 256  # depths at which a test's steps are taken to start
_VOCABULARY_SLACK = 128  # tokens by which llama.cpp lets the two differ
_RUN_WITH_A_HEAD = (
    "cohere2moe", "deepseek2", "glm4moe", "hy_v3", "mellum", "mimo2", "nemotron_h_moe", "qwen35", "qwen35moe",
    "qwen3next",
)  # fmt: skip
# Given a head, these keep their recurrent state after each checked token.
_WITH_SNAPSHOTS = ("clover_moe", "lfm2", "lfm2moe", "lfm3", "nemotron_h", "nemotron_h_moe", "qwen35", "qwen35moe")

Pricer = Callable[[Mapping[Node, int]], list[Priced]]


def accepted(chance: float, length: int) -> float:
    """Of a step's drafted tokens, on average."""
    return sum(chance**place for place in range(1, length + 1))


def _states(model: Model) -> list[Recurrent]:
    return [mixer for layer in model.layers for mixer in layer.mixers if isinstance(mixer, Recurrent)]


def _copied_states(model: Model, options: Options, copies: int, inputs: int = 1) -> Counter[Node]:
    values = (mixer.cache_bytes(0, Options()) // F32 for mixer in _states(model))
    nodes = (small("cpy", copies * options.parallel, width, inputs=inputs) for width in values)
    return Counter(node._replace(names=("rollback",)) for node in nodes)


def _added_up(parts: list[tuple[list[Priced], float]]) -> list[Priced]:
    """Each list of ops, so many times."""
    calls: dict[Priced, float] = {}
    for ops, times in parts:
        for one in ops if times else ():
            key = one._replace(calls=0)
            calls[key] = calls.get(key, 0) + one.calls * times
    return [one._replace(calls=count) for one, count in calls.items()]


def _as_the_drafts(ops: list[Priced]) -> list[Priced]:
    return [one._replace(name=f"{DRAFT} {one.name}", group=DRAFT) for one in ops]


def _own(options: Options) -> Options:
    """llama.cpp gives the draft's cache a type of its own, which is f16 unless it is told otherwise."""
    return replace(options, cache=CacheTypes())


@dataclass(frozen=True)
class Draft:
    target: Model
    model: Model
    is_a_head: bool
    acceptance: float  # the chance that a drafted token is kept, if all before it in its step were
    length: int | None  # or else the best

    @property
    def lengths(self) -> list[int]:
        return sorted({*LENGTHS, self.length or 1})

    @property
    def keeps_snapshots(self) -> bool:
        return self.is_a_head and self.target.family.architecture in _WITH_SNAPSHOTS

    @property
    def replays(self) -> bool:
        """Whether a wrong guess sends the target back to a saved state, from which it runs the right tokens again."""
        return bool(_states(self.target)) and not self.keeps_snapshots

    @property
    def _has_a_cache(self) -> bool:
        return not (self.is_a_head and self.model.sharing_layers)

    def _checks(self, length: int) -> dict[int, float]:
        """A step's passes of the target, by their tokens. A replay has those that were kept, and the correction."""
        checks = {length + 1: 1.0}
        for kept in range(length) if self.replays else ():
            checks[kept + 2] = checks.get(kept + 2, 0) + self.acceptance**kept * (1 - self.acceptance)
        return checks

    def tokens_per_step(self, length: int) -> float:
        """Each pass of the target adds a token of its own."""
        return accepted(self.acceptance, length) + sum(self._checks(length).values())

    def _snapshots(self, options: Options, length: int) -> Counter[Node]:
        """Of one pass. Each is written by the recurrence, and then read and written by a copy."""
        return _copied_states(self.target, options, length, inputs=2) if self.keeps_snapshots else Counter()

    def prompt_ops(self, tokens: int, depth: int, length: int, options: Options, price: Pricer) -> list[Priced]:
        target = self.target
        if not self._has_a_cache:
            return price(prompt_nodes(target, tokens, options, depth=depth))
        if self.is_a_head:  # it reads every token's last state
            target = replace(target, family=replace(target.family, finishes_every_token=True))
        nodes = prompt_nodes(target, tokens, options, depth=depth)
        for node, count in self._snapshots(options, min(length, tokens)).items():
            nodes[node] += count * ceil_div(tokens, options.micro_batch // options.parallel)
        own = step_nodes(self.model, tokens, [depth], _own(options), depth, logits=self._logits)
        return price(nodes) + _as_the_drafts(price(own))

    @property
    def _logits(self) -> str:
        """That it computes when it only reads the target's tokens."""
        return "none" if self.is_a_head else "last"

    def generation_ops(self, tokens: int, depth: int, options: Options, price: Pricer) -> dict[int, list[Priced]]:
        """By length. The steps are average ones, so their count need not be whole."""
        starts = range(depth, depth + tokens, ceil_div(tokens, _MOST_STARTS))
        guesses = _as_the_drafts(price(step_nodes(self.model, 1, starts, _own(options), depth)))

        @cache
        def check(new: int) -> list[Priced]:
            ops = price(step_nodes(self.target, new, starts, options, depth, logits="all") + snapshots(new - 1))
            if self._has_a_cache:
                own = step_nodes(self.model, new, starts, _own(options), depth, logits=self._logits)
                ops += _as_the_drafts(price(own))
            return ops

        def snapshots(length: int) -> Counter[Node]:
            return Counter({node: count * len(starts) for node, count in self._snapshots(options, length).items()})

        saved = price(_copied_states(self.target, options, 1)) if self.replays else []
        saved_draft = _as_the_drafts(price(_copied_states(self.model, options, 1)))
        by_length = {}
        for length in self.lengths:
            checks = self._checks(length)
            steps = tokens / self.tokens_per_step(length)
            passes = [(check(new), count) for new, count in checks.items() if count] + [(guesses, length)]
            # A state is saved once and restored for a replay. The draft's is also restored after its guesses.
            copies = steps * sum(checks.values())
            parts = [(saved, copies), (saved_draft, copies + steps)]
            by_length[length] = _added_up([(ops, count * steps / len(starts)) for ops, count in passes] + parts)
        return by_length

    def needs(self, device: Device, context: int, options: Options, length: int) -> Counter[str]:
        """Beside the target's own."""
        sizes = Counter(memory.needs(self.model, device, context, _own(options), all_logits=False))
        if self.is_a_head and self.model.head == self.target.head:
            sizes["weights"] -= self.model.head.bytes
        if self.keeps_snapshots:
            sizes["cache"] += length * sum(mixer.cache_bytes(context, options) for mixer in _states(self.target))
        return sizes


@dataclass(frozen=True)
class _Projection(Block):
    """A head's input: the target's last state beside the next token's embedding."""

    def ops(self, batch: MicroBatch) -> Iterator[Node]:
        (matrix,) = self.matrices
        yield from norm(batch.tokens, matrix.rows)
        yield small("concat", batch.tokens, matrix.k)
        yield from self.products(batch, matrix.role)


def _require_a_head(target: Model) -> None:
    architecture = target.family.architecture
    if architecture not in _RUN_WITH_A_HEAD:
        reason = f"llama.cpp runs none from a file of the architecture {architecture}"
    elif target.is_file and not target.draft:
        reason = "its file holds none"
    elif sum(matrix.role == "eh_proj" for matrix in target.draft or target.spare_draft) > 1:
        reason = "it has a chain of several, which is not modelled"
    else:
        return
    instead = "Name a draft model, or new-head for what a head of one layer would give"
    raise InputError(f"{plain(target.name)} has no multi-token head to draft with: {reason}. {instead}")


def _head(target: Model, stored: tuple[Matrix, ...]) -> Model:
    """One more layer like the target's last, in the types that are `stored` for it, or else in that layer's."""
    own = {matrix.role: matrix for matrix in stored}
    attention = next((layer.attention for layer in reversed(target.layers) if layer.attention), None)
    feed_forward = next((layer.feed_forward for layer in reversed(target.layers) if layer.feed_forward), None)
    last = target.layers[-1]
    layer = Layer((attention,) if attention else last.mixers, feed_forward, None, last.post_norms, last.biases)
    joining = Matrix("nextn.eh_proj.weight", target.width, 2 * target.width, layer.matrices[0].type)
    layers = (Layer((_Projection((joining,)),), None), layer)
    return Model(
        "head",
        replace(target.family, finishes_every_token=True),
        tuple(one.converted(lambda matrix: matrix._replace(type=own.get(matrix.role, matrix).type)) for one in layers),
        own.get("shared_head_head", target.head),
        tables=tuple(matrix for matrix in stored if matrix.role == "embed_tokens"),
    )


def _chance(acceptance: float | str | None) -> float:
    """From a chance, or from llama-server's accepted / generated with the length of its drafts, as in 0.58:3."""
    meaning = (
        "the chance from 0 to 1 that a drafted token is kept if those before it were, such as 0.7; or llama-server's "
        "'draft acceptance' with the draft length of that run, such as 0.58:3"
    )
    if acceptance is None:
        raise InputError(f"a draft needs an acceptance, which is your own figure: {meaning}")
    share, colon, length = str(acceptance).partition(":")
    try:
        value, drafted = float(share), int(length) if colon else 1
    except ValueError:
        value, drafted = nan, 0
    if not (0 <= value <= 1 and 1 <= drafted <= _MOST_LENGTH):
        raise InputError(f"acceptance cannot be {acceptance!r}. It is {meaning}")
    if drafted == 1:
        return value
    fine = 10**9
    return bisect_left(range(fine), value * drafted, key=lambda step: accepted(step / fine, drafted)) / fine


def load_draft(
    target: Model, name: ModelLike | None, acceptance: float | str | None, length: int | None
) -> Draft | None:
    if name is None:
        if acceptance is not None or length is not None:
            raise InputError("an acceptance or a draft length needs a draft: name a model, or head")
        return None
    chance = _chance(acceptance)
    if length is not None:
        require_count("the draft length", length)
        if length > _MOST_LENGTH:
            raise InputError(f"the draft length may be at most {_MOST_LENGTH}, not {length}")
        length = int(length)
    word = name.strip().lower() if isinstance(name, str) else ""
    if word == "new-head":
        head = _head(target, ()).assuming("It is imagined, as one more layer like the model's last.")
        return Draft(target, replace(head, name=word), True, chance, length)
    if word in ("head", "mtp"):
        _require_a_head(target)
        doubt = ["Not every file of this model holds a head. It is taken to be like the model's last layer."]
        return Draft(target, _head(target, target.draft).assuming(*doubt * (not target.draft)), True, chance, length)
    try:
        model = load_model(name)
    except InputError as error:
        raise InputError(f"the draft is head, new-head or a model: {error}") from None
    if abs(model.head.rows - target.head.rows) > _VOCABULARY_SLACK:
        sizes = f"{plain(model.name)} has {model.head.rows:,} tokens, and {plain(target.name)} {target.head.rows:,}"
        raise InputError(f"llama.cpp needs a draft with the model's vocabulary, to {_VOCABULARY_SLACK} tokens: {sizes}")
    return Draft(target, model, False, chance, length)
