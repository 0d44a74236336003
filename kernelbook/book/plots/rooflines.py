"""The roofline."""

from collections.abc import Iterator, Mapping
from itertools import cycle
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patheffects import withStroke

from kernelbook.book.plots.given import is_in_seconds, plans_in
from kernelbook.book.plots.style import COLOURS, GREY, MARKERS, ORANGE, SKY, VARIANTS, WIDTH, log_log, picture, short
from kernelbook.design.plan import seconds_of
from kernelbook.device.roofline import Roofline
from kernelbook.errors import InputError

Runs: TypeAlias = pd.DataFrame | Mapping[str, pd.DataFrame] | None


class _Series(NamedTuple):
    name: str
    points: pd.DataFrame  # x, y and label
    look: dict[str, Any]


def _points(table: pd.DataFrame, seconds: pd.Series, label: Any) -> pd.DataFrame:
    return pd.DataFrame({"x": table["flops"] / table["bytes"], "y": table["flops"] / seconds / 1e9, "label": label})


def _series(runs: Runs, provenance: str, colours: Iterator[str]) -> Iterator[_Series]:
    named = {"": runs} if isinstance(runs, pd.DataFrame) else runs or {}
    for name, table in named.items():
        if "seconds" in table:
            points = _points(table, table["seconds"], table.get("label"))
            yield _Series(f"{name}, {provenance}".lstrip(", "), points, MARKERS[provenance] | {"color": next(colours)})
            continue
        look = {"marker": "."} if provenance == "modelled" else MARKERS[provenance]
        for variant, colour in VARIANTS.items():
            seconds = table[variant] if is_in_seconds(table) else table.index / table[variant]
            labels = table.get("label", pd.Series(name or None, table.index[-1:]))  # or else its name, at its end
            points = _points(table, seconds, labels if variant == "after" else None)
            yield _Series(f"{variant}, {provenance}", points, look | {"color": colour})


def _of_plans(given: Any) -> tuple[tuple[float, float], list[_Series]]:
    """Their markers are hollow and of different shapes, so that none hides another."""
    plans = plans_in(given)
    if len({(plan.device.name, Roofline.of(plan.device)) for plan in plans.values()}) > 1:
        raise InputError("a roofline is that of one device, and these plans are on several, or with different peaks")
    peak = max(plan.roofline.peak(plan.op) for plan in plans.values())
    bandwidth = max(plan.roofline.bytes_per_s for plan in plans.values())
    series = []
    for (label, plan), colour, marker in zip(plans.items(), cycle(COLOURS), cycle("os^vp<>")):
        rate = plan.op.flops / seconds_of(plan) / 1e9
        point = {"x": plan.op.flops / plan.op.bytes, "y": rate, "label": f"{short(label, 24)}: {rate:,.0f}"}
        look = {"color": colour, "marker": marker, "linestyle": "", "markerfacecolor": "none", "markersize": 7}
        series.append(_Series(short(label, 24), pd.DataFrame([point]), look))
    return (peak, bandwidth), series


def _ceilings(axes: Axes, peak: float, slopes: Mapping[str, float], points: pd.DataFrame) -> None:
    """In GFLOP/s and GB/s. The ridge is that of the first slope."""
    bandwidth = next(iter(slopes.values()))
    ridge = peak / bandwidth
    left, right = min(points["x"].min(), ridge / 10) / 2.5, max(points["x"].max(), ridge) * 4
    bottom, top = min(points["y"].min() / 3, peak / 30), max(points["y"].max(), peak) * 2
    log_log(axes)
    axes.set(xlim=(left, right), ylim=(bottom, top), xlabel="FLOP per byte")
    axes.fill_between([left, ridge], bottom, [left * bandwidth, peak], color=SKY, alpha=0.12, linewidth=0)
    axes.fill_between([ridge, right], bottom, peak, color=ORANGE, alpha=0.12, linewidth=0)
    for name, slope in slopes.items():
        axes.plot([left, peak / slope, right], [left * slope, peak, peak], color="black", linewidth=1)
        place = peak / slope / 1.5
        along: dict[str, Any] = {"rotation_mode": "anchor", "transform_rotates_text": True, "fontsize": 8.5}
        angle = np.degrees(np.arctan(slope))
        axes.text(place, place * slope * 1.08, f"{name}, {slope:,.0f} GB/s", rotation=angle, ha="right", **along)
    axes.text(right, peak * 1.12, f"{peak:,.0f} GFLOP/s", ha="right")
    axes.text(ridge / 1.1, bottom * 1.15, "limited by memory", ha="right", color=GREY)
    axes.text(ridge * 1.1, bottom * 1.15, "by arithmetic", color=GREY)


def _label(axes: Axes, points: pd.DataFrame) -> None:
    """Each label stands right of its point, and moves down until it is clear of those above it."""
    to_axes = axes.transData + axes.transAxes.inverted()
    placed: list[tuple[float, float]] = []
    for x, y, text in points.dropna().sort_values("y", ascending=False).to_numpy():
        across, up = np.add(to_axes.transform((x, y)), (0.04, -0.03))
        for other_across, other_up in placed:
            if abs(across - other_across) < 0.1:
                up = min(up, other_up - 0.045)
        placed.append((across, up))
        line = {"arrowstyle": "-", "color": GREY, "linewidth": 0.6, "relpos": (0, 0.5)}
        label = axes.annotate(short(text, 36), (x, y), (across, up), textcoords="axes fraction", arrowprops=line)
        label.set(va="center", size=8.5, path_effects=[withStroke(linewidth=3, foreground="white")])


@picture
def roofline(peaks: Any, modelled: Runs = None, published: Runs = None, measured: Runs = None) -> Figure:
    """Plans on one device, as a dict by label. Or else runs, under `peaks` of (FLOP/s, DRAM's B/s).

    The B/s may be a dict of several slopes. A run is a table from `kb.speedup`, or one of `flops`, `bytes` and
    `seconds`, and several of those come as a dict by name. A column `label` names its points.
    """
    given = {"modelled": modelled, "published": published, "measured": measured}
    if all(runs is None for runs in given.values()):
        (peak, bandwidth), series = _of_plans(peaks)
        y = "GFLOP/s (modelled)"
    else:
        peak, bandwidth = peaks
        colours = cycle(colour for colour in COLOURS if colour not in VARIANTS.values())
        series = [one for provenance, runs in given.items() for one in _series(runs, provenance, colours)]
        y = "GFLOP/s"
    slopes = bandwidth if isinstance(bandwidth, Mapping) else {"DRAM": bandwidth}
    points = pd.concat([one.points for one in series])
    figure = Figure((WIDTH, 4.4))
    axes = figure.subplots()
    _ceilings(axes, peak / 1e9, {name: slope / 1e9 for name, slope in slopes.items()}, points)
    for one in series:
        axes.plot(one.points["x"].to_numpy(), one.points["y"].to_numpy(), label=one.name, **one.look)
    _label(axes, points)
    axes.set_ylabel(y)
    keys = {str(line.get_label()): line for line in axes.get_legend_handles_labels()[0]}
    figure.legend(handles=keys.values(), loc="outside lower center", ncols=3 if max(map(len, keys)) > 24 else 4)
    return figure
