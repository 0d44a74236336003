"""The solvers' own spaces, searched with the simulator in place of their hand-made costs."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from kernelbook.book.hexagon.case import Case
from kernelbook.cost.workload import interval
from kernelbook.design.planning import plan
from kernelbook.design.timing import seconds_of, work_of
from kernelbook.designs.hexagon import hmx_attention, layouts, solvers
from kernelbook.designs.hexagon.hardware import SIDE
from kernelbook.designs.hexagon.hmx_attention import HmxAttention
from kernelbook.designs.hexagon.hmx_product import HmxProduct
from kernelbook.designs.hexagon.layouts import Chunk
from kernelbook.shapes import MulMat, MulMatId, ceil_div, round_up

_MOST_ON_A_SIDE = 32  # of a map
_MOST_TRIED = 8  # on each side, in a search
_TIE = 1.01


def _thinned(sizes: Iterable[int], most: int, keep: int) -> list[int]:
    """Up to `most` of the sizes, evenly spread on a logarithmic scale, and `keep`."""
    ordered = np.unique(list(sizes))
    if len(ordered) > most:
        wanted = np.geomspace(ordered[0], ordered[-1], most)
        ordered = ordered[np.abs(np.log(ordered[:, None] / wanted)).argmin(axis=0)]
    return sorted({*ordered.tolist(), keep})


def _with_chunk(stock: HmxProduct, chunk: Chunk) -> HmxProduct:
    return replace(stock, chunk=chunk, buffers=layouts.hmx_product(stock.product, chunk))


def _widths(stock: HmxProduct, tokens: int, threads: int) -> list[int]:
    """The numbers of rows that fit beside `tokens`."""
    widths, vtcm = [], stock.device.size("vtcm_size")
    for rows in range(SIDE, stock.product.rows + 1, SIDE):
        if not solvers.fits(stock.product, Chunk(tokens, rows, threads), vtcm):
            break
        widths.append(rows)
    return widths


def chunk_map(case: Case, name: str, tokens: int) -> pd.DataFrame:
    """Every chunk of a product that fits, by (tokens, rows): the solver's `cost`, and modelled `seconds`.

    A long side is sampled. `chosen` marks the solver's chunk.
    """
    stock = case.plan(name, tokens, kernel="hmx-tiled")
    assert isinstance(stock, HmxProduct)
    own, rows = stock.chunk, {}
    across = set(_thinned(_widths(stock, SIDE, own.threads), _MOST_ON_A_SIDE, own.rows))
    for height in _thinned(range(SIDE, round_up(tokens, SIDE) + 1, SIDE), _MOST_ON_A_SIDE, own.tokens):
        for width in across.intersection(_widths(stock, height, own.threads)):
            chunk = Chunk(height, width, own.threads)
            cost = solvers.chunk_cost(stock.product, height, width)
            rows[height, width] = cost, seconds_of(_with_chunk(stock, chunk)), chunk == own
    index = pd.MultiIndex.from_tuples(rows, names=["tokens", "rows"])
    return pd.DataFrame(rows.values(), index, ["cost", "seconds", "chosen"]).sort_index()


def _even(length: int, step: int) -> set[int]:
    """For each number of pieces, the least multiple of `step` that gives it."""
    return {round_up(ceil_div(length, pieces), step) for pieces in range(1, ceil_div(length, step) + 1)}


def _chunks(stock: HmxProduct) -> Iterator[Any]:
    """Another block of tokens dequantises every weight again, so only the tallest few are tried."""
    threads = stock.threads
    heights = [height for height in sorted(_even(stock.op.tokens, SIDE)) if _widths(stock, height, threads)]
    for height in {*heights[-3:], stock.chunk.tokens}:
        if widths := _widths(stock, height, threads):
            for width in _thinned(widths, _MOST_TRIED, widths[-1]):
                yield _with_chunk(stock, Chunk(height, width, threads))


def _expert_chunks(stock: HmxProduct) -> Iterator[Any]:
    widest = stock.tiling(max(stock.jobs))[0].rows
    for rows in _thinned(range(SIDE, widest + 1, SIDE), _MOST_TRIED, widest):
        yield plan(stock.op, stock.device, chunk_rows=rows)


def _blocks(stock: HmxAttention, **overrides: Any) -> Iterator[Any]:
    """For each length of keys: the most tokens that fit, and the most that give every thread as much softmax."""
    op, options = stock.op, stock.options.model_copy(update=overrides)
    space = solvers.search_blocks(hmx_attention.attending(op, stock.device, options), stock.device.size("vtcm_size"))
    lengths = _even(op.kv, solvers.KEY_STEP).intersection(space.keys[space.allowed.any(axis=0)].tolist())
    for keys in _thinned(lengths, _MOST_TRIED, stock.block.keys):
        fitting = space.tokens[space.allowed[:, space.keys == keys].ravel()]
        balanced = fitting[fitting * op.group % (hmx_attention.SOFTMAX_ROWS * stock.threads) == 0]
        for tokens in {*fitting[-1:].tolist(), *balanced[-2:].tolist()}:
            yield plan(op, stock.device, block_tokens=tokens, block_keys=keys, **overrides)


def _overrides(made: Any) -> dict[str, int]:
    if isinstance(made.op, MulMatId):  # those of the busiest expert
        return dict(zip(["chunk_tokens", "chunk_rows"], made.tiling(max(made.jobs))[0], strict=False))
    return {name: size for name, size in made.sizes().items() if name != "pipelined"}


def search(case: Case, names: Iterable[str], tokens: int, depth: int = 0, **overrides: Any) -> pd.DataFrame:
    """By name, for the ops that a solver sizes: the `solved` and `best` sizes as overrides, and the modelled speedup.

    Over the devices that the uncertain figures allow, `wins` is the fraction on which the best is faster, and
    `low` and `high` hold 80% of the speedups. `overrides` apply to attention's candidates.
    """
    rows = {}
    for name in names:
        stock = plan(case.op(name, tokens, depth), case.device)
        if isinstance(stock, HmxAttention):
            candidates = _blocks(stock, **overrides)
        elif isinstance(stock, HmxProduct):
            candidates = _chunks(stock) if isinstance(stock.op, MulMat) else _expert_chunks(stock)
        else:
            continue
        tried = {made: seconds_of(made) for made in (stock, *candidates)}
        # Small pieces have costs that the steps leave out, so of near ties take the one with the fewest steps.
        near = [made for made, seconds in tried.items() if seconds <= _TIE * min(tried.values())]
        best = stock if stock in near else min(near, key=lambda made: sum(made.pipeline().counts()))
        ratios = work_of(stock).samples(case.device) / work_of(best).samples(case.device)
        gain = *interval(seconds_of(stock) / seconds_of(best), ratios), np.mean(ratios > 1)
        rows[name] = _overrides(stock), _overrides(best), seconds_of(stock), *gain, len(best.check())
    columns = ["solved", "best", "seconds", "speedup", "low", "high", "wins", "findings"]
    return pd.DataFrame.from_dict(rows, "index", columns=columns).rename_axis("op")
