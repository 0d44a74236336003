"""The figures, as the notebooks use them. Each function returns a picture whose `figure` is matplotlib's."""

from kernelbook.plots.bars import causes, timings
from kernelbook.plots.diagrams import et_chip, et_tiles
from kernelbook.plots.roofline import roofline
from kernelbook.plots.speedup import kernel_times, speedup
from kernelbook.plots.workers import occupancy, timeline

__all__ = ["causes", "et_chip", "et_tiles", "kernel_times", "occupancy", "roofline", "speedup", "timeline", "timings"]
