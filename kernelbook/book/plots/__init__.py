"""The figures, as the notebooks use them. Each function returns a picture whose `figure` is matplotlib's.

Published is a diamond, modelled a line or a plain fill, and measured here a hatch.
"""

from kernelbook.book.plots.answers import agreement, breakdown, explained, intervals
from kernelbook.book.plots.backends import devices, predictions
from kernelbook.book.plots.bars import causes, ladder, shares, timings
from kernelbook.book.plots.descriptors import access, builds, rates, splits
from kernelbook.book.plots.diagrams import et_chip, et_tiles, hexagon_chip
from kernelbook.book.plots.memory import chunk_map, memory_map
from kernelbook.book.plots.plans import roofline, speedup, timeline
from kernelbook.book.plots.products import tiles
from kernelbook.book.plots.reductions import histograms, lanes
from kernelbook.book.plots.reviews import claims, launches
from kernelbook.book.plots.rooflines import level_roofline, op_rooflines, points, roofline_share
from kernelbook.book.plots.speedups import kernel_times, op_speedup
from kernelbook.book.plots.sweeps import cells, curves, verdicts
from kernelbook.book.plots.workers import occupancy

__all__ = [
    "access", "agreement", "breakdown", "builds", "causes", "cells", "chunk_map", "claims", "curves", "devices",
    "et_chip", "et_tiles", "explained", "hexagon_chip", "histograms", "intervals", "kernel_times", "ladder", "lanes",
    "launches", "level_roofline", "memory_map", "occupancy", "op_rooflines", "op_speedup", "points", "predictions",
    "rates", "roofline", "roofline_share", "shares", "speedup", "splits", "tiles", "timeline", "timings", "verdicts",
]  # fmt: skip
