"""A kernel's threads and registers. Its waves depend on them, so they come from a short trace of one block."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from inspect import ismethod, signature
from math import prod
from typing import Any

import numpy as np

from kernelbook.design.block import Block
from kernelbook.design.gpu.costs import GpuCosts
from kernelbook.design.gpu.sm import Occupancy, Sm, occupancy
from kernelbook.design.operands import operands_of, softmax_of
from kernelbook.design.origin import KernelError, blaming_the_author, defined_at
from kernelbook.sim.buffers import REGISTERS
from kernelbook.sim.steps import Pipeline

_MOST_STEPS = 200


def states_threads(kernel: Any) -> bool:
    """Only a method does, so that `block_threads` is still free as the name of a choice."""
    method = getattr(kernel, "block_threads", None)
    return ismethod(method) and not signature(method).parameters


def stated_threads(kernel: Any) -> int | None:
    if not states_threads(kernel):
        return None
    method = kernel.block_threads
    with blaming_the_author():
        given = method()
    sides = given if isinstance(given, tuple) else (given,)
    if not all(isinstance(side, int | np.integer) and not isinstance(side, bool) and side > 0 for side in sides):
        raise KernelError(f"{defined_at(method)}: it gives the number of a block's threads, not {given!r:.60}")
    return int(prod(sides))


def from_the_layout(kernel: Any, sm: Sm, further_bytes: int = 0, working: float = 0) -> Occupancy:
    held = sum(buffer.size for buffer in kernel.buffers if buffer.memory == REGISTERS)
    return occupancy(sm, stated_threads(kernel), kernel.local_bytes, held + further_bytes, working)


def from_the_steps(kernel: Any, sm: Sm, provisional: Occupancy) -> Occupancy:
    costs = GpuCosts(sm, provisional, kernel.device, is_timed=False)
    pipeline = Pipeline(is_timed=False, most_steps=_MOST_STEPS)
    block = Block(pipeline, kernel.device, kernel.buffers, lambda: kernel.chip, softmax_of(kernel.op), _first, costs)
    # A body may count on every round. A mistake of its own shows again in the whole trace, with its line.
    with suppress(Exception):
        block.start_wave(kernel.blocks(), np.arange(1), count=1, is_last=True)
        kernel.body(block, *(operand.seen_by(np.arange(1), True) for operand in operands_of(kernel.op, kernel.batched)))
    return from_the_layout(kernel, sm, sum(costs.running_sums.values()), costs.working_registers)


def _first(kinds: Sequence[Hashable], looks_back: int) -> Iterator[int]:
    return iter(range(min(len(kinds), 1)))
