"""Sums across the lanes of a vector, and their errors."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from matplotlib.colors import to_rgba
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from kernelbook.book.plots.style import BLUE, GREY, ORANGE, RED, WIDTH, picture

_VECTORS = {"a": BLUE, "b": ORANGE}


@picture
def lanes(reductions: Mapping[str, pd.DataFrame]) -> Figure:
    """A row of lanes for each step of a reduction. A lane shows how many inputs it has summed, in their colour."""
    heights = [len(states.index.unique("step")) for states in reductions.values()]
    figure = Figure((WIDTH, 0.75 + sum(0.35 + 0.235 * height for height in heights)))
    panels = figure.subplots(len(heights), sharex=True, height_ratios=heights, squeeze=False)[:, 0]
    used: dict[str, None] = {}
    for axes, (title, states) in zip(panels, reductions.items(), strict=True):
        steps, width = states.index.unique("step"), states.shape[1]
        for (step, vector), counts in states.iterrows():
            for lane in np.flatnonzero(counts):
                shade, place = 0.15 + 0.6 * np.log2(counts[lane]) / np.log2(width), steps.get_loc(step)
                axes.barh(place, 0.92, 0.85, lane - 0.46, color=to_rgba(_VECTORS[vector], shade))
                axes.text(lane, place, counts[lane], ha="center", va="center", fontsize=7.5)
                used[vector] = None
        axes.set(title=title, yticks=range(len(steps)), yticklabels=steps, ylim=(len(steps) - 0.5, -0.5))
        axes.tick_params(axis="y", length=0)
        axes.spines[["left", "bottom"]].set_visible(False)
    panels[-1].set(xlabel="lane", xlim=(-0.6, width - 0.4), xticks=[*range(0, width, 4), width - 1])
    if len(used) > 1:
        keys = [Patch(color=(_VECTORS[name], 0.6), label=f"a sum of {name}'s lanes") for name in _VECTORS]
        figure.legend(handles=keys, loc="outside lower center", ncols=2)
    return figure


@picture
def histograms(samples: pd.DataFrame, x: str) -> Figure:
    """A panel for each first level of the columns, with an outline histogram for each second level."""
    titles = samples.columns.unique(0)
    figure = Figure((WIDTH, 3.3))
    panels = figure.subplots(1, len(titles), sharey=True, squeeze=False)[0]
    for axes, title in zip(panels, titles, strict=True):
        edges = np.arange(np.floor(samples.min().min()), samples.max().max() + 0.25, 0.25)
        for (name, values), colour in zip(samples[title].items(), (GREY, RED, BLUE), strict=False):
            shares = np.histogram(values, edges)[0] / len(values) * 100
            axes.stairs(shares, edges, color=colour, linewidth=1.6, label=name)
        axes.set(title=title, xlabel=x)
    panels[0].set_ylabel("% of sums")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    return figure
