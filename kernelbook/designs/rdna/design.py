"""Which kernel runs an f32 product: the first in ggml's chain that takes it."""

from kernelbook.design.dispatch import Backend
from kernelbook.designs.generic.roofline import Fallback
from kernelbook.designs.rdna.hardware import HARDWARE
from kernelbook.designs.rdna.library import Library, Mmf
from kernelbook.designs.rdna.mmvf import Mmvf, MmvfSwapped
from kernelbook.designs.rdna.tall_skinny import TallSkinny

DESIGN = Backend("rdna", [Mmvf, MmvfSwapped, TallSkinny, Mmf, Library, Fallback], HARDWARE)
