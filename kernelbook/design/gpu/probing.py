"""A kernel's threads and registers. Its waves depend on them, so they come from a short trace of one block."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from inspect import isroutine, signature
from math import prod
from typing import Any

import numpy as np

from kernelbook.design.block import Block
from kernelbook.design.gpu.costs import GpuCosts
from kernelbook.design.gpu.sm import MOST_THREADS, USUAL_THREADS, Occupancy, Sm, occupancy
from kernelbook.design.ops.forms import form_of
from kernelbook.design.origin import KernelError, blaming_the_author, defined_at
from kernelbook.sim.buffers import REGISTERS
from kernelbook.sim.operands import Operand
from kernelbook.sim.sampling import LONG_WAVE
from kernelbook.sim.steps import Pipeline

_SHORT_ROUND = 32  # steps


def states_threads(kernel: Any) -> bool:
    """Only a method does, so that `block_threads` is still free as the name of a choice."""
    method = getattr(kernel, "block_threads", None)
    return isroutine(method) and not signature(method).parameters


def _is_count(number: Any) -> bool:
    return isinstance(number, int | np.integer) and not isinstance(number, bool) and int(number) > 0


def threads_of(kernel: Any) -> int:
    """A mere number of that name is taken for the costs, if a block can have so many."""
    if not states_threads(kernel):
        number: Any = getattr(kernel, "block_threads", None)
        return int(number) if _is_count(number) and number <= MOST_THREADS else USUAL_THREADS
    with blaming_the_author():
        given = kernel.block_threads()
    sides = given if isinstance(given, tuple) else (given,)
    if not (sides and all(map(_is_count, sides))):
        place = defined_at(kernel.block_threads)
        raise KernelError(f"{place}: it gives the number of a block's threads, not {given!r:.60}")
    return int(prod(sides))


def from_the_layout(kernel: Any, sm: Sm, running_sums: int = 0, working: float = 0) -> Occupancy:
    """A compiler moves so many bytes of `running_sums` from shared memory to registers."""
    held = sum(buffer.size for buffer in kernel.buffers if buffer.memory == REGISTERS) + running_sums
    shared = kernel.local_bytes - running_sums
    return occupancy(sm, threads_of(kernel), states_threads(kernel), shared, held, working)


def from_the_steps(kernel: Any, sm: Sm, provisional: Occupancy) -> Occupancy:
    costs = GpuCosts(sm, provisional, kernel.device, is_timed=False)
    pipeline = Pipeline(is_timed=False, most_steps=LONG_WAVE)
    block = Block(
        pipeline,
        kernel.device,
        kernel.buffers,
        lambda: kernel.chip,
        form_of(kernel.op).softmax,
        partial(_some_rounds, pipeline),
        costs,
    )
    # A body may count on every round. A mistake of its own shows again in the whole trace, with its line.
    with suppress(Exception):
        block.start_wave(kernel.blocks(), np.arange(1), count=1, is_last=True)
        kernel.body(block, *(Operand(tensor, workers=np.arange(1)) for tensor in kernel._its_tensors))
    return from_the_layout(kernel, sm, sum(costs.running_sums.values()), costs.working_registers)


def _some_rounds(pipeline: Pipeline, kinds: Sequence[Hashable], looks_back: int) -> Iterator[int]:
    """The first, and if that is short, also the second, the last, and the first of each further kind."""
    before = len(pipeline.steps)
    yield from range(min(len(kinds), 1))
    if len(pipeline.steps) - before <= _SHORT_ROUND:
        last = len(kinds) - 1
        yield from (
            number for number in range(1, len(kinds)) if number in (1, last) or kinds[number] != kinds[number - 1]
        )
