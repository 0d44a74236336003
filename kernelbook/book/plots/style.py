"""The one look. Published is a black-edged diamond, modelled a line or plain fill, measured here a hatch."""

import base64
import io
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from pathlib import Path
from typing import Any, ParamSpec

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullFormatter

from kernelbook import files
from kernelbook.book.plots.alt_text import describe

# Okabe and Ito's colours, which colour-blind readers can tell apart.
BLUE, ORANGE, GREEN, RED, SKY, PURPLE, GREY = (
    "#0072b2",
    "#e69f00",
    "#009e73",
    "#d55e00",
    "#56b4e9",
    "#cc79a7",
    "#8c8c8c",
)
COLOURS = BLUE, ORANGE, GREEN, RED, PURPLE, SKY
VARIANTS = {"before": RED, "after": BLUE}
PUBLISHED: dict[str, Any] = {"marker": "D", "linestyle": "", "markeredgecolor": "black", "markersize": 6.5, "zorder": 5}
LEFT_OUT: dict[str, Any] = {"marker": "o", "linestyle": "", "markerfacecolor": "white", "markersize": 4.5, "zorder": 6}
MEASURED: dict[str, Any] = {"hatch": "///", "edgecolor": "white", "linewidth": 0}
LOGGED: dict[str, Any] = {"marker": "X", "linestyle": "", "markersize": 8, "zorder": 5}
MARKERS = {"published": PUBLISHED, "measured": LOGGED, "modelled": {"marker": "o", "linestyle": "", "zorder": 5}}
WIDTH = 8.6

_SETTINGS: Any = {
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 10,
    "figure.constrained_layout.use": True,
    "figure.dpi": 170,
    "figure.facecolor": "white",
    "font.size": 9.5,
    "legend.frameon": False,
    "text.parse_math": False,
}
# A picture in this look is 1,462 pixels wide, and its density of 6,693 to a metre comes before any text.
PNG_MARK = rb"\A\x89PNG.{8}IHDR\x00\x00\x05\xb6.{17}pHYs\x00\x00\x1a\x25"
P = ParamSpec("P")


@dataclass(frozen=True)
class Picture:
    figure: Figure

    def __repr__(self) -> str:
        return "<Picture>"  # nbval compares it, so it holds nothing that a timing could change

    def png(self, dpi: int | None = None) -> bytes:
        png = io.BytesIO()
        with matplotlib.rc_context(_SETTINGS):
            self.figure.savefig(png, format="png", dpi=dpi, metadata={"Software": None})
        return png.getvalue()

    def alt_text(self) -> str:
        return describe(self.figure)

    def _repr_png_(self) -> tuple[str, dict[str, Any]]:
        return base64.b64encode(self.png()).decode(), {"alt": self.alt_text(), "width": 890}

    def save(self, path: Path) -> None:
        files.write_files({path: self.png()})


def picture(draw: Callable[P, Figure]) -> Callable[P, Picture]:
    """Draw in the one look."""

    @wraps(draw)
    def drawn(*args: P.args, **kwargs: P.kwargs) -> Picture:
        with matplotlib.rc_context(_SETTINGS):
            return Picture(draw(*args, **kwargs))

    return drawn


def log_log(axes: Axes) -> None:
    axes.set(xscale="log", yscale="log")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,g}"))
        axis.set_minor_formatter(NullFormatter())


def short(label: object, most: int = 58) -> str:
    """A user's text as a label that leaves room for the picture, in letters that the font has."""
    text = "".join(char if char.isprintable() and ord(char) < 0x500 else "?" for char in str(label))
    return text if len(text) <= most else f"{text[: most // 3]}…{text[most // 3 + 1 - most :]}"
