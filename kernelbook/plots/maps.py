"""Maps of shapes, each cell coloured by a verdict."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from kernelbook.plots.style import BLUE, GREY, ORANGE, RED, WIDTH, picture

_COLOURS = [(BLUE, 0.5), (ORANGE, 0.5), (RED, 0.7), (GREY, 0.25)]


@picture
def verdicts(
    panels: Mapping[str, pd.DataFrame], names: Sequence[str], texts: Mapping[str, pd.DataFrame] | None = None
) -> Figure:
    """A grid of shapes for each panel. A cell holds its verdict's place among `names`, and may show a text."""
    figure = Figure((WIDTH, 1.5 + 0.3 * min(max(len(grid) for grid in panels.values()), 10)))
    all_axes = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    for axes, (title, grid) in zip(all_axes, panels.items(), strict=True):
        axes.pcolormesh(
            grid, cmap=ListedColormap(_COLOURS), vmin=-0.5, vmax=len(_COLOURS) - 0.5, edgecolor="white", linewidth=0.4
        )
        for axis, labels in ((axes.xaxis, grid.columns), (axes.yaxis, grid.index)):
            shown = np.arange(len(labels))[:: -(-len(labels) // 9)]
            axis.set_ticks(shown + 0.5, [f"{label:,}" for label in labels[shown]], fontsize=8.5)
        for (row, column), text in np.ndenumerate(texts[title]) if texts else ():
            axes.text(column + 0.5, row + 0.5, text, ha="center", va="center", fontsize=7.5)
        axes.set(title=title, xlabel=grid.columns.name)
    all_axes[0].set_ylabel(grid.index.name)
    keys = [Patch(color=colour, label=name) for name, colour in zip(names, _COLOURS, strict=False)]
    figure.legend(handles=keys, loc="outside lower center", ncols=len(keys))
    return figure
