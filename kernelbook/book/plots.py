"""The figures, as the notebooks use them. Each function returns a picture whose `figure` is matplotlib's."""

from kernelbook.plots.answers import agreement, breakdown, explained, intervals
from kernelbook.plots.bars import causes, shares, timings
from kernelbook.plots.descriptors import access, builds, rates, splits
from kernelbook.plots.devices import devices, predictions
from kernelbook.plots.diagrams import et_chip, et_tiles, hexagon_chip
from kernelbook.plots.lanes import histograms, lanes
from kernelbook.plots.maps import verdicts
from kernelbook.plots.memory import chunk_map, memory_map
from kernelbook.plots.plans import roofline, speedup, timeline
from kernelbook.plots.roofline import level_roofline, op_rooflines, points, roofline_share
from kernelbook.plots.speedup import kernel_times, op_speedup
from kernelbook.plots.sweeps import cells, curves
from kernelbook.plots.workers import occupancy

__all__ = [
    "access", "agreement", "breakdown", "builds", "causes", "cells", "chunk_map", "curves", "devices", "et_chip",
    "et_tiles", "explained", "hexagon_chip", "histograms", "intervals", "kernel_times", "lanes", "level_roofline",
    "memory_map", "occupancy", "op_rooflines", "op_speedup", "points", "predictions", "rates", "roofline",
    "roofline_share", "shares", "speedup", "splits", "timeline", "timings", "verdicts",
]  # fmt: skip
