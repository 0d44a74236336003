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
from kernelbook.cost.steps import Gap, Pipeline, TooLong
from kernelbook.design.plan import Plan

_MOST_STEPS = 40_000  # about a second's worth
_TOO_LARGE = "the op is too large to follow all of its operands, so check a smaller one too"


class Followed(NamedTuple):
    findings: list[Finding]
    unchecked: str | None = None  # why the operands could not be followed


def local_findings(plan: Plan, buffers: Sequence[Buffer]) -> list[Finding]:
    """A buffer may look unwritten only because the rounds that write it were left out."""
    short = plan.pipeline()
    findings = checker.check(short.steps, buffers, plan.capacities)
    is_in_doubt = short.repeats and any(finding.rule in ("unwritten", "overlap") for finding in findings)
    if is_in_doubt and sum(short.counts()) < _MOST_STEPS:
        return checker.check(plan.pipeline(whole=True).steps, buffers, plan.capacities)
    return findings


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
