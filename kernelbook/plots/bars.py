"""Bars: where modelled time goes, and timings made on this machine."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from kernelbook.display import duration
from kernelbook.plots.style import BLUE, GREEN, GREY, MEASURED, ORANGE, PUBLISHED, PURPLE, RED, WIDTH, picture


@picture
def causes(seconds: pd.DataFrame, published: pd.DataFrame | None = None) -> Figure:
    """Modelled seconds of each prompt, before and after, divided by cause."""
    figure = Figure((WIDTH, 1.3 + 0.34 * len(seconds)))
    axes = figure.subplots()
    places = np.arange(len(seconds)) + np.arange(len(seconds)) // 2 * 0.5
    starts = seconds.cumsum(axis=1) - seconds
    for cause, colour in zip(seconds, (ORANGE, RED, PURPLE, GREY, BLUE), strict=False):
        axes.barh(places, seconds[cause], left=starts[cause], color=colour, label=cause)
    if published is not None:
        times = [tokens / published[variant][tokens] for tokens, variant in seconds.index]
        axes.plot(times, places, color="white", label="published total", **PUBLISHED)
    axes.set_yticks(places, [f"{tokens} tokens, {variant}" for tokens, variant in seconds.index])
    axes.invert_yaxis()
    axes.set_xlabel("seconds (modelled)")
    figure.legend(loc="outside lower center", ncols=3)
    return figure


@picture
def timings(table: pd.DataFrame) -> Figure:
    """Times measured on this machine, with their quartiles: our kernels in green, the libraries in grey."""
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
