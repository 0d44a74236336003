"""Sweeps: curves over one setting, and grids of cells over two."""

from collections.abc import Mapping, Sequence
from itertools import cycle

import numpy as np
import pandas as pd
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import FuncFormatter, MaxNLocator

from kernelbook.book.plots.style import (
    BLUE,
    GREEN,
    GREY,
    LEFT_OUT,
    ORANGE,
    PUBLISHED,
    PURPLE,
    RED,
    SKY,
    VARIANTS,
    WIDTH,
    picture,
)


@picture
def curves(
    panels: Mapping[str, pd.DataFrame],
    x: str,
    y: str,
    *,
    log_x: bool = False,
    level: float | None = None,
    published: Mapping[str, float] | None = None,
) -> Figure:
    """A line for each column of each table, against its index. `level` is a value to compare with.

    `published` has a value for some panels, which belongs to no known place on the axis.
    Columns NAME_low and NAME_high become a band around the line NAME.
    """
    figure = Figure((WIDTH, 3.8))
    all_axes = figure.subplots(1, len(panels), squeeze=False)[0]
    colours, spare = dict(VARIANTS), cycle([BLUE, ORANGE, GREEN, PURPLE, SKY, GREY])
    lines = {}
    for axes, (title, table) in zip(all_axes, panels.items(), strict=True):
        for name in table.columns[~table.columns.str.endswith(("_low", "_high"))]:
            while name not in colours:
                if (colour := next(spare)) != BLUE or "after" not in table:
                    colours[name] = colour
            (lines[name],) = axes.plot(table[name].dropna(), color=colours[name], marker=".", label=name)
            if any(
                table[name].equals(table[other]) or np.allclose(table[name], table[other], 2e-3)
                for other in lines
                if other != name and other in table
            ):
                lines[name].set(linestyle=(0, (3, 4)), marker="")  # so that the line below it shows
            if f"{name}_low" in table:
                band = table[[f"{name}_low", f"{name}_high"]].dropna()
                axes.fill_between(band.index, *band.to_numpy().T, color=colours[name], alpha=0.15, linewidth=0)
        if published and title in published:
            label = "published, at an unknown length"
            ends = table.index[[0, -1]], [published[title]] * 2
            (lines[label],) = axes.plot(*ends, color=GREY, label=label, **PUBLISHED | {"linestyle": "--"})
        if log_x:
            axes.set_xscale("log", base=2)
        else:
            axes.xaxis.set_major_locator(MaxNLocator(8 // len(panels) + 1, integer=True))
        axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,g}"))
        if level is None:
            axes.set_ylim(0)
        else:
            axes.axhline(level, color="black", linewidth=0.8)
        axes.set(title=title, xlabel=x)
    all_axes[0].set_ylabel(y)
    figure.legend(handles=lines.values(), loc="outside lower center", ncols=2 if max(map(len, lines)) > 24 else 4)
    return figure


@picture
def cells(table: pd.DataFrame, noise: float) -> Figure:
    """Published rates and speedups, each beside the prediction of a fit that left its device and model out."""
    pairs = table.index.droplevel("test").unique()
    figure = Figure((WIDTH, 1.3 + 0.28 * len(pairs)))
    panels = figure.subplots(1, 4, sharey=True)
    for number, (test, phase) in enumerate({"pp": "Prefill", "tg": "Decode"}.items()):
        own, places = table.xs(test, level="test").loc[pairs], np.arange(len(pairs))
        rates, ratios = panels[number], panels[2 + number]
        for axes, column in ((rates, "after"), (ratios, "speedup")):
            axes.hlines(places, own[column], own[f"{column}_left_out"], color=GREY, linewidth=1)
            axes.plot(own[column].to_numpy(), places, color=BLUE, **PUBLISHED)
            axes.plot(own[f"{column}_left_out"].to_numpy(), places, color=BLUE, **LEFT_OUT)
        rates.set(title=f"{phase}, after", xlabel="tokens/s", xlim=(0, own["after"].max() * 1.15))
        ratios.axvspan(1 - noise, 1 + noise, color=GREY, alpha=0.2, linewidth=0)
        ratios.axvline(1, color="black", linewidth=0.8)
        ratios.set(title=f"{phase} speedup", xlabel="speedup", xlim=(0.94, table["speedup"].max() + 0.02))
    panels[0].set_yticks(places, [f"{model}, {device}" for device, model in pairs])
    panels[0].invert_yaxis()
    keys = [
        Line2D([], [], color=BLUE, label="published", **PUBLISHED),
        Line2D([], [], color=BLUE, label="modelled, with this row left out", **LEFT_OUT),
        Patch(color=GREY, alpha=0.2, label="within noise"),
    ]
    figure.legend(handles=keys, loc="outside lower center", ncols=len(keys))
    return figure


_VERDICT_COLOURS = [(BLUE, 0.5), (ORANGE, 0.5), (RED, 0.7), (GREY, 0.25)]


@picture
def verdicts(
    panels: Mapping[str, pd.DataFrame], names: Sequence[str], texts: Mapping[str, pd.DataFrame] | None = None
) -> Figure:
    """A grid of shapes for each panel. A cell holds its verdict's place among `names`, and may show a text."""
    figure = Figure((WIDTH, 1.5 + 0.3 * min(max(len(grid) for grid in panels.values()), 10)))
    all_axes = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    for axes, (title, grid) in zip(all_axes, panels.items(), strict=True):
        axes.pcolormesh(
            grid,
            cmap=ListedColormap(_VERDICT_COLOURS),
            vmin=-0.5,
            vmax=len(_VERDICT_COLOURS) - 0.5,
            edgecolor="white",
            linewidth=0.4,
        )
        for axis, labels in ((axes.xaxis, grid.columns), (axes.yaxis, grid.index)):
            shown = np.arange(len(labels))[:: -(-len(labels) // 9)]
            axis.set_ticks(shown + 0.5, [f"{label:,}" for label in labels[shown]], fontsize=8.5)
        for (row, column), text in np.ndenumerate(texts[title]) if texts else ():
            axes.text(column + 0.5, row + 0.5, text, ha="center", va="center", fontsize=7.5)
        axes.set(title=title, xlabel=grid.columns.name)
    all_axes[0].set_ylabel(grid.index.name)
    keys = [Patch(color=colour, label=name) for name, colour in zip(names, _VERDICT_COLOURS, strict=False)]
    figure.legend(handles=keys, loc="outside lower center", ncols=len(keys))
    return figure
