"""Drawings of a design: boxes and arrows, arrays cut into tiles, and grids of coloured cells."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import cycle, pairwise
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba
from matplotlib.figure import Figure
from matplotlib.patches import Patch, Rectangle
from matplotlib.transforms import Bbox

from kernelbook.book.plots.style import BLUE, COLOURS, GREEN, GREY, ORANGE, PURPLE, RED, SKY, WIDTH, picture

_BY_RANK = BLUE, ORANGE, RED, GREEN, PURPLE, SKY  # the first three read as good, middling and bad
_BLANK = to_rgba(GREY, 0.16)
_BOX = 0.8, 0.56  # of a place in a diagram
_MOST_TICKS = 9
# In inches: the sides that a tile may have, the gap between arrays, and a letter of a title.
_SIDES, _GAP, _LETTER = np.linspace(0.33, 0.04, 30), 0.35, 0.068


@picture
def diagram(
    rows: Sequence[Sequence[str]],
    paths: Iterable[Sequence[str]],
    workers: Collection[str] = (),
    groups: Mapping[str, Sequence[str]] | None = None,
) -> Figure:
    """Boxes in rows, where "" leaves a gap. A box goes by its first line.

    Arrows follow each of `paths`, `workers` are coloured, and each of `groups` is framed from one box to another.
    """
    columns = max(map(len, rows))
    figure = Figure((WIDTH, 0.4 + 1.05 * len(rows)))
    axes = figure.subplots()
    axes.set(xlim=(-0.52, columns - 0.48), ylim=(len(rows) - 0.25, -0.5))
    axes.set_axis_off()
    boxes = {}
    for y, row in enumerate(rows):
        for x, text in ((x, text) for x, text in enumerate(row) if text):
            name = text.partition("\n")[0]
            colour = BLUE if name in workers else GREY
            boxes[name] = Rectangle((x - _BOX[0] / 2, y - _BOX[1] / 2), *_BOX, fc=(colour, 0.2), ec=colour)
            axes.add_patch(boxes[name])
            axes.text(x, y, text, ha="center", va="center", fontsize=9)
    for start, end in (map(boxes.__getitem__, pair) for path in paths for pair in pairwise(path)):
        arrow = {"arrowstyle": "->", "patchA": start, "patchB": end, "shrinkA": 0, "shrinkB": 0}
        axes.annotate("", tuple(end.get_center()), tuple(start.get_center()), arrowprops=arrow)
    framed: list[Bbox] = []
    for name, corners in reversed(dict(groups or {}).items()):
        extent = Bbox.union([boxes[one].get_bbox() for one in corners])
        margin = 0.04 + 0.04 * sum(extent.overlaps(inner) for inner in framed)  # it goes round those within it
        left, top = extent.x0 - margin, extent.y0 - 2 * margin
        size = extent.width + 2 * margin, extent.height + 7 * margin
        axes.add_patch(Rectangle((left, top), *size, fill=False, linestyle="--", linewidth=0.8))
        axes.text(left + 0.02, top + size[1] - 0.02, name, va="bottom", weight="bold", fontsize=8.5)
        framed.append(extent)
    return figure


def _colours(names: Iterable[str], palette: Sequence[str]) -> dict[str, Any]:
    distinct = [name for name in dict.fromkeys(names) if name]
    return {name: to_rgba(colour, 0.6) for name, colour in zip(distinct, cycle(palette))}


def _paint(axes: Axes, cells: np.ndarray, colours: Mapping[str, Any], left: float = 0) -> None:
    painted = np.array([[colours.get(cell, _BLANK) for cell in row] for row in cells])
    rows, columns = cells.shape
    weight = 1.2 if max(rows, columns) <= 32 else 0.3
    axes.pcolormesh(left + np.arange(columns + 1), np.arange(rows + 1), painted, edgecolor="white", linewidth=weight)


def _key(figure: Figure, colours: Mapping[str, Any]) -> None:
    keys = [Patch(facecolor=colour, label=name) for name, colour in colours.items()]
    side_by_side = 110 // max(map(len, colours))  # letters across the picture
    figure.legend(handles=keys, loc="outside lower center", ncols=max(min(side_by_side, 4), 1))


@picture
def tiling(arrays: Mapping[str, tuple[tuple[int, int], Mapping[str, Any]]]) -> Figure:
    """Arrays side by side, each by its title: how many tiles it has down and across, and its parts as slices by name.

    Parts of one name share a colour, and a later part covers an earlier one.
    """
    colours = _colours((name for _, parts in arrays.values() for name in parts), COLOURS)
    rows, columns = np.transpose([shape for shape, _ in arrays.values()])
    titles = [_LETTER * max(map(len, title.splitlines())) for title in arrays]
    room = WIDTH - _GAP * len(arrays)
    fitting = (side for side in _SIDES if np.maximum(columns * side, titles).sum() < room and rows.max() * side < 3)
    side = next(fitting, _SIDES[-1])
    widths = np.maximum(columns, np.divide(titles, side))  # from here on, in cells
    headroom = 0.18 * max(len(title.splitlines()) for title in arrays) / side
    figure = Figure((WIDTH, (rows.max() + headroom) * side + 0.4 + 0.11 * len(colours)))
    axes, left = figure.subplots(), 0
    for (title, (shape, parts)), width in zip(arrays.items(), widths, strict=True):
        cells = np.full(shape, "", object)
        for name, part in parts.items():
            cells[part] = name
        _paint(axes, cells, colours, left)
        axes.annotate(title, (left, 0), (0, 3), textcoords="offset points", va="bottom", fontsize=9)
        left += width + _GAP / side
    axes.set(xlim=(0, left - _GAP / side), ylim=(rows.max(), -headroom), aspect="equal")
    axes.set_axis_off()
    _key(figure, colours)
    return figure


@picture
def grids(
    panels: Mapping[str, pd.DataFrame],
    texts: Mapping[str, pd.DataFrame] | None = None,
    *,
    order: Sequence[str] = (),
    stacked: bool = False,
) -> Figure:
    """Tables of names as coloured cells, where "" is blank. A cell may show one of `texts` too.

    The colours are dealt out in `order`, and then as the names come. The panels stand side by side, or are `stacked`.
    """
    colours = _colours([*order, *(name for table in panels.values() for name in table.to_numpy().ravel())], _BY_RANK)
    heights = [len(table) for table in panels.values()]
    if stacked:
        figure = Figure((WIDTH, 0.6 + 0.55 * len(panels) + 0.235 * sum(heights)))
        all_axes = figure.subplots(len(panels), height_ratios=heights, squeeze=False)[:, 0]
    else:
        figure = Figure((WIDTH, 1.4 + 0.3 * min(max(heights), 7)))
        all_axes = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    for axes, (title, table) in zip(all_axes, panels.items(), strict=True):
        _paint(axes, table.to_numpy(), colours)
        for axis, labels in ((axes.xaxis, table.columns), (axes.yaxis, table.index)):
            are_numbers = pd.api.types.is_numeric_dtype(labels)
            step = -(-len(labels) // _MOST_TICKS) if are_numbers else 1
            words = [f"{label:,}" if are_numbers else label for label in labels[::step]]
            axis.set_ticks(np.arange(len(labels))[::step] + 0.5, words, fontsize=8.5)
        for (row, column), text in np.ndenumerate(texts[title]) if texts else ():
            axes.text(column + 0.5, row + 0.5, text, ha="center", va="center", fontsize=7.5)
        axes.set(title=title, xlabel=table.columns.name, ylim=(len(table), 0))
        axes.spines[:].set_visible(False)
    all_axes[0].set_ylabel(table.index.name)
    _key(figure, colours)
    return figure
