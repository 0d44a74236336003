"""The GEMV's transfers are coalesced where the descriptors allow it, and unrolled where they do not."""

from kernelbook.chips.aie.gemv import Coalesced, Unrolled
from kernelbook.chips.aie.hardware import HARDWARE
from kernelbook.design.dispatch import Backend
from kernelbook.formulas.generic.roofline import Fallback

DESIGN = Backend("aie", [Coalesced, Unrolled, Fallback], HARDWARE)
