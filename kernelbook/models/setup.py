"""A model as llama.cpp would run it on a device: the ops of a test, and their plans."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

from kernelbook.catalogue import DesignLike, design_of
from kernelbook.device.device import Device
from kernelbook.errors import InputError, require_count
from kernelbook.models.layers.block import Node
from kernelbook.models.memory import MOST_TOKENS
from kernelbook.models.model import Model
from kernelbook.models.options import Options
from kernelbook.models.passes import generation_nodes, prompt_nodes
from kernelbook.models.pricing import Priced, planned, without_its_launch

_SLIGHT = 0.1  # of the layers' weights: a type with less does not count as measured, or as unmeasured


def covers(model: Model, phase: str) -> frozenset[str]:
    """What a measurement of this model tests, as a device's fit records it."""
    values: Counter[str] = Counter()
    for matrix in model.matrices[:-1]:
        values[matrix.type] += matrix.values
    return frozenset(f"{phase} {type}" for type, count in values.items() if count > _SLIGHT * values.total())


@lru_cache(maxsize=128)
def _in_build(device: Device, build: int) -> Device:
    return device.model_copy(update={"build": build}) if device.backend else device


@dataclass(frozen=True)
class Setup:
    model: Model
    device: Device
    design: DesignLike = None
    variant: str = "after"
    options: Options = field(default_factory=Options)
    overrides: tuple[tuple[str, Any], ...] = ()
    faster: Mapping[str, float] = field(default_factory=dict)  # than its plan, by role
    is_build_stated: bool = True

    def device_in_its_build(self) -> Device:
        return _in_build(self.device, self.options.build)

    def nodes(self, n_prompt: int, n_gen: int, depth: int) -> Counter[Node]:
        for name, count in {"n_prompt": n_prompt, "n_gen": n_gen, "depth": depth}.items():
            require_count(name, count, 0)
            if count > MOST_TOKENS:
                raise InputError(f"{name} may be at most {MOST_TOKENS:,}, not {count:,}")
        options = replace(self.options, habits=design_of(self.device_in_its_build(), self.design).habits)
        calls: Counter[Node] = Counter()
        if n_prompt:
            calls += prompt_nodes(self.model, n_prompt, options, depth=depth)
        if n_gen:
            calls += generation_nodes(self.model, n_gen, options, depth=depth, prompt=n_prompt)
        return calls

    def tokens(self, n_prompt: int, n_gen: int) -> int:
        """Of all the sequences of a test."""
        return (n_prompt + n_gen) * self.options.parallel

    def ops(self, n_prompt: int, n_gen: int, depth: int) -> list[Priced]:
        found = []
        device = self.device_in_its_build()
        captures = design_of(device, self.design).habits.captures
        for node, calls in self.nodes(n_prompt, n_gen, depth).items():
            plan, steps = planned(node.op, device, self.design, self.variant, self.overrides)
            if captures:
                steps = without_its_launch(steps, device)
            for role, share in node.shares().items():
                found.append(Priced(plan, steps, calls, role, share, self.faster.get(role, 1)))
        return found
