"""A model as llama.cpp would run it on a device: the ops of a test, and their plans."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from kernelbook.catalogue import DesignLike, design_of, load_device
from kernelbook.design.dispatch import Overlay
from kernelbook.design.graph import Node
from kernelbook.device.builds import build_of
from kernelbook.device.device import Device
from kernelbook.errors import InputError, require_count
from kernelbook.models.layers.block import MicroBatch
from kernelbook.models.memory import MOST_TOKENS
from kernelbook.models.model import Model
from kernelbook.models.options import Options
from kernelbook.models.passes import generation_nodes, prompt_nodes, stretches_of
from kernelbook.models.pricing import Overrides, Priced, price
from kernelbook.models.replacing import UsersOps, require_places
from kernelbook.text import plain

_SLIGHT = 0.1  # of the layers' weights: a type with less does not count as measured, or as unmeasured


def covers(model: Model, phase: str) -> frozenset[str]:
    """What a measurement of this model tests, as a device's fit records it."""
    values: Counter[str] = Counter()
    for matrix in model.matrices[:-1]:
        values[matrix.type] += matrix.values
    return frozenset(f"{phase} {type}" for type, count in values.items() if count > _SLIGHT * values.total())


@dataclass(frozen=True)
class Setup:
    model: Model
    device: Device  # as `in_build` gives it
    design: DesignLike = None
    variant: str = "after"
    options: Options = field(default_factory=Options)
    overrides: Overrides = ()
    faster: Mapping[str, float] = field(default_factory=dict)  # than its plan, by name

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
        for name, count in {"n_prompt": n_prompt, "n_gen": n_gen, "depth": depth}.items():
            require_count(name, count, 0)
            if count > MOST_TOKENS:
                raise InputError(f"{name} may be at most {MOST_TOKENS:,}, not {count:,}")
        calls: Counter[Node] = Counter()
        if n_prompt:
            calls += prompt_nodes(self.model, n_prompt, self.options, depth=depth)
        if n_gen:
            calls += generation_nodes(self.model, n_gen, self.options, depth=depth, prompt=n_prompt)
        return calls

    def tokens(self, n_prompt: int, n_gen: int) -> int:
        """Of all the sequences of a test."""
        return (n_prompt + n_gen) * self.options.parallel

    def ops(self, n_prompt: int, n_gen: int, depth: int) -> list[Priced]:
        ops = price(self.nodes(n_prompt, n_gen, depth), self.device, self.design, self.variant, self.overrides)
        return [one._replace(faster=self.faster[one.name]) if one.name in self.faster else one for one in ops]
