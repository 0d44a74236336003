"""Which kernel runs an f32 product. Before the pull request, and after it, a GEMV comes first and then a GEMM."""

from kernelbook.chips.et.chunked import Chunked
from kernelbook.chips.et.hardware import HARDWARE
from kernelbook.chips.et.pipelined import Pipelined
from kernelbook.chips.et.serial import Serial
from kernelbook.chips.et.striped import Striped
from kernelbook.design.dispatch import Backend
from kernelbook.formulas.generic.roofline import Fallback

DESIGN = Backend("et", [Chunked, Striped, Serial, Pipelined, Fallback], HARDWARE)
