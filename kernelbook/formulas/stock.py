"""llama.cpp's own GPU kernels, each as a sum of amounts of work, whatever the speed of a build's kernels."""

from dataclasses import replace
from functools import lru_cache
from math import prod
from typing import NamedTuple

import numpy as np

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
from kernelbook.formulas.fusions import Fusions, fusions_of
from kernelbook.formulas.rules import Product, Rules, rules_of
from kernelbook.shapes import (
    F16,
    F32,
    FlashAttn,
    HostWork,
    MulMat,
    MulMatId,
    Recurrence,
    SmallOp,
    ceil_div,
    is_quantised,
    round_up,
    row_bytes,
)

Costs = dict[str, float]  # amounts of work, by parameter
_LIBRARY_TILE = 64
_EXPERT_LIBRARY_TILE = 16
_HALVES = {"f16", "bf16"}
_FIRST_READS = ("fallback_bandwidth", "weight_bandwidth", "attention_bandwidth")
_CHUNK = 64  # tokens


class Gpu(NamedTuple):
    rules: Rules
    workers: int
    cache_size: int

    def missed(self, size: int) -> float:
        """Of an operand that is read again, the share that the cache has lost."""
        return max(1 - common().constants.usable_cache * self.cache_size / size, 0)

    def streamed(self, size: int) -> Costs:
        """Of activations, which the op before left in the cache in so far as they fit."""
        hits = min(size, self.cache_size)
        return {"hit_bandwidth": hits, "small_op_bandwidth": size - hits}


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
            work = {"vector": vector, "tile": tile, "library": library}[label](op, gpu)
            work = _added(work, _turned(op, gpu) if isinstance(op, MulMat) and label != "library" else {})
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
            label, work = "gaps", _launches(op.ops)
    reason = f"the {request.device.backend} backend picks its {label} kernel, whose costs are fitted to models' rates"
    if {"w", "k", "v"} & {*hot}:
        share = 1 if "w" in hot else len({"k", "v"} & {*hot}) / 2
        work = _from_the_cache(work, share * (1 - lost(op.bytes, gpu.cache_size)))
    return Cost(reason, work, at_the_peak, label=label, compulsory_bytes=cold)


def _from_the_cache(work: Costs, share: float) -> Costs:
    """With this share of the weight, or of the keys and values, already there. The activations always are."""
    moved = {name: share * work[name] for name in _FIRST_READS if name in work}
    return _added(work, {name: -size for name, size in moved.items()}, {"reread_bandwidth": sum(moved.values())})


def _turned(op: MulMat, gpu: Gpu) -> Costs:
    """ggml's own kernels read along k, so a transposed operand is first copied."""
    sizes = [op.weight_bytes if name == "w" else op.activation_bytes for name in op.transposed]
    return _added(*(gpu.streamed(2 * size) | _launches(1) for size in sizes))


def _launches(count: float) -> Costs:
    """Of further kernels, which an op runs beside its own."""
    return {"enqueue": count}


def _quantising(op: Product, gpu: Gpu) -> Costs:
    """Of the activation."""
    return _launches(gpu.rules.CONVERTS and not is_quantised(op.activation_type))


def _added(*costs: Costs) -> Costs:
    total: Costs = {}
    for one in costs:
        for name, amount in one.items():
            total[name] = total.get(name, 0) + amount
    return total


class Tiles(NamedTuple):
    matrices: float  # that some token meets
    number: float  # of tokens, over all those matrices
    tokens: int  # in each


@lru_cache(maxsize=256)
def _routed(experts: int, used: int, tokens: int, tile: int) -> Tiles:
    """On average. Some experts are far more popular than others, so their tokens have a negative binomial law."""
    if tokens == 1:
        return Tiles(used, used, tile)
    evenness = common().constants.routing_evenness
    mean = tokens * used / experts
    odds = mean / (evenness + mean)
    counts = np.arange(tokens + 1)
    chances = (1 - odds) ** evenness * np.cumprod([1, *odds * (evenness + counts[:-1]) / counts[1:]])
    chances[-1] += 1 - chances.sum()  # no expert gets more than all the tokens
    tiles = experts * float(chances @ np.ceil(counts / tile))
    return Tiles(max(experts * float(1 - chances[0]), used), max(tiles, used), tile)


