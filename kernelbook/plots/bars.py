"""Bars: where modelled time goes, and timings made on this machine."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from kernelbook.display import duration
from kernelbook.plots.style import BLUE, GREEN, GREY, MEASURED, ORANGE, PUBLISHED, PURPLE, RED, WIDTH, picture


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
        axes.set(title="1 token" if tokens == 1 else f"{tokens} tokens", xlim=(0, ms["high"].max() * 1.15))
        axes.invert_yaxis()
    panels[-1].set_xlabel("ms for one product (measured here)")
    return figure
