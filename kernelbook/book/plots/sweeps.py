"""Lines over one setting, and the speedup of a change."""

from collections.abc import Mapping
from itertools import cycle
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator

from kernelbook.book.plots.given import is_in_seconds, plans_in
from kernelbook.book.plots.style import (
    BLUE,
    COLOURS,
    GREY,
    LEFT_OUT,
    PUBLISHED,
    SKY,
    VARIANTS,
    WIDTH,
    log_log,
    picture,
    short,
)
from kernelbook.design import plan
from kernelbook.text import duration


def _line(axes: Axes, table: pd.DataFrame, name: str, colour: str, marker: str = "") -> Line2D:
    """With a band, if the table has NAME_low and NAME_high."""
    if f"{name}_low" in table:
        band = table[[f"{name}_low", f"{name}_high"]].dropna()
        axes.fill_between(band.index, *band.to_numpy().T, color=colour, alpha=0.15, linewidth=0)
    return axes.plot(table[name].dropna(), color=colour, marker=marker, label=name)[0]


@picture
def curves(
    panels: Mapping[str, pd.DataFrame],
    x: str,
    y: str,
    *,
    log_x: bool = False,
    log_y: bool = False,
    level: float | None = None,
    published: Mapping[str, float | pd.DataFrame] | None = None,
) -> Figure:
    """A line for each column of each table, against its index. `level` is a value to compare with.

    Columns NAME_low and NAME_high become a band around the line NAME. For some panels, `published` has a table of
    points, or one value that belongs to no known place on the axis.
    """
    figure = Figure((WIDTH, 3.6))
    all_axes = figure.subplots(1, len(panels), squeeze=False)[0]
    names = [name for table in panels.values() for name in table if not name.endswith(("_low", "_high"))]
    spare = cycle(colour for colour in COLOURS if colour not in map(VARIANTS.get, names))
    colours = {name: VARIANTS.get(name) or next(spare) for name in dict.fromkeys(names)}
    keys = {}
    for axes, (title, table) in zip(all_axes, panels.items(), strict=True):
        own = [name for name in table if name in colours]
        for number, name in enumerate(own):
            keys[name] = _line(axes, table, name, colours[name], ".")
            if any(np.allclose(table[name], table[other], 2e-3) for other in own[:number]):
                keys[name].set(linestyle=(0, (3, 4)), marker="")  # so that the line below it shows
        marks = (published or {}).get(title)
        if isinstance(marks, pd.DataFrame):
            for name in marks:
                axes.plot(marks[name].dropna(), color=colours[name], **PUBLISHED)
            keys["published"] = Line2D([], [], color=GREY, label="published", **PUBLISHED)
        elif marks is not None:
            label = "published, at an unknown length"
            ends = table.index[[0, -1]], [marks] * 2
            (keys[label],) = axes.plot(*ends, color=GREY, label=label, **PUBLISHED | {"linestyle": "--"})
        _scale(axes, log_x, log_y, ticks=8 // len(panels) + 1)
        if level is not None:
            axes.axhline(level, color="black", linewidth=0.8)
        elif not log_y:
            axes.set_ylim(0)
        axes.set(title=title, xlabel=x)
    all_axes[0].set_ylabel(y)
    figure.legend(handles=keys.values(), loc="outside lower center", ncols=2 if max(map(len, keys)) > 24 else 4)
    return figure


def _scale(axes: Axes, log_x: bool, log_y: bool, ticks: int) -> None:
    if log_y:
        log_log(axes)
        low, high = axes.get_ylim()
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 300 * low else (1,)))
    if log_x:
        axes.set_xscale("log", base=2)
    else:
        axes.set_xscale("linear")
        axes.xaxis.set_major_locator(MaxNLocator(ticks, integer=True))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,g}"))


@picture
def speedup(modelled: Any, published: pd.DataFrame | None = None, *, of: str = "") -> Figure:
    """Plans, as a dict by label, each against the first. Or else a table from `kb.speedup`, against its tokens.

    `published` is such a table too, and may have the predictions of fits that left each row out.
    """
    if not isinstance(modelled, pd.DataFrame):
        return _of_plans(plans_in(modelled))
    figure = Figure((WIDTH, 3.9))
    sides, ratios = figure.subplots(1, 2, sharex=True)
    of_ops = is_in_seconds(modelled)
    for axes, name, colour in [*((sides, *variant) for variant in VARIANTS.items()), (ratios, "speedup", BLUE)]:
        scale = 1e6 if of_ops and axes is sides else 1
        _line(axes, modelled.filter(like=name).sort_index() * scale, name, colour)
        for column, look in {f"{name}_left_out": LEFT_OUT, name: PUBLISHED}.items():
            if published is not None and column in published:
                axes.plot(published.index, published[column].to_numpy() * scale, color=colour, **look)
    if of_ops:
        log_log(sides)
        sides.set(title=f"One call {of and 'of'} {of}", xlabel="tokens", ylabel="us")
    else:
        sides.set(title=f"Prefill rate {of and 'of'} {of}", xlabel="prompt, tokens", ylabel="tokens/s", xlim=0, ylim=0)
    ratios.axhline(1, color="black", linewidth=0.8)
    ratios.set(title="Speedup", xlabel=sides.get_xlabel(), ylabel="speedup")
    sides.legend(loc="lower right")
    keys = [Line2D([], [], color=GREY, label="modelled"), Patch(color=GREY, alpha=0.25, label="80% interval")]
    if published is not None:
        if "speedup_left_out" in published:
            keys.append(Line2D([], [], color=GREY, label="modelled, with this length left out", **LEFT_OUT))
        keys.append(Line2D([], [], color=GREY, label="published", **PUBLISHED))
    figure.legend(handles=keys, loc="outside lower center", ncols=len(keys))
    return figure


def _of_plans(plans: Mapping[str, plan.Plan]) -> Figure:
    (name, first), *_ = plans.items()
    gains = [plan.speedup(first, one) for one in plans.values()]
    figure = Figure((WIDTH, 1 + 0.36 * len(plans)))
    axes = figure.subplots()
    for place, (one, gain) in enumerate(zip(plans.values(), gains, strict=True)):
        axes.barh(place, gain.value, 0.62, color=SKY if place else GREY)
        axes.hlines(place, gain.low, gain.high, color="black", linewidth=1)
        text = f"{gain.value:.2f}x, {duration(plan.seconds_of(one))}"
        axes.annotate(text, (gain.high, place), (5, 0), textcoords="offset points", va="center")
    axes.axvline(1, color="black", linewidth=0.8, linestyle=":")
    axes.set_yticks(range(len(plans)), map(short, plans))
    axes.set(xlim=(0, max(gain.high for gain in gains) * 1.25), ylim=(len(plans) - 0.5, -0.5))
    axes.set_xlabel(f"speedup over {short(name, 30)} (modelled, with its 80% interval)")
    return figure
