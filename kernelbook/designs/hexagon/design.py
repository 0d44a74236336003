"""Which kernel runs an op: the matrix unit (HMX) if it can, then the vector unit (HVX), and last the CPU."""

from kernelbook.design.dispatch import Backend, Habits
from kernelbook.designs.hexagon.fusion import NotFused
from kernelbook.designs.hexagon.hardware import HARDWARE
from kernelbook.designs.hexagon.hmx_attention import HmxPipe, HmxSeq
from kernelbook.designs.hexagon.hmx_product import HmxTiled
from kernelbook.designs.hexagon.hvx_attention import HvxAttention
from kernelbook.designs.hexagon.hvx_product import HvxFlat, HvxTiled
from kernelbook.designs.hexagon.others import Minor, OnCpu
from kernelbook.designs.hexagon.support import joins

DESIGN = Backend(
    "hexagon-vtcm",
    [HmxTiled, HvxTiled, HvxFlat, NotFused, HmxPipe, HmxSeq, HvxAttention, Minor, OnCpu],
    HARDWARE,
    Habits(joins, adds=True, host_work=True),
)
