"""Calling a kernel's body, wave by wave, for the steps that are timed, checked or run."""

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from kernelbook.design.block import Block, Rounds
from kernelbook.design.gpu.costs import GpuCosts
from kernelbook.design.kernel import Kernel
from kernelbook.design.operands import Given, Softmax, operands_of, softmax_of
from kernelbook.design.origin import KernelError, blaming_the_author
from kernelbook.design.preparing import compulsory_bytes_of, grid_of, waves_of
from kernelbook.sim.operands import Operand
from kernelbook.sim.sampling import Sampler, Unsteady, ends_of_loop
from kernelbook.sim.steps import END_OF_WAVE, MOST_STEPS, Pipeline


class Trace(NamedTuple):
    """The steps that a body added, and the operands that it was given."""

    pipeline: Pipeline
    operands: list[Operand]


@lru_cache(maxsize=4)  # a plan is often timed and checked in a row
def short_trace(kernel: Kernel) -> Trace:
    """For timing. Long loops are cut short, and waves that are alike left out."""
    return trace_with_unrolled(kernel, depth=0)


def hasty_trace(kernel: Kernel) -> Trace:
    """As `short_trace`, but a loop that has repeated for a few rounds is taken to go on so. It is for a first sift."""
    return trace_with_unrolled(kernel, depth=0, is_hasty=True)


def trace_with_unrolled(kernel: Kernel, depth: int, is_hasty: bool = False) -> Trace:
    """As `short_trace`, but the steady loops at this depth within one another keep every round."""
    try:
        return _sampled_trace(kernel, Pipeline(whole=False, unrolled=depth), skips_rounds=True, is_hasty=is_hasty)
    except Unsteady:
        return _sampled_trace(kernel, Pipeline(whole=False, unrolled=depth), skips_rounds=False)


def trace_of_every_round(kernel: Kernel) -> Trace:
    """As `short_trace`, with no loop cut short."""
    return _sampled_trace(kernel, Pipeline(), skips_rounds=False)


def whole_trace(kernel: Kernel) -> Trace:
    """For a timeline: every round of every wave."""
    short_trace(kernel).pipeline.require_room_for_the_whole()
    trace = _to_be_timed(kernel, Pipeline())
    _add_steps(kernel, *trace, softmax_of(kernel.op))
    return trace


def untimed_trace(kernel: Kernel, most_steps: int = MOST_STEPS, skims: bool = False) -> Trace:
    """For the checker. If it `skims`, a loop that does not write the result keeps only its ends."""
    trace = Trace(Pipeline(is_timed=False, most_steps=most_steps), operands_of(kernel.op, kernel.batched))
    rounds = partial(ends_of_loop, trace.pipeline) if skims else None
    _add_steps(kernel, *trace, softmax_of(kernel.op), pick_rounds=rounds)
    return trace


def steps_to_run(kernel: Kernel, given: Given) -> Pipeline:
    short_trace(kernel).pipeline.require_room_for_the_whole()
    pipeline = Pipeline(is_timed=False, is_run=True)
    _add_steps(kernel, pipeline, operands_of(kernel.op, kernel.batched, given), given.softmax)
    return pipeline


def _to_be_timed(kernel: Kernel, pipeline: Pipeline) -> Trace:
    pipeline.overhead = {"launch": 1}
    pipeline.least = {"dram_bandwidth": compulsory_bytes_of(kernel)}
    return Trace(pipeline, operands_of(kernel.op, kernel.batched))


def _sampled_trace(kernel: Kernel, pipeline: Pipeline, skips_rounds: bool, is_hasty: bool = False) -> Trace:
    trace = _to_be_timed(kernel, pipeline)
    sampler = Sampler(*trace, kernel.device, skips_rounds, is_hasty)
    _add_steps(kernel, *trace, softmax_of(kernel.op), sampler.waves, sampler.rounds)
    return trace


def _add_steps(
    kernel: Kernel,
    pipeline: Pipeline,
    operands: Sequence[Operand],
    softmax: Softmax | None,
    pick_waves: Callable[[int], Iterable[int]] = range,
    pick_rounds: Rounds | None = None,
) -> None:
    """Blocks do not affect each other, so to be only checked they make one wave."""
    sm = kernel._its_sm
    on_a_gpu = GpuCosts(sm, kernel._its_occupancy, kernel.device, pipeline.is_timed) if sm else None
    block = Block(pipeline, kernel.device, kernel.buffers, lambda: kernel.chip, softmax, pick_rounds, on_a_gpu)
    grid, waves = grid_of(kernel), waves_of(kernel)
    if not (pipeline.is_timed or pipeline.is_run):
        waves = [sum(waves)]
    unseen = len(waves) - 1  # the last wave, until it is traced
    for wave in pick_waves(len(waves)):
        unseen = 0 if wave == len(waves) - 1 else unseen
        numbers = np.arange(waves[0])
        active: Any = True if waves[wave] == waves[0] else numbers < waves[wave]
        numbers = wave * waves[0] + np.minimum(numbers, waves[wave] - 1)
        block.start_wave(grid, numbers, waves[wave], is_last=wave == len(waves) - 1)
        with blaming_the_author():
            kernel.body(block, *(operand.seen_by(numbers, active) for operand in operands))
        if not pipeline.steps:
            raise KernelError(f"{type(kernel).__name__}.body adds no step")
        if len(waves) > 1:
            pipeline.fence(END_OF_WAVE, pipeline.steps[-1].engine)
    if on_a_gpu and unseen:
        on_a_gpu.stand_in_for_the_last(waves)
    if block.uses_generic_engines and pipeline.is_timed:
        block.costs.settle(pipeline, [operand.tensor for operand in operands], kernel._starts_hot(), kernel.op.bytes)
