"""The GEMV's transfers are coalesced where the descriptors allow it, and unrolled where they do not."""

from kernelbook.chips.aie.gemv import Coalesced, Unrolled
from kernelbook.chips.aie.hardware import HARDWARE
from kernelbook.design.dispatch import Chain
from kernelbook.formulas.roofline import ROOFLINE

DESIGN = Chain("aie", [Coalesced, Unrolled, ROOFLINE], HARDWARE)
