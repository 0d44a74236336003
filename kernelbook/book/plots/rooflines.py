"""The roofline."""

from collections.abc import Collection, Mapping
from itertools import cycle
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
    MARKERS,
    ORANGE,
    PUBLISHED,
    PURPLE,
    RED,
    SKY,
    VARIANTS,
    WIDTH,
    log_log,
    picture,
    short,
)


def _ceilings(axes: Axes, peaks: tuple[float, float], intensity: pd.Series, bottom: float) -> None:
    """With room for points of these intensities, down to `bottom` GFLOP/s."""
    peak, bandwidth = np.divide(peaks, 1e9)
    ridge = peak / bandwidth
    left, right = min(intensity.min(), ridge / 40) / 2, max(intensity.max(), ridge) * 4
    axes.fill_between([left, ridge], bottom, [left * bandwidth, peak], color=SKY, alpha=0.12, linewidth=0)
    axes.fill_between([ridge, right], bottom, peak, color=ORANGE, alpha=0.12, linewidth=0)
    axes.plot([left, ridge, right], [left * bandwidth, peak, peak], color="black", label="roofline")
    axes.text(right, peak * 1.12, f"{peak:,.0f} GFLOP/s", ha="right")
    middle = np.sqrt(left * ridge)
    axes.text(middle, middle * bandwidth * 1.2, f"DRAM, {bandwidth:.0f} GB/s", ha="right")
    axes.text(ridge / 1.1, bottom * 1.2, "limited by memory", ha="right", color=GREY)
    axes.text(ridge * 1.1, bottom * 1.2, "by arithmetic", color=GREY)
    log_log(axes)
    axes.set(xlim=(left, right), ylim=(bottom, peak * 2), xlabel="FLOP per byte", ylabel="GFLOP/s")


def _mark(axes: Axes, tokens: int, point: tuple[float, float]) -> None:
    axes.annotate("1 token" if tokens == 1 else str(tokens), point, (4, -15), textcoords="offset points", ha="center")


@picture
def roofline(peaks: tuple[float, float], modelled: pd.DataFrame, published: pd.DataFrame | None = None) -> Figure:
    """Arithmetic rate against FLOP per byte, under the ceilings of DRAM and of the arithmetic units.

    The tables give flops, bytes, and tokens/s before and after, by tokens.
    """
    figure = Figure((WIDTH, 4.2))
    axes = figure.subplots()
    bottom = min((modelled["flops"] * modelled[v] / modelled.index).min() for v in VARIANTS) / 1e9 / 2
    _ceilings(axes, peaks, modelled["flops"] / modelled["bytes"], bottom)
    for provenance, table, style in (("modelled", modelled, {"marker": "."}), ("published", published, PUBLISHED)):
        if table is not None:
            for variant, colour in VARIANTS.items():
                x, y = table["flops"] / table["bytes"], table["flops"] * table[variant] / table.index / 1e9
                axes.plot(x, y, color=colour, label=f"{variant}, {provenance}", **style)
    marked = modelled.iloc[[0, -1]] if published is None else published
    for tokens, row in zip(marked.index, marked.to_dict("records"), strict=True):
        rate = row["flops"] * min(row["before"], row["after"]) / tokens / 1e9
        _mark(axes, tokens, (row["flops"] / row["bytes"], rate))
    axes.set_xlabel("FLOP per byte, over one pass")
    axes.legend(loc="upper left")
    return figure


def _label(axes: Axes, points: pd.DataFrame) -> None:
    """Each label stands right of its point, and moves down until it is clear of those above it."""
    to_axes = axes.transData + axes.transAxes.inverted()
    placed: list[tuple[float, float]] = []
    for x, y, text in points.sort_values("y", ascending=False).to_numpy():
        across, up = to_axes.transform((x, y))
        across += 0.05
        for other_across, other_up in placed:
            if abs(across - other_across) < 0.1:
                up = min(up, other_up - 0.045)
        placed.append((across, up))
        line = {"arrowstyle": "-", "color": GREY, "linewidth": 0.6, "relpos": (0, 0.5)}
        axes.annotate(
            short(text, 24), (x, y), (across, up), textcoords="axes fraction", va="center", size=8.5, arrowprops=line
        )


