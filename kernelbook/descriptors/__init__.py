"""DMA buffer descriptors of AMD's NPUs: their addresses, their legality, and their text. Plain Python."""

from kernelbook.descriptors.legality import violations
from kernelbook.descriptors.pattern import Pattern, equivalent

__all__ = ["Pattern", "equivalent", "violations"]
