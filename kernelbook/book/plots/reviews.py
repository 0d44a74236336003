"""For the review of a pull request: its launches, and its claim beside the model."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from kernelbook.book.plots.style import BLUE, GREY, ORANGE, PUBLISHED, VARIANTS, WIDTH, picture, short

Shape = tuple[int, int]
Launch = tuple[str, Mapping[str, Shape], Mapping[str, Shape]]


def _arrays(axes: Axes, middle: float, bottom: float, tiles: Mapping[str, Shape], shapes: Mapping[str, Shape]) -> None:
    """Side by side, each with its name below it, and one block's tile filled."""
    pitch = 0.9 / max(len(tiles), 3)
    for place, (name, tile) in enumerate(tiles.items()):
        shape, centre = shapes[name], middle + pitch * (place - (len(tiles) - 1) / 2)
        width, height = 0.8 * pitch, 0.7 if shape[0] > 1 else 0.14
        tall, wide = (max(part / whole, 0.2) for part, whole in zip(tile, shape, strict=True))
        left = centre - width / 2
        axes.add_patch(Rectangle((left, bottom + height * (1 - tall)), width * wide, height * tall, color=ORANGE, lw=0))
        axes.add_patch(Rectangle((left, bottom), width, height, fill=False, edgecolor=GREY, linewidth=0.8))
        axes.text(centre, bottom - 0.06, name, ha="center", va="top", fontsize=8)


@picture
def launches(designs: Mapping[str, Sequence[Launch]], shapes: Mapping[str, Shape]) -> Figure:
    """The launches of each design in order, with the arrays that each reads above it, and those it writes below.

    A launch is its label, what it reads and what it writes. Those two give one block's tile of each array in `shapes`.
    """
    figure = Figure((WIDTH, 0.3 + 1.95 * len(designs)))
    panels = figure.subplots(len(designs), squeeze=False)[:, 0]
    arrow = {"arrowstyle": "->", "color": GREY, "shrinkA": 0, "shrinkB": 0}
    for axes, (title, steps) in zip(panels, designs.items(), strict=True):
        colour = VARIANTS.get(title, BLUE)
        for place, (label, reads, writes) in enumerate(steps):
            _arrays(axes, place, 1.3, reads, shapes)
            axes.add_patch(Rectangle((place - 0.45, 0), 0.9, 0.7, facecolor=(colour, 0.15), edgecolor=colour))
            axes.text(place, 0.35, label, ha="center", va="center", fontsize=9)
            _arrays(axes, place, -0.5, writes, shapes)
            for start in (1, 0):
                axes.annotate("", (place, start - 0.3), (place, start), arrowprops=arrow)
        axes.set(title=title, xlim=(-0.5, max(map(len, designs.values())) - 0.5), ylim=(-0.9, 2.05))
        axes.set_axis_off()
    key = Rectangle((0, 0), 1, 1, color=ORANGE, label="what one block reads or writes (not to scale)")
    figure.legend(handles=[key], loc="outside lower center")
    return figure


@picture
def claims(panels: Mapping[str, pd.DataFrame]) -> Figure:
    """Each published figure beside the modelled one and its 80% interval.

    Each table has `published`, `modelled`, `low` and `high`, for the same labels. Its key names its axis.
    """
    labels = next(iter(panels.values())).index
    figure, places = Figure((WIDTH, 1.3 + 0.32 * len(labels))), np.arange(len(labels))
    all_axes = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    for axes, (title, rows) in zip(all_axes, panels.items(), strict=True):
        axes.hlines(places, rows["low"], rows["high"], color=(BLUE, 0.3), linewidth=7, label="its 80% interval")
        axes.plot(rows["modelled"], places, "o", color=BLUE, label="modelled")
        axes.plot(rows["published"], places, color="white", label="published", **PUBLISHED)
        axes.set(xlabel=title, ylim=(len(labels) - 0.5, -0.5))
        axes.set_yticks(places, [short(label, 40) for label in labels])
        axes.grid(axis="x", color=(GREY, 0.2))
    handles, _ = all_axes[0].get_legend_handles_labels()
    figure.legend(handles=handles[::-1], loc="outside lower center", ncols=3)
    return figure
