"""A model as llama.cpp would run it on a device: the ops of a test, and their plans."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from kernelbook.catalogue import DesignLike
from kernelbook.device.builds import build_of
from kernelbook.device.device import Device
from kernelbook.errors import InputError, require_count
from kernelbook.models.layers.block import Node
from kernelbook.models.memory import MOST_TOKENS
from kernelbook.models.model import Model
from kernelbook.models.options import Options
from kernelbook.models.passes import generation_nodes, prompt_nodes
from kernelbook.models.pricing import Overrides, Priced, price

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
    faster: Mapping[str, float] = field(default_factory=dict)  # than its plan, by role

    def __post_init__(self) -> None:
        object.__setattr__(self, "options", self.options.on(self.device, self.design))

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
        return [one._replace(faster=self.faster[one.role]) if one.role in self.faster else one for one in ops]
