"""A dot for each row, with its interval."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from kernelbook.book.plots.style import BLUE, GREY, LEFT_OUT, MARKERS, ORANGE, PUBLISHED, RED, WIDTH, picture, short

_VERDICTS = {"faster": BLUE, "slower": RED, "within noise": GREY, "unknown": ORANGE}
_MOST_ROWS = 40
_LOOKS = {
    "modelled": {"color": BLUE, "label": "modelled", **MARKERS["modelled"], "zorder": 6},
    "left_out": {"color": BLUE, "label": "modelled, with this row left out", **LEFT_OUT},
    "published": {"color": GREY, "label": "published", **PUBLISHED},
}


@picture
def dots(panels: Mapping[str, pd.DataFrame], *, log: bool = False, level: float | None = None) -> Figure:
    """Modelled figures beside published ones. A panel's key names its axis, and `level` is a value to compare with.

    A table has any of `modelled` with its `low` and `high`, `left_out` and `published`, by label.
    A `note` stands right of its row. Tables with the same labels stand side by side.
    """
    tables = list(panels.values())
    if all(table.index.equals(tables[0].index) for table in tables):
        figure = Figure((WIDTH, 1.2 + 0.26 * len(tables[0])))
        all_axes = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    else:
        heights = [len(table) for table in tables]
        figure = Figure((WIDTH, 0.5 + 0.6 * len(tables) + 0.26 * sum(heights)))
        all_axes = figure.subplots(len(panels), height_ratios=heights)
    keys: dict[str, Artist] = {}
    for axes, (title, table) in zip(all_axes, panels.items(), strict=True):
        places = np.arange(len(table))
        if "low" in table:
            axes.hlines(places, table["low"], table["high"], color=(BLUE, 0.3), linewidth=7, label="80% interval")
        for column in table.columns.intersection(list(_LOOKS)):
            axes.plot(table[column].to_numpy(), places, **_LOOKS[column])
        for place, note in enumerate(table.get("note", pd.Series()).fillna("")):
            edge = axes.get_yaxis_transform()
            axes.annotate(note, (1, place), (6, 0), edge, "offset points", va="center", fontsize=8.5)
        if level is not None:
            axes.axvline(level, color="black", linewidth=0.8)
        if log:
            axes.set_xscale("log")
            low, high = axes.get_xlim()
            axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high / low < 300 / len(panels) ** 2 else (1, 3)))
            axes.xaxis.set_minor_formatter(NullFormatter())
        axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,g}"))
        axes.set(xlabel=title, ylim=(len(table) - 0.5, -0.5))
        axes.set_yticks(places, [short(label, 44) for label in table.index])
        axes.grid(color=(GREY, 0.2))
        keys |= {label: handle for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)}
    figure.legend(handles=keys.values(), loc="outside lower center", ncols=len(keys))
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
