"""The frame in which a kernel is written once, and then run, checked and timed. `docs/designs.md` is its manual.

`kb.explain(kb.plan(...))` goes this way:
1. `catalogue.py` resolves the device, and finds its design's `Chain`.
2. `dispatch.py` offers the op to each link, and `preparing.py` solves and lays out a kernel.
3. `stepping.py` calls the body for each wave. Each call of an `Engine` adds a priced `Step`.
4. `sim/simulator.py` times the steps in JAX, and `sim/workload.py` gets the interval and the shares.
5. `checking.py` applies the rules, and `explanation.py` gathers the answers.

Steps 3 to 5 run when first needed. `kb.run` is `running.py`, and `verify` is `suite.py`. A user's design, an `Overlay`,
gets the same answers as a bundled one, but is checked at once and never cached.
"""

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
