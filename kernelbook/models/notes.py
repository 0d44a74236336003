"""Notes on inputs that the cost model takes, and that do not mean what the user may think."""

from collections.abc import Mapping
from math import isclose

from kernelbook.catalogue import DesignLike, design_of, is_bundled
from kernelbook.design.plan import seconds_of
from kernelbook.device import builds
from kernelbook.device.hardware import FALLBACK
from kernelbook.models.layers.recurrent import DeltaNet
from kernelbook.models.model import Model
from kernelbook.models.options import Options
from kernelbook.models.pricing import Overrides, Priced, price
from kernelbook.models.setup import Setup
from kernelbook.shapes import BIG_OPS, is_quantised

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


def _changes_for(model: Model, options: Options) -> list[builds.Change]:
    """Those of llama.cpp's changes that can touch this model, run in this way."""
    has_a_window = any(layer.attention and layer.attention.window for layer in model.layers)
    touches = {
        builds.SHORT_WINDOW_CACHE: has_a_window,
        builds.RESTORED_DEPTH: has_a_window and options.restores_depth,
        builds.EQUAL_PADDING: not options.flash_attn,
        builds.ROTATED_CACHE: any(map(is_quantised, options.cache)),
        builds.DROPPED_TOKENS: model.sharing_layers > 0,
    }
    return [change for change, is_touched in touches.items() if is_touched]


def about_the_build(setup: Setup) -> list[str]:
    notes = []
    build = setup.build
    if build > builds.NEWEST:
        notes.append(f"Build {build} is taken as {builds.NEWEST}, the newest that is modelled.")
    for change in _changes_for(setup.model, setup.options):
        if change.is_unsure_in(build):
            since = f"Since some build between {change.last_without} and {change.first_with}"
            side = "after" if change.is_in(build) else "before"
            notes.append(f"{since}, llama.cpp {change.effect}. Build {build} is taken to come {side} that.")
    has_a_delta_net = any(isinstance(mixer, DeltaNet) for layer in setup.model.layers for mixer in layer.mixers)
    if has_a_delta_net and build < builds.FUSED_DELTA_NET.first_with:
        notes.append(f"Build {build} may run a delta net as many small ops, which is slower than modelled here.")
    return notes


def _is_as_fast_after(one: Priced, design: DesignLike, overrides: Overrides) -> bool:
    (after,) = price({one.plan.op: 1}, one.plan.device, design, "after", overrides)
    return isclose(seconds_of(one.plan), seconds_of(after.plan))


def idle_choices(ops: list[Priced], design: DesignLike, variant: str, overrides: Overrides = ()) -> list[str]:
    """Of a design, a variant and overrides that were asked for, those that none of these ops can show."""
    notes = []
    names_a_design = design and is_bundled(design) and design_of(ops[0].plan.device, design).name != FALLBACK
    if names_a_design and all(one.is_rough for one in ops if isinstance(one.plan.op, BIG_OPS)):
        notes.append(f"The design {design} has no kernel for any of these matmuls, or for attention.")
    if variant == "before" and all(_is_as_fast_after(one, design, overrides) for one in ops):
        notes.append("The variant has no effect: each of these ops takes as long before the change as after it.")
    for name in dict(overrides):
        if all(name in one.plan.unused for one in ops):
            notes.append(f"The override {name} has no effect: no kernel of these ops uses it.")
    return notes
