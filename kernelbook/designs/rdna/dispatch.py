"""Which kernel runs an f32 product: the first in ggml's chain that takes it."""

from typing import Any

from kernelbook.cost.device import Device
from kernelbook.designs.base import Plan
from kernelbook.designs.fallback import FallbackPlan, f32_refusal
from kernelbook.designs.rdna import tall_skinny
from kernelbook.designs.rdna.baselines import Library, Mmvf
from kernelbook.designs.rdna.hardware import LANES, LDS, REGISTERS
from kernelbook.designs.rdna.overrides import Overrides
from kernelbook.errors import InputError
from kernelbook.shapes import F32, MulMat, Op

MMVF_TOKENS = 8
ROWS, K = 32, 2048  # the one shape that the pull request validated


def chain(op: MulMat, variant: str, o: Overrides) -> list[tuple[str, bool, str]]:
    """In ggml's order: each kernel, whether it takes the op, and why."""
    even, few, exact = op.k % 2 == 0, op.tokens <= MMVF_TOKENS, (op.rows, op.k) == (ROWS, K)
    return [
        ("mmvf", even and few, f"it takes up to {MMVF_TOKENS} tokens, if k is even"),
        ("mmvf-swapped", even and op.rows == 1, "it takes a weight of one row, as if that were the token"),
        ("tall-skinny", False, "it does not exist yet")
        if variant == "before"
        else (
            "tall-skinny",
            exact or o.any_shape,
            "any shape is let in" if o.any_shape else f"it takes just {ROWS} x {K}",
        ),
        ("mmf", False, "in f32 it needs matrix units, which this GPU lacks"),
        ("hipblas", True, "the library takes all the rest"),
    ]


def plan(op: Op, device: Device, variant: str, o: Overrides) -> Plan:
    if reason := f32_refusal(op, "RDNA"):
        return FallbackPlan(op=op, device=device, variant=variant, reason=reason)
    assert isinstance(op, MulMat)
    launch, refused = tall_skinny.launch_for(op, device, o), []
    for kernel, takes, reason in [(o.kernel, True, "chosen by an override")] if o.kernel else chain(op, variant, o):
        if takes and kernel == "tall-skinny" and isinstance(launch, str):
            if not o.any_shape or o.kernel:
                raise InputError(f"the tall-skinny kernel cannot take this op: {launch}")
            takes, reason = False, launch
        if takes:
            break
        refused.append((kernel, reason))
    fields: dict[str, Any] = {"op": op, "device": device, "variant": variant, "options": o}
    fields |= {"kernel": kernel, "reason": reason, "refused": tuple(refused)}
    if kernel == "tall-skinny":
        assert not isinstance(launch, str)
        registers = device.size("registers") * device.size("simds") * LANES * F32
        capacities = (LDS, device.size("lds_per_block")), (REGISTERS, registers)
        return tall_skinny.TallSkinny(
            **fields, launch=launch, buffers=tall_skinny.buffers(op, launch), capacities=capacities
        )
    return Library(**fields) if kernel == "hipblas" else Mmvf(**fields, swapped=kernel == "mmvf-swapped")
