"""Calling a kernel's body, wave by wave, for the steps that are timed, checked or run. Each pass is a kernel here.

An error in the author's code becomes an `InputError` that starts with their line.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from kernelbook.design.block import Block, Rounds
from kernelbook.design.gpu.costs import GpuCosts
from kernelbook.design.kernel import Kernel
from kernelbook.design.ops.form import Given, Softmax
from kernelbook.design.ops.forms import form_of
from kernelbook.design.origin import KernelError, blaming_the_author, defined_at
from kernelbook.design.preparing import compulsory_bytes_of, grid_of, waves_of
from kernelbook.sim.operands import Operand, Steering
from kernelbook.sim.sampling import Sampler, Unsteady, ends_of_loop
from kernelbook.sim.steps import END_OF_WAVE, MOST_STEPS, Pipeline

_TINY = 1e-9  # bytes: what no pass touches is shared equally


class Trace(NamedTuple):
    """The steps that a body added, and the operands that it was given."""

    pipeline: Pipeline
    operands: list[Operand]


@lru_cache(maxsize=8)  # a plan is often timed and checked in a row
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
    _add_steps(kernel, *trace, form_of(kernel.op).softmax)
    return trace


def untimed_trace(kernel: Kernel, most_steps: int = MOST_STEPS, skims: bool = False) -> Trace:
    """For the checker. If it `skims`, a loop that does not write the result keeps only its ends."""
    trace = Trace(Pipeline(is_timed=False, most_steps=most_steps), _operands_of(kernel))
    rounds = partial(ends_of_loop, trace.pipeline) if skims else None
    _add_steps(kernel, *trace, form_of(kernel.op).softmax, pick_rounds=rounds)
    return trace


def steps_to_run(kernel: Kernel, given: Given) -> Pipeline:
    short_trace(kernel).pipeline.require_room_for_the_whole()
    pipeline = Pipeline(is_timed=False, is_run=True)
    _add_steps(kernel, pipeline, _operands_of(kernel, given), given.softmax)
    return pipeline


def steps_of(kernel: Kernel) -> int:
    """That a run of all its passes takes."""
    return sum(short_trace(one).pipeline.whole_length() for one in kernel._its_passes)


def timed_passes(kernel: Kernel, trace_of: Callable[[Kernel], Trace]) -> list[Pipeline]:
    """Each with its share of the bytes that the op must move, which goes by how much of each operand it touches."""
    traces = list(map(trace_of, kernel._its_passes))
    if kernel._its_passes == (kernel,):
        return [traces[0].pipeline]
    cold = [tensor for tensor in kernel._its_tensors if tensor.name not in kernel._starts_hot()]
    touched = np.array([[_touched(trace, tensor.name) for tensor in cold] for trace in traces]) + _TINY
    shares = touched / touched.sum(axis=0) @ [tensor.size for tensor in cold] + _TINY
    floors = compulsory_bytes_of(kernel) * shares / shares.sum()
    return [
        replace(one.pipeline, least={"dram_bandwidth": floor})
        for one, floor in zip(traces, floors.tolist(), strict=True)
    ]


def _touched(trace: Trace, name: str) -> int:
    """The bytes of an operand, in all steps and blocks."""
    steps = zip(trace.pipeline.steps, trace.pipeline.counts(), strict=True)
    windows = [(one, count) for step, count in steps for one in step.reads + step.writes if isinstance(one, Operand)]
    return sum(count * one.size * np.size(one.workers) for one, count in windows if one.name == name)


def _operands_of(kernel: Kernel, given: Given | None = None) -> list[Operand]:
    operands = []
    for tensor in kernel._its_tensors:
        if tensor.steering:
            steering = Steering(partial(given.arrays.__getitem__, tensor.name)) if given else tensor.steering.unasked()
            tensor = tensor._replace(steering=steering)
        operands.append(Operand(tensor))
    return operands


def _to_be_timed(kernel: Kernel, pipeline: Pipeline) -> Trace:
    pipeline.overhead = {"launch": 1}
    pipeline.least = {"dram_bandwidth": compulsory_bytes_of(kernel)}
    return Trace(pipeline, _operands_of(kernel))


def _sampled_trace(kernel: Kernel, pipeline: Pipeline, skips_rounds: bool, is_hasty: bool = False) -> Trace:
    trace = _to_be_timed(kernel, pipeline)
    sampler = Sampler(*trace, kernel.device, skips_rounds, is_hasty)
    _add_steps(kernel, *trace, form_of(kernel.op).softmax, sampler.waves, sampler.rounds)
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
            raise KernelError(f"{defined_at(kernel.body) or type(kernel).__name__}: the body adds no step")
        if len(waves) > 1:
            pipeline.fence(END_OF_WAVE, pipeline.steps[-1].engine)
    if on_a_gpu and unseen:
        on_a_gpu.stand_in_for_the_last(waves)
    if block.uses_generic_engines and pipeline.is_timed:
        tensors = [operand.tensor for operand in operands]
        hot = [*kernel._starts_hot(), *(one.name for one in tensors if one.is_workspace or one.is_from_a_pass)]
        workspace = round(sum(tensor.size for tensor in kernel._its_workspace))
        block.costs.settle(pipeline, tensors, hot, kernel.op.bytes + workspace)
