"""Sweeps over the number of tokens."""

from collections.abc import Mapping

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from kernelbook.book.plots.style import (
    BLUE,
    GREY,
    LEFT_OUT,
    PUBLISHED,
    RED,
    SKY,
    VARIANTS,
    WIDTH,
    log_log,
    picture,
    short,
)
from kernelbook.text import duration


@picture
def speedup(modelled: pd.DataFrame, published: pd.DataFrame | None = None, *, of: str = "") -> Figure:
    """Tokens per second before and after, and their ratio, against the length of the prompt."""
    figure = Figure((WIDTH, 3.9))
    rates, ratios = _before_and_after(figure, modelled, published)
    rates.set(title=f"Prefill rate {of and 'of'} {of}", xlabel="prompt, tokens", ylabel="tokens/s", xlim=0, ylim=0)
    ratios.set_xlabel("prompt, tokens")
    return figure


@picture
def plan_speedups(plans: pd.DataFrame) -> Figure:
    """Each plan's modelled speedup over the first, with its 80% interval.

    The table has seconds, speedup, low and high, by label.
    """
    figure = Figure((WIDTH, 1 + 0.36 * len(plans)))
    axes = figure.subplots()
    places = range(len(plans))
    axes.barh(places, plans["speedup"], 0.62, color=[GREY] + [SKY] * (len(plans) - 1))
    axes.hlines(places, plans["low"], plans["high"], color="black", linewidth=1)
    for place, row in enumerate(plans.to_dict("records")):
        text = f"{row['speedup']:.2f}x, {duration(row['seconds'])}"
        axes.annotate(text, (row["high"], place), (5, 0), textcoords="offset points", va="center")
    axes.axvline(1, color="black", linewidth=0.8, linestyle=":")
    axes.set_yticks(places, map(short, plans.index))
    axes.set(xlim=(0, plans["high"].max() * 1.2), ylim=(len(plans) - 0.5, -0.5))
    axes.set_xlabel(f"speedup over {short(plans.index[0], 30)} (modelled, with its 80% interval)")
    return figure


@picture
def op_speedup(modelled: pd.DataFrame, published: pd.DataFrame | None = None) -> Figure:
    """The time of one op before and after, and their ratio, against the number of tokens."""

    def in_us(table: pd.DataFrame) -> pd.DataFrame:
        return table.assign(**(table.filter(regex="^(before|after)") * 1e6).to_dict("series"))

    figure = Figure((WIDTH, 3.9))
    times, ratios = _before_and_after(figure, in_us(modelled), None if published is None else in_us(published))
    log_log(times)
    times.set(title="Time of one call", xlabel="tokens", ylabel="us")
    ratios.set_xlabel("tokens")
    return figure


def _before_and_after(figure: Figure, modelled: pd.DataFrame, published: pd.DataFrame | None) -> tuple[Axes, Axes]:
    sides, ratios = figure.subplots(1, 2, sharex=True)
    for axes, column, colour in [(sides, *variant) for variant in VARIANTS.items()] + [(ratios, "speedup", BLUE)]:
        axes.plot(modelled[column], color=colour, label=column)
        if f"{column}_low" in modelled:
            band = modelled[f"{column}_low"], modelled[f"{column}_high"]
            axes.fill_between(modelled.index, *band, color=colour, alpha=0.15, linewidth=0)
        if published is not None:
            axes.plot(published[f"{column}_left_out"].rename(None), color=colour, **LEFT_OUT)
            axes.plot(published[column].rename(None), color=colour, **PUBLISHED)
    ratios.axhline(1, color="black", linewidth=0.8)
    ratios.set(title="Speedup", ylabel="speedup")
    sides.legend(loc="lower right")
    keys = [Line2D([], [], color=GREY, label="modelled"), Patch(color=GREY, alpha=0.25, label="80% interval")]
    if published is not None:
        keys.append(Line2D([], [], color=GREY, label="modelled, with this length left out", **LEFT_OUT))
        keys.append(Line2D([], [], color=GREY, label="published", **PUBLISHED))
    figure.legend(handles=keys, loc="outside lower center", ncols=len(keys))
    return sides, ratios


@picture
def kernel_times(seconds: pd.DataFrame, limits: Mapping[str, int]) -> Figure:
    """Each kernel's modelled time against the number of tokens, with the range in which each should run."""
    figure = Figure((WIDTH, 3.8))
    axes, left, end = figure.subplots(), 0.9, seconds.index[-1] * 1.1
    top = seconds.median(axis=1).max() * 1e3 * 6
    for kernel, colour in zip(seconds, (SKY, RED, BLUE), strict=False):
        axes.plot(seconds[kernel] * 1e3, color=colour, marker=".", label=kernel)
        limit = limits.get(kernel, end)
        right = limit + 0.5 if limit < seconds.index[-1] else end
        if right > left:
            axes.axvspan(left, right, color=colour, alpha=0.08, linewidth=0)
            if right > 1.8 * left:
                axes.text(
                    (left * right) ** 0.5,
                    1.02,
                    f"use {kernel}",
                    color=colour,
                    ha="center",
                    transform=axes.get_xaxis_transform(),
                )
            left = right
    log_log(axes)
    axes.set_xticks([2**power for power in range(10)])
    axes.set_xticks([], minor=True)
    axes.set_yticks([m * 10.0**e for e in range(-2, 7) for m in (1, 2, 5)])
    axes.set(xlim=(0.9, end), ylim=(seconds.to_numpy().min() * 1e3 / 1.3, top))
    axes.set(xlabel="tokens in the micro-batch", ylabel="all layers' products, ms (modelled)")
    figure.legend(loc="outside lower center", ncols=len(seconds.columns))
    return figure
