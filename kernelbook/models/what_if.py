"""A model's rates after a change to its device, to its design, or to the speed of an op."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

from kernelbook.catalogue import design_of
from kernelbook.design.graph import SMALL_INPUTS
from kernelbook.design.ops.op import Op
from kernelbook.device.device import Device
from kernelbook.errors import InputError, choose
from kernelbook.models.notes import idle_choices
from kernelbook.models.pricing import Priced, require_right, workload
from kernelbook.models.rates import PHASES, Rate, rate_of
from kernelbook.models.setup import Setup
from kernelbook.models.speculation import DRAFT
from kernelbook.shapes import BigOp, FlashAttn, MulMat, MulMatId
from kernelbook.sim.workload import speedup
from kernelbook.text import Kind, Note, noted

_KINDS: dict[type, str] = {MulMat: "MUL_MAT", MulMatId: "MUL_MAT_ID", FlashAttn: "FLASH_ATTN_EXT"}
_FELT = 1e-4


class Outcome(NamedTuple):
    setup: Setup
    rates: list[Rate]  # each with its speedup
    change: str  # in words
    notes: list[Note]


def _by_name(what: str, given: Mapping[str, Any], known: Iterable[str]) -> dict[str, Any]:
    """Names ignore letter case, so two keys may mean one thing."""
    names = list(dict.fromkeys(known))
    found: dict[str, Any] = {}
    for spelt, value in given.items():
        name = choose(what, spelt, names)
        if found.get(name, value) != value:
            raise InputError(f"{name} is given twice, as {found[name]!r} and as {value!r}")
        found[name] = value
    return found


def with_changes(setup: Setup, changes: Mapping[str, Any]) -> Setup:
    figures = {name: value for name, value in changes.items() if name in setup.device.figures}
    choices = {name: value for name, value in changes.items() if name not in figures}
    design_of(setup.device, setup.design).read(choices)
    return replace(setup, device=setup.device.with_values(figures), overrides=setup.overrides + tuple(choices.items()))


def checked_ops(changed: Setup, setup: Setup, test: tuple[int, int, int]) -> list[Priced]:
    """Those of a test. A rate or a time leaves the steps of the device's own design as they were."""
    ops = changed.ops(*test)
    as_before = {one.plan for one in setup.ops(*test) + setup.ops_tried(*test)}
    sizes = (name for name in setup.device.figures if name not in setup.device.timed)
    has_other_steps = changed.overrides or any(changed.device.size(name) != setup.device.size(name) for name in sizes)
    design = design_of(setup.device, setup.design)
    tried = ops + changed.ops_tried(*test)
    require_right(one for one in tried if (has_other_steps and one.plan not in as_before) or design.adds(one.plan))
    return ops


def _factor(name: str, given: Any) -> float:
    try:
        factor = float(str(given).lower().removesuffix("x"))
    except ValueError:
        factor = 0
    if not 1e-6 < factor < 1e6:
        raise InputError(f"{name} needs a positive factor such as 2, not {given!r}")
    return factor


def _names_of(ops: list[Priced]) -> dict[str, list[str]]:
    """That each op's factor can be given under, from its own to the widest. A draft's op has its namesake's too."""
    groups = {one.name: one.group for one in ops}
    names = {}
    for one in ops:
        bare = one.name.removeprefix(f"{DRAFT} ")
        own = [one.name, bare, groups.get(bare), one.group, _KINDS.get(type(one.plan.op))]
        names[one.name] = list(dict.fromkeys(filter(None, own)))
    return names


def _sped_up(setup: Setup, factors: Mapping[str, float], names: Mapping[str, list[str]]) -> Setup:
    """An op's own factor replaces that of its group or its kind, and multiplies those of earlier what-ifs."""
    faster = {}
    for name, own in names.items():
        factor = next((factors[one] for one in own if one in factors), 1)
        faster[name] = setup.faster.get(name, 1) * factor
    return replace(setup, faster=faster)