def _tiles(op: Product, gpu: Gpu, most_tokens: int) -> Tiles:
    tokens = min(most_tokens, round_up(op.tokens, gpu.rules.LEAST_TILE_TOKENS))
    if isinstance(op, MulMatId):
        return _routed(op.experts, op.used, op.tokens, tokens)
    return Tiles(prod(op.batch), op.slices * ceil_div(op.tokens, tokens), tokens)


def _paid_for(op: Product, gpu: Gpu, tiles_at_once: float) -> float:
    """How many times its work the chip spends, since the last wave of blocks leaves compute units idle."""
    constants = common().constants
    blocks = tiles_at_once * ceil_div(op.rows, constants.tile_rows)
    return 1 + constants.empty_wave * gpu.workers / blocks


def _float_rate(op: Product, gpu: Gpu) -> str:
    """The parameter for tiles of floats."""
    if isinstance(op, MulMatId) and op.weight_type != "f32":
        return "expert_rate"
    return "float_rate" if gpu.rules.has_matrix_units_for(op.weight_type) else "scalar_rate"


def vector(op: Product, gpu: Gpu) -> Costs:
    """It streams each row of the weight past all the tokens. An expert is read again for each token that takes it."""
    if isinstance(op, MulMatId):
        passes = from_dram = op.used * op.tokens
        tokens_in_a_pass = 1
    else:
        passes, from_dram = op.slices, prod(op.batch)
        tokens_in_a_pass = op.tokens
    matrix_bytes = op.rows * row_bytes(op.weight_type, op.k)
    decoding = common().decoding.get(op.weight_type, 1)
    further = common().constants.further_token * common().further_tokens.get(op.weight_type, 1)
    costs = {
        "fallback_bandwidth": from_dram * matrix_bytes,
        "reread_bandwidth": (passes - from_dram) * matrix_bytes,
        "vector_rate": 2 * passes * op.rows * op.k * (decoding + (tokens_in_a_pass - 1) * further),
    }
    if not is_quantised(op.weight_type):
        return _added(costs, {"row_rate": passes * op.rows})
    return _added(costs, _quantising(op, gpu))


def tile(op: Product, gpu: Gpu) -> Costs:
    """Each block unpacks a tile of the weight, and multiplies it by a whole tile of tokens, however few are in it."""
    tiles = _tiles(op, gpu, gpu.rules.tile_tokens(op))
    values = op.rows * op.k * tiles.number * _paid_for(op, gpu, tiles.number)
    matrix_bytes = op.rows * row_bytes(op.weight_type, op.k)
    reads = tiles.matrices + (tiles.number - tiles.matrices) * gpu.missed(matrix_bytes)
    costs = _added({"weight_bandwidth": reads * matrix_bytes}, gpu.streamed(op.bytes - op.weight_bytes))
    if not is_quantised(op.weight_type):
        return _added(costs, {_float_rate(op, gpu): 2 * values * tiles.tokens})
    unpacked = F16 * values * common().decoding.get(op.weight_type, 1)
    arithmetic = {"fallback_rate": 2 * values * tiles.tokens, "unpack_bandwidth": unpacked}
    return _added(costs, arithmetic, _quantising(op, gpu))


