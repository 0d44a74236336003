"""The ops that the backend gives to the NPU at all, and the products that it fuses."""

from kernelbook.chips.hexagon.hardware import FLOATS, QUANTISED
from kernelbook.design import FlashAttn, MulMat, MulMatId

FEW_TOKENS = 4  # up to this, HVX is preferred
MOST_ROWS = 32768


def unsupported(op: MulMat | MulMatId | FlashAttn) -> str | None:
    """Why the NPU has no kernel at all for an op, if it has none."""
    if isinstance(op, FlashAttn):
        return None if op.key_type == op.value_type == "f16" else "K and V must be f16"
    if op.weight_type not in (QUANTISED if isinstance(op, MulMatId) else QUANTISED + FLOATS):
        return f"it has no kernel for {op.weight_type} {'experts' if isinstance(op, MulMatId) else 'weights'}"
    if op.activation_type != "f32" and (op.weight_type, op.activation_type) != ("f16", "f16"):
        return f"it has no kernel for {op.weight_type} x {op.activation_type}"
    if isinstance(op, MulMat) and op.weight_type in QUANTISED:
        if max(op.parts or [op.rows]) > MOST_ROWS:
            return f"a quantised weight may have at most {MOST_ROWS:,} rows, which keeps output heads on the CPU"
        if op.slices > 1:
            return "a quantised product may not be batched"
    return None


def may_fuse(op: MulMat) -> bool:
    return op.weight_type in QUANTISED and op.tokens <= FEW_TOKENS and len(op.parts) <= 3 and not unsupported(op)


def joins(op: MulMat) -> bool:
    """Whether the backend fuses these products, if they fit: Q with a K and a V of equal rows, or an equal pair."""
    return may_fuse(op) and op.parts[-1] == op.parts[-2]
