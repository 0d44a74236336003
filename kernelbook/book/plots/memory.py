"""How local memory is divided."""

from collections.abc import Mapping
from typing import Any

from matplotlib.figure import Figure
from matplotlib.patches import Patch

from kernelbook.book.plots.given import plans_in
from kernelbook.book.plots.style import BLUE, GREEN, GREY, ORANGE, PURPLE, RED, SKY, WIDTH, picture

_COLOURS = {
    **dict.fromkeys(["activations", "Q tiles", "x"], PURPLE),
    **dict.fromkeys(["staging", "raw Q", "scores", "probabilities"], SKY),
    **dict.fromkeys(["raw weights", "weight ring", "raw K", "raw V", "w"], GREEN),
    **dict.fromkeys(["f16 weights", "K tiles", "V tiles"], ORANGE),
    **dict.fromkeys(["output", "O tiles", "sums"], RED),
    "diagonal": BLUE,
}


@picture
def memory_map(plans: Mapping[str, Any]) -> Figure:
    """Each plan's buffers at their addresses. One that reuses the bytes of others is drawn beneath them."""
    plans = plans_in(plans)
    figure = Figure((WIDTH, 1 + 0.85 * len(plans)))
    panels = figure.subplots(len(plans), sharex=True, squeeze=False)[:, 0]
    size = max(max(plan.local_bytes, plan.places[0].size) for plan in plans.values())
    unit, scale = ("MiB", 2**20) if size >= 2**20 else ("KiB", 2**10)
    unlabelled: dict[str, dict[str, None]] = {}
    for axes, (title, plan) in zip(panels, plans.items(), strict=True):
        for number, buffer in enumerate(plan.local_buffers):
            name, end = buffer.name.rstrip(" 0123456789"), buffer.offset + buffer.size
            lane = any(b.offset < end and buffer.offset < b.offset + b.size for b in plan.local_buffers[:number])
            colour, middle = _COLOURS.get(name, GREY), (buffer.offset + end) / 2 / scale
            axes.barh(lane, buffer.size / scale, 0.9, buffer.offset / scale, color=(colour, 0.55), edgecolor="white")
            if buffer.size / size > 0.0085 * len(name):
                axes.text(middle, lane, name, ha="center", va="center", fontsize=8.5)
            else:
                unlabelled.setdefault(colour, {})[name if name in _COLOURS else "other"] = None
        axes.axvline(plan.places[0].size / scale, color="black", linewidth=1)
        axes.set(title=f"{title}: {plan.local_bytes:,} B", yticks=[], ylim=(1.5, -0.5), xlim=(0, size / scale * 1.005))
        axes.spines["left"].set_visible(False)
    panels[-1].set_xlabel(f"address in {plan.places[0].name}, {unit}")
    keys = [Patch(color=(colour, 0.55), label=", ".join(names)) for colour, names in unlabelled.items()]
    figure.legend(handles=keys, loc="outside lower center", ncols=3)
    return figure
