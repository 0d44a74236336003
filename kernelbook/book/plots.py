"""The figures, as the notebooks use them. Each function returns a picture whose `figure` is matplotlib's."""

from kernelbook.plots.bars import causes, shares, timings
from kernelbook.plots.diagrams import et_chip, et_tiles, hexagon_chip
from kernelbook.plots.memory import chunk_map, memory_map
from kernelbook.plots.roofline import op_rooflines, roofline
from kernelbook.plots.speedup import kernel_times, speedup
from kernelbook.plots.sweeps import cells, curves
from kernelbook.plots.workers import occupancy, timeline

__all__ = [
    "causes", "cells", "chunk_map", "curves", "et_chip", "et_tiles", "hexagon_chip", "kernel_times", "memory_map",
    "occupancy", "op_rooflines", "roofline", "shares", "speedup", "timeline", "timings",
]  # fmt: skip
