"""No kernel of such a device is modelled."""

from kernelbook.design.dispatch import Backend, Habits
from kernelbook.formulas.generic.hardware import HARDWARE
from kernelbook.formulas.generic.roofline import Fallback

DESIGN = Backend("roofline", [Fallback], HARDWARE, Habits(skips_masked=True))
