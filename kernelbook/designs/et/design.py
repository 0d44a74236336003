"""Which kernel runs an f32 product. Before the pull request, and after it, a GEMV comes first and then a GEMM."""

from kernelbook.design.dispatch import Backend
from kernelbook.designs.et.chunked import Chunked
from kernelbook.designs.et.hardware import HARDWARE
from kernelbook.designs.et.pipelined import Pipelined
from kernelbook.designs.et.serial import Serial
from kernelbook.designs.et.striped import Striped
from kernelbook.designs.generic.roofline import Fallback

DESIGN = Backend("et", [Chunked, Striped, Serial, Pipelined, Fallback], HARDWARE)
