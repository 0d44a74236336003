"""The three kinds of matmul: a vector kernel, tiles over the stored weights, and a library that takes only floats."""

from functools import lru_cache
from math import prod
from typing import NamedTuple

import numpy as np

from kernelbook.design import MulMat, MulMatId, ceil_div, round_up
from kernelbook.device.common import common
from kernelbook.formulas.stock.kernel import Costs, StockKernel, added, launches
from kernelbook.shapes import F16, is_quantised, row_bytes

_LIBRARY_TILE = 64
_EXPERT_LIBRARY_TILE = 16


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


class Product(StockKernel):
    op: MulMat | MulMatId

    def refusal(self) -> str | None:
        return None if self.rules.kernel_for(self.op) == self.LABEL else "the backend picks another kernel"

    @property
    def values(self) -> int:
        """Of one matrix."""
        return self.op.rows * self.op.k

    @property
    def matrix_bytes(self) -> int:
        return self.op.rows * row_bytes(self.op.weight_type, self.op.k)

    @property
    def is_quantised(self) -> bool:
        return is_quantised(self.op.weight_type)

    @property
    def decoding(self) -> float:
        return common().decoding.get(self.op.weight_type, 1)

    def least_traffic(self) -> Costs:
        return {"matrix_rate": self.op.flops}

    def tiles(self, most_tokens: int) -> Tiles:
        op = self.op
        tokens = min(most_tokens, round_up(op.tokens, self.rules.LEAST_TILE_TOKENS))
        if isinstance(op, MulMatId):
            return _routed(op.experts, op.used, op.tokens, tokens)
        return Tiles(prod(op.batch), op.slices * ceil_div(op.tokens, tokens), tokens)

    def paid_for(self, tiles_at_once: float) -> float:
        """How many times its work the chip spends, since the last wave of blocks leaves compute units idle."""
        blocks = tiles_at_once * ceil_div(self.op.rows, self.constants.tile_rows)
        return 1 + self.constants.empty_wave * self.size("workers") / blocks

    def float_rate(self) -> str:
        """The parameter for tiles of floats."""
        if isinstance(self.op, MulMatId) and self.op.weight_type != "f32":
            return "expert_rate"
        return "float_rate" if self.rules.has_matrix_units_for(self.op.weight_type) else "scalar_rate"

    def activations(self) -> Costs:
        return self.streamed(self.op.bytes - self.op.weight_bytes)


class Vector(Product):
    """It streams each row of the weight past all the tokens. An expert is read again for each token that takes it."""

    LABEL = "vector"

    def costs(self) -> Costs:
        op = self.op
        if isinstance(op, MulMatId):
            passes = from_dram = op.used * op.tokens
            tokens_in_a_pass = 1
        else:
            passes, from_dram = op.slices, prod(op.batch)
            tokens_in_a_pass = op.tokens
        further = self.constants.further_token * common().further_tokens.get(op.weight_type, 1)
        costs = {
            "fallback_bandwidth": from_dram * self.matrix_bytes,
            "reread_bandwidth": (passes - from_dram) * self.matrix_bytes,
            "vector_rate": 2 * passes * self.values * (self.decoding + (tokens_in_a_pass - 1) * further),
        }
        if not self.is_quantised:
            return added(costs, {"row_rate": passes * op.rows})
        return added(costs, launches(self.rules.CONVERTS))


class Tile(Product):
    """Each block unpacks a tile of the weight, and multiplies it by a whole tile of tokens, however few are in it."""

    LABEL = "tile"

    def costs(self) -> Costs:
        tiles = self.tiles(self.rules.tile_tokens(self.op))
        values = self.values * tiles.number * self.paid_for(tiles.number)
        reads = tiles.matrices + (tiles.number - tiles.matrices) * self.missed(self.matrix_bytes)
        costs = added({"weight_bandwidth": reads * self.matrix_bytes}, self.activations())
        if not self.is_quantised:
            return added(costs, {self.float_rate(): 2 * values * tiles.tokens})
        arithmetic = {"fallback_rate": 2 * values * tiles.tokens, "unpack_bandwidth": F16 * values * self.decoding}
        return added(costs, arithmetic, launches(self.rules.CONVERTS))


class Library(Product):
    """cuBLAS or hipBLAS. A quantised weight is first copied to f16, and each expert is a call of its own."""

    LABEL = "library"

    def costs(self) -> Costs:
        is_routed = isinstance(self.op, MulMatId)
        tiles = self.tiles(_EXPERT_LIBRARY_TILE if is_routed else _LIBRARY_TILE)
        at_once = tiles.number / tiles.matrices if is_routed else tiles.number
        flops = 2 * self.values * tiles.number * tiles.tokens * self.paid_for(at_once)
        conversions = launches(2)  # of the activation, and of the result
        costs = added({self.float_rate(): flops}, conversions, self.activations())
        if is_routed:
            costs = added(costs, {"library_call": tiles.matrices})
        if self.is_quantised:
            costs = added(costs, {"convert_bandwidth": 2 * F16 * self.values * tiles.matrices}, launches(1))
        return costs
