"""The backend of January 2026 had one HVX kernel for each op, and left the rest to the CPU."""

from kernelbook.chips.hexagon import others
from kernelbook.chips.hexagon.hardware import WITHOUT_HMX
from kernelbook.chips.hexagon_rx2.attention import Attention
from kernelbook.chips.hexagon_rx2.backend import streamed
from kernelbook.chips.hexagon_rx2.row_pairs import RowPairs
from kernelbook.design.dispatch import Chain, Formula

DESIGN = Chain(
    "hexagon-rx2", [Attention, RowPairs, Formula("hvx", streamed), Formula("cpu", others.on_cpu)], WITHOUT_HMX
)
