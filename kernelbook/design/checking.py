"""How much of a plan the checker is shown: all of it, or else a part of it and all of a smaller op."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from kernelbook.design.operands import needed
from kernelbook.design.origin import KernelError
from kernelbook.design.plan import Plan
from kernelbook.design.resizing import smaller
from kernelbook.shapes import Op
from kernelbook.sim import checker
from kernelbook.sim.checker import Finding
from kernelbook.sim.coverage import check_operands, unwritten
from kernelbook.sim.sampling import LONG_WAVE, MOST_IN_A_WAVE
from kernelbook.sim.steps import TOO_MANY_STEPS, TooLong

_MOST_WINDOWS = 50_000_000  # steps times blocks: about two seconds' worth


class Verdict(NamedTuple):
    findings: list[Finding]
    op: Op  # that was followed whole


def local_findings(plan: Plan) -> list[Finding]:
    """In the timed steps. What follows skipped rounds may look wrong, unless a chip's kernel said which to skip."""
    pipeline = plan.pipeline()
    skips = [repeat.stop for repeat in pipeline.repeats if repeat.rounds and not plan.TIMES_ONE_BLOCK]
    return checker.check(pipeline.steps[: min(skips, default=None)], plan.all_buffers(), plan.capacities)


def verdict(plan: Plan) -> Verdict:
    found = plan.check_locally()
    if plan.is_fallback() or not plan.timed_trace().operands:
        return Verdict(found, plan.op)
    with suppress(TooLong):
        return Verdict(_joined(found, _followed(plan, LONG_WAVE)), plan.op)
    found = _joined(found, _seen_in_part(plan))
    if found:
        return Verdict(found, plan.op)

    on_smaller_ops = _on_smaller_ops(plan)
    first = next(on_smaller_ops, None)
    if first and not first.findings:
        return first
    # A fault may be of one size only, as where tiles go in groups. So it must show on this op, or else on all.
    with suppress(TooLong):
        return Verdict(_followed(plan, MOST_IN_A_WAVE), plan.op)
    cause = "the op is too large to follow, and the kernel takes no smaller op that is not"
    clean = (one for one in on_smaller_ops if not one.findings)
    return next(clean, first) or Verdict([Finding("unchecked", cause)], plan.op)


def _on_smaller_ops(plan: Plan) -> Iterator[Verdict]:
    with suppress(TooLong):
        for number, small in enumerate(smaller(plan, _is_small)):
            found = _joined(local_findings(small), _followed(small, LONG_WAVE if number else MOST_IN_A_WAVE))
            place = f"on {small.op}, a smaller op of the same form"
            yield Verdict([Finding(rule, f"{message} ({place})") for rule, message in found], small.op)


def _joined(first: list[Finding], further: Iterable[Finding]) -> list[Finding]:
    """Another look at a plan adds only the rules that were not yet broken."""
    rules = {finding.rule for finding in first}
    return first + [finding for finding in further if finding.rule not in rules]


def _is_small(plan: Plan, most_steps: int = LONG_WAVE) -> bool:
    return sum(times for _, times in plan.pipeline().first_wave()) <= _room(plan, most_steps)


def _room(plan: Plan, most_steps: int) -> int:
    """The steps that can be followed for all its blocks at once."""
    return min(most_steps, _MOST_WINDOWS // sum(plan.waves))


def _followed(plan: Plan, most_steps: int) -> list[Finding]:
    """Every step of every block."""
    trace = plan.timed_trace()
    found = []
    if trace.pipeline.repeats or plan.TIMES_ONE_BLOCK:
        if not _is_small(plan, most_steps):
            raise TooLong(TOO_MANY_STEPS)
        trace = plan.untimed_trace(2 * _room(plan, most_steps))  # another wave may be longer than the first
        found = checker.check(trace.pipeline.steps, plan.all_buffers(), plan.capacities)
    result = trace.operands[-1].tensor
    return found + check_operands(trace.pipeline.steps, result, plan.incoherent_line, needed(plan.op, trace.operands))


def _seen_in_part(plan: Plan) -> list[Finding]:
    """The faults of all the blocks in the ends of their loops, or else of the steps that are timed."""
    result = plan.timed_trace().operands[-1].tensor
    with suppress(TooLong, KernelError):  # a body may count on every round
        skimmed = plan.untimed_trace(_room(plan, LONG_WAVE), skims=True).pipeline
        found = check_operands(skimmed.steps, result, plan.incoherent_line, needs=None)
        has_all_stores = skimmed.stores() >= plan.pipeline().stores()
        return found + (unwritten(skimmed.steps, result) if has_all_stores else [])
    with suppress(TooLong):
        if not plan.TIMES_ONE_BLOCK:
            return check_operands(plan.pipeline().steps, result, plan.incoherent_line, needs=None)
    return []
