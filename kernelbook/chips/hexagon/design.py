"""Which kernel runs an op: the matrix unit (HMX) if it can, then the vector unit (HVX), and last the CPU."""

from kernelbook.chips.hexagon.fusion import NotFused
from kernelbook.chips.hexagon.hardware import HARDWARE
from kernelbook.chips.hexagon.hmx_attention import HmxPipe, HmxSeq
from kernelbook.chips.hexagon.hmx_product import HmxTiled
from kernelbook.chips.hexagon.hvx_attention import HvxAttention
from kernelbook.chips.hexagon.hvx_product import HvxFlat, HvxTiled
from kernelbook.chips.hexagon.others import Minor, OnCpu
from kernelbook.chips.hexagon.support import joins
from kernelbook.design.dispatch import Backend, Habits

DESIGN = Backend(
    "hexagon-vtcm",
    [HmxTiled, HvxTiled, HvxFlat, NotFused, HmxPipe, HmxSeq, HvxAttention, Minor, OnCpu],
    HARDWARE,
    Habits(joins, adds=True, host_work=True),
)
