"""What the workers do: where they are busy, and when."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.colors import ListedColormap, to_rgba
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from kernelbook.book.plots.style import BLUE, GREEN, GREY, ORANGE, PURPLE, RED, SKY, WIDTH, picture

_IDLE = "#ececec"
_UNSHOWN = {"host", "HMX thread"}  # they only start other engines
_KINDS = {
    "transpose": ORANGE,
    "multiply": BLUE,
    "dot": BLUE,
    "load activation": PURPLE,
    "load tiles": RED,
    "prefetch": GREEN,
    **dict.fromkeys(["fetch weights", "fetch K", "fetch V"], GREEN),
    **dict.fromkeys(["fetch activations", "convert", "gather", "tile Q"], PURPLE),
    **dict.fromkeys(["dequantise", "tile K", "tile V"], ORANGE),
    **dict.fromkeys(["scores", "update"], BLUE),
    **dict.fromkeys(["load weights", "fill A"], GREEN),
    **dict.fromkeys(["fetch tokens", "fill B"], PURPLE),
    "stage": ORANGE,
    "drain C": RED,
    "softmax": SKY,
    "store": RED,
    # The steps of the generic engines.
    **dict.fromkeys(["load w", "load k", "load v"], GREEN),
    **dict.fromkeys(["load x", "load q", "load mask"], PURPLE),
    "copy": ORANGE,
    "compute": BLUE,
    "reduce": RED,
    "barrier": SKY,
    "quantise": ORANGE,
    "glu": GREEN,
}


@picture
def occupancy(plans: Mapping[str, Any]) -> Figure:
    """A map of the chip for each plan, with a row for each shire and a coloured cell for each hart with work."""
    figure = Figure((WIDTH, 2.9))
    panels = figure.subplots(1, len(plans), sharey=True, squeeze=False)[0]
    for axes, (title, plan) in zip(panels, plans.items(), strict=True):
        busy = plan.occupancy() > 0
        colours = ListedColormap([_IDLE, RED if plan.variant == "before" else BLUE])
        axes.pcolormesh(busy, cmap=colours, vmin=0, vmax=1)
        axes.hlines(range(len(busy)), 0, busy.shape[1], color="white", linewidth=0.5)
        summary = f"{busy.sum():,} harts in {busy.any(axis=1).sum()} of {len(busy)} shires"
        axes.set(title=f"{title}\n{summary}", xlabel="hart within its shire", ylim=(len(busy), 0))
        axes.set_xticks(np.linspace(0, busy.shape[1], 5))
    panels[0].set(ylabel="shire", yticks=np.linspace(0, len(busy), 5))
    return figure


def _busy(steps: pd.DataFrame, edges: np.ndarray) -> np.ndarray:
    """The fraction of each slice of time that these steps of one engine fill. Most are thinner than a pixel."""
    lengths = (steps["end"] - steps["start"]).to_numpy()
    so_far = np.column_stack([lengths.cumsum() - lengths, lengths.cumsum()]).ravel()
    worked = np.interp(edges, steps[["start", "end"]].to_numpy().ravel(), so_far)
    return np.clip(np.diff(worked) / np.diff(edges), 0, 1)


@picture
def timeline(timelines: Mapping[str, pd.DataFrame]) -> Figure:
    """The engines of one worker on a common time axis, so that a stall shows as a gap."""
    engines = sorted({engine for steps in timelines.values() for engine in steps["engine"]} - _UNSHOWN)
    figure = Figure((WIDTH, 0.9 + len(timelines) * (0.36 + 0.19 * len(engines))))
    panels = figure.subplots(len(timelines), sharex=True, squeeze=False)[:, 0]
    drawn: dict[str, str] = {}
    unit, scale = ("ms", 1e3) if max(steps["end"].max() for steps in timelines.values()) > 1e-3 else ("us", 1e6)
    edges = np.linspace(0, max(steps["end"].max() for steps in timelines.values()), 600)
    for axes, (title, steps) in zip(panels, timelines.items(), strict=True):
        shown = steps[~steps["engine"].isin(_UNSHOWN) & (steps["end"] > steps["start"])]
        for (engine, kind), group in shown.groupby(["engine", "kind"]):
            colour = drawn.setdefault(kind if kind in _KINDS else "other", _KINDS.get(str(kind), GREY))
            strip = np.tile(to_rgba(colour), (1, len(edges) - 1, 1))
            strip[0, :, 3] = np.sqrt(_busy(group, edges))  # the root keeps a little work visible
            lane = engines.index(engine)
            extent = 0, edges[-1] * scale, lane + 0.38, lane - 0.38
            axes.imshow(strip, extent=extent, aspect="auto", interpolation="nearest")
        axes.set(title=title, yticks=range(len(engines)), yticklabels=engines, ylim=(len(engines) - 0.5, -0.5))
        axes.tick_params(axis="y", length=0)
    panels[-1].set(xlabel=f"{unit} from the launch (modelled)", xlim=(0, edges[-1] * 1.01 * scale))
    alike: dict[str, list[str]] = {}
    for kind in [*_KINDS, "other"]:
        if kind in drawn:
            alike.setdefault(drawn[kind], []).append(kind)
    keys = [Patch(color=colour, label=", ".join(kinds)) for colour, kinds in alike.items()]
    figure.legend(handles=keys, loc="outside lower center", ncols=len(keys) if len(keys) < 7 else 4)
    return figure
