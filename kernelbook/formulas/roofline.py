"""An op that no design models: a roofline at the rates that the device file gives for such ops."""

from dataclasses import replace

from kernelbook.design.dispatch import Chain, Formula
from kernelbook.design.graph import Habits
from kernelbook.design.plan import Cost
from kernelbook.design.preparing import Request
from kernelbook.device.device import Device
from kernelbook.device.hardware import FALLBACK, Hardware
from kernelbook.device.roofline import is_narrow
from kernelbook.shapes import BLOCKS, F16, AnyOp, FlashAttn, MulMat, MulMatId, Recurrence
from kernelbook.sim.steps import Work

FEW_TOKENS = 8  # up to this, llama.cpp's backends use vector kernels
_REASON = "no kernel is modelled for it, so it is a roofline at the device's rates for such ops"


def layout_refusal(op: AnyOp) -> str | None:
    """Why a kernel whose costs are written for ggml's operands does not take `op`, if it does not."""
    if isinstance(op, MulMat) and not op.is_as_in_ggml:
        return "it takes operands that are contiguous along k, and gives f32"
    return None


def f32_refusal(op: AnyOp, design: str) -> str | None:
    """Why a design of one plain f32 product does not model `op`, if it does not."""
    if not isinstance(op, MulMat):
        return f"the {design} design models MUL_MAT only"
    if (op.weight_type, op.activation_type) != ("f32", "f32"):
        return f"the {design} design models f32 only, not {op.weight_type} x {op.activation_type}"
    return f"the {design} design does not model batched products" if op.slices > 1 else layout_refusal(op)


def peak_of(op: AnyOp, device: Device) -> str:
    """The parameter that no arithmetic of this op can pass."""
    return "matrix_rate" if is_narrow(op) and "matrix_rate" in device.figures else "peak_rate"


def roofline(request: Request) -> Cost:
    op, device = request.op, request.device
    at_the_peaks = {"dram_bandwidth": op.bytes, peak_of(op, device): op.flops}
    if isinstance(op, MulMat | MulMatId):
        return Cost(_REASON, _product(op, device), traffic=at_the_peaks | {"fallback_bandwidth": op.bytes})
    if isinstance(op, FlashAttn):
        return Cost(_REASON, traffic={**at_the_peaks, **_attention(op, device)})
    if isinstance(op, Recurrence):
        return Cost(_REASON, traffic={"small_op_bandwidth": op.bytes, "recurrence_rate": op.flops})
    return Cost(_REASON, traffic={"small_op_bandwidth": op.bytes})


def _product(op: MulMat | MulMatId, device: Device) -> Work:
    if op.tokens <= FEW_TOKENS:
        return {"vector_rate": op.flops}
    # A matrix kernel unpacks a weight and runs a whole tile of tokens past it, however few it has.
    values, size = BLOCKS[op.weight_type]
    work: dict[str, float] = {"fallback_rate" if values > 1 else "float_rate": op.flops}
    work["unpack_bandwidth"] = F16 * op.weight_bytes * values / size
    work["fallback_bandwidth"] = op.bytes - op.weight_bytes  # converting the activations, and storing
    if values == 1 and isinstance(op, MulMatId) and "library_call" in device.figures:
        work["library_call"] = op.touched
    return work


def _attention(op: FlashAttn, device: Device) -> Work:
    tile = device.size("attention_tile") if "attention_tile" in device.figures else 0
    if op.tokens < tile:  # each token reads the cache for itself
        return {"attention_bandwidth": replace(op, tokens=1).bytes * op.tokens}
    # Threads cut the tokens where they please, which leaves about one tile's worth empty.
    return {"attention_bandwidth": op.bytes, "attention_rate": op.flops * (1 + tile / op.tokens)}


ROOFLINE = Formula(FALLBACK, roofline)
HARDWARE = Hardware()  # such a device needs only its three peaks
DESIGN = Chain(FALLBACK, [ROOFLINE], HARDWARE, Habits(skips_masked=True))
