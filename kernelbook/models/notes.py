"""Notes on a model's rates: inputs that do not mean what the user may think, and how much is known of the device."""

from collections import Counter
from collections.abc import Mapping, Sequence
from math import isclose

from kernelbook.catalogue import DesignLike, design_of, is_bundled
from kernelbook.design.ops.op import Op
from kernelbook.design.plan import seconds_of, work_of
from kernelbook.device import builds
from kernelbook.device.backends import FITTED_BACKENDS, GPU_BACKENDS, shipped
from kernelbook.device.cpu import cores_of
from kernelbook.device.device import Chip, Device
from kernelbook.device.hardware import FALLBACK
from kernelbook.models.layers.recurrent import DeltaNet
from kernelbook.models.model import Model
from kernelbook.models.options import CacheTypes, Options
from kernelbook.models.pricing import Overrides, Priced, price
from kernelbook.models.rates import PHASES, Rate, beyond_its_rates, is_covered
from kernelbook.models.setup import Setup, covers
from kernelbook.shapes import BigOp, is_quantised
from kernelbook.text import Kind, Note, listed, noted

_LISTED = 5  # tests that a note names


def past_context(model: Model, lengths: Mapping[str, int]) -> list[str]:
    """`lengths` are the tokens that are cached at the end of each test."""
    tests = [test for test, length in lengths.items() if model.context and length > model.context]
    if not tests:
        return []
    named = listed(tests, _LISTED)
    return [f"The model's context of {model.context:,} tokens is too short for {named}. It is costed as if longer."]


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
    costs_those_ops = setup.device.backend in GPU_BACKENDS
    if has_a_delta_net and not costs_those_ops and build < builds.FUSED_DELTA_NET.first_with:
        notes.append(f"Build {build} may run a delta net as many small ops, which is slower than modelled here.")
    return notes


def _is_as_fast_after(one: Priced, design: DesignLike, overrides: Overrides) -> bool:
    (after,) = price({one.plan.op: 1}, one.plan.device, design, "after", overrides)
    return isclose(seconds_of(one.plan), seconds_of(after.plan))


def idle_choices(ops: list[Priced], design: DesignLike, variant: str, overrides: Overrides = ()) -> list[str]:
    """Of a design, a variant and overrides that were asked for, those that none of these ops can show."""
    notes = []
    names_a_design = design and is_bundled(design) and design_of(ops[0].plan.device, design).name != FALLBACK
    if names_a_design and all(one.is_rough for one in ops if isinstance(one.plan.op, BigOp)):
        notes.append(f"The design {design} has no kernel for any of these matmuls, or for attention.")
    if variant == "before" and all(_is_as_fast_after(one, design, overrides) for one in ops):
        notes.append("The variant has no effect: each of these ops takes as long before the change as after it.")
    for name in dict(overrides):
        if all(name in one.plan.unused for one in ops):
            notes.append(f"The override {name} has no effect: no kernel of these ops uses it.")
    return notes


def _with_what_it_replaces(one: Priced) -> str:
    op = one.plan.op
    return f"{'+'.join(op.replaces)} (as {op.name})" if isinstance(op, Op) else one.role


def about_the_kernels(name: str, ops: list[Priced]) -> list[str]:
    """Notes on the ops that the design of this name takes, and on how far its gain can be trusted."""
    own = [one for one in ops if one.is_of_the_design]
    left = Counter(one.why_left for one in ops if one.why_left)
    if not own:
        reasons = left or Counter(one.plan.refused[0][1] for one in ops if isinstance(one.plan.op, BigOp))
        return [f"The design {name} takes none of these ops, most often because {reasons.most_common(1)[0][0]}."]
    roles = ", ".join(dict.fromkeys(map(_with_what_it_replaces, own)))
    notes = [f"The design {name} takes {roles}. The speedups are over the device's own design."]
    if left:
        notes.append(f"It leaves some of those to the backend, most often because {left.most_common(1)[0][0]}.")
    plans = dict.fromkeys(one.plan for one in own)
    device = own[0].plan.device
    felt = dict.fromkeys(parameter for plan in plans for parameter in work_of(plan).shares(device))
    assumed = device.unmeasured(felt)
    if assumed:
        notes.append(f"Its time rests on defaults that nothing has measured on this device: {', '.join(assumed)}.")
    return notes


