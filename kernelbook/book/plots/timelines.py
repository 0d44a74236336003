"""What a worker's engines do, and when."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.colors import to_rgba
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from kernelbook.book.plots.given import plans_in
from kernelbook.book.plots.style import BLUE, GREEN, GREY, ORANGE, PURPLE, RED, SKY, WIDTH, picture
from kernelbook.design.explanation import timeline_of
from kernelbook.design.plan import Plan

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


def _busy(steps: pd.DataFrame, edges: np.ndarray) -> np.ndarray:
    """The fraction of each slice of time that these steps of one engine fill. Most are thinner than a pixel."""
    lengths = (steps["end"] - steps["start"]).to_numpy()
    so_far = np.column_stack([lengths.cumsum() - lengths, lengths.cumsum()]).ravel()
    worked = np.interp(edges, steps[["start", "end"]].to_numpy().ravel(), so_far)
    return np.clip(np.diff(worked) / np.diff(edges), 0, 1)


@picture
def timeline(timelines: Mapping[str, Any]) -> Figure:
    """One worker's engines in time, so that a stall is a gap: for plans, or explanations' timelines, by label."""
    if not (isinstance(timelines, Mapping) and any(isinstance(one, pd.DataFrame) for one in timelines.values())):
        plans_in(timelines)
    timelines = {label: timeline_of(one) if isinstance(one, Plan) else one for label, one in timelines.items()}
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
