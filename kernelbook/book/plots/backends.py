"""Pictures of many devices at once."""

from typing import Any

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from kernelbook.book.plots.style import BLUE, GREEN, GREY, ORANGE, PURPLE, RED, WIDTH, log_log, picture, short

_COLOURS = {"cuda": GREEN, "rocm": RED, "vulkan": ORANGE, "metal": PURPLE, "hexagon": BLUE}
_PHASES = {"pp": "prefill", "tg": "decode"}


def _legend(figure: Figure, backends: pd.Series, *others: Line2D) -> None:
    dots = [
        Line2D([], [], marker="o", linestyle="", color=_COLOURS.get(one, GREY), label=one) for one in backends.unique()
    ]
    figure.legend(handles=[*dots, *others], loc="outside lower center", ncols=len(dots) + len(others), columnspacing=1)


@picture
def devices(estimate: Any) -> Figure:
    """One model's rates on each device of an estimate, with their intervals. The fastest in the last test is on top."""
    table = pd.DataFrame(estimate.as_json()).fillna({"backend": "other"})
    tests = list(table["test"].unique())
    order = table[table["test"] == tests[-1]].sort_values("tokens_per_s")["device"]
    figure = Figure((WIDTH, 1.3 + 0.21 * len(order)))
    panels = figure.subplots(1, len(tests), sharey=True, squeeze=False)[0]
    for axes, test in zip(panels, tests, strict=True):
        rates = table[table["test"] == test].set_index("device").loc[order]
        colours = [_COLOURS.get(backend, GREY) for backend in rates["backend"]]
        faces = [colour if fits else "white" for colour, fits in zip(colours, rates["fits"], strict=True)]
        axes.hlines(range(len(rates)), rates["low"], rates["high"], colours)
        axes.scatter(rates["tokens_per_s"], range(len(rates)), c=faces, edgecolors=colours, zorder=3)
        axes.set(xscale="log", title=test, xlabel="tokens/s (modelled)")
        axes.xaxis.set(major_formatter=FuncFormatter(lambda value, _: f"{value:,g}"), minor_formatter=NullFormatter())
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
        axes.grid(axis="x", which="both", alpha=0.25)
    panels[0].set_yticks(range(len(order)), map(short, order))
    hollow = Line2D([], [], marker="o", linestyle="", color=GREY, markerfacecolor="white", label="does not fit")
    _legend(figure, table["backend"], *[hollow] * (not table["fits"].all()))
    return figure


@picture
def predictions(cells: pd.DataFrame) -> Figure:
    """Each rate as a fit that had not seen it predicts it, against the published one.

    The table has backend, test, published and left_out.
    """
    figure = Figure((WIDTH, 4.1))
    panels = figure.subplots(1, 2)
    for axes, (test, phase) in zip(panels, _PHASES.items(), strict=True):
        own = cells[cells["test"] == test].sample(frac=1, random_state=0)  # so that no backend hides the others
        colours = [_COLOURS.get(backend, GREY) for backend in own["backend"]]
        axes.scatter(own["published"], own["left_out"], s=7, c=colours, alpha=0.55, linewidths=0)
        ends = own["published"].min() / 1.5, own["published"].max() * 1.5
        axes.plot(ends, ends, color="black", linewidth=0.8)
        log_log(axes)
        axes.set(title=f"{phase}: {len(own):,} rates", xlabel="tokens/s (published)", xlim=ends, ylim=ends)
    panels[0].set_ylabel("tokens/s (modelled, left out)")
    _legend(figure, cells["backend"])
    return figure
