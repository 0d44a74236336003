"""The backend of January 2026 had one HVX kernel for each op, and left the rest to the CPU."""

from kernelbook.chips.hexagon import others
from kernelbook.chips.hexagon.hardware import WITHOUT_HMX
from kernelbook.chips.hexagon_rx2.attention import Attention
from kernelbook.chips.hexagon_rx2.backend import LAUNCH
from kernelbook.chips.hexagon_rx2.row_pairs import RowPairs
from kernelbook.design.dispatch import Chain, Formula
from kernelbook.design.plan import Cost
from kernelbook.design.preparing import Request


def streamed(request: Request) -> Cost | None:
    """Its threads did not poll yet."""
    cost = others.streamed(request, workers_poll=False)
    if cost is None:
        return None
    launch = {LAUNCH if name == "launch" else name: count for name, count in cost.launch.items()}
    return cost._replace(launch=launch, choices={})


DESIGN = Chain(
    "hexagon-rx2", [Attention, RowPairs, Formula("hvx", streamed), Formula("cpu", others.on_cpu)], WITHOUT_HMX
)
