"""The roofline."""

from collections.abc import Collection

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from kernelbook.plots.style import GREY, ORANGE, PUBLISHED, SKY, VARIANTS, WIDTH, log_log, picture


def _ceilings(axes: Axes, peaks: tuple[float, float], intensity: pd.Series, bottom: float) -> None:
    """With room for points of these intensities, down to `bottom` GFLOP/s."""
    peak, bandwidth = np.divide(peaks, 1e9)
    ridge = peak / bandwidth
    left, right = min(intensity.min(), ridge) / 2, max(intensity.max(), ridge) * 4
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
