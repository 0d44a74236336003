"""How much of a kernel's loops the checker is shown. It starts with little, and looks at more where in doubt."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from kernelbook.cost import checker
from kernelbook.cost.buffers import Buffer
from kernelbook.cost.checker import Finding
from kernelbook.cost.coverage import Uneven, check_operands
from kernelbook.cost.operands import Tensor
from kernelbook.cost.steps import Gap, Pipeline, Step, TooLong
from kernelbook.design.plan import Plan

_MOST_STEPS = 40_000  # about a second's worth
_FIRST_STEPS = 2_000  # enough to go round any buffer of tiles, and few enough for each candidate of a search
_TOO_LARGE = "the op is too large to follow all of its operands, so check a smaller one too"


class Followed(NamedTuple):
    findings: list[Finding]
    unchecked: str | None = None  # why the operands could not be followed


def local_findings(plan: Plan, buffers: Sequence[Buffer], add_steps: Callable[[Pipeline], None]) -> list[Finding]:
    """A buffer may look unwritten only because the rounds that write it were left out, and a race may lie in those."""
    short = plan.pipeline()
    findings = checker.check(short.steps, buffers, plan.capacities)
    doubtful = [finding for finding in findings if short.repeats and finding.rule in ("unwritten", "overlap")]
    if doubtful and sum(short.counts()) < _MOST_STEPS:
        return checker.check(plan.pipeline(whole=True).steps, buffers, plan.capacities)
    if not plan.is_users():
        return findings
    if doubtful:  # only a read that the start of the whole pipeline reaches can be cleared
        start = _start(add_steps, _MOST_STEPS)
        reached = tuple({checker.name_of(start, number) for number, step in enumerate(start) if step.origin})
        standing = [one for one in findings if one not in doubtful or not one.message.startswith(reached)]
        return list(dict.fromkeys(standing + checker.check(start, buffers, plan.capacities)))
    if not findings and _moves_through_a_buffer(short):
        return checker.check(_start(add_steps, _FIRST_STEPS), buffers, plan.capacities)
    return findings


def _start(add_steps: Callable[[Pipeline], None], most_steps: int) -> list[Step]:
    """The first steps of the whole pipeline, with no round left out."""
    pipeline = Pipeline(whole=True, most_steps=most_steps)
    with suppress(TooLong):
        add_steps(pipeline)
    return pipeline.steps


def _moves_through_a_buffer(pipeline: Pipeline) -> bool:
    """Whether a loop was cut short while it still came to new parts, as with `tiles[turn % 4]` in place of a ring."""
    first_uses = checker.first_uses(pipeline.steps).values()
    return any(repeat.first <= number < repeat.stop for repeat in pipeline.repeats for number in first_uses)


def follow(add_steps: Callable[[Pipeline], None], result: Tensor, line: int) -> Followed:
    """Check the operands across all blocks. `line` is the bytes of an incoherent cache line, or 0."""

    def steps(whole: bool, gaps: list[Gap] | None = None) -> Pipeline:
        pipeline = Pipeline(whole, is_timed=False, gaps=gaps, most_steps=_MOST_STEPS)
        add_steps(pipeline)
        return pipeline

    sample = None
    try:
        sample = steps(whole=False, gaps=[])
        try:
            found = check_operands(sample, result, line)
        except Uneven:
            found = check_operands(steps(whole=False), result, line)
    except TooLong:
        return Followed(_seen_in(sample, result, line), _TOO_LARGE)
    if any(finding.rule == "unwritten-output" for finding in found):
        with suppress(TooLong):  # a round that was left out may fill the hole
            found = check_operands(steps(whole=True), result, line)
    return Followed(found)


def _seen_in(sample: Pipeline | None, result: Tensor, line: int) -> list[Finding]:
    """The faults among the laps that were kept, which cannot tell whether all of the result is written."""
    if sample is None:
        return []
    try:
        found = check_operands(replace(sample, gaps=None), result, line)
    except TooLong:
        return []
    return [finding for finding in found if finding.rule != "unwritten-output"]
