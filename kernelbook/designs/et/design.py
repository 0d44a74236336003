"""The f32 GEMV and GEMM kernels of llama.cpp's ET-SoC-1 backend, before and after their rewrite."""

from kernelbook.designs.base import Design
from kernelbook.designs.et import dispatch, hardware
from kernelbook.designs.et.overrides import Overrides

DESIGN = Design("et", hardware.FIGURES, Overrides, dispatch.plan, falls_back=True, optional=hardware.OPTIONAL_FIGURES)
