"""A tiled product, y = x @ w.T, from the whole op down to one warp. Sizes are (tokens, rows) or (tokens, rows, k)."""

from collections.abc import Collection
from itertools import product
from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch, Rectangle

from kernelbook.book.plots.style import BLUE, GREEN, GREY, ORANGE, RED, WIDTH, picture
from kernelbook.errors import InputError

Tile = tuple[int, int]
_FRAGMENT = (16, 8, 16)  # of one matrix instruction
_SMALL = 8  # points


class _Box(NamedTuple):
    left: float
    top: float
    width: float
    height: float

    def part(self, down: float, across: float, top: float = 0, left: float = 0) -> "_Box":
        """All four are shares of this box."""
        return _Box(
            self.left + left * self.width, self.top + top * self.height, across * self.width, down * self.height
        )

    def fill(self, axes: Axes, colour: str, alpha: float = 0.25, edge: str = "black") -> None:
        for face in ("white", (colour, alpha)):
            axes.add_patch(Rectangle(self[:2], *self[2:], facecolor=face, edgecolor=edge, linewidth=0.6))

    def rule(self, axes: Axes, down: int, across: int, colour: str = "black", weight: float = 0.5) -> None:
        """Cut it into so many pieces."""
        left, top, width, height = self
        axes.hlines([top + height * n / down for n in range(1, down)], left, left + width, colour, lw=weight)
        axes.vlines([left + width * n / across for n in range(1, across)], top, top + height, colour, lw=weight)

    def name(self, axes: Axes, text: str, below: bool = True) -> None:
        y, side = (self.top + self.height + 2, "top") if below else (self.top - 2, "bottom")
        axes.text(self.left + self.width / 2, y, text, ha="center", va=side, fontsize=_SMALL)

    def grain(self, axes: Axes, runs: int, is_across: bool) -> None:
        """Draw the way in which addresses run."""
        runs = min(runs, 32, round((self.height if is_across else self.width) / 1.3))
        self.rule(axes, *((runs, 1) if is_across else (1, runs)), colour="0.45", weight=0.3)


