"""What a DMA descriptor covers, and the ways to split its run."""

from collections.abc import Mapping
from typing import Any

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from kernelbook.book.plots.style import BLUE, GREY, LEFT_OUT, ORANGE, PUBLISHED, RED, SKY, WIDTH, log_log, picture

_BATCHES = 4  # that are drawn


@picture
def access(plans: Mapping[str, Any], column: int) -> Figure:
    """The first matrices of a batch, with the part that one column reads. A shade is one descriptor."""
    figure = Figure((WIDTH, 3.6))
    panels = figure.subplots(1, len(plans), sharey=True, squeeze=False)[0]
    for axes, (title, plan) in zip(panels, plans.items(), strict=True):
        rows, k, series = plan.op.rows, plan.op.k, plan.of_column(column).a
        (*_, turns, run), batches = series.first.sizes, min(plan.op.slices, _BATCHES)
        for batch in range(batches):
            axes.bar(batch, rows, 0.86, color=(GREY, 0.18))
            own = batch * (series.times > 1)
            for turn in range(turns):
                top = series.whole().address((batch * turns + turn) * run) / k - batch * rows
                axes.bar(
                    batch,
                    run / k,
                    0.86,
                    top,
                    color=(BLUE, SKY)[own % 2],
                    edgecolor="white",
                    linewidth=0.7 * (turns < 20),
                )
            label = f"descriptor {own + 1}" + f"\nD2 = {batch}" * (series.times < plan.op.slices)
            axes.text(batch, (top + run / k) + rows / 50, label, ha="center", va="top", fontsize=8.5, clip_on=False)
        axes.set(
            title=f"{title}\nsizes {list(series.first.sizes)}", xticks=range(batches), xlabel="batch", ylim=(rows, 0)
        )
    panels[0].set_ylabel("row of the matrix")
    return figure


@picture
def splits(runs: Mapping[str, pd.DataFrame]) -> Figure:
    """Every way to write a run as D1 x D0, coloured by what rules it out, with a star on the one that is taken."""
    figure = Figure((WIDTH, 3.5))
    panels = figure.subplots(1, len(runs), squeeze=False)[0]
    colours = {
        "allowed": BLUE,
        "legal, but over the pull request's limit": ORANGE,
        "D0 is not whole words": RED,
        "over a wrap limit": GREY,
    }
    for axes, (title, table) in zip(panels, runs.items(), strict=True):
        axes.scatter(table["inner"], table["outer"], 22, table["verdict"].map(colours))
        for inner, outer in table.loc[table["chose"], ["inner", "outer"]].to_numpy():
            axes.plot(inner, outer, "*", color=BLUE, markeredgecolor="black", markersize=14)
            axes.annotate(f"{outer:,} × {inner:,}", (inner, outer), (-10, -12), textcoords="offset points", ha="right")
        log_log(axes)
        axes.set(
            title=title,
            xlabel="D0, elements",
            xticks=[tick for tick in (1, 32, 1024, 32768) if tick <= table["inner"].max()],
        )
    panels[0].set_ylabel("D1, steps")
    figure.legend(
        handles=[Patch(color=c, label=name) for name, c in colours.items()], loc="outside lower center", ncols=4
    )
    return figure


@picture
def builds(costs: pd.DataFrame, published: pd.DataFrame) -> Figure:
    """Descriptors and build time against the number of batches, before and after."""
    figure = Figure((WIDTH, 3.5))
    counts, times = figure.subplots(1, 2, sharex=True)
    for variant, colour in {"before": RED, "after": BLUE}.items():
        counts.plot(costs[variant], color=colour, label=variant)
        times.plot(costs[f"{variant}_seconds"].rename(None), color=colour, linestyle=":")
        own = published[published["variant"] == variant]
        times.plot(own["batches"].to_numpy(), own["seconds"].to_numpy(), color=colour, **PUBLISHED)
    times.plot([], [], color=GREY, label="published", **PUBLISHED)
    times.plot([], [], ":", color=GREY, label="a curve through those points")
    for axes, title, unit in ((counts, "Descriptors", "in all columns"), (times, "A cold build", "seconds")):
        log_log(axes)
        axes.set(title=title, xlabel="batches", ylabel=unit)
        axes.legend(loc="upper left")
    times.set_yticks([3, 10, 30, 100])
    return figure


@picture
def rates(table: pd.DataFrame, labels: list[str]) -> Figure:
    """Each published rate with the range of its five runs, beside the prediction of a fit that left it out."""
    figure = Figure((WIDTH, 1.1 + 0.24 * len(table)))
    axes, places = figure.subplots(), range(len(table))
    axes.hlines(places, table["low"], table["high"], color=GREY, label="the least and most of five runs")
    axes.plot(table["median"].to_numpy(), places, color=BLUE, label="published median", **PUBLISHED)
    axes.plot(table["left_out"].to_numpy(), places, color=BLUE, label="modelled, with this row left out", **LEFT_OUT)
    axes.set(xscale="log", xlabel="GB/s, launch included", yticks=places, yticklabels=labels)
    axes.set_xticks([0.2, 1, 3, 10, 30], ["0.2", "1", "3", "10", "30"])
    axes.invert_yaxis()
    figure.legend(loc="outside lower center", ncols=3)
    return figure
