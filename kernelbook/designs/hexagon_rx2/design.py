"""The backend of January 2026 had one HVX kernel for each op, and left the rest to the CPU."""

from kernelbook.design.dispatch import Backend
from kernelbook.designs.hexagon.others import OnCpu
from kernelbook.designs.hexagon_rx2.attention import Attention
from kernelbook.designs.hexagon_rx2.backend import Small
from kernelbook.designs.hexagon_rx2.hardware import HARDWARE
from kernelbook.designs.hexagon_rx2.row_pairs import RowPairs

DESIGN = Backend("hexagon-rx2", [Attention, RowPairs, Small, OnCpu], HARDWARE)