@picture
def points(peaks: tuple[float, float], runs: Mapping[str, pd.DataFrame], provenance: str) -> Figure:
    """Arithmetic rate against FLOP per byte, under the ceilings of DRAM and of the arithmetic units.

    Each run has flops, bytes and seconds, and perhaps a label for each point.
    """
    figure = Figure((WIDTH, 4.2))
    axes, table = figure.subplots(), pd.concat(runs)
    x, y = table["flops"] / table["bytes"], table["flops"] / table["seconds"] / 1e9
    _ceilings(axes, peaks, x, min(y.min() / 3, peaks[0] / 1e11))
    axes.set_ylim(top=max(y.max(), peaks[0] / 1e9) * 2)
    for name, colour in zip(runs, cycle([ORANGE, GREEN, PURPLE]), strict=False):
        axes.plot(
            x[name], y[name], color=VARIANTS.get(name, colour), label=f"{name}, {provenance}", **MARKERS[provenance]
        )
    if "label" in table:
        _label(axes, pd.DataFrame({"x": x, "y": y, "text": table["label"]}).dropna())
    axes.legend(loc="upper left")
    return figure


@picture
def plan_points(peaks: tuple[float, float], plans: pd.DataFrame) -> Figure:
    """Each plan's modelled rate of arithmetic against its FLOP per byte, under the ceilings of the device.

    The table has flops, bytes and seconds, by label.
    """
    figure = Figure((WIDTH, 4.2))
    axes = figure.subplots()
    intensity = plans["flops"] / plans["bytes"]
    rate = plans["flops"] / plans["seconds"] / 1e9
    _ceilings(axes, peaks, intensity, rate.min() / 4)
    looks = zip(cycle([RED, ORANGE, GREEN, SKY, BLUE, PURPLE, GREY]), cycle("osD^vP"))
    for label, (colour, marker) in zip(plans.index, looks, strict=False):
        text = f"{short(label, 30)}: {rate[label]:,.0f} GFLOP/s"
        axes.plot(
            intensity[label], rate[label], marker, color=colour, markeredgecolor="white", markersize=8, label=text
        )
    axes.set_ylabel("GFLOP/s (modelled)")
    figure.legend(loc="outside right center")
    return figure


@picture
def op_rooflines(peaks: tuple[float, float], times: pd.DataFrame, marked: Collection[int] = ()) -> Figure:
    """A roofline for each op, with its modelled rate before and after as the tokens grow.

    The table gives flops, bytes, and seconds before and after, by (op, tokens).
    """
    names = times.index.unique("op")
    figure = Figure((WIDTH, 4))
    panels = figure.subplots(1, len(names), sharey=True, squeeze=False)[0]
    rates = times[list(VARIANTS)].rdiv(times["flops"] / 1e9, axis=0).assign(x=times["flops"] / times["bytes"])
    for axes, name in zip(panels, names, strict=True):
        own = rates.loc[name]
        _ceilings(axes, peaks, rates["x"], rates[list(VARIANTS)].to_numpy().min() / 4)
        for variant, colour in VARIANTS.items():
            axes.plot(own["x"], own[variant], color=colour, marker=".", label=f"{variant}, modelled")
        for tokens in own.index.intersection(list(marked)):
            _mark(axes, tokens, (own["x"][tokens], own["before"][tokens]))
        axes.set_title(name)
        axes.label_outer()
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    return figure


