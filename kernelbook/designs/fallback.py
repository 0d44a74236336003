"""An op that no design models: a roofline at the rates that the device file gives for such ops."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from kernelbook.cost.device import Device, Figure
from kernelbook.cost.roofline import is_narrow
from kernelbook.cost.steps import Pipeline, Step
from kernelbook.designs.base import BaseOverrides, Design, Habits, Plan
from kernelbook.errors import InputError
from kernelbook.shapes import BLOCKS, F16, FlashAttn, MulMat, MulMatId, Op, Recurrence

KERNEL = "roofline"

FEW_TOKENS = 8  # up to this, llama.cpp's backends use vector kernels


class Rate(NamedTuple):
    """A figure of the fallback. A device that lacks it is assumed to reach this share of a peak."""

    peak: str
    share: float
    low: float
    high: float
    what: str


RATES = {
    "fallback_bandwidth": Rate("dram_bandwidth", 0.75, 0.4, 1, "Reading the weights of a product"),
    "vector_rate": Rate("peak_rate", 0.2, 0.05, 1, f"A product of up to {FEW_TOKENS} tokens"),
    "fallback_rate": Rate("matrix_rate", 0.35, 0.1, 0.8, "A product of more tokens, with quantised weights"),
    "float_rate": Rate("peak_rate", 0.5, 0.15, 0.9, "A product of more tokens, with float weights"),
    "unpack_bandwidth": Rate("dram_bandwidth", 2, 0.5, 8, "What such a product pays for each weight, taken as 2 B"),
    "attention_rate": Rate("peak_rate", 0.25, 0.05, 0.7, "Attention's arithmetic"),
    "attention_bandwidth": Rate("dram_bandwidth", 0.6, 0.2, 1, "Reading the KV cache"),
    "recurrence_rate": Rate("peak_rate", 0.05, 0.01, 0.3, "Linear attention"),
    "small_op_bandwidth": Rate("dram_bandwidth", 1, 0.25, 3, "Norms, rotations, sums and copies, partly in cache"),
}
_LAUNCH = Figure(value=3, unit="us", status="assumed", range=(0.3, 30), source="Starting one op.")

# A design that falls back may have these. Without library_call, float experts need no call each.
FIGURES = {name: "bandwidth" if name.endswith("bandwidth") else "rate" for name in RATES}
FIGURES |= {"matrix_rate": "rate", "library_call": "time", "attention_tile": "count"}


def completed(device: Device) -> Device:
    """With assumed values for the figures that it lacks."""
    figures = {} if "launch" in device.figures else {"launch": _LAUNCH}
    for name, rate in RATES.items():
        if name not in device.figures:
            follows = rate.peak if rate.peak in device.figures else "peak_rate"
            peak, unit = device.figures[follows].value, device.figures[follows].unit
            value, low, high = (float(f"{share * peak:.4g}") for share in (rate.share, rate.low, rate.high))
            source = f"{rate.what}. Nothing validates it."
            figures[name] = Figure(
                value=value, unit=unit, status="assumed", range=(low, high), follows=follows, source=source
            )
    return device.with_figures(figures)


def f32_refusal(op: Op, design: str) -> str | None:
    """Why a design of one plain f32 product does not model `op`, if it does not."""
    if not isinstance(op, MulMat):
        return f"the {design} design models MUL_MAT only"
    if (op.weight_type, op.activation_type) != ("f32", "f32"):
        return f"the {design} design models f32 only, not {op.weight_type} x {op.activation_type}"
    return f"the {design} design does not model batched products" if op.slices > 1 else None


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class FallbackPlan(Plan):
    ROUGH = "a roofline at the device's rates for such ops"

    kernel: str = KERNEL

    def add_steps(self, pipeline: Pipeline) -> None:
        op, has = self.op, self.device.figures
        peak = "matrix_rate" if is_narrow(op) and "matrix_rate" in has else "peak_rate"
        work: dict[str, float] = {}
        traffic: dict[str, float] = {"dram_bandwidth": op.bytes, peak: op.flops}
        if isinstance(op, MulMat | MulMatId):
            traffic["fallback_bandwidth"] = op.bytes
            values, size = BLOCKS[op.weight_type]
            if op.tokens <= FEW_TOKENS:
                work = {"vector_rate": op.flops}
            else:
                # A matrix kernel unpacks a weight and runs a whole tile of tokens past it, however few it has.
                work = {"fallback_rate" if values > 1 else "float_rate": op.flops}
                work["unpack_bandwidth"] = F16 * op.weight_bytes * values / size
                work["fallback_bandwidth"] = op.bytes - op.weight_bytes  # converting the activations, and storing
                if values == 1 and isinstance(op, MulMatId) and "library_call" in has:
                    work["library_call"] = op.touched
        elif isinstance(op, FlashAttn):
            tile = self.device.size("attention_tile") if "attention_tile" in has else 0
            if op.tokens < tile:  # each token reads the cache for itself
                traffic["attention_bandwidth"] = replace(op, tokens=1).bytes * op.tokens
            else:  # threads cut the tokens where they please, which leaves about one tile's worth empty
                traffic |= {"attention_bandwidth": op.bytes, "attention_rate": op.flops * (1 + tile / op.tokens)}
        elif isinstance(op, Recurrence):
            traffic = {"small_op_bandwidth": op.bytes, "recurrence_rate": op.flops}
        else:
            traffic = {"small_op_bandwidth": op.bytes}
        pipeline.add("op", "chip", work, traffic=traffic)

    def execute(self, steps: Iterable[Step], *arrays: Any) -> Any:
        raise InputError(f"there is no device kernel to run: {self.reason}")


class _Overrides(BaseOverrides):
    KERNELS = (KERNEL,)


def _plan(op: Op, device: Device, variant: str, overrides: _Overrides) -> Plan:
    return FallbackPlan(op=op, device=device, variant=variant, reason="no kernel of this device is modelled")


# For a device of which only the peaks are known.
DESIGN = Design({}, _Overrides, _plan, Habits(skips_masked=True), falls_back=True)
