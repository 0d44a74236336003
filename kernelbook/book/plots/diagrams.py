"""Diagrams of the chips and of their kernels' vocabulary. They are not to scale."""

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from kernelbook.book.plots.style import BLUE, GREEN, GREY, ORANGE, PURPLE, RED, WIDTH, picture


def _canvas(height: float) -> tuple[Figure, Axes]:
    figure = Figure((WIDTH, WIDTH * height / 100))
    axes = figure.add_axes((0, 0, 1, 1), xlim=(0, 100), ylim=(0, height))
    figure.set_layout_engine("none")
    axes.set_axis_off()
    return figure, axes


def _box(axes: Axes, x: float, y: float, width: float, height: float, text: str = "", colour: str = GREY) -> None:
    axes.add_patch(Rectangle((x, y), width, height, facecolor=(colour, 0.22), edgecolor=colour))
    axes.text(x + width / 2, y + height / 2, text, ha="center", va="center")


def _arrow(axes: Axes, start: tuple[float, float], end: tuple[float, float], style: str = "->") -> None:
    axes.annotate("", end, start, arrowprops={"arrowstyle": style, "shrinkA": 0, "shrinkB": 0})


@picture
def et_chip() -> Figure:
    """A weight's way from DRAM through a shire to the matrix engine of a minion, in the new GEMM."""
    figure, axes = _canvas(29)
    for (x, y, width, height), name in [((28, 1, 71, 27), "a shire"), ((54, 2.5, 43.5, 22.5), "one of its minions")]:
        axes.add_patch(Rectangle((x, y), width, height, fill=False, edgecolor="black", linestyle="--"))
        axes.text(x + 1, y + height - 2.2, name, weight="bold")
    _box(axes, 1, 14, 9, 7, "DRAM")
    _box(axes, 14, 14, 10, 7, "L3,\nshared")
    _box(axes, 32, 14, 16, 7, "L2")
    _box(axes, 32, 4, 16, 7, "scratchpad")
    _box(axes, 58, 14, 37, 7, "hart 1 reads the weight and transposes it", ORANGE)
    _box(axes, 58, 4, 37, 7, "hart 0 drives the matrix engine", BLUE)
    for start, end in [(10, 14), (24, 32), (48, 58)]:
        _arrow(axes, (start, 17.5), (end, 17.5))
    _arrow(axes, (58, 15), (48, 10))
    _arrow(axes, (48, 7), (58, 7))
    return figure


@picture
def et_tiles() -> Figure:
    """A strip of the weight cut into parts, windows and panels, above an activation cut into token tiles."""
    figure, axes = _canvas(31)
    left, side, panels, window = 17, 3.4, 24, 4
    axes.text(left - 1, 22.7, "a strip:\n16 rows of\nthe weight", ha="right", va="center")
    axes.text(left - 1, 9, "the activation:\n16 tokens in\neach token tile", ha="right", va="center")
    for panel in range(panels):
        colour = {0: BLUE, 1: ORANGE}.get(panel // window, GREY)
        _box(axes, left + panel * side, 21, side, side, colour=colour)
        for tile in range(3):
            _box(axes, left + panel * side, 4 + tile * side, side, side, colour=PURPLE if panel < window else GREY)
    for part, name in enumerate(["one minion's part of k", "another minion's part"]):
        start, end = left + part * panels / 2 * side, left + (part + 1) * panels / 2 * side
        _arrow(axes, (start, 26), (end, 26), "<->")
        axes.text((start + end) / 2, 27.2, name, ha="center")
    for place, text in [(0.5, "the window that\nhart 0 multiplies"), (1.55, "the window that\nhart 1 fills")]:
        axes.text(left + place * window * side, 20.2, text, ha="center", va="top", fontsize=8.5)
    axes.text(left + (panels - 0.5) * side, 18.2, "a panel: 16 × 16", ha="right", va="top")
    _arrow(axes, (left + (panels - 1.5) * side, 18.4), (left + (panels - 1.5) * side, 22))
    axes.text(left, 1.4, "One window meets every token tile before its buffer is given back.")
    return figure


@picture
def hexagon_chip() -> Figure:
    """A chunk of weights on its way from DRAM through the DMA, HVX and HMX engines, with VTCM between them."""
    figure, axes = _canvas(28)
    axes.add_patch(Rectangle((13, 1), 74, 12.5, fill=False, edgecolor="black", linestyle="--"))
    axes.text(14, 11, "VTCM", weight="bold")
    _box(axes, 0.5, 2.5, 10, 7, "DRAM:\nweights")
    _box(axes, 89.5, 2.5, 10, 7, "DRAM:\nresult")
    for x, text, colour in [(17, "raw weights", GREEN), (36, "f16 weights", ORANGE), (70, "output", RED)]:
        _box(axes, x, 2.5, 13, 7, text, colour)
    _box(axes, 53, 2.5, 13, 7, "activations", PURPLE)
    engines = {"DMA\nfetches": GREEN, "HVX threads\ndequantise": ORANGE, "HMX\nmultiplies": BLUE}
    for x, (text, colour) in zip(
        (5, 26, 52, 79), (engines | {"HVX threads\nwiden and store": RED}).items(), strict=True
    ):
        _box(axes, x, 19, 16, 8, text, colour)
    for low, high in [(6, 9), (26, 30), (45, 55), (59.5, 59.5), (80, 83)]:
        _arrow(axes, (low, 9.5), (high, 19))
    for high, low in [(18, 22), (37, 41), (65, 73), (91, 94)]:
        _arrow(axes, (high, 19), (low, 9.5))
    return figure
