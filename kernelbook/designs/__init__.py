"""Designs turn an op and a device into a plan. Here are their registry, `kb.plan` and `kb.run`."""

import os
from dataclasses import replace
from functools import lru_cache
from importlib import import_module
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from kernelbook import files
from kernelbook.cost.checker import unlucky_order
from kernelbook.cost.device import Device
from kernelbook.cost.device_files import device_file, read_device
from kernelbook.designs import fallback
from kernelbook.designs.base import FIGURES, TIMING, VARIANTS, Design, Plan
from kernelbook.errors import InputError, choose, describe
from kernelbook.shapes import FlashAttn, MulMat, MulMatId, Op
from kernelbook.spelling import parse_op

_MODULES = {
    "et": "et",
    "hexagon-vtcm": "hexagon",
    "hexagon-rx2": "hexagon_rx2",
    "rdna": "rdna",
    "aie": "aie",
    "roofline": "fallback",
}
DESIGNS: dict[str, Design] = {name: import_module(f"{__name__}.{module}").DESIGN for name, module in _MODULES.items()}

DeviceLike = Device | str | os.PathLike[str]


def load_device(device: DeviceLike) -> Device:
    """A bundled device by name, or a TOML file, checked against what its design needs."""
    if isinstance(device, Device):
        return device
    path = device_file(device)
    return _loaded(path, files.read_text(path))


@lru_cache(maxsize=32)
def _loaded(path: Path, text: str) -> Device:
    """`text` is here so that an edit is seen."""
    loaded = read_device(path)
    try:
        design = design_of(loaded)
        needs = {**FIGURES, **(TIMING if design.figures else {}), **design.figures}
        optional = {**TIMING, **design.optional, **(fallback.FIGURES if design.falls_back else {})}
        loaded.require(needs, {name: measures for name, measures in optional.items() if name not in needs})
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    return fallback.completed(loaded) if design.falls_back else loaded


def design_of(device: Device, name: str | None = None) -> Design:
    """The design called `name`, or the device's own."""
    design = DESIGNS[choose("design", name or device.design, DESIGNS)]
    needs = [*design.figures, *(fallback.RATES if design.falls_back else ())]
    if name and (missing := [figure for figure in needs if figure not in device.figures]):
        raise InputError(f"{device.name} cannot take the design {name}: it lacks figures such as {missing[0]!r}")
    return design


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
    chosen = design_of(device, design)
    if not overrides:
        return _plan(op, device, chosen, variant, {})
    names = [*chosen.overrides.model_fields, *device.figures]
    spelt = {choose("override", name, names): value for name, value in overrides.items()}
    if len(spelt) < len(overrides):
        raise InputError(f"an override is given twice, in another letter case: {', '.join(overrides)}")
    overrides = spelt
    figures = {name: overrides.pop(name) for name in device.figures if name in overrides}
    changed = device.with_values(figures) if figures else device
    made = _plan(op, changed, chosen, variant, overrides)
    try:
        return replace(made, stock=_plan(op, device, chosen, variant, {}))
    except InputError:  # only the overrides make the op possible, as with more memory
        return made


def _plan(op: Op, device: Device, design: Design, variant: str, overrides: dict[str, Any]) -> Plan:
    try:
        checked = design.overrides.model_validate(overrides)
    except ValidationError as error:
        raise InputError(describe(error)) from None
    if op.bytes > device.size("dram_size"):
        raise InputError(f"{op} needs {op.bytes:,} B, and {device.name} has {device.size('dram_size'):,}")
    made = design.plan(op, device, variant, checked)
    if isinstance(op, MulMat | MulMatId | FlashAttn) and checked.kernel not in (None, made.kernel):
        raise InputError(f"the {checked.kernel} kernel cannot take this op: {made.reason}")
    # An op that falls back was never dispatched among the design's kernels.
    unused = checked.model_fields_set - {"kernel", *made.choices()}
    if made.kernel != fallback.KERNEL:
        unused -= set(checked.DISPATCH)
    options = made.options.only(made.switches())
    return replace(made, options=options, unused=tuple(sorted(unused)), roofline=design.roofline(device))


def require_plan(plan: Any) -> None:
    if not isinstance(plan, Plan):
        raise InputError(f"expected the result of kb.plan(op, device), not {type(plan).__name__}")


def run(plan: Plan, *arrays: Any, **options: Any) -> Any:
    """The op's result from the op's arguments, computed step by step as the device would.

    The steps run in an unlucky legal order, so that a plan with a missing wait gives a wrong answer.
    """
    from kernelbook.designs.operands import operands  # needs JAX, which planning does not

    require_plan(plan)
    checked = operands(plan.op, arrays, options)
    plan = plan.for_operands(*checked)
    return plan.execute(unlucky_order(plan.pipeline(whole=True)), *checked)
