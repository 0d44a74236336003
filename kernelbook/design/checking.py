"""How much of a kernel's steps the checker is shown: all, or else a part of them and all those of a smaller op.

The part is the timed steps, and all the blocks in the ends of their loops. Steady loops are unrolled a depth at a time,
so one that is unsteady only together with another, or that alone is too long to unroll, is not found.

All means up to 20,000 steps in a block, and 50 million in all. The smaller op has the same choices and remainders. A
fault that shows only at full size, in rounds that timing skips, is missed.
"""

import gc
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

from kernelbook.design.generic import incoherent_line
from kernelbook.design.kernel import Kernel
from kernelbook.design.ops.forms import form_of
from kernelbook.design.origin import KernelError
from kernelbook.design.preparing import own_findings, waves_of
from kernelbook.design.resizing import smaller
from kernelbook.design.stepping import Trace, short_trace, trace_of_every_round, trace_with_unrolled, untimed_trace
from kernelbook.errors import InputError
from kernelbook.shapes import AnyOp
from kernelbook.sim import checker
from kernelbook.sim.checker import Finding
from kernelbook.sim.coverage import check_operands, unwritten
from kernelbook.sim.operands import Operand
from kernelbook.sim.packing import pack
from kernelbook.sim.sampling import LONG_WAVE, MOST_IN_A_WAVE
from kernelbook.sim.steps import TOO_MANY_STEPS, TooLong
from kernelbook.sim.workload import owed_seconds

_MOST_WINDOWS = 50_000_000  # steps times blocks: about two seconds' worth
_MOST_DRIFT = 0.02  # of the time, between loops that are cut short and the same loops whole


class Verdict(NamedTuple):
    findings: list[Finding]
    op: AnyOp  # that was followed whole


def local_findings(kernel: Kernel, timed: Callable[[Kernel], Trace] = short_trace) -> list[Finding]:
    """In the buffers of the timed steps, and by the chip's own rules. This part of the check is quick."""
    findings = []
    for one in kernel._its_passes:
        pipeline = timed(one).pipeline
        found = checker.check(pipeline.steps[: pipeline.first_skip], one.buffers, one.places)
        # The rounds that were left out may write what seems unwritten.
        findings += [finding for finding in found if finding.rule != "unwritten" or not pipeline.is_promised]
    return findings + own_findings(kernel)


