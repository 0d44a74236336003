"""The backend's two solvers. Each minimises a hand-made cost over the sizes that fit."""

from functools import lru_cache
from math import isqrt
from typing import Any, NamedTuple

import numpy as np

from kernelbook.chips.hexagon import layouts
from kernelbook.chips.hexagon.hardware import SIDE
from kernelbook.chips.hexagon.layouts import Attending, Chunk, Product
from kernelbook.shapes import F16, ceil_div, round_up

KEY_STEP = 2 * SIDE
LEAST_BLOCKS = 3  # of keys, for attention to be pipelined


def chunk_cost(p: Product, tokens: Any, rows: Any) -> Any:
    """Weights are dequantised again for each block of tokens, and activations read again for each of rows."""
    return 3 * p.rows * ceil_div(round_up(p.tokens, SIDE), tokens) + 2 * p.tokens * ceil_div(p.rows, rows)


def ranked_chunks(p: Product, vtcm: int, threads: int) -> list[Chunk]:
    """For each number of rows, the most tokens that an estimate allows. The cheapest is first."""
    rows = np.arange(SIDE, min(p.rows, vtcm // p.k) + 1, SIDE)
    tokens = layouts.estimated_tokens(p, rows, threads, vtcm)
    rows, tokens = rows[tokens > 0], np.minimum(tokens[tokens > 0], round_up(p.tokens, SIDE))
    order = np.lexsort((-rows, -tokens * rows, chunk_cost(p, tokens, rows)))
    return [Chunk(*pair, threads) for pair in zip(tokens[order].tolist(), rows[order].tolist(), strict=True)]


def fits(p: Product, chunk: Chunk, vtcm: int) -> bool:
    return layouts.total(layouts.hmx_product(p, chunk)) <= vtcm


def solve_chunk(p: Product, vtcm: int, threads: int) -> Chunk | None:
    """Fewer preparing threads need less staging, so halve them for as long as that saves a block of tokens."""
    counts = [threads >> halvings for halvings in range(threads.bit_length())] or [0]
    winners: list[Chunk] = []
    for count in counts:
        winners += [chunk for chunk in ranked_chunks(p, vtcm, count)[:1] if fits(p, chunk, vtcm)]
        if winners and winners[-1].tokens >= p.tokens:  # one block is the fewest
            break
    return min(winners, key=lambda chunk: ceil_div(p.tokens, chunk.tokens), default=None)


@lru_cache(maxsize=256)  # most of an op's experts have the same tokens, once those are padded
def solve_expert(p: Product, vtcm: int) -> Chunk:
    """As the NPU does. Unlike the host, it goes on to the next chunk if the cheapest does not fit."""
    return next((chunk for chunk in ranked_chunks(p, vtcm, 0) if fits(p, chunk, vtcm)), Chunk(SIDE, SIDE, 0))


class Block(NamedTuple):
    tokens: int
    keys: int


class BlockSearch(NamedTuple):
    """The attention solver's whole space. The last three are (tokens, keys) grids."""

    tokens: np.ndarray
    keys: np.ndarray
    fits: np.ndarray
    allowed: np.ndarray  # by the solver's further rules
    cost: np.ndarray


def expects_pipeline(kv: int, threads: int) -> bool:
    return kv >= LEAST_BLOCKS * KEY_STEP and threads >= 2


def search_blocks(a: Attending, vtcm: int) -> BlockSearch:
    op, step = a.op, ceil_div(SIDE, a.op.group)
    # These bounds only keep the grid small: past them, the tiles alone overflow.
    longest = vtcm // (F16 * (op.dk + op.dv))
    most_rows = longest if a.compact_diagonal else isqrt(vtcm // F16)
    tokens = np.arange(step, max(step, min(op.tokens, most_rows // op.group)) + 1, step)[:, None]
    keys = np.arange(KEY_STEP, max(KEY_STEP, min(op.kv, longest // 3)) + 1, KEY_STEP)
    fit: Any = sum(size for _, size in layouts.hmx_attention(a, tokens, keys)) <= vtcm
    allowed = fit & (keys * LEAST_BLOCKS <= op.kv if a.pipelined else True)
    if not a.new:
        allowed &= layouts.old_estimate(a, tokens, keys) <= vtcm
    cost = ceil_div(op.tokens, tokens) * (1400 + 200 * ceil_div(op.kv, keys))
    return BlockSearch(tokens[:, 0], keys, fit, allowed, cost)


@lru_cache(maxsize=64)  # a search solves the same op for each of its candidates
def solve_block(a: Attending, vtcm: int) -> Block | None:
    """Ties go to the larger area, and then to more tokens."""
    search = search_blocks(a, vtcm)
    down, across = np.nonzero(search.allowed)
    if not len(down):
        return None
    tokens, keys = search.tokens[down], search.keys[across]
    best = np.lexsort((-tokens, -tokens * keys, search.cost[down, across]))[0]
    return Block(int(tokens[best]), int(keys[best]))
