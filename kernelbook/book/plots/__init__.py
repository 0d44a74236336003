"""The plots. Each function returns a picture whose `figure` is matplotlib's.

Published is a diamond, modelled a line or a plain fill, and measured here a hatch.
"""

from kernelbook.book.plots.bar_charts import bars, explained, timings
from kernelbook.book.plots.dot_plots import dots, intervals
from kernelbook.book.plots.drawings import diagram, grids, tiling
from kernelbook.book.plots.memory import memory_map
from kernelbook.book.plots.products import tiles
from kernelbook.book.plots.rooflines import roofline
from kernelbook.book.plots.sweeps import curves, speedup
from kernelbook.book.plots.timelines import timeline

__all__ = [
    "bars", "curves", "diagram", "dots", "explained", "grids", "intervals", "memory_map", "roofline", "speedup",
    "tiles", "tiling", "timeline", "timings",
]  # fmt: skip
