"""The work of each of a GPU backend's kernels for a product."""

from math import prod
from typing import NamedTuple

import numpy as np

from kernelbook.design.ops.routing import chances
from kernelbook.device.backends import common
from kernelbook.formulas.rules import Gpu, Product, launches
from kernelbook.formulas.work import Costs, added, expert_by_expert
from kernelbook.shapes import F16, MulMat, MulMatId, ceil_div, is_quantised, round_up, row_bytes

_LIBRARY_TILES = 64, 128  # the fewest tokens, and the most
_GROUP = 8  # tokens that a few-row kernel gives the matrix units at once
_OF_AN_EXPERT = 16  # and those of an expert that it takes in one pass


class Tiles(NamedTuple):
    matrices: float  # that some token meets
    number: float  # of tokens, over all those matrices
    tokens: int  # in each


def tiles_of(op: Product, tokens: int) -> Tiles:
    """With experts, on average."""
    if isinstance(op, MulMat):
        return Tiles(prod(op.batch), op.slices * ceil_div(op.tokens, tokens), tokens)
    experts = op.experts * chances(op)
    return Tiles(float(experts[1:].sum()), float(experts @ ceil_div(np.arange(op.tokens + 1), tokens)), tokens)


def paid_for(op: Product, gpu: Gpu, tiles_at_once: float) -> float:
    """How many times its work the chip spends, since the last wave of blocks leaves compute units idle."""
    constants = common().constants
    blocks = tiles_at_once * ceil_div(op.rows, constants.tile_rows)
    return 1 + constants.empty_wave * gpu.workers / blocks


def _matrix_bytes(op: Product) -> int:
    return op.rows * row_bytes(op.weight_type, op.k)


def _quantising(op: Product, gpu: Gpu) -> Costs:
    """Of the activation."""
    return launches(gpu.rules.CONVERTS and is_quantised(op.weight_type) and not is_quantised(op.activation_type))


def _float_rate(op: Product, gpu: Gpu) -> str:
    """The parameter for tiles of floats."""
    if isinstance(op, MulMatId) and op.weight_type != "f32":
        return "expert_rate"
    return "float_rate" if gpu.rules.has_matrix_units_for(op.weight_type) else "scalar_rate"


def _arithmetic(op: Product, gpu: Gpu, flops: float) -> Costs:
    """Of one of the backend's own kernels for the matrix units."""
    rate = "fallback_rate" if is_quantised(op.weight_type) else _float_rate(op, gpu)
    return {rate: flops / gpu.rules.gain(op)}


def _streaming(op: Product, gpu: Gpu, passes: float, from_dram: float, tokens: float) -> Costs:
    """Of so many passes over a matrix, each of which decodes every weight and uses it for so many tokens."""
    flops = 2 * passes * op.rows * op.k
    further = common().further_tokens.get(op.weight_type, 1) / gpu.rules.facts.integer_lanes
    costs = {
        "fallback_bandwidth": from_dram * _matrix_bytes(op),
        "reread_bandwidth": (passes - from_dram) * _matrix_bytes(op),
        "vector_rate": flops * common().decoding.get(op.weight_type, 1),
        "further_rate": flops * further * tokens * (tokens > 1),
    }
    if isinstance(op, MulMatId):
        costs["gather_bandwidth"] = passes * _matrix_bytes(op)
    if not is_quantised(op.weight_type):
        costs["row_rate"] = passes * op.rows
    return added(costs, _quantising(op, gpu))


def vector(op: Product, gpu: Gpu) -> Costs:
    """It streams each row of the weight past the tokens. Each further token of an expert finds it in a cache."""
    if isinstance(op, MulMat):
        rounds = ceil_div(op.tokens, gpu.rules.TOKENS_IN_A_PASS)
        return _streaming(op, gpu, rounds * op.slices, rounds * prod(op.batch), op.tokens / rounds)
    return _streaming(op, gpu, op.used * op.tokens, tiles_of(op, 1).matrices, tokens=1)


def few_rows(op: Product, gpu: Gpu) -> Costs:
    """It streams the weight once, and gives the matrix units its tokens in groups.

    Upstream switches to it where it overtakes the vector kernel, so its first group costs what that does there.
    """
    groups = tiles_of(op, _GROUP)
    flops_of_a_group = 2 * op.rows * op.k * _GROUP
    if isinstance(op, MulMatId):
        reading = _streaming(op, gpu, tiles_of(op, _OF_AN_EXPERT).number, groups.matrices, tokens=1)
        return added(reading, _arithmetic(op, gpu, groups.number * flops_of_a_group))
    reading = _streaming(op, gpu, op.slices, groups.matrices, tokens=gpu.rules.few_rows(op).start - 0.5)
    return added(reading, _arithmetic(op, gpu, (groups.number - op.slices) * flops_of_a_group))


def tile(op: Product, gpu: Gpu) -> Costs:
    """Each block unpacks a tile of the weight, and multiplies it by a whole tile of tokens, however few are in it."""
    tiles = tiles_of(op, gpu.rules.tile_tokens(op))
    values = op.rows * op.k * tiles.number * (1 if gpu.rules.splits_k() else paid_for(op, gpu, tiles.number))
    rereads = (tiles.number - tiles.matrices) * gpu.missed(_matrix_bytes(op))
    costs = {
        "weight_bandwidth": tiles.matrices * _matrix_bytes(op),
        "reload_bandwidth": rereads * _matrix_bytes(op),
        "result_rate": op.rows * tiles.number * tiles.tokens,
    }
    if is_quantised(op.weight_type):
        costs["unpack_bandwidth"] = F16 * values * common().decoding.get(op.weight_type, 1)
    arithmetic = _arithmetic(op, gpu, 2 * values * tiles.tokens)
    return added(costs, arithmetic, gpu.streamed(op.bytes - op.weight_bytes), _quantising(op, gpu))


def library(op: Product, gpu: Gpu) -> Costs:
    """cuBLAS or hipBLAS. A quantised weight is first copied to f16.

    Experts are sorted on the host, and each then gets whichever kernel its own few tokens call for.
    """
    if isinstance(op, MulMatId):
        costs = expert_by_expert(op, lambda one: added(work_of(one, gpu), {"library_call": gpu.rules.CALL}))
        return {"expert_rate" if name == "float_rate" else name: amount for name, amount in costs.items()}
    fewest, most = _LIBRARY_TILES
    tiles = tiles_of(op, min(round_up(op.tokens, fewest), most))
    flops = 2 * op.rows * op.k * tiles.number * tiles.tokens * paid_for(op, gpu, tiles.number)
    conversions = launches(2)  # of the activation, and of the result
    costs = added({_float_rate(op, gpu): flops}, conversions, gpu.streamed(op.bytes - op.weight_bytes))
    if is_quantised(op.weight_type):
        return added(costs, {"convert_bandwidth": 2 * F16 * op.rows * op.k * tiles.matrices}, launches(1))
    return costs | {_float_rate(op, gpu): flops / gpu.rules.gain(op), "fallback_bandwidth": op.weight_bytes}


def work_of(op: Product, gpu: Gpu) -> Costs:
    """Of the kernel that the backend picks."""
    kernels = {"vector": vector, "few-row": few_rows, "tile": tile, "library": library}
    return kernels[gpu.rules.kernel_for(op)](op, gpu)