@contextmanager
def _without_collections() -> Iterator[None]:
    """A check makes millions of short-lived objects, and Python's collector would double its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_without_collections()
def verdict(kernel: Kernel) -> Verdict:
    with suppress(TooLong):
        return Verdict(_followed(kernel, LONG_WAVE), kernel.op)
    found = _joined(local_findings(kernel), _seen_in_part(kernel))
    for one in kernel._its_passes:
        for depth in range(short_trace(one).pipeline.deepest):  # to unroll them all at once would take too long
            with suppress(TooLong):
                found = found or _broken_promise(one, trace_with_unrolled(one, depth + 1))
    if found:
        return Verdict(found, kernel.op)
    on_smaller_ops = _on_smaller_ops(kernel)
    first = next(on_smaller_ops, None)
    if first and not first.findings:
        return first
    # A fault may be of one size only, as where tiles go in groups. So it must show on this op, or else on all.
    with suppress(TooLong):
        return Verdict(_followed(kernel, MOST_IN_A_WAVE), kernel.op)
    cause = "the op is too large to follow, and the kernel takes no smaller op that is not"
    clean = (one for one in on_smaller_ops if not one.findings)
    return next(clean, first) or Verdict([Finding("unchecked", cause)], kernel.op)


def _on_smaller_ops(kernel: Kernel) -> Iterator[Verdict]:
    with suppress(TooLong):
        for number, small in enumerate(smaller(kernel, _is_small)):
            found = _followed(small, LONG_WAVE if number else MOST_IN_A_WAVE)
            place = f"on {small.op}, a smaller op of the same form"
            yield Verdict([Finding(rule, f"{message} ({place})") for rule, message in found], small.op)


def _joined(first: list[Finding], further: Iterable[Finding]) -> list[Finding]:
    """Another look at a plan adds only the rules that were not yet broken."""
    rules = {finding.rule for finding in first}
    return first + [finding for finding in further if finding.rule not in rules]


def _is_small(kernel: Kernel, most_steps: int = LONG_WAVE) -> bool:
    waves = {one: short_trace(one).pipeline.first_wave() for one in kernel._its_passes}
    return all(sum(times for _, times in wave) <= _room(one, most_steps) for one, wave in waves.items())


def _room(kernel: Kernel, most_steps: int) -> int:
    """The steps that can be followed for all its blocks at once."""
    return min(most_steps, _MOST_WINDOWS // sum(waves_of(kernel)))


def _followed(kernel: Kernel, most_steps: int) -> list[Finding]:
    """Every step of every block."""
    traces, local, broken = [], [], []
    for one in kernel._its_passes:
        trace = short_trace(one)
        if (trace.pipeline.repeats or trace.pipeline.is_promised) and not _is_small(one, most_steps):
            raise TooLong(TOO_MANY_STEPS)
        if trace.pipeline.is_promised:
            trace = trace_of_every_round(one)
            broken += _broken_promise(one, trace)
        if trace.pipeline.repeats:
            trace = untimed_trace(one, 2 * _room(one, most_steps))  # another wave may be longer than the first
        traces.append(trace)
    tensors = (operand.tensor for trace in traces for operand in trace.operands)
    consulted = {tensor.name for tensor in tensors if tensor.steering and tensor.steering.was_asked}
    found = _of_operands(kernel, traces, form_of(kernel.op, kernel.batched).needed(consulted))
    for one, trace in zip(kernel._its_passes, traces, strict=True):
        local += checker.check(trace.pipeline.steps, one.buffers, one.places)
    return local + own_findings(kernel) + found + broken


def _broken_promise(kernel: Kernel, unrolled: Trace) -> list[Finding]:
    packs = (pack(trace.pipeline, kernel.device.timed) for trace in (short_trace(kernel), unrolled))
    short, whole = (owed_seconds(one, kernel.device.costs()).sum() for one in packs)
    if abs(short / whole - 1) <= _MOST_DRIFT:
        return []
    drift = f"with every round, the op takes {whole / short:.2f} times as long as was timed"
    return [Finding("unsteady", f"a loop of block.steady does not repeat as promised: {drift}. Use block.rounds")]


def _seen_in_part(kernel: Kernel) -> list[Finding]:
    """The faults of all the blocks in the ends of their loops, or else of the steps that are timed."""
    short = list(map(short_trace, kernel._its_passes))
    with suppress(TooLong, KernelError):  # a body may count on every round
        skimmed = [untimed_trace(one, _room(one, LONG_WAVE), skims=True) for one in kernel._its_passes]
        found = _of_operands(kernel, skimmed, needs=None)
        has_all_stores = all(a.pipeline.stores() >= b.pipeline.stores() for a, b in zip(skimmed, short, strict=True))
        steps = [step for trace in skimmed for step in trace.pipeline.steps]
        return found + (unwritten(steps, kernel._its_tensors) if has_all_stores else [])
    with suppress(TooLong):
        return _of_operands(kernel, short, needs=None)
    return []


def _of_operands(kernel: Kernel, traces: Sequence[Trace], needs: list[Operand] | None) -> list[Finding]:
    """A window is only noted down until it is needed, so this may be where a bad slice first shows."""
    passes = [trace.pipeline.steps for trace in traces]
    for step in (step for steps in passes for step in steps):
        try:
            for access in step.reads + step.writes:
                if isinstance(access, Operand):
                    access.require_whole_blocks()
        except InputError as error:
            raise KernelError(f"{step.origin}: {error}") from error
    tensors = [*kernel._its_tensors, *kernel._its_workspace]
    return check_operands(passes, tensors, incoherent_line(kernel.device, kernel._hardware), needs)
