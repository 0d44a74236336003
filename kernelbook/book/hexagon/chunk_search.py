"""The solvers' own spaces, searched by `kb.tune` in place of their hand-made costs."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from kernelbook.book.hexagon.case import Case
from kernelbook.catalogue import design_of, plan
from kernelbook.chips.hexagon import solvers
from kernelbook.chips.hexagon.hardware import SIDE
from kernelbook.chips.hexagon.hmx_attention import SOFTMAX_ROWS, HmxAttention
from kernelbook.chips.hexagon.hmx_product import HmxTiled
from kernelbook.chips.hexagon.layouts import Chunk
from kernelbook.design import tuning
from kernelbook.design.plan import Plan, seconds_of, work_of
from kernelbook.shapes import MulMatId, ceil_div, round_up
from kernelbook.sim.workload import interval

_MOST_ON_A_SIDE = 32  # of a map
_MOST_TRIED = 8  # on each side, in a search
_SIZES = ("chunk_tokens", "chunk_rows", "prep_threads", "block_tokens", "block_keys")

Grid = dict[str, Any]  # the lists of values for one call of `tune`


def _thinned(sizes: Iterable[int], most: int, keep: int) -> list[int]:
    """Up to `most` of the sizes, evenly spread on a logarithmic scale, and `keep`."""
    ordered = np.unique(list(sizes))
    if len(ordered) > most:
        wanted = np.geomspace(ordered[0], ordered[-1], most)
        ordered = ordered[np.abs(np.log(ordered[:, None] / wanted)).argmin(axis=0)]
    return sorted({*ordered.tolist(), keep})


def _widths(stock: Plan, tokens: int, threads: int) -> list[int]:
    """The numbers of rows that fit beside `tokens`."""
    widths = []
    for rows in range(SIDE, stock.product.rows + 1, SIDE):
        if not solvers.fits(stock.product, Chunk(tokens, rows, threads), stock.vtcm_size):
            break
        widths.append(rows)
    return widths


def chunk_map(case: Case, name: str, tokens: int) -> pd.DataFrame:
    """Every chunk of a product that fits, by (tokens, rows): the solver's `cost`, and modelled `seconds`.

    A long side is sampled. `chosen` marks the solver's chunk.
    """
    stock = case.plan(name, tokens, kernel="hmx-tiled")
    own = stock.chunk
    across = set(_thinned(_widths(stock, SIDE, own.threads), _MOST_ON_A_SIDE, own.rows))
    rows = {}
    for height in _thinned(range(SIDE, round_up(tokens, SIDE) + 1, SIDE), _MOST_ON_A_SIDE, own.tokens):
        for width in across.intersection(_widths(stock, height, own.threads)):
            made = case.plan(name, tokens, kernel="hmx-tiled", chunk_tokens=height, chunk_rows=width)
            cost = solvers.chunk_cost(stock.product, height, width)
            rows[height, width] = cost, seconds_of(made), (height, width) == (own.tokens, own.rows)
    index = pd.MultiIndex.from_tuples(rows, names=["tokens", "rows"])
    return pd.DataFrame(rows.values(), index, ["cost", "seconds", "chosen"]).sort_index()


def _even(length: int, step: int) -> set[int]:
    """For each number of pieces, the least multiple of `step` that gives it."""
    return {round_up(ceil_div(length, pieces), step) for pieces in range(1, ceil_div(length, step) + 1)}


def _chunks(stock: Plan) -> list[Grid]:
    """Another block of tokens dequantises every weight again, so only the tallest few are tried."""
    if isinstance(stock.op, MulMatId):
        widest = stock.tiling(max(stock.busy_jobs))[0].rows
        return [{"chunk_rows": _thinned(range(SIDE, widest + 1, SIDE), _MOST_TRIED, widest)}]
    heights = [height for height in sorted(_even(stock.op.tokens, SIDE)) if _widths(stock, height, stock.threads)]
    grids = []
    for height in sorted({*heights[-3:], stock.chunk.tokens}):
        widths = _widths(stock, height, stock.threads)
        if widths:
            rows = _thinned(widths, _MOST_TRIED, widths[-1])
            grids.append({"chunk_tokens": height, "chunk_rows": rows, "prep_threads": stock.threads})
    return grids


def _blocks(stock: Plan, overrides: Grid) -> list[Grid]:
    """For each length of keys: the most tokens that fit, and the most that give every thread as much softmax."""
    changed = plan(stock.op, stock.device, **overrides)
    space = solvers.search_blocks(changed.attending(), stock.vtcm_size)
    lengths = _even(stock.op.kv, solvers.KEY_STEP).intersection(space.keys[space.allowed.any(axis=0)].tolist())
    grids = []
    for keys in _thinned(lengths, _MOST_TRIED, stock.block_keys):
        fitting = space.tokens[space.allowed[:, space.keys == keys].ravel()]
        balanced = fitting[fitting * stock.op.group % (SOFTMAX_ROWS * stock.threads) == 0]
        if len(fitting):
            grids.append({"block_tokens": [*fitting[-1:], *balanced[-2:]], "block_keys": keys, **overrides})
    return grids


def _sizes(made: Any) -> dict[str, int]:
    if isinstance(made.op, MulMatId):  # those of the busiest expert
        chunk, _ = made.tiling(max(made.busy_jobs))
        return {"chunk_tokens": chunk.tokens, "chunk_rows": chunk.rows}
    return {name: size for name, size in made.choices().items() if name in _SIZES}


def search(case: Case, names: Iterable[str], tokens: int, depth: int = 0, **overrides: Any) -> pd.DataFrame:
    """By name, for the ops that a solver sizes: the `solved` and `best` sizes as overrides, and the modelled speedup.

    Over the devices that the uncertain figures allow, `wins` is the fraction on which the best is faster, and
    `low` and `high` hold 80% of the speedups. `overrides` apply to attention's candidates.
    """
    rows = {}
    for name in names:
        stock = plan(case.op(name, tokens, depth), case.device)
        if not isinstance(stock.made_by, HmxAttention | HmxTiled):
            continue
        grids = _blocks(stock, overrides) if isinstance(stock.made_by, HmxAttention) else _chunks(stock)
        searches = [tuning.search(stock.op, case.device, design_of(case.device), "after", grid) for grid in grids]
        tried = [stock, *(made for one in searches for made in one.passed)]
        # Small pieces have costs that the steps leave out, so of near ties take the one with the fewest steps.
        fastest = min(map(seconds_of, tried))
        near = [made for made in tried if seconds_of(made) <= tuning.TIE * fastest]
        best = stock if stock in near else min(near, key=lambda made: sum(made.pipeline().counts()))
        ratios = work_of(stock).samples(case.device) / work_of(best).samples(case.device)
        gain = interval(seconds_of(stock) / seconds_of(best), ratios)
        rows[name] = _sizes(stock), _sizes(best), seconds_of(stock), *gain, np.mean(ratios > 1), len(best.check())
    columns = ["solved", "best", "seconds", "speedup", "low", "high", "wins", "findings"]
    return pd.DataFrame.from_dict(rows, "index", columns=columns).rename_axis("op")
