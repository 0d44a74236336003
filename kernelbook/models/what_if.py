"""A model's rates after a change to its device, to its design, or to the speed of an op."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from math import prod
from typing import Any

from pydantic import ValidationError

from kernelbook.cost.workload import speedup
from kernelbook.designs import design_of, plan_with
from kernelbook.errors import InputError, choose, describe
from kernelbook.models.rates import PHASES, Rate, rate_of
from kernelbook.models.setup import BIG_OPS, Priced, Setup, workload
from kernelbook.shapes import FlashAttn, MulMat, MulMatId

_KINDS = {"MUL_MAT": MulMat, "MUL_MAT_ID": MulMatId, "FLASH_ATTN_EXT": FlashAttn}
_FELT = 1e-4


def _changed(setup: Setup, changes: Mapping[str, Any]) -> Setup:
    figures = {name: value for name, value in changes.items() if name in setup.device.figures}
    choices = {name: value for name, value in changes.items() if name not in figures}
    try:
        design_of(setup.device, setup.design).overrides.model_validate(choices)
    except ValidationError as error:
        raise InputError(describe(error)) from None
    return replace(setup, device=setup.device.with_values(figures), overrides=setup.overrides + tuple(choices.items()))


def _factors(faster: Mapping[str, Any], groups: Iterable[str]) -> dict[str, float]:
    names, factors = dict.fromkeys([*(name for group in groups for name in group.split(", ")), *_KINDS]), {}
    for given, factor in faster.items():
        name = choose("op", given, names)
        try:
            factors[name] = float(str(factor).lower().removesuffix("x"))
        except ValueError:
            factors[name] = 0
        if not 1e-6 < factors[name] < 1e6:
            raise InputError(f"{name} needs a positive factor such as 2, not {factor!r}")
    return factors


def _sped_up(setup: Setup, one: Priced, factors: Mapping[str, float]) -> Priced:
    kinds = [name for name, kind in _KINDS.items() if isinstance(one.plan.op, kind)]
    return one._replace(faster=prod(factors.get(name, 1) for name in [*setup.name_of(one.plan.op).split(", "), *kinds]))


def _about_overrides(setup: Setup, ops: list[Priced]) -> list[str]:
    refusals = {}
    for op in (one.plan.op for one in ops if one.plan.stock is None and isinstance(one.plan.op, BIG_OPS)):
        try:
            plan_with(op, setup.device, setup.design, setup.variant, dict(setup.overrides))
        except InputError as error:
            refusals[setup.name_of(op)] = str(error).rstrip(".")
    notes = []
    if refusals:
        name, reason = next(iter(refusals.items()))
        notes.append(f"These refuse the change and keep their plans: {'; '.join(refusals)}. For {name}: {reason}.")
    if faults := ", ".join(sorted({finding.rule for one in ops for finding in one.plan.check()})):
        notes.append(f"The changed plans fail the check ({faults}), so they can give wrong answers.")
    return notes


def what_if(
    setup: Setup, stock: Sequence[Rate], faster: Mapping[str, Any], changes: Mapping[str, Any]
) -> tuple[Setup, list[Rate], list[str]]:
    """The changed setup, its rates with their speedups, and notes."""
    known = [*setup.device.figures, *design_of(setup.device, setup.design).overrides.model_fields]
    changes = {choose("figure or override", name, known): value for name, value in changes.items()}
    groups = dict.fromkeys(op["op"] for rate in stock for op in rate.ops)
    changed, factors = _changed(setup, changes), _factors(faster, groups)

    rates, ops = [], []
    for rate in stock:
        test = rate.n_prompt, rate.n_gen, rate.depth
        after = [_sped_up(changed, one, factors) for one in changed.ops(*test)]
        gain = speedup(workload(setup.ops(*test)), workload(after), setup.device, PHASES[rate.kind], changed.device)
        rates.append(replace(rate_of(changed, *test, after), speedup=gain))
        ops += after

    said = [f"{name}={value}" for name, value in changes.items()] + [f"{n} {f:g}x as fast" for n, f in factors.items()]
    shared = [group for group in groups if "," in group and factors.keys() & set(group.split(", "))]
    notes = [f"What if: {', '.join(said)}."]
    notes += [f"These have one shape, so all are made faster: {group}." for group in shared]
    if all(rate.speedup and abs(rate.speedup.value - 1) < _FELT for rate in rates):
        notes.append("No modelled time depends on this change.")
    elif any(changed.device.figures[name].unit == "count" for name in changes if name in changed.device.figures):
        notes.append(
            "A count changes the design's own plans only. The peaks, and the ops that fall back, stay as they are."
        )
    return changed, rates, notes + (_about_overrides(changed, ops) if changed.overrides else [])