def _about_factors(factors: Mapping[str, float], names: Mapping[str, list[str]]) -> list[str]:
    notes = []
    for name in factors:
        if not any(name in own for own in names.values()):
            apart = " by itself" * (name in SMALL_INPUTS)  # the backend may fuse it
            notes.append(f"These tests run no {name}{apart}, so its factor is ignored.")
        ops_apart = [other for other in factors if name in names.get(other, [])[1:]]
        if ops_apart:
            notes.append(f"The factor for {name} leaves out the ops that have their own: {', '.join(ops_apart)}.")
    return notes


def _about_fused_ops(factors: Mapping[str, float], ops: list[Priced]) -> list[str]:
    """A user's op is one kernel, which only its own factor speeds up."""
    notes = []
    for op in {one.name: one.plan.op for one in ops if isinstance(one.plan.op, Op)}.values():
        within = {name for node in op.stock for name in (*node.names, node.group, _KINDS.get(type(node.op)))}
        notes += [
            f"The factor for {name} leaves out what {op.name} does of that."
            for name in factors
            if name in within - {op.name}
        ]
    return notes


def _about_refusals(ops: list[Priced]) -> list[str]:
    refusals = {one.role: one.refusal.rstrip(".") for one in ops if one.refusal and isinstance(one.plan.op, BigOp)}
    if not refusals:
        return []
    role, reason = next(iter(refusals.items()))
    return [f"These refuse the change, and go without it: {', '.join(refusals)}. For {role}: {reason}."]


def _as_shared_experts(faster: Mapping[str, Any], roles: Iterable[str]) -> dict[str, Any]:
    """In a model with no dense block, its roles' names stand for those of the shared expert."""
    known = set(roles)
    renamed = {}
    for name, factor in faster.items():
        shared = f"{name}_shexp".lower()
        renamed[shared if shared in known and str(name).lower() not in known else name] = factor
    return renamed


def _is_a_lone_count(name: str, device: Device) -> bool:
    return name in device.figures and device.figures[name].unit == "count" and not device.followers(name)


def what_if(setup: Setup, stock: Sequence[Rate], faster: Mapping[str, Any], changes: Mapping[str, Any]) -> Outcome:
    """The speedups are over `stock`, which may be the rates of an earlier what-if."""
    overrides = design_of(setup.device, setup.design).override_names
    changes = _by_name("figure or override", changes, [*setup.device.figures, *overrides])
    stock_ops = [setup.ops(rate.n_prompt, rate.n_gen, rate.depth) for rate in stock]
    tried = [one for rate in stock for one in setup.ops_tried(rate.n_prompt, rate.n_gen, rate.depth)]
    names_of_ops = _names_of([*chain(*stock_ops), *tried])
    in_the_tests = (name for own in names_of_ops.values() for name in own)
    names = [*in_the_tests, *(matrix.role for matrix in setup.model.matrices), *_KINDS.values(), *SMALL_INPUTS]
    faster = _as_shared_experts(faster, names)
    factors = {name: _factor(name, given) for name, given in _by_name("op", faster, names).items()}
    changed = _sped_up(with_changes(setup, changes), factors, names_of_ops)

    rates, ops = [], []
    for rate, before in zip(stock, stock_ops, strict=True):
        test = rate.n_prompt, rate.n_gen, rate.depth
        after = checked_ops(changed, setup, test)
        gain = speedup(workload(before), workload(after), setup.device, PHASES[rate.kind], changed.device)
        rates.append(replace(rate_of(changed, *test, after), speedup=gain))
        ops += after

    notes = _about_factors(factors, names_of_ops) + _about_fused_ops(factors, ops)
    if all(rate.speedup and abs(rate.speedup.value - 1) < _FELT for rate in rates):
        notes.append("No modelled time depends on this change.")
    elif any(_is_a_lone_count(name, changed.device) for name in changes):
        notes.append(
            "A count changes the design's own plans only. The peaks, and the ops that fall back, stay as they are."
        )
    notes += _about_refusals(ops)
    notes += idle_choices(ops, changed.design, changed.variant, changed.overrides)
    said = [f"{name}={value}" for name, value in changes.items()]
    said += [f"{name} {factor:g}x as fast" for name, factor in factors.items()]
    return Outcome(changed, rates, ", ".join(said), noted(Kind.REMARK, notes))
