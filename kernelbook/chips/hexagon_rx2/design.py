"""The backend of January 2026 had one HVX kernel for each op, and left the rest to the CPU."""

from kernelbook.chips.hexagon.others import OnCpu
from kernelbook.chips.hexagon_rx2.attention import Attention
from kernelbook.chips.hexagon_rx2.backend import Small
from kernelbook.chips.hexagon_rx2.hardware import HARDWARE
from kernelbook.chips.hexagon_rx2.row_pairs import RowPairs
from kernelbook.design.dispatch import Backend

DESIGN = Backend("hexagon-rx2", [Attention, RowPairs, Small, OnCpu], HARDWARE)
