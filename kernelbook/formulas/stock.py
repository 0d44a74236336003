"""llama.cpp's own GPU kernels, each as a sum of amounts of work, whatever the speed of a build's kernels."""

from dataclasses import replace
from functools import lru_cache

from kernelbook.design.dispatch import Chain, Formula
from kernelbook.design.generic import generic_size, lost
from kernelbook.design.graph import Habits
from kernelbook.design.ops.forms import cold_bytes
from kernelbook.design.plan import Cost
from kernelbook.design.preparing import HOT, Request
from kernelbook.device.backends import common
from kernelbook.device.builds import FUSED_DELTA_NET
from kernelbook.device.device import Device
from kernelbook.device.gpu import f32_sums_share, shipped_fit, sustained_matrix_share
from kernelbook.device.hardware import FALLBACK, Hardware
from kernelbook.formulas.attention import tile_attention, vector_attention
from kernelbook.formulas.fusions import Fusions, fusions_of
from kernelbook.formulas.products import paid_for, tiles_of, work_of
from kernelbook.formulas.rules import Gpu, launches, rules_of
from kernelbook.formulas.work import Costs, added
from kernelbook.shapes import FlashAttn, HostWork, MulMat, MulMatId, Recurrence, SmallOp, ceil_div, round_up

_HALVES = {"f16", "bf16"}
_FIRST_READS = ("fallback_bandwidth", "weight_bandwidth", "attention_bandwidth")
_OVERLAPPING = ("further_rate", "float_rate", "scalar_rate", "expert_rate", "fallback_rate")
_CHUNK = 64  # tokens


def stock(request: Request) -> Cost:
    op = request.op
    sizes = (generic_size(name, request.device, request.hardware) for name in ("workers", "cache_size"))
    gpu = Gpu(rules_of(request.device), *sizes)
    at_the_peak: Costs = {}  # no fitted parameter can take a product past it
    label: str
    hot = request.overrides.get(HOT) or ()
    cold = cold_bytes(op, hot, gpu.cache_size) if hot else None
    match op:
        case MulMat() if gpu.rules.kernel_for(op) == "library" and {op.weight_type, op.activation_type} <= _HALVES:
            traffic = {"fallback_bandwidth": op.bytes if cold is None else cold}
            reason = "it is one call of the library, at a fitted share of the matrix peak. llama.cpp sums f16 in f16"
            return Cost(reason, bare_library(op, gpu, request), traffic, label="library", compulsory_bytes=cold)
        case MulMat() | MulMatId():
            label = gpu.rules.kernel_for(op)
            work = added(work_of(op, gpu), _turned(op, gpu) if isinstance(op, MulMat) and label != "library" else {})
            at_the_peak = {"matrix_rate": op.flops}
        case FlashAttn() if op.tokens <= gpu.rules.FEW_ATTENDING:
            label, work = "vector attention", vector_attention(op, gpu)
        case FlashAttn():
            label, work = "tile attention", tile_attention(op, gpu)
        case SmallOp():
            label, work = "small", gpu.streamed(op.bytes)
        case Recurrence():
            label, work = "scan", scan(op, gpu)
        case HostWork():  # a captured graph and fused ops leave less between the ops of a pass, as new builds show
            label, work = "gaps", launches(op.ops)
    reason = f"the {request.device.backend} backend picks its {label} kernel, whose costs are fitted to models' rates"
    if {"w", "k", "v"} & {*hot}:
        share = 1 if "w" in hot else len({"k", "v"} & {*hot}) / 2
        work = _from_the_cache(work, share * (1 - lost(op.bytes, gpu.cache_size)))
    work = {name: amount for name, amount in work.items() if amount}
    return _overlapped(Cost(reason, work, at_the_peak, label=label, compulsory_bytes=cold))


def _overlapped(cost: Cost) -> Cost:
    """A kernel that streams the weight does most of a few tokens' arithmetic while it waits for the memory."""
    hidden_share = common().constants.overlap
    hidden = {name: hidden_share * amount for name, amount in cost.work.items() if name in _OVERLAPPING}
    if not (hidden and "fallback_bandwidth" in cost.work):
        return cost
    rest = added(dict(cost.work), {name: -amount for name, amount in hidden.items()})
    reading = {"fallback_bandwidth": rest.pop("fallback_bandwidth")}
    return cost._replace(setup=rest, work=hidden, traffic=reading | dict(cost.traffic))


def _from_the_cache(work: Costs, share: float) -> Costs:
    """With this share of the weight, or of the keys and values, already there. The activations always are."""
    moved = {name: share * work[name] for name in _FIRST_READS if name in work}
    return added(work, {name: -size for name, size in moved.items()}, {"reread_bandwidth": sum(moved.values())})


def _turned(op: MulMat, gpu: Gpu) -> Costs:
    """ggml's own kernels read along k, so a transposed operand is first copied."""
    sizes = [op.weight_bytes if name == "w" else op.activation_bytes for name in op.transposed]
    return added(*(gpu.streamed(2 * size) | launches(1) for size in sizes))


def bare_library(op: MulMat, gpu: Gpu, request: Request) -> Costs:
    """With 16-bit activations, nothing is converted. llama.cpp has f16 summed in f16, and bf16 can only be in f32."""
    device = request.device
    share = shipped_fit().constants.library_share
    if "bf16" in (op.weight_type, op.activation_type):  # units that are held to half their rate are easy to feed
        share = min(share, f32_sums_share(device, request.hardware))
    share *= sustained_matrix_share(device)
    tiles = tiles_of(op, min(round_up(op.tokens, 16), 64))
    return {"matrix_rate": 2 * op.rows * op.k * tiles.number * tiles.tokens * paid_for(op, gpu, tiles.number) / share}


def scan(op: Recurrence, gpu: Gpu) -> Costs:
    """A state space, or a delta net. That was at first a graph of small ops, with some for each chunk of tokens."""
    costs: Costs = {"small_op_bandwidth": op.bytes, "recurrence_rate": op.flops}
    if not op.corrects or FUSED_DELTA_NET.is_in(gpu.rules.build):
        return costs
    ops = 15 if op.tokens == 1 else 25 + 10 * ceil_div(op.tokens, _CHUNK)
    return added(costs, launches(ops), {"small_op_bandwidth": 6 * op.bytes})


def under(chain: Chain, device: Device, hardware: Hardware) -> Chain:
    """The design, with the device's backend in place of its plain roofline."""
    return _under(chain, hardware, fusions_of(device))


@lru_cache(maxsize=64)
def _under(chain: Chain, hardware: Hardware, fusions: Fusions) -> Chain:
    habits = Habits(fusions.joins, fusions.takes_in, joins_for_a_glu=True, host_work=True, captures=True)
    habits = habits._replace(affinity=common().constants.routing_affinity)
    links = [Formula(FALLBACK, stock) if link.name == FALLBACK else link for link in chain.links]
    return replace(chain, links=links, hardware=hardware, habits=habits)
