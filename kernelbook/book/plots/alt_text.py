"""What a figure shows, in words, for those who cannot see it."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.category import StrCategoryLocator
from matplotlib.collections import PathCollection
from matplotlib.container import BarContainer
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FixedLocator

_MOST = 12  # items in a list


def describe(figure: Figure) -> str:
    legends = [*figure.legends, *filter(None, (axes.get_legend() for axes in figure.axes))]
    keys = {
        text.get_text(): handle
        for legend in legends
        for text, handle in zip(legend.get_texts(), legend.legend_handles, strict=False)
    }
    sentences = [text.get_text() for text in figure.texts]
    for axes in figure.axes:
        sentences += _panel(axes, keys)
    unsaid = [key for key in keys if not any(sentence.startswith(f"{key}:") for sentence in sentences)]
    sentences.append(_listed("Legend", unsaid))
    return " ".join(f"{' '.join(sentence.split()).rstrip('.')}." for sentence in sentences if sentence)


def _listed(heading: str, items: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(filter(None, items)))
    if len(distinct) > _MOST:
        distinct[_MOST:] = [f"and {len(distinct) - _MOST} more"]
    return f"{heading}: {'; '.join(distinct)}" if distinct else ""


def _panel(axes: Axes, keys: dict[str, Any]) -> Iterator[str]:
    yield axes.get_title("left") or axes.get_title()
    if axes.axison:  # a diagram's coordinates mean nothing
        series = [] if axes.images else [*_bars(axes), *_points(axes, keys)]  # on an image, places are only indices
        for heading, axis in (("Across", axes.xaxis), ("Up", axes.yaxis)):
            yield _listed(heading, [axis.get_label_text(), *([] if series else _categories(axis).values())])
        yield from series
    labels = (text.get_text() for text in axes.texts)
    worded = (label for label in labels if re.search("[A-Za-z]", label))  # a bare number needs its place
    yield _listed("Labels", worded)


def _bars(axes: Axes) -> Iterator[str]:
    for bars in axes.containers:
        # Single bars with no name are the boxes of a drawing.
        if isinstance(bars, BarContainer) and (_name(bars) or len(bars) > 1 or len(axes.patches) == 1):
            is_lying = bars.orientation == "horizontal"
            places = [bar.get_center()[int(is_lying)] for bar in bars]
            yield _series(_name(bars) or "Bars", axes.yaxis if is_lying else axes.xaxis, places, bars.datavalues)


def _points(axes: Axes, keys: dict[str, Any]) -> Iterator[str]:
    lines = [line for line in axes.lines if line.get_transform() == axes.transData]  # and not rules across the panel
    dots = [dots for dots in axes.collections if isinstance(dots, PathCollection)]
    named: list[tuple[str, Any]] = [
        (_name(line) or _by_its_look(line, lines, keys), line.get_xydata()) for line in lines
    ]
    named += [(_name(each) or "Points", each.get_offsets()) for each in dots]
    for name, points in named:
        x, y = np.asarray(points).T
        if name:
            yield _series(name, axes.yaxis, y, x) if _categories(axes.yaxis) else _series(name, axes.xaxis, x, y)


def _name(artist: Any) -> str:
    label = str(artist.get_label() or "")
    return "" if label.startswith("_") else label


def _by_its_look(line: Line2D, lines: list[Line2D], keys: dict[str, Any]) -> str:
    """Points with no name are read by the line of their colour, and by the legend's key of their shape."""
    if line.get_marker() in ("None", "", "_", "|"):  # a guide, or the caps of error bars
        return ""
    by_colour = (
        _name(other) for other in lines if _name(other) and np.array_equal(other.get_color(), line.get_color())
    )
    by_shape = (name for name, key in keys.items() if isinstance(key, Line2D) and key.get_marker() == line.get_marker())
    return ", ".join(dict.fromkeys(filter(None, [next(by_colour, ""), next(by_shape, "")]))) or "Points"


def _categories(axis: Axis) -> dict[float, str]:
    """By their places. An axis of numbers has none."""
    if not isinstance(axis.get_major_locator(), FixedLocator | StrCategoryLocator):
        return {}
    places = list(axis.get_majorticklocs())
    names = [str(name) for name in axis.get_major_formatter().format_ticks(places)]
    are_rows = all(np.diff(places) == 1) and names != [f"{place:g}" for place in places]
    are_words = any(re.search("[A-Za-z]{2}", name) for name in names)
    return dict(zip(places, names, strict=True)) if are_rows or are_words else {}


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _series(name: str, axis: Axis, places: Any, values: Any) -> str:
    """A long one is given by its ends and its extremes."""
    points = [point for point in zip(values, places, strict=True) if np.isfinite(point).all()]
    if len(points) > _MOST:
        outline = points[0], min(points), max(points), points[-1]
        points = [point for point in points if point in outline]
    categories = _categories(axis)

    def where(at: float) -> str:
        near = (f"for {category}" for place, category in categories.items() if abs(place - at) < 0.5)
        return next(near, f"at {_number(at)}")

    return _listed(name, [f"{_number(value)} {where(at)}" for value, at in points])
