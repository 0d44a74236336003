"""Bars: where modelled time goes, and timings made on this machine."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from kernelbook.book.plots.style import (
    BLUE,
    GREEN,
    GREY,
    MEASURED,
    ORANGE,
    PUBLISHED,
    PURPLE,
    RED,
    WIDTH,
    log_log,
    picture,
)
from kernelbook.text import duration


def _stacked(axes: Axes, table: pd.DataFrame) -> np.ndarray:
    """A bar for each row, in pairs from the top down. Gives their places."""
    places = np.arange(len(table)) + np.arange(len(table)) // 2 * 0.5
    starts = table.cumsum(axis=1) - table
    for cause, colour in zip(table, (ORANGE, RED, PURPLE, GREY, BLUE), strict=False):
        if table[cause].any():
            axes.barh(places, table[cause], left=starts[cause], color=colour, label=cause)
    axes.invert_yaxis()
    return places


@picture
def causes(seconds: pd.DataFrame, published: pd.DataFrame | None = None) -> Figure:
    """Modelled seconds of each prompt, before and after, divided by cause."""
    figure = Figure((WIDTH, 1.3 + 0.34 * len(seconds)))
    axes = figure.subplots()
    places = _stacked(axes, seconds)
    if published is not None:
        times = [tokens / published[variant][tokens] for tokens, variant in seconds.index]
        axes.plot(times, places, color="white", label="published total", **PUBLISHED)
    axes.set_yticks(places, [f"{tokens} tokens, {variant}" for tokens, variant in seconds.index])
    axes.set_xlabel("seconds (modelled)")
    figure.legend(loc="outside lower center", ncols=3)
    return figure


@picture
def shares(seconds: Mapping[str, pd.DataFrame]) -> Figure:
    """For each pass, its modelled time before and after by cause, as a share of the time before."""
    figure = Figure((WIDTH, 1.2 + 0.62 * len(seconds)))
    axes, table = figure.subplots(), pd.concat({n: 100 * own / own.loc["before"].sum() for n, own in seconds.items()})
    places = _stacked(axes, table)
    axes.set_yticks(places, [f"{title}, {variant}" for title, variant in table.index])
    axes.set(xlabel="% of the time before the change (modelled)", xlim=(0, 101))
    figure.legend(loc="outside lower center", ncols=3)
    return figure


@picture
def ladder(ladders: Mapping[str, pd.DataFrame]) -> Figure:
    """Each step's modelled time with its 80% interval, beside its published time.

    A table has a row for each step, by its label, with `seconds`, `low`, `high` and `published`, which may be NaN.
    """
    heights = [len(steps) for steps in ladders.values()]
    figure = Figure((WIDTH, 0.7 + 0.55 * len(heights) + 0.27 * sum(heights)))
    panels = figure.subplots(len(heights), height_ratios=heights, squeeze=False)[:, 0]
    for axes, (title, steps) in zip(panels, ladders.items(), strict=True):
        ms, places = steps[["seconds", "low", "high", "published"]] * 1e3, np.arange(len(steps))
        spread = ms["seconds"] - ms["low"], ms["high"] - ms["seconds"]
        label = "modelled, with its 80% interval"
        axes.barh(places, ms["seconds"], 0.7, xerr=spread, color=(BLUE, 0.45), ecolor=BLUE, label=label)
        axes.plot(ms["published"], places, color="white", label="published", **PUBLISHED)
        for place, (step, end) in enumerate(zip(steps.itertuples(), ms.max(axis=1), strict=True)):
            text = duration(step.seconds) + ("" if np.isnan(step.published) else f" (◇ {duration(step.published)})")
            axes.annotate(text, (end, place), (7, 0), textcoords="offset points", va="center", fontsize=8.5)
        least, most = ms.min(axis=None) / 1.5, ms.max(axis=None)
        log_log(axes)
        axes.set(title=title, yscale="linear", xlim=(least, most * (most / least) ** 0.3))
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.set_yticks(places, steps.index)
        axes.invert_yaxis()
    panels[-1].set_xlabel("ms for one call, on a logarithmic scale")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=2)
    return figure


@picture
def timings(table: pd.DataFrame) -> Figure:
    """Times measured on this machine, with their quartiles: the ideas on trial in green, their rivals in grey."""
    groups = [(tokens, rows.droplevel("tokens")) for tokens, rows in table.groupby(level="tokens")]
    figure = Figure((WIDTH, 0.65 * len(groups) + 0.25 * len(table)))
    panels = figure.subplots(len(groups), height_ratios=[len(rows) for _, rows in groups], squeeze=False)[:, 0]
    for axes, (tokens, rows) in zip(panels, groups, strict=True):
        ms = rows[["seconds", "low", "high"]] * 1e3
        spread = ms["seconds"] - ms["low"], ms["high"] - ms["seconds"]
        axes.barh(rows.index, ms["seconds"], xerr=spread, color=np.where(rows["peer"], GREY, GREEN), **MEASURED)
        for place, (seconds, high) in enumerate(zip(rows["seconds"], ms["high"], strict=True)):
            axes.annotate(duration(seconds), (high, place), (5, 0), textcoords="offset points", va="center")
        title = "1 token" if tokens == 1 else f"{tokens} tokens"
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
    for place, row in enumerate(summary.index[:-1]):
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
    axes.set(xlim=least / 1.1, xlabel=f"speed against the fastest of {peers} (measured here)")
    means = ["no ratio, machine busy" if np.isnan(ratio) else f"{ratio:.2f}x" for ratio in summary["ratio"]]
    axes.set_yticks(range(len(summary)), [f"{row}: {mean}" for row, mean in zip(summary.index, means, strict=True)])
    axes.invert_yaxis()
    figure.legend(loc="outside lower center", ncols=3, markerscale=0.7)
    return figure
