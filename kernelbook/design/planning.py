"""`kb.plan`: from an op, a device and a user's overrides to a plan."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from kernelbook.design.catalogue import DesignLike, DeviceLike, design_of, load_device
from kernelbook.design.dispatch import Backend, Overlay
from kernelbook.design.kernel import Kernel
from kernelbook.design.origin import KernelError
from kernelbook.design.plan import VARIANTS
from kernelbook.design.timing import packed
from kernelbook.device.device import Device
from kernelbook.errors import InputError, choose
from kernelbook.shapes import Op
from kernelbook.spelling import parse_op


def plan(
    op: Op | str, device: DeviceLike, design: DesignLike = None, variant: str = "after", **overrides: Any
) -> Kernel:
    """How `device` runs `op`, "before" or "after" the design's pull request.

    `op` is spelt as test-backend-ops spells it. `design` may be a kernel of your own. An override replaces one of the
    design's choices, or one of the device's figures, in the unit of its device file.
    """
    made = plan_with(op, device, design, variant, overrides)
    if made.is_users():  # its time and its verdict are those of the code as it is now, whatever is edited later
        with suppress(InputError):  # whoever asks for them gets the error
            packed(made)
            made.check()
    return made


def plan_with(
    op: Op | str, device: DeviceLike, design: DesignLike, variant: str, overrides: Mapping[str, Any]
) -> Kernel:
    """`plan`, for overrides whose names come from a user and might clash with its arguments."""
    if not isinstance(op, Op | str):
        raise InputError(f"an op is text such as 'MUL_MAT(m=8192,n=1,k=2048)', not {op!r}")
    op = parse_op(op) if isinstance(op, str) else op
    device = load_device(device, design)
    variant = choose("variant", variant, VARIANTS)
    backend = design_of(device, design)
    if not overrides and not isinstance(backend, Overlay):
        return _plan(op, device, backend, variant, {})

    choices = spelt_out(overrides, [*backend.override_names, *device.figures])
    figures = {name: choices.pop(name) for name in device.figures if name in choices}
    changed = device.with_values(figures) if figures else device
    made = _plan(op, changed, backend, variant, backend.read(choices))
    try:
        if isinstance(backend, Overlay) and made.is_users():
            return made.described(stock=_plan(op, changed, backend.base, "after", {}))
        return made.described(stock=_plan(op, device, backend, variant, {})) if overrides else made
    except KernelError:
        raise
    except InputError:  # only the overrides make the op possible, as with more memory
        return made


def spelt_out(overrides: Mapping[str, Any], names: list[str]) -> dict[str, Any]:
    spelt = {choose("override", name, names): value for name, value in overrides.items()}
    if len(spelt) < len(overrides):
        raise InputError(f"an override is given twice, in another letter case: {', '.join(overrides)}")
    return spelt


def _plan(op: Op, device: Device, backend: Backend, variant: str, choices: Mapping[str, Any]) -> Kernel:
    if op.bytes > device.size("dram_size"):
        raise InputError(f"{op} needs {op.bytes:,} B, and {device.name} has {device.size('dram_size'):,}")
    return backend.plan(op, device, variant, choices)
