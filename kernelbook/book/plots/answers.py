"""Pictures of an estimate, a comparison and the scorecard."""

from collections.abc import Mapping
from functools import cache
from itertools import cycle
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import color_sequences
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator

from kernelbook.book.plots.style import (
    BLUE,
    GREEN,
    GREY,
    MARKERS,
    ORANGE,
    PURPLE,
    RED,
    SKY,
    WIDTH,
    log_log,
    picture,
    short,
)
from kernelbook.text import duration

_VERDICTS = {"faster": BLUE, "slower": RED, "within noise": GREY, "unknown": ORANGE}
_MOST_ROWS, _MOST_OPS = 40, 6


_COLOURS = cycle(
    [BLUE, ORANGE, GREEN, PURPLE, SKY, RED, *(to_hex(colour) for colour in color_sequences["tab20b"][::2])]
)


@cache
def _colour_of(parameter: str) -> str:
    """It keeps the one that it first got, so that the colours stand still while a slider moves."""
    return next(_COLOURS)


@picture
def explained(results: Mapping[str, Any]) -> Figure:
    """The modelled time of each plan, divided among the device's parameters that account for it."""
    owed = pd.DataFrame({name: pd.Series(r.shares) * r.seconds * 1e6 for name, r in results.items()}).fillna(0).T
    largest = owed.max().nlargest(5)
    named = sorted(largest.index[largest > 0.005 * owed.sum(axis=1).max()])
    owed = owed[named].assign(**{"the rest": owed.drop(columns=named).sum(axis=1)})
    figure = Figure((WIDTH, 1.4 + 0.55 * len(owed)))
    axes, starts = figure.subplots(), owed.cumsum(axis=1) - owed
    for name in owed:
        if owed[name].any():
            colour = GREY if name == "the rest" else _colour_of(name)
            axes.barh(range(len(owed)), owed[name], left=starts[name], color=colour, label=name)
    for place, result in enumerate(results.values()):
        axes.annotate(
            duration(result.seconds), (result.seconds * 1e6, place), (5, 0), textcoords="offset points", va="center"
        )
    axes.set_yticks(range(len(owed)), [f"{name}:\n{result.kernel}" for name, result in results.items()])
    axes.set(xlabel="us for one call (modelled)", xlim=(0, owed.sum(axis=1).max() * 1.13), ylim=(len(owed) - 0.5, -0.5))
    figure.legend(loc="outside lower center", ncols=3)
    return figure


@picture
def breakdown(estimate: Any) -> Figure:
    """For each test, the ops that take the most time, and the device parameter that limits each."""
    figure = Figure((WIDTH, 0.5 + 1.85 * len(estimate)))
    panels = figure.subplots(len(estimate), sharex=True, squeeze=False)[:, 0]
    for axes, rate in zip(panels, estimate, strict=True):
        ops = rate.ops[:_MOST_OPS]
        rough = [op["kernel"] in ("roofline", "cpu") for op in ops]
        bars = axes.barh(
            [short(op["op"], 36) for op in ops], [100 * op["share"] for op in ops], color=np.where(rough, SKY, BLUE)
        )
        axes.bar_label(bars, [op["bound"] for op in ops], padding=4, fontsize=8.5)
        axes.set(title=f"{rate.test}: {rate.tokens_per_s:,.1f} tokens/s", ylim=(len(ops) - 0.5, -0.5))
    panels[-1].set(xlabel="% of the time (modelled)", xlim=(0, 132 * max(rate.ops[0]["share"] for rate in estimate)))
    return figure


@picture
def intervals(table: pd.DataFrame, provenance: str) -> Figure:
    """Speedups with their intervals. The table has label, speedup, low and high, and perhaps a verdict."""
    left_out = max(len(table) - _MOST_ROWS, 0)
    table = table.loc[np.log(table["speedup"]).abs().nlargest(_MOST_ROWS).index.sort_values()].reset_index(drop=True)
    table = table.astype({"low": float, "high": float})
    figure = Figure((WIDTH, 1.3 + 0.27 * len(table)))
    axes = figure.subplots()
    for verdict, rows in table.groupby("verdict") if "verdict" in table else [("", table)]:
        colour = _VERDICTS.get(str(verdict), BLUE)
        axes.hlines(rows.index, rows["low"], rows["high"], color=colour)
        axes.plot(rows["speedup"].to_numpy(), rows.index, color=colour, label=verdict, **MARKERS[provenance])
    axes.axvline(1, color="black", linewidth=0.8)
    least, most = min(table["speedup"].min(), 1), max(table["speedup"].max(), 1)
    axes.set_xlim(max(axes.get_xlim()[0], least / 2), min(axes.get_xlim()[1], most * 2))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}x"))
    axes.set_yticks(table.index, map(short, table["label"]))
    axes.set(xlabel=f"speedup ({provenance})" + f"; {left_out:,} smaller changes are not drawn" * bool(left_out))
    axes.set_ylim(len(table) - 0.5, -0.5)
    if "verdict" in table:
        figure.legend(loc="outside lower center", ncols=4, title="verdict")
    return figure


@picture
def agreement(cells: pd.DataFrame) -> Figure:
    """Each published rate against its prediction by a fit that had not seen it.

    The table has study, published and left_out.
    """
    figure = Figure((WIDTH, 4.2))
    axes = figure.subplots()
    axes.axhspan(0.88, 1.12, color=GREY, alpha=0.15, linewidth=0, label="within 12%")
    axes.axhline(1, color="black", linewidth=0.8)
    looks = zip(cycle([BLUE, SKY, RED, ORANGE, GREEN, PURPLE]), cycle("osv^P<"))
    for (study, own), (colour, marker) in zip(cells.groupby("study", sort=False), looks, strict=False):
        axes.plot(
            own["published"],
            own["left_out"] / own["published"],
            marker,
            color=colour,
            markerfacecolor="none",
            label=study,
        )
    log_log(axes)
    axes.yaxis.set_major_locator(LogLocator(subs=(0.6, 0.8, 1, 1.25, 1.5, 2)))
    axes.set(xlabel="tokens/s (published)", ylabel="modelled, left out / published")
    figure.legend(loc="outside lower center", ncols=3)
    return figure
