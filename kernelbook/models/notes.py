"""Notes on inputs that the cost model takes, and that do not mean what the user may think."""

from collections.abc import Mapping
from math import isclose

from kernelbook.design.catalogue import DesignLike, design_of, is_bundled
from kernelbook.design.plan import FALLBACK
from kernelbook.design.timing import seconds_of
from kernelbook.models.pricing import Priced, planned
from kernelbook.models.setup import ROUGH_KERNELS
from kernelbook.models.shapes import Model
from kernelbook.shapes import BIG_OPS

_LISTED = 5  # tests that a note names


def past_context(model: Model, lengths: Mapping[str, int]) -> list[str]:
    """`lengths` are the tokens that are cached at the end of each test."""
    tests = [test for test, length in lengths.items() if model.context and length > model.context]
    if not tests:
        return []
    listed = ", ".join(tests[:_LISTED])
    if len(tests) > _LISTED:
        listed += f" and {len(tests) - _LISTED:,} more"
    return [f"The model's context of {model.context:,} tokens is too short for {listed}. It is costed as if longer."]


def _is_as_fast_after(one: Priced, design: DesignLike, overrides: tuple[tuple[str, object], ...]) -> bool:
    after, _ = planned(one.plan.op, one.plan.device, design, "after", overrides)
    return isclose(seconds_of(one.plan), seconds_of(after))


def idle_choices(
    ops: list[Priced], design: DesignLike, variant: str, overrides: tuple[tuple[str, object], ...] = ()
) -> list[str]:
    """Of a design, a variant and overrides that were asked for, those that none of these ops can show."""
    notes = []
    if design and is_bundled(design) and design_of(ops[0].plan.device, design).name != FALLBACK:
        kernels = {one.plan.kernel for one in ops if isinstance(one.plan.op, BIG_OPS)}
        if kernels <= set(ROUGH_KERNELS):
            notes.append(f"The design {design} has no kernel for any of these matmuls, or for attention.")
    if variant == "before" and all(_is_as_fast_after(one, design, overrides) for one in ops):
        notes.append("The variant has no effect: each of these ops takes as long before the change as after it.")
    for name in dict(overrides):
        if all(name in one.plan.unused for one in ops):
            notes.append(f"The override {name} has no effect: no kernel of these ops uses it.")
    return notes
