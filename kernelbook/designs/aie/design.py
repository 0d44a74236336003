"""The GEMV's transfers are coalesced where the descriptors allow it, and unrolled where they do not."""

from kernelbook.design.dispatch import Backend
from kernelbook.designs.aie.gemv import Coalesced, Unrolled
from kernelbook.designs.aie.hardware import HARDWARE
from kernelbook.designs.generic.roofline import Fallback

DESIGN = Backend("aie", [Coalesced, Unrolled, Fallback], HARDWARE)
