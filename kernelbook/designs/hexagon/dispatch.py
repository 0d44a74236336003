"""Which kernel runs an op: the first that takes it. Each gives a plan, or its reason for refusing."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from kernelbook.cost.device import Device
from kernelbook.designs.base import Plan
from kernelbook.designs.hexagon import hmx_attention, hmx_product, layouts, solvers
from kernelbook.designs.hexagon.hardware import FLOATS, QUANTISED, SIDE, VTCM
from kernelbook.designs.hexagon.hvx_attention import HvxAttention
from kernelbook.designs.hexagon.hvx_product import HvxProduct, Shape
from kernelbook.designs.hexagon.layouts import Layout
from kernelbook.designs.hexagon.others import Minor, OnCpu
from kernelbook.designs.hexagon.overrides import Overrides
from kernelbook.designs.hexagon.unfused import Unfused
from kernelbook.errors import InputError
from kernelbook.shapes import FlashAttn, MulMat, MulMatId, Op, ceil_div

FEW_TOKENS = 4  # up to this, HVX is preferred
MOST_ROWS = 32768
_LARGEST_VTCM = 1 << 30


class _Request(NamedTuple):
    device: Device
    variant: str
    options: Overrides

    @property
    def forced(self) -> bool:
        """The user named the kernel, so only what it cannot do counts, and not what the backend prefers."""
        return self.options.kernel is not None

    def excess(self, layout: Layout) -> str | None:
        needed, size = layouts.total(layout), self.device.size("vtcm_size")
        return f"it needs {needed:,} B, and VTCM holds {size:,}" if needed > size else None

    def fields(self, op: Op, reason: str, layout: Layout = ()) -> dict[str, Any]:
        common = {"op": op, "device": self.device, "variant": self.variant, "options": self.options, "kernel": ""}
        buffers = layout and layouts.placed(layout, self.options.place)
        return common | {"reason": reason, "buffers": buffers, "capacities": ((VTCM, self.device.size("vtcm_size")),)}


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


def _may_fuse(op: MulMat) -> bool:
    return op.weight_type in QUANTISED and op.tokens <= FEW_TOKENS and len(op.parts) <= 3 and not unsupported(op)


def joins(op: MulMat) -> bool:
    """Whether the backend fuses these products, if they fit: Q with a K and a V of equal rows, or an equal pair."""
    return _may_fuse(op) and op.parts[-1] == op.parts[-2]


def _product_on_hmx(op: MulMat | MulMatId, request: _Request) -> Plan | str:
    if op.tokens <= FEW_TOKENS and not request.forced:
        return f"it is kept for more than {FEW_TOKENS} tokens"
    if op.k % SIDE or (op.rows % SIDE and op.weight_type in FLOATS):
        return f"k, and the rows of a float weight, must be multiples of {SIDE}"
    if op.activation_type != "f32":
        return "it takes f32 activations"
    if isinstance(op, MulMat) and (op.parts or (op.slices > 1 and op.weight_type != "f16")):
        return "it does not fuse products" if op.parts else "a batched product needs f16 weights"
    product, chunk = hmx_product.solve(op, request.device, request.options)
    if chunk is None:
        return f"the solver finds no chunk that fits in {request.device.size('vtcm_size'):,} B of VTCM"
    fields = request.fields(op, f"there are more than {FEW_TOKENS} tokens, and a chunk fits")
    layout = layouts.hmx_product(product, chunk)
    # For experts, the user's moves apply to the layouts that run, and not to the host's nominal one.
    fields["buffers"] = layout if isinstance(op, MulMatId) else layouts.placed(layout, request.options.place)
    return hmx_product.HmxProduct(**fields, product=product, chunk=chunk, group=product.group)


def _product_on_hvx(op: MulMat | MulMatId, request: _Request, tiled: bool) -> Plan | str:
    shape = Shape(op, tiled)
    if isinstance(op, MulMatId) and not tiled:
        return "MUL_MAT_ID has no flat kernel"
    if isinstance(op, MulMat) and tiled and op.batch != (1, 1):
        return "it takes one weight, and not a batch of them"
    if shape.quantised and tiled:
        depths = [16, 8, 4, 2] if shape.inputs <= FEW_TOKENS else [2]
    else:
        depths = [2] if len(shape.parts) > 1 else [16]
    for depth in [request.options.depth] if request.options.depth else depths:
        layout = shape.layout(request.device.size("threads"), depth)
        if request.options.depth or not request.excess(layout):
            form = "as int8" if shape.quantised else "in VTCM" if tiled else "in DRAM"
            reason = f"it fits with the activations {form}, and weights fetched {depth} ahead"
            return HvxProduct(**request.fields(op, reason, layout), shape=shape, depth=depth, group=shape.group)
    return f"at depth {depth} {request.excess(layout)}"


def _attention_on_hmx(op: FlashAttn, request: _Request, pipelined: bool) -> Plan | str:
    device, o = request.device, request.options
    if op.dk % (2 * SIDE) or op.dv % (2 * SIDE):
        return f"head sizes must be multiples of {2 * SIDE}"
    if op.dk <= 128 and op.tokens <= FEW_TOKENS and not request.forced:
        return f"for head sizes up to 128, it is kept for more than {FEW_TOKENS} tokens"
    block = hmx_attention.solve(op, device, o)
    if block is None:
        return f"the solver finds no block that fits in {device.size('vtcm_size'):,} B of VTCM"
    blocks = ceil_div(op.kv, block.keys)
    if pipelined and (blocks < solvers.LEAST_BLOCKS or device.size("threads") < 2):
        return f"a pipeline needs {solvers.LEAST_BLOCKS} blocks of keys and 2 threads"
    layout = hmx_attention.layout(hmx_attention.attending(op, device, o, pipelined), block, bool(o.q_by_dma))
    if not (o.block_tokens or o.block_keys) and (excess := request.excess(layout)):
        return excess
    reason = f"the head sizes suit HMX, and the keys make {blocks} block(s)" + "; one HVX thread helps" * (
        not pipelined
    )
    return hmx_attention.HmxAttention(**request.fields(op, reason, layout), block=block)


def _attention_on_hvx(op: FlashAttn, request: _Request) -> Plan | str:
    layout = layouts.hvx_attention(op, request.device.size("threads"))
    return request.excess(layout) or HvxAttention(**request.fields(op, "each thread's blocks of K and V fit", layout))


_Planner = Callable[[Any, _Request], Plan | str]
_FOR_PRODUCTS: dict[str, _Planner] = {
    "hmx-tiled": _product_on_hmx,
    "hvx-tiled": partial(_product_on_hvx, tiled=True),
    "hvx-flat": partial(_product_on_hvx, tiled=False),
}
_FOR_ATTENTION: dict[str, _Planner] = {
    "hmx-pipe": partial(_attention_on_hmx, pipelined=True),
    "hmx-seq": partial(_attention_on_hmx, pipelined=False),
    "hvx": _attention_on_hvx,
}


def _choose(op: MulMat | MulMatId | FlashAttn, request: _Request) -> Plan:
    planners, wanted = _FOR_ATTENTION if isinstance(op, FlashAttn) else _FOR_PRODUCTS, request.options.kernel
    if wanted not in (None, "cpu", *planners):
        raise InputError(f"{wanted} is not a kernel for this op, which has {', '.join(planners)} and cpu")
    reason = unsupported(op)
    if isinstance(op, FlashAttn) and op.sequences > 1 and not request.forced:
        reason = reason or "the backend leaves attention over several sequences to the CPU"
    refused = [("NPU", reason)] if reason and wanted != "cpu" else []
    for kernel, planner in planners.items():
        if not reason and wanted in (None, kernel):
            outcome = planner(op, request)
            if isinstance(outcome, Plan):
                return replace(outcome, kernel=kernel, refused=tuple(refused))
            refused.append((kernel, outcome))
    if wanted not in (None, "cpu"):
        raise InputError(f"the {wanted} kernel cannot take this op: {refused[0][1]}")
    return replace(OnCpu(**request.fields(op, "no NPU kernel takes it")), kernel="cpu", refused=tuple(refused))


def _with_parts(op: MulMat, parts: tuple[int, ...]) -> MulMat:
    return replace(op, rows=sum(parts), parts=parts if len(parts) > 1 else ())


def _fused(op: MulMat, request: _Request) -> Plan:
    """Products of one activation, as one op if they can be. Otherwise two neighbours of three may still pair up."""
    if not op.parts:
        return _choose(op, request)
    refused: tuple[tuple[str, str], ...] = ()
    if joins(op):
        together = _choose(op, request)
        if not isinstance(together, OnCpu):
            return together
        reason, refused = "the products do not fit in VTCM together", together.refused
    else:
        reason = "the backend fuses a pair, or K and V with Q, only if the two have equal rows"
    products = [_choose(_with_parts(op, (rows,)), request) for rows in op.parts]
    for first in (0, 1) if len(op.parts) == 3 else ():
        pair = _fused(_with_parts(op, op.parts[first : first + 2]), request)
        if not isinstance(pair, Unfused):
            products[first : first + 2] = [pair]
            break
    largest = max(products, key=lambda product: product.local_bytes)
    apart = Unfused(**request.fields(op, reason), refused=refused, products=tuple(products))
    return replace(apart, kernel="not-fused", buffers=largest.buffers)


def vtcm_size(device: Device) -> int:
    if (figure := device.figures["vtcm_size"]).base > _LARGEST_VTCM:
        raise InputError(f"vtcm_size is {figure.value:,.0f} {figure.unit}, which no NPU has: did you mean that unit?")
    return device.size("vtcm_size")


def plan(op: Op, device: Device, variant: str, overrides: Overrides) -> Plan:
    vtcm_size(device)
    request = _Request(device, variant, overrides.filled(variant, device.size("arch")))
    if isinstance(op, MulMat) and op.parts and not request.forced:
        if not _may_fuse(op):
            raise InputError(f"the backend fuses only two or three quantised products of up to {FEW_TOKENS} tokens")
        return _fused(op, request)
    if isinstance(op, MulMat | MulMatId | FlashAttn):
        made = _choose(op, request)
    else:
        made = replace(Minor(**request.fields(op, "it is not one of the three big ops")), kernel="hvx")
    return replace(made, reason="chosen by an override") if made.kernel == overrides.kernel else made
