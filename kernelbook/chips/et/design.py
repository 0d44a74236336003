"""Which kernel runs an f32 product. Before the pull request, and after it, a GEMV comes first and then a GEMM."""

from kernelbook.chips.et.chunked import Chunked
from kernelbook.chips.et.hardware import HARDWARE
from kernelbook.chips.et.pipelined import Pipelined
from kernelbook.chips.et.serial import Serial
from kernelbook.chips.et.striped import Striped
from kernelbook.design.dispatch import Chain
from kernelbook.formulas.roofline import ROOFLINE

DESIGN = Chain("et", [Striped, Serial, Pipelined, ROOFLINE], HARDWARE, before=[Chunked, Serial, ROOFLINE])
