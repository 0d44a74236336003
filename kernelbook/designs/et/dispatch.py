"""Which of the four kernels runs an op."""

from kernelbook.cost.device import Device
from kernelbook.designs.base import Plan
from kernelbook.designs.et import gemm_plan, gemv_plan
from kernelbook.designs.et.hardware import LINE
from kernelbook.designs.et.overrides import Overrides
from kernelbook.designs.fallback import FallbackPlan, f32_refusal
from kernelbook.errors import InputError
from kernelbook.shapes import MulMat, Op


def choose_kernel(op: MulMat, variant: str, o: Overrides) -> tuple[str, str]:
    """The kernel, and the reason for it."""
    before = variant == "before"
    vector, matrix = ("chunked", "serial") if before else ("striped", "pipelined")
    threshold = (1 if before else 2) if o.gemv_max_tokens is None else o.gemv_max_tokens
    slip = before if o.slip is None else o.slip
    tested = op.k if slip else op.tokens  # ne[0] is k; ne[1], which was meant, is the tokens
    if op.rows % LINE or op.k % LINE:
        return vector, f"the matrix engine needs rows and k in multiples of {LINE}"
    if tested <= threshold:
        return vector, f"the GEMV takes up to {threshold} token(s)"
    if op.tokens <= threshold:
        return matrix, f"the check for decode reads ne[0], which is k={op.k}, and not the tokens"
    if op.tokens <= o.serial_max_tokens:
        return "serial", f"the serial matrix kernel takes up to {o.serial_max_tokens} tokens"
    return matrix, f"the matrix engine takes more than {threshold} token(s)"


def plan(op: Op, device: Device, variant: str, overrides: Overrides) -> Plan:
    if reason := f32_refusal(op, "ET"):
        return FallbackPlan(op=op, device=device, variant=variant, reason=reason)
    assert isinstance(op, MulMat)
    kernel, reason = choose_kernel(op, variant, overrides)
    if overrides.kernel:
        kernel, reason = overrides.kernel, "chosen by an override"
    family = gemv_plan if kernel in ("chunked", "striped") else gemm_plan
    if family is gemm_plan and (op.rows % LINE or op.k % LINE):
        raise InputError(f"the {kernel} kernel needs rows and k in multiples of {LINE}, not {op.rows} and {op.k}")
    return family.plan(op, device, variant, kernel, reason, overrides)