def _whole(axes: Axes, whole: tuple[int, int, int], block: tuple[int, int, int], transposed: Collection[str]) -> None:
    down, across = (min(-(-size // part), 5) for size, part in zip(whole[:2], block[:2], strict=True))
    high, wide = 1 / down, 1 / across
    top, left = down // 2 * high, across // 2 * wide
    x, w, y = _Box(2, 55, 45, 45), _Box(52, 5, 45, 45), _Box(52, 55, 45, 45)
    for box in (x, w, y):
        box.fill(axes, GREY, 0.12)
    x.part(high, 1, top).fill(axes, GREY, 0.5)
    w.part(1, wide, 0, left).fill(axes, GREY, 0.5)
    x.part(high, 0.1, top, 0.3).fill(axes, ORANGE, 0.8)
    w.part(0.1, wide, 0.3, left).fill(axes, ORANGE, 0.8)
    y.part(high, wide, top, left).fill(axes, BLUE, 0.6)
    x.grain(axes, 15, "x" not in transposed)
    w.grain(axes, 15, "w" in transposed)
    y.rule(axes, down, across)
    axes.text(24, 52, "k →", ha="center", fontsize=_SMALL)
    axes.text(50, 27, "k ↓", ha="right", fontsize=_SMALL)
    tokens, rows, k = whole
    x.name(axes, f"x: {tokens:,} × {k:,}")
    w.name(axes, f"w.T: {k:,} × {rows:,}", below=False)
    y.name(axes, f"y: {tokens:,} × {rows:,}")


def _block(
    axes: Axes, block: tuple[int, int, int], warp: Tile | None, step: int, stages: int, turned: Collection[str]
) -> None:
    tokens, rows, k = block
    scale = 68 / max(tokens, rows)
    depth = 22  # whatever k is, so that one step of it can be seen
    sums = _Box(32, 34, rows * scale, tokens * scale)
    x, w = sums._replace(left=29 - depth, width=depth), sums._replace(top=31 - depth, height=depth)
    for box in (x, w):
        for back in reversed(range(max(min(stages, 4), 1))):
            behind = box._replace(left=box.left - 1.6 * back, top=box.top - 1.6 * back)
            behind.fill(axes, *((ORANGE, 0.25) if stages else (GREY, 0.12)))
    sums.fill(axes, BLUE)
    words = f"{tokens} × {rows} sums"
    if warp:
        down, across, deep = warp[0] / tokens, warp[1] / rows, min(max(step / k, 0.08), 1)
        x.part(down, deep).fill(axes, RED, 0.9, RED)
        w.part(deep, across).fill(axes, RED, 0.9, RED)
        sums.part(down, across).fill(axes, GREEN, 0.7)
        sums.rule(axes, tokens // warp[0], rows // warp[1])
        words += f",\nin {tokens * rows // (warp[0] * warp[1])} warps' tiles"
    x.grain(axes, k if "x" in turned else tokens, "x" not in turned)
    w.grain(axes, k if "w" in turned else rows, "w" in turned)
    x.name(axes, f"x: {tokens} × {k}")
    w._replace(top=w.top - 1.6 * max(min(stages, 4) - 1, 0)).name(axes, f"w.T: {k} × {rows}", below=False)
    sums.name(axes, words)


def _warp(axes: Axes, warp: Tile, thread: Tile | None, piece: Tile, lanes: int) -> None:
    aspect = min(max(warp[1] / warp[0], 1 / 7), 5)
    width, height = 96 * min(aspect, 1), 96 / max(aspect, 1)
    box = _Box(50 - width / 2, 54 - height / 2, width, height)
    down, across = warp[0] // piece[0], warp[1] // piece[1]
    box.fill(axes, GREEN)
    high, wide = (warp[0] // thread[0], warp[1] // thread[1]) if thread else (down, across)
    is_crowded = min(width / across, height / down) < 5
    for i, j in product(range(down), range(across)):
        cell = box.part(1 / down, 1 / across, i / down, j / across)
        lane = i % high * wide + j % wide if lanes else j % wide * high + i % high
        if lane == 0:
            cell.fill(axes, GREEN, 0.8)
        if thread and is_crowded and (lane % 8 == 0 or lane == high * wide - 1):
            x, y = (
                (cell.left + width + 5, cell.top + cell.height / 2) if across == 1 else (cell.left + 1.5, box.top - 4)
            )
            axes.text(x, y, str(lane), ha="center", va="center", fontsize=_SMALL)
        elif thread and not is_crowded:
            x, y = cell.left + cell.width / 2, cell.top + cell.height / 2
            axes.text(x, y, str(lane), ha="center", va="center_baseline", fontsize=6.5)
    box.rule(axes, down, across)
    if thread:
        box.name(axes, f"{high * wide} lanes, each with {thread[0]} × {thread[1]} sums")
    else:
        box.name(axes, f"matrix instructions: {down * across}, of {piece[0]} × {piece[1]}")


@picture
def tiles(
    whole: tuple[int, int, int],
    block: tuple[int, int, int],
    warp: Tile | None = None,
    thread: Tile | None = None,
    *,
    lanes: int = 1,
    piece: Tile | None = None,
    stages: int = 1,
    transposed: Collection[str] = (),
    tiles_transposed: Collection[str] | None = None,
    warp_size: int = 32,
) -> Figure:
    """A product's tiles at three scales: the whole op, one block, and one warp. They are not to scale.

    Without a `thread` tile, the warp uses matrix units. Without a `warp` tile, the threads' tiles are laid side by side
    along the axis `lanes`. With neither, no warp is drawn. A thread's tile may be dealt out in `piece`s.
    With no `stages`, a block has no shared tiles. `transposed` names those of "x" and "w" that are not contiguous
    along k; `tiles_transposed`, if their tiles differ.
    """
    if thread and not warp:
        line = min(warp_size, max(block[lanes] // thread[lanes], 1))
        down, across = (warp_size // line, line) if lanes else (line, warp_size // line)
        warp = down * thread[0], across * thread[1]
    piece = piece or thread or _FRAGMENT[:2]
    for outer, inner in [(block, warp), (warp, thread or piece), (thread or piece, piece)] if warp else ():
        if outer[0] % inner[0] or outer[1] % inner[1]:
            raise InputError(f"tiles of {inner[0]} x {inner[1]} do not fill one of {outer[0]} x {outer[1]}")
    titles = ["The op, in blocks", "One block, in one turn along k"]
    staged = "this turn's tiles" + (", in shared memory" if stages else "") + f" ({stages} stages)" * (stages > 1)
    key = {"global memory; fine lines run along addresses": (GREY, 0.25), staged: (ORANGE, 0.5)}
    if warp:
        titles.append(f"One warp: {warp[0]} × {warp[1]} sums")
        key["a block's sums, in registers"] = BLUE, 0.35
        key["what the first warp reads in one step"] = RED, 0.9
        key[f"the first warp, and its first {'lane' if thread else 'instruction'}"] = GREEN, 0.7
    else:
        key["a block's sums"] = BLUE, 0.35
    figure = Figure((WIDTH, 3.7))
    panels = figure.subplots(1, len(titles))
    for axes, title in zip(panels, titles, strict=True):
        axes.set(xlim=(-1, 102), ylim=(115, -5), aspect="equal", title=title)
        axes.set_axis_off()
    _whole(panels[0], whole, block, transposed)
    turned = transposed if tiles_transposed is None else tiles_transposed
    _block(panels[1], block, warp, 1 if thread else _FRAGMENT[2], stages, turned)
    if warp:
        _warp(panels[2], warp, thread, piece, lanes)
    handles = [Patch(facecolor=colour, label=label) for label, colour in key.items()]
    figure.legend(handles=handles, loc="outside lower center", ncols=3, fontsize=_SMALL)
    return figure
