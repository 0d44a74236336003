"""The frame in which a kernel is written once, and then run, checked and timed. `docs/designs.md` is its manual."""

from typing import TYPE_CHECKING, Any

from kernelbook.design.block import Block, Ring, with_neighbours
from kernelbook.design.dispatch import Design
from kernelbook.design.engine import Engine
from kernelbook.design.kernel import Kernel, choice
from kernelbook.design.ops.op import Op
from kernelbook.design.passes import Pass
from kernelbook.shapes import FlashAttn, MulMat, MulMatId, ceil_div, pieces, round_up
from kernelbook.sim.buffers import Buffer, Memory, Part
from kernelbook.sim.operands import Operand

if TYPE_CHECKING:
    from kernelbook.catalogue import bundled, verify

__all__ = [
    "Block",
    "Buffer",
    "Design",
    "Engine",
    "FlashAttn",
    "Kernel",
    "Memory",
    "MulMat",
    "MulMatId",
    "Op",
    "Operand",
    "Part",
    "Pass",
    "Ring",
    "bundled",
    "ceil_div",
    "choice",
    "pieces",
    "round_up",
    "verify",
    "with_neighbours",
]


def __getattr__(name: str) -> Any:
    """These two know the bundled designs, which are built on the rest."""
    if name not in ("bundled", "verify"):
        raise AttributeError(f"module 'kernelbook.design' has no attribute {name!r}")
    from kernelbook import catalogue

    return getattr(catalogue, name)
