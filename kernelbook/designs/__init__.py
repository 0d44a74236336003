"""Designs turn an op and a device into a plan. Here are their registry, `kb.plan` and `kb.run`."""

import os
from dataclasses import replace
from typing import Any

from pydantic import ValidationError

from kernelbook.cost.checker import first_race
from kernelbook.cost.device import Device, device_file, read_device
from kernelbook.designs import et, fallback
from kernelbook.designs.base import VARIANTS, Plan
from kernelbook.errors import InputError, choose, describe
from kernelbook.shapes import MulMat, Op, parse_op

DESIGNS = {"et": et.DESIGN}

DeviceLike = Device | str | os.PathLike[str]


def load_device(device: DeviceLike) -> Device:
    """A bundled device by name, or a TOML file, checked against what its design needs."""
    if isinstance(device, Device):
        return device
    path = device_file(device)
    loaded = read_device(path)
    try:
        loaded.require({**fallback.FIGURES, **DESIGNS[choose("design", loaded.design, DESIGNS)].figures})
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    return loaded


def plan(op: Op | str, device: DeviceLike, design: str | None = None, variant: str = "after", **overrides: Any) -> Plan:
    """How `device` runs `op`, "before" or "after" the design's pull request.

    `op` is spelt as test-backend-ops spells it. An override replaces one of the design's choices, or one
    of the device's figures, in the unit of its device file.
    """
    return plan_with(op, device, design, variant, overrides)


def plan_with(op: Op | str, device: DeviceLike, design: str | None, variant: str, overrides: dict[str, Any]) -> Plan:
    """`plan`, for overrides whose names come from a user and might clash with its arguments."""
    if not isinstance(op, Op | str):
        raise InputError(f"an op is text such as 'MUL_MAT(m=8192,n=1,k=2048)', not {op!r}")
    op = parse_op(op) if isinstance(op, str) else op
    device, variant = load_device(device), choose("variant", variant, VARIANTS)
    design = choose("design", design or device.design, DESIGNS)
    stock = _plan(op, device, design, variant, {})
    if not overrides:
        return stock
    names = [*DESIGNS[design].overrides.model_fields, *device.figures]
    overrides = {choose("override", name, names): value for name, value in overrides.items()}
    figures = {name: overrides.pop(name) for name in device.figures if name in overrides}
    changed = device.with_values(figures) if figures else device
    return replace(_plan(op, changed, design, variant, overrides), stock=stock)


def _plan(op: Op, device: Device, name: str, variant: str, overrides: dict[str, Any]) -> Plan:
    design = DESIGNS[name]
    try:
        checked = design.overrides.model_validate(overrides)
    except ValidationError as error:
        raise InputError(describe(error)) from None
    if op.bytes > device.size("dram_size"):
        raise InputError(f"{op} needs {op.bytes:,} B, and {device.name} has {device.size('dram_size'):,}")
    if reason := design.refusal(op):
        return fallback.FallbackPlan(op=op, device=device, variant=variant, reason=reason, unused=tuple(overrides))
    return design.plan(op, device, variant, checked)


def require_plan(plan: Any) -> None:
    if not isinstance(plan, Plan):
        raise InputError(f"expected the result of kb.plan(op, device), not {type(plan).__name__}")


def run(plan: Plan, *arrays: Any) -> Any:
    """The op's result from the op's arguments, computed step by step as the device would.

    The steps run in an unlucky legal order, so that a plan with a missing wait gives a wrong answer.
    """
    import jax  # not at the top: planning needs no arrays

    from kernelbook.ops.arguments import as_array
    from kernelbook.ops.weights import dequantize

    require_plan(plan)
    if len(arrays) != 2:
        raise InputError(f"MUL_MAT takes a weight and an activation, not {len(arrays)} arrays")
    w, x = dequantize(arrays[0]), as_array("the activation", arrays[1])
    if isinstance(w, jax.core.Tracer) or isinstance(x, jax.core.Tracer):
        raise InputError("kb.run takes concrete arrays; use kb.mul_mat under jit, vmap or grad")
    op = plan.op
    if plan.buffers and isinstance(op, MulMat) and (w.shape, x.shape) != ((op.rows, op.k), (op.tokens, op.k)):
        wanted = f"a {(op.rows, op.k)} weight and a {(op.tokens, op.k)} activation"
        raise InputError(f"the plan is for {wanted}, not {w.shape} and {x.shape}")
    pipeline = plan.pipeline(whole=True)
    return plan.execute(pipeline.legal_order(hurry=first_race(pipeline.steps)), w, x)
