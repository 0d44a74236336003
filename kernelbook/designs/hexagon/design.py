"""The three big ops of llama.cpp's Hexagon backend, before and after its new VTCM layouts and pipelines."""

from kernelbook.designs.base import Design, Habits
from kernelbook.designs.hexagon import dispatch, hardware
from kernelbook.designs.hexagon.overrides import Overrides

DESIGN = Design(
    "hexagon-vtcm", hardware.FIGURES, Overrides, dispatch.plan, Habits(dispatch.joins, adds=True, host_work=True)
)