def library(op: Product, gpu: Gpu) -> Costs:
    """cuBLAS or hipBLAS. A quantised weight is first copied to f16, and each expert is a call of its own."""
    is_routed = isinstance(op, MulMatId)
    tiles = _tiles(op, gpu, _EXPERT_LIBRARY_TILE if is_routed else _LIBRARY_TILE)
    at_once = tiles.number / tiles.matrices if is_routed else tiles.number
    flops = 2 * op.rows * op.k * tiles.number * tiles.tokens * _paid_for(op, gpu, at_once)
    conversions = _launches(2)  # of the activation, and of the result
    costs = _added({_float_rate(op, gpu): flops}, conversions, gpu.streamed(op.bytes - op.weight_bytes))
    if is_routed:
        costs = _added(costs, {"library_call": tiles.matrices})
    if is_quantised(op.weight_type):
        costs = _added(costs, {"convert_bandwidth": 2 * F16 * op.rows * op.k * tiles.matrices}, _launches(1))
    return costs


def bare_library(op: MulMat, gpu: Gpu, request: Request) -> Costs:
    """With 16-bit activations, nothing is converted. llama.cpp has f16 summed in f16, and bf16 can only be in f32."""
    device = request.device
    share = shipped_fit().constants.library_share
    if "bf16" in (op.weight_type, op.activation_type):  # units that are held to half their rate are easy to feed
        share = min(share, f32_sums_share(device, request.hardware))
    share *= sustained_matrix_share(device)
    tiles = _tiles(op, gpu, _LIBRARY_TILE)
    return {"matrix_rate": 2 * op.rows * op.k * tiles.number * tiles.tokens * _paid_for(op, gpu, tiles.number) / share}


def vector_attention(op: FlashAttn, gpu: Gpu) -> Costs:
    """Each token of each block of heads reads the whole cache, the first of them from the memory."""
    rereads = op.tokens * op.group / gpu.rules.heads_in_a_block(op) - 1
    return {
        "attention_bandwidth": op.cache_bytes,
        "reread_bandwidth": rereads * op.cache_bytes,
        "decode_attention_rate": op.flops,
    }


def tile_attention(op: FlashAttn, gpu: Gpu) -> Costs:
    """Each tile of tokens walks the cache, as far as the mask lets it see."""
    tile_tokens = common().constants.attention_tile
    tokens = op.sequences * op.heads * max(op.tokens, tile_tokens)
    hidden = min(op.tokens, op.kv) / 2 if op.mask and gpu.rules.skips_masked_tiles() else 0
    scores = tokens * (op.kv - hidden)
    width = op.dk + op.dv
    costs = {
        "attention_bandwidth": op.cache_bytes,
        gpu.rules.attention_rate(op): 2 * width * scores,
        "softmax_rate": scores,
        "spill_bandwidth": scores / tile_tokens * width * F16 * gpu.missed(op.cache_bytes),
    }
    if is_quantised(op.key_type) and gpu.rules.CONVERTS:
        costs["convert_bandwidth"] = 2 * F16 * op.sequences * op.kv_heads * op.kv * width
    return _added(costs, gpu.streamed(op.sequences * op.heads * op.tokens * width * F32))


def scan(op: Recurrence, gpu: Gpu) -> Costs:
    """A state space, or a delta net. That was at first a graph of small ops, with some for each chunk of tokens."""
    costs: Costs = {"small_op_bandwidth": op.bytes, "recurrence_rate": op.flops}
    if not op.corrects or FUSED_DELTA_NET.is_in(gpu.rules.build):
        return costs
    ops = 15 if op.tokens == 1 else 25 + 10 * ceil_div(op.tokens, _CHUNK)
    return _added(costs, _launches(ops), {"small_op_bandwidth": 6 * op.bytes})


def under(chain: Chain, device: Device, hardware: Hardware) -> Chain:
    """The design, with the device's backend in place of its plain roofline."""
    return _under(chain, hardware, fusions_of(device))


@lru_cache(maxsize=64)
def _under(chain: Chain, hardware: Hardware, fusions: Fusions) -> Chain:
    habits = Habits(fusions.joins, fusions.takes_in, joins_for_a_glu=True, host_work=True, captures=True)
    links = [Formula(FALLBACK, stock) if link.name == FALLBACK else link for link in chain.links]
    return replace(chain, links=links, hardware=hardware, habits=habits)
