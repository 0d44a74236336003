"""How local memory is divided, and what other divisions would cost."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from kernelbook.book.plots.style import BLUE, GREEN, GREY, ORANGE, PURPLE, RED, SKY, WIDTH, picture

_MIB = 2**20
_COLOURS = {
    **dict.fromkeys(["activations", "Q tiles"], PURPLE),
    **dict.fromkeys(["staging", "raw Q", "scores", "probabilities"], SKY),
    **dict.fromkeys(["raw weights", "weight ring", "raw K", "raw V"], GREEN),
    **dict.fromkeys(["f16 weights", "K tiles", "V tiles"], ORANGE),
    **dict.fromkeys(["output", "O tiles"], RED),
    "diagonal": BLUE,
}


@picture
def memory_map(plans: Mapping[str, Any]) -> Figure:
    """Each plan's buffers at their addresses. One that reuses the bytes of others is drawn beneath them."""
    figure = Figure((WIDTH, 1 + 0.85 * len(plans)))
    panels = figure.subplots(len(plans), sharex=True, squeeze=False)[:, 0]
    size = max(max(plan.local_bytes, plan.places[0].size) for plan in plans.values())
    unlabelled: dict[str, dict[str, None]] = {}
    for axes, (title, plan) in zip(panels, plans.items(), strict=True):
        for number, buffer in enumerate(plan.local_buffers):
            name, end = buffer.name.rstrip(" 0123456789"), buffer.offset + buffer.size
            lane = any(b.offset < end and buffer.offset < b.offset + b.size for b in plan.local_buffers[:number])
            colour, middle = _COLOURS.get(name, GREY), (buffer.offset + end) / 2 / _MIB
            axes.barh(lane, buffer.size / _MIB, 0.9, buffer.offset / _MIB, color=(colour, 0.55), edgecolor="white")
            if buffer.size / size > 0.0085 * len(name):
                axes.text(middle, lane, name, ha="center", va="center", fontsize=8.5)
            else:
                unlabelled.setdefault(colour, {})[name if name in _COLOURS else "other"] = None
        axes.axvline(plan.places[0].size / _MIB, color="black", linewidth=1)
        axes.set(title=f"{title}: {plan.local_bytes:,} B", yticks=[], ylim=(1.5, -0.5), xlim=(0, size / _MIB * 1.005))
        axes.spines["left"].set_visible(False)
    panels[-1].set_xlabel(f"address in {plan.places[0].name}, MiB")
    keys = [Patch(color=(colour, 0.55), label=", ".join(names)) for colour, names in unlabelled.items()]
    figure.legend(handles=keys, loc="outside lower center", ncols=3)
    return figure


@picture
def chunk_map(chunks: pd.DataFrame) -> Figure:
    """Every chunk that fits, coloured by the solver's cost and by modelled time, each against its own least."""
    figure = Figure((WIDTH, 3.9))
    panels = figure.subplots(1, 2, sharey=True)
    scale, marks = LogNorm(1, 4), {"the solver's choice": ("o", chunks["chosen"].idxmax())}
    marks["the fastest, as modelled"] = "*", chunks["seconds"].idxmin()
    titles = {"cost": "The solver's cost", "seconds": "Time (modelled)"}
    for axes, (column, title) in zip(panels, titles.items(), strict=True):
        grid = (chunks[column] / chunks[column].min()).unstack()
        cells = axes.imshow(grid, cmap="viridis_r", norm=scale, origin="lower", aspect="auto")
        for label, (marker, (tokens, rows)) in marks.items():
            place = grid.columns.get_loc(rows), grid.index.get_loc(tokens)
            axes.plot(*place, marker, color="white", markeredgecolor="black", markersize=10, label=label, clip_on=False)
        for axis, sizes in ((axes.xaxis, grid.columns), (axes.yaxis, grid.index)):
            ticks = np.unique(np.clip(MaxNLocator(6, integer=True).tick_values(0, len(sizes)), 0, len(sizes) - 1))
            axis.set_ticks(ticks, sizes[ticks.astype(int)])
        axes.set(title=title, xlabel="rows in a chunk")
    panels[0].set_ylabel("tokens in a block")
    bar = figure.colorbar(cells, ax=panels, label="times the least", extend="max")
    bar.set_ticks([1, 1.25, 1.5, 2, 3, 4], labels=["1", "1.25", "1.5", "2", "3", "4"])
    bar.minorticks_off()
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=2)
    return figure
