"""The all-HVX Hexagon backend of January 2026, before and after its dots learnt to reduce two rows at once."""

from kernelbook.designs.base import Design
from kernelbook.designs.hexagon.hardware import FIGURES
from kernelbook.designs.hexagon_rx2 import plans

DESIGN = Design("hexagon-rx2", FIGURES, plans.Overrides, plans.plan, roofline=plans.roofline)
