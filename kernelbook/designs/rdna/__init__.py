"""f32 MUL_MAT in llama.cpp's HIP backend on RDNA3.5, before and after its tall-skinny kernel."""

from kernelbook.designs.base import Design
from kernelbook.designs.rdna import dispatch, hardware
from kernelbook.designs.rdna.overrides import Overrides

DESIGN = Design(hardware.FIGURES, Overrides, dispatch.plan, falls_back=True)
