"""A model as llama.cpp would run it on a device: the ops of a test, and their plans."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import chain

from kernelbook.catalogue import DesignLike, design_of, load_device
from kernelbook.design.dispatch import Overlay
from kernelbook.design.graph import Node
from kernelbook.device.builds import build_of
from kernelbook.device.device import Device
from kernelbook.errors import InputError, require_count
from kernelbook.models import memory
from kernelbook.models.layers.block import MicroBatch
from kernelbook.models.model import Model
from kernelbook.models.options import Options
from kernelbook.models.passes import generation_nodes, prompt_nodes, stretches_of
from kernelbook.models.pricing import Overrides, Priced, price, workload
from kernelbook.models.replacing import UsersOps, require_places
from kernelbook.models.speculation import Draft
from kernelbook.text import plain

_SLIGHT = 0.1  # of the layers' weights: a type with less does not count as measured, or as unmeasured


def covers(model: Model, phase: str) -> frozenset[str]:
    """What a measurement of this model tests, as a device's fit records it."""
    values: Counter[str] = Counter()
    for matrix in model.matrices[:-1]:
        values[matrix.type] += matrix.values
    return frozenset(f"{phase} {type}" for type, count in values.items() if count > _SLIGHT * values.total())


def _require_counts(**counts: int) -> None:
    for name, count in counts.items():
        require_count(name, count, 0)
        if count > memory.MOST_TOKENS:
            raise InputError(f"{name} may be at most {memory.MOST_TOKENS:,}, not {count:,}")


@dataclass(frozen=True)
class Setup:
    model: Model
    device: Device  # as `in_build` gives it
    design: DesignLike = None
    variant: str = "after"
    options: Options = field(default_factory=Options)
    overrides: Overrides = ()
    faster: Mapping[str, float] = field(default_factory=dict)  # than its plan, by name
    draft: Draft | None = None
    _drafted: dict[tuple[int, int], dict[int, list[Priced]]] = field(default_factory=dict, init=False, compare=False)

    def __post_init__(self) -> None:
        options = self.options.on(self.device, self.design)
        design = design_of(self.device, self.design)
        if isinstance(design, Overlay) and design.design.ops():
            stretches = list(stretches_of(self.model, MicroBatch(1, 1, 0, options), wanted=1))
            for op in design.design.ops():
                require_places(op, stretches, plain(self.model.name))
            if self.variant == "after":
                own = UsersOps(design, load_device(self.device, self.design), dict(self.overrides))
                options = replace(options, with_users_ops=own.placed)
        object.__setattr__(self, "options", options)

    @property
    def build(self) -> int:
        return build_of(self.device)

    def nodes(self, n_prompt: int, n_gen: int, depth: int) -> Counter[Node]:
        """Without any draft."""
        _require_counts(n_prompt=n_prompt, n_gen=n_gen, depth=depth)
        calls: Counter[Node] = Counter()
        if n_prompt:
            calls += prompt_nodes(self.model, n_prompt, self.options, depth=depth)
        if n_gen:
            calls += generation_nodes(self.model, n_gen, self.options, depth=depth, prompt=n_prompt)
        return calls

    def tokens(self, n_prompt: int, n_gen: int) -> int:
        """Of all the sequences of a test."""
        return (n_prompt + n_gen) * self.options.parallel

    def _price(self, nodes: Mapping[Node, int]) -> list[Priced]:
        return price(nodes, self.device, self.design, self.variant, self.overrides)

    def _sped_up(self, ops: list[Priced]) -> list[Priced]:
        return [one._replace(faster=self.faster[one.name]) if one.name in self.faster else one for one in ops]

    def plain_ops(self, n_prompt: int, n_gen: int, depth: int) -> list[Priced]:
        return self._sped_up(self._price(self.nodes(n_prompt, n_gen, depth)))

    def ops(self, n_prompt: int, n_gen: int, depth: int) -> list[Priced]:
        """With a draft, a test is either a prompt or a generation."""
        if not self.draft:
            return self.plain_ops(n_prompt, n_gen, depth)
        _require_counts(n_prompt=n_prompt, n_gen=n_gen, depth=depth)
        length = self.draft_length(n_prompt, n_gen, depth)
        if n_gen:
            return self.ops_by_length(n_gen, depth)[length]
        return self._sped_up(self.draft.prompt_ops(n_prompt, depth, length, self.options, self._price))

    def ops_by_length(self, n_gen: int, depth: int) -> dict[int, list[Priced]]:
        """Of a generation, for each draft length that is tried. It is empty if nothing is drafted."""
        if self.draft and n_gen and (n_gen, depth) not in self._drafted:
            by_length = self.draft.generation_ops(n_gen, depth, self.options, self._price)
            self._drafted[n_gen, depth] = {length: self._sped_up(ops) for length, ops in by_length.items()}
        return self._drafted.get((n_gen, depth), {})

    def ops_tried(self, n_prompt: int, n_gen: int, depth: int) -> list[Priced]:
        """Those at the draft lengths that are tried, and without a draft. Their rates are given beside the test's."""
        by_length = self.ops_by_length(n_gen, depth)
        return [*chain(*by_length.values(), self.plain_ops(n_prompt, n_gen, depth))] if by_length else []

    def draft_length(self, n_prompt: int, n_gen: int, depth: int) -> int:
        """The one given, or else the best. A prompt feels only the snapshots, of the length that is best after it."""
        if not self.draft or not (n_gen or self.draft.keeps_snapshots):
            return 0
        if self.draft.length:
            return self.draft.length
        by_length = self.ops_by_length(n_gen or 1, depth + n_prompt)
        return min(by_length, key=lambda length: workload(by_length[length]).seconds(self.device))

    def needs(self, context: int, draft_length: int) -> dict[str, int]:
        """Bytes of the device's memory, by what they are for."""
        sizes = Counter(memory.needs(self.model, self.device, context, self.options))
        if self.draft:
            sizes.update(self.draft.needs(self.device, context, self.options, draft_length))
        return dict(sizes)