@picture
def level_roofline(
    peak: float, bandwidths: Mapping[str, float], runs: Mapping[str, pd.DataFrame], marked: bool = True
) -> Figure:
    """Arithmetic rate against FLOP per byte, under a ceiling for each level of memory.

    Each run gives flops, bytes and seconds by tokens. Its name ends in how it was found: modelled, published or
    measured here. Runs whose names start alike share a colour. If `marked`, the first one's ends are labelled.
    """
    figure = Figure((WIDTH, 4.7))
    axes, points = figure.subplots(), pd.concat(runs)
    x, y = points["flops"] / points["bytes"], points["flops"] / points["seconds"] / 1e9
    left, right = (
        min(x.min() / 2.5, peak / max(bandwidths.values()) / 5),
        max(x.max(), peak / min(bandwidths.values())) * 2,
    )
    log_log(axes)
    for axis, span in ((axes.xaxis, right / left), (axes.yaxis, peak / 1e9 / y.min())):
        axis.set_major_locator(LogLocator(subs=(1, 2, 5) if span < 20 else (1,)))
    axes.set(xlim=(left, right), ylim=(y.min() / 2, peak / 1e9 * 1.8), xlabel="FLOP per byte", ylabel="GFLOP/s")
    for name, bandwidth in bandwidths.items():
        start = max(left, y.min() / 2 * 1e9 / bandwidth)
        axes.plot(
            [start, peak / bandwidth, right],
            [start * bandwidth / 1e9, peak / 1e9, peak / 1e9],
            color="black",
            linewidth=0.9,
        )
        place = peak / bandwidth / 1.4
        slope = np.degrees(np.arctan(bandwidth / 1e9))
        text = f"{name}, {bandwidth / 1e9:,.0f} GB/s"
        axes.text(
            place,
            place * bandwidth / 1e9,
            text,
            rotation=slope,
            transform_rotates_text=True,
            rotation_mode="anchor",
            ha="right",
            va="bottom",
            fontsize=8.5,
            clip_on=True,
        )
    axes.text(right, peak / 1e9 * 1.1, f"{peak / 1e9:,.0f} GFLOP/s", ha="right")
    colours = dict(
        zip(dict.fromkeys(name.rpartition(",")[0] for name in runs), cycle([BLUE, RED, GREEN, PURPLE, GREY]))
    )
    styles: dict[str, Any] = {
        "modelled": {},
        "published": PUBLISHED,
        "from published times": PUBLISHED,
        "measured here": {"marker": "X", "linestyle": ":", "markersize": 8},
    }
    for name in runs:
        what, _, how = name.rpartition(", ")
        axes.plot(x[name], y[name], color=colours[what], label=name, **styles[how])
    first = next(iter(runs))
    for tokens in x[first].index[[0, -1]] if marked else ():
        axes.annotate(f"{tokens:,} tokens", (x[first][tokens], y[first][tokens]), (9, -4), textcoords="offset points")
    figure.legend(loc="outside lower center", ncols=2)
    return figure


@picture
def roofline_share(modelled: pd.DataFrame, published: pd.DataFrame) -> Figure:
    """The share of the DRAM roofline that a kernel reaches, as the tokens grow.

    Both tables give percentages before and after, by tokens.
    """
    figure = Figure((WIDTH, 3.2))
    axes = figure.subplots()
    axes.axhline(100, color="black", linewidth=0.9, label="all that DRAM can give")
    for variant, colour in VARIANTS.items():
        axes.plot(modelled[variant], color=colour, label=f"{variant}, modelled")
        axes.plot(published[variant], color=colour, label=f"{variant}, published", **PUBLISHED)
    for tokens, share in published["after"].items():
        axes.annotate(f"{share:.0f}%", (tokens, share), (0, 9), textcoords="offset points", ha="center")
    axes.set(xscale="log", xlabel="tokens", ylabel="% of the DRAM roofline", ylim=(0, 125))
    axes.set_xticks(published.index, [f"{tokens:,}" for tokens in published.index])
    axes.minorticks_off()
    figure.legend(loc="outside right center")
    return figure
