"""IRON's batched bf16 GEMV on AMD's NPUs, before and after its transfers became one descriptor for each column."""

from kernelbook.designs.aie import dispatch
from kernelbook.designs.aie.overrides import Overrides
from kernelbook.designs.base import Design

DESIGN = Design("aie", dispatch.FIGURES, Overrides, dispatch.plan, falls_back=True)
