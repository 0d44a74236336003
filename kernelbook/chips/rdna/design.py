"""Which kernel runs an f32 product: the first in ggml's chain that takes it."""

from kernelbook.chips.rdna.hardware import HARDWARE
from kernelbook.chips.rdna.library import Library, Mmf
from kernelbook.chips.rdna.mmvf import Mmvf, MmvfSwapped
from kernelbook.chips.rdna.tall_skinny import TallSkinny
from kernelbook.design.dispatch import Backend
from kernelbook.formulas.generic.roofline import Fallback

DESIGN = Backend("rdna", [Mmvf, MmvfSwapped, TallSkinny, Mmf, Library, Fallback], HARDWARE)