def _about_the_chip(device: Device) -> str | None:
    """If its rates rest on a datasheet alone."""
    if device.backend not in FITTED_BACKENDS or device.calibrated:
        return None
    knowledge = shipped(device.backend).knowledge(device.chip or Chip())
    if knowledge == "measured":
        return None
    others = "other chips of its architecture" if knowledge == "datasheet" else "chips of other architectures"
    return (
        f"The fit has no rate of this chip on this backend. It goes by the datasheet and by {others}, "
        "so the intervals are wide. Calibrate to a log of your own."
    )


def _about_a_missing_backend(device: Device) -> list[str]:
    if device.backend or device.design.lower() != FALLBACK or device.fit.figures:
        return []
    return [
        "The device names no backend, so it gets assumed shares of its peaks. For fitted costs, its file needs "
        'the line backend = "cpu", or one such as backend = "cuda" and the figure matrix_rate.'
    ]


def _has_other_threads(device: Device) -> bool:
    """Than it was measured with."""
    return bool(device.threads) and not device.fit.covers


def _unvalidated_options(setup: Setup) -> list[str]:
    """The GPUs' published rates have runs without flash attention, of several sequences, and with a q8_0 cache."""
    options, device = setup.options, setup.device
    is_gpu = device.backend in GPU_BACKENDS
    unusual = list(filter(None, [beyond_its_rates(setup)]))
    if options.cache != CacheTypes() and not (is_gpu and options.cache == CacheTypes("q8_0", "q8_0")):
        unusual.append(f"a {options.cache.key} cache")
    if not options.flash_attn and not is_gpu:
        unusual.append("a run without flash attention")
    if options.parallel > 1 and not is_gpu:
        unusual.append("several sequences")
    if _has_other_threads(device):
        unusual.append(f"{device.threads} threads on {cores_of(device)} cores")
    return [f"No published measurement validates {' or '.join(unusual)}."] if unusual else []


def _about_hexagon(setup: Setup, rates: Sequence[Rate]) -> list[str]:
    if setup.device.backend != "hexagon":
        return []
    build = setup.build
    ops = [part for rate in rates for op in rate.ops for part in (op["op"] == "draft" and op["parts"]) or [op]]
    moved = ", ".join(sorted({op["op"] for op in ops if builds.MOVED in op["kernel"]}))
    left = ", ".join(sorted({op["op"] for op in ops if "cpu" in op["kernel"]}))
    notes = []
    if moved:
        notes.append(
            f"Since August 2026, llama.cpp has moved {moved} to the NPU. They are costed there by the kernels of "
            "July's pull request, and no measurement validates that. "
            f"Build {builds.LAST_NARROW} leaves them to the CPU."
        )
    elif left and build < builds.WIDENED:
        notes.append(f"Build {build} leaves {left} to the CPU. By build {builds.NEWEST}, the NPU takes more.")
    if build >= builds.WIDENED and not setup.device.calibrated:
        notes.append(f"From build {builds.WIDENED}, its speeds are fitted to just four rates, of one model.")
    if builds.LAST_NARROW < build < builds.NEWEST:
        side = "after" if build >= builds.WIDENED else "before"
        notes.append(f"When the NPU came to take more is not known, and build {build} is taken to come {side} that.")
    if build < builds.REWORKED and setup.variant == "after":
        notes.append(
            f"Build {build} predates the design's pull request, so its variant is 'before' unless it is patched."
        )
    return notes


def about_the_run(setup: Setup, rates: Sequence[Rate]) -> list[Note]:
    """What was assumed for these rates, and how far measurements vouch for them."""
    model = setup.model
    options = setup.options
    notes = list(model.assumptions)
    unvalidated = dict.fromkeys(PHASES[rate.kind] for rate in rates if not is_covered(setup, rate.kind))
    about_its_chip = _about_the_chip(setup.device)
    if about_its_chip:
        notes.append(about_its_chip)
    elif unvalidated and not _has_other_threads(setup.device):
        types = ", ".join(sorted(kind.split()[1] for kind in covers(model, "any")))
        notes.append(
            f"No measurement validates {' or '.join(unvalidated)} with {types} weights on this device and design: "
            "the rate may lie outside its interval. Calibrate to a log of your own."
        )
    notes += _about_a_missing_backend(setup.device)
    notes += _unvalidated_options(setup)
    notes += _about_hexagon(setup, rates)
    notes += about_the_build(setup)
    notes += past_context(model, {rate.test: rate.depth + rate.n_prompt + rate.n_gen for rate in rates})
    if options.ubatch > options.batch and any(rate.n_prompt > options.batch for rate in rates):
        notes.append(f"ubatch={options.ubatch} is cut to {options.batch:,}, the size of llama-bench's batch.")
    return noted(Kind.CAVEAT, notes)
