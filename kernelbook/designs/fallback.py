"""The fallback, for the designs that are not on the frame yet."""

from kernelbook.designs.generic.design import DESIGN
from kernelbook.designs.generic.roofline import f32_refusal

__all__ = ["FallbackPlan", "f32_refusal"]

FallbackPlan = DESIGN.fallback
