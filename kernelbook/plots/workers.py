"""What the workers do: where they are busy, and when."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from kernelbook.plots.style import BLUE, GREEN, GREY, ORANGE, RED, SKY, WIDTH, picture

_IDLE = "#ececec"
_KINDS = {
    "transpose": ORANGE,
    "multiply": BLUE,
    "dot": BLUE,
    "load": SKY,
    "load both": RED,
    "prefetch": GREEN,
}


@picture
def occupancy(plans: Mapping[str, Any]) -> Figure:
    """A map of the chip for each plan, with a row for each shire and a coloured cell for each hart with work."""
    figure = Figure((WIDTH, 2.9))
    panels = figure.subplots(1, len(plans), sharey=True, squeeze=False)[0]
    for axes, (title, plan) in zip(panels, plans.items(), strict=True):
        busy = plan.occupancy() > 0
        colours = ListedColormap([_IDLE, RED if plan.variant == "before" else BLUE])
        axes.pcolormesh(busy, cmap=colours, vmin=0, vmax=1, edgecolors="white", linewidth=0.15)
        summary = f"{busy.sum():,} harts in {busy.any(axis=1).sum()} of {len(busy)} shires"
        axes.set(title=f"{title}\n{summary}", xlabel="hart within its shire", ylim=(len(busy), 0))
        axes.set_xticks(np.linspace(0, busy.shape[1], 5))
    panels[0].set(ylabel="shire", yticks=np.linspace(0, len(busy), 5))
    return figure


@picture
def timeline(timelines: Mapping[str, pd.DataFrame]) -> Figure:
    """The engines of one worker on a common time axis, so that a stall shows as a gap."""
    engines = sorted({engine for steps in timelines.values() for engine in steps["engine"]} - {"host"})
    figure = Figure((WIDTH, 0.9 + len(timelines) * (0.45 + 0.24 * len(engines))))
    panels, drawn = figure.subplots(len(timelines), sharex=True, squeeze=False)[:, 0], {}
    for axes, (title, steps) in zip(panels, timelines.items(), strict=True):
        for (engine, kind), group in steps[steps["engine"] != "host"].groupby(["engine", "kind"]):
            colour = drawn.setdefault(kind if kind in _KINDS else "other", _KINDS.get(str(kind), GREY))
            spans = np.column_stack([group["start"], group["end"] - group["start"]]) * 1e3
            # Unsnapped, steps narrower than a pixel add up to a shade that shows how busy the engine is.
            axes.broken_barh(
                spans, (engines.index(engine) - 0.38, 0.76), color=colour, linewidth=0, snap=False
            )
        axes.set(
            title=title, yticks=range(len(engines)), yticklabels=engines, ylim=(len(engines) - 0.5, -0.5)
        )
        axes.tick_params(axis="y", length=0)
    panels[-1].set(xlabel="ms from the launch (modelled)", xlim=0)
    keys = [Patch(color=drawn[kind], label=kind) for kind in [*_KINDS, "other"] if kind in drawn]
    figure.legend(handles=keys, loc="outside lower center", ncols=len(keys))
    return figure
