"""Bars: where modelled time goes, and timings made on this machine."""

from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import color_sequences
from matplotlib.colors import to_hex
from matplotlib.figure import Figure

from kernelbook.book.plots.style import COLOURS, GREEN, GREY, MEASURED, PUBLISHED, PURPLE, RED, WIDTH, picture, short
from kernelbook.design.explanation import explain
from kernelbook.design.plan import Plan
from kernelbook.text import duration

_REST = "the rest"
_IN_EVERY_PICTURE = {_REST: GREY, "starting the op (launch)": PURPLE}
_MANY_COLOURS = [*(colour for colour in COLOURS if colour != PURPLE), *map(to_hex, color_sequences["tab20b"][::2])]


def _stacked(table: pd.DataFrame, x: str) -> tuple[Figure, np.ndarray]:
    """With the places of the bars. Those that share the first level of their index stand together."""
    groups = pd.factorize(table.index.get_level_values(0))[0] * (table.index.nlevels > 1)
    places = np.arange(len(table)) + groups / 2
    drawn = table.columns[table.any()]
    figure = Figure((WIDTH, 1.3 + 0.33 * places[-1] + 0.1 * len(drawn)))
    axes, starts = figure.subplots(), table.cumsum(axis=1) - table
    spare = cycle(_MANY_COLOURS)
    for name in drawn:
        colour = _IN_EVERY_PICTURE.get(name) or next(spare)
        axes.barh(places, table[name], left=starts[name], color=colour, label=name)
    labels = [", ".join(map(str, label)) if isinstance(label, tuple) else label for label in table.index]
    axes.set_yticks(places, [short(label, 44) for label in labels])
    axes.set(xlabel=x, xlim=(0, table.sum(axis=1).max() * 1.13), ylim=(places[-1] + 0.6, -0.6))
    return figure, places


def _with_a_key(figure: Figure) -> Figure:
    _, labels = figure.axes[0].get_legend_handles_labels()
    figure.legend(loc="outside lower center", ncols=2 if max(map(len, labels)) > 30 else 3)
    return figure


@picture
def bars(table: pd.DataFrame, x: str, published: pd.Series | None = None) -> Figure:
    """A bar for each row, divided among the columns. `published` has totals to compare with."""
    figure, places = _stacked(table.fillna(0), x)
    if published is not None:
        totals = published.reindex(table.index).to_numpy()
        figure.axes[0].plot(totals, places, color="white", label="published total", **PUBLISHED)
    return _with_a_key(figure)


@picture
def explained(results: Mapping[str, Any]) -> Figure:
    """The modelled time of plans or their explanations, by label, divided among the device's parameters."""
    owed = {}
    for label, given in results.items():
        result = explain(given) if isinstance(given, Plan) else given
        shares = pd.Series(result.shares).rename(result.plan.device_hardware.in_words)
        owed[f"{label}: {result.kernel}"] = shares * result.seconds * 1e6
    us = pd.DataFrame(owed).fillna(0).T
    largest = us.max().nlargest(7)
    named = list(largest.index[largest > 0.005 * us.sum(axis=1).max()])
    us = us[named].assign(**{_REST: us.drop(columns=named).sum(axis=1)})
    figure, places = _stacked(us, "us for one call (modelled)")
    for place, total in zip(places, us.sum(axis=1), strict=True):
        figure.axes[0].annotate(duration(total / 1e6), (total, place), (5, 0), textcoords="offset points", va="center")
    return _with_a_key(figure)


@picture
def timings(table: pd.DataFrame) -> Figure:
    """The table of `benchmark`, with its quartiles: ours in green, and the peers in grey."""
    groups = [(tokens, rows.droplevel("tokens")) for tokens, rows in table.groupby(level="tokens")]
    figure = Figure((WIDTH, 0.65 * len(groups) + 0.25 * len(table)))
    panels = figure.subplots(len(groups), height_ratios=[len(rows) for _, rows in groups], squeeze=False)[:, 0]
    for axes, (tokens, rows) in zip(panels, groups, strict=True):
        ms = rows[["seconds", "low", "high"]] * 1e3
        spread = ms["seconds"] - ms["low"], ms["high"] - ms["seconds"]
        axes.barh(rows.index, ms["seconds"], xerr=spread, color=np.where(rows["peer"], GREY, GREEN), **MEASURED)
        for place, (seconds, high) in enumerate(zip(rows["seconds"], ms["high"], strict=True)):
            axes.annotate(duration(seconds), (high, place), (5, 0), textcoords="offset points", va="center")
        title = "1 token" if tokens == 1 else f"{tokens:,} tokens"
        if "disturbance" in rows and rows["disturbance"].max():
            title += ", while this machine was busy: not to be compared"
        axes.set(title=title, xlim=(0, ms["high"].max() * 1.15))
        axes.invert_yaxis()
    panels[-1].set_xlabel("ms for one call (measured here)")
    return figure


@picture
def benchmark(results: Sequence[Mapping[str, Any]], summary: pd.DataFrame) -> Figure:
    """For each row of the benchmark: its geometric mean against the fastest peer, each of its cases, and its target."""
    figure = Figure((WIDTH, 1.3 + 0.42 * len(summary)))
    axes, table = figure.subplots(), pd.DataFrame(results).astype({"ratio": float})
    least, most = np.nanmin([1, *table["ratio"]]), np.nanmax([1.5, *table["ratio"]])  # a disturbed case has NaN
    axes.barh(summary.index, summary["ratio"] - 1, left=1, color=(GREEN, 0.6), label="geometric mean", **MEASURED)
    for place, row in enumerate(summary.index):
        ratios = table["ratio"][table["row"] == row]
        spread = np.linspace(-0.3, 0.3, len(ratios) + 2)[1:-1]
        axes.plot(ratios, place + spread, ".", color="black", markersize=4, label=None if place else "one case")
    axes.plot(summary["target"], summary.index, "|", color=RED, markersize=22, markeredgewidth=2, label="target")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log")
    ticks = [tick for tick in (0.25, 0.5, 0.75, 1, 1.5, 2, 3, 4, 6, 8) if tick <= 1.2 * most]
    axes.set_xticks(ticks, [f"{tick:g}x" for tick in ticks], minor=False)
    axes.set_xticks([], minor=True)
    peers = ", ".join(dict.fromkeys(name.split()[0] for result in results for name in result["peers"]))
    axes.set(xlim=least / 1.1, xlabel=f"speed against the fastest of {peers}\n(measured here)")
    means = ["no ratio, machine busy" if np.isnan(ratio) else f"{ratio:.2f}x" for ratio in summary["ratio"]]
    axes.set_yticks(range(len(summary)), [f"{row}: {mean}" for row, mean in zip(summary.index, means, strict=True)])
    axes.invert_yaxis()
    figure.legend(loc="outside lower center", ncols=3, markerscale=0.7)
    return figure
