"""A plan run against float64: on ordinary inputs, and on inputs that are chosen to show the usual mistakes."""

from collections.abc import Iterator
from functools import partial
from itertools import chain, takewhile
from typing import Any, NamedTuple

import numpy as np

from kernelbook.design.kernel import Kernel
from kernelbook.design.ops.form import ROUGHEST, Example, Expected, Precision
from kernelbook.design.ops.forms import form_of
from kernelbook.design.plan import Cost, Plan, launches_of, on_its_op
from kernelbook.design.resizing import smaller
from kernelbook.design.running import Results, run_in_orders
from kernelbook.design.stepping import steps_of
from kernelbook.design.tracing import Bound
from kernelbook.design.values import can_be_run
from kernelbook.ops import reference
from kernelbook.sim.checker import unlucky_order
from kernelbook.sim.steps import Pipeline

_FLOATS = {"f32": Precision(2**-24, 1e-9), "f16": Precision(2**-11, 1e-4), "bf16": Precision(2**-8, ROUGHEST)}
_QUANTISED = Precision(2**-11, ROUGHEST)  # it may round its activations to int8, with f16 scales
# A run of up to so much takes about a second.
_QUICK_STEPS = 1_500
_QUICK_BYTES = 8 << 20
_QUICK_FLOPS = 2e9
_PATIENCE = 50  # times that, for a kernel that takes no smaller op


class Outcome(NamedTuple):
    nmse: float  # on ordinary inputs, in the worst order
    failures: list[str]


def why_not_run(plan: Plan) -> str | None:
    if plan.is_fallback():
        return "no design models this op"
    if isinstance(plan.made_by, Cost) and not (plan.made_by.runs_as or getattr(plan.op, "parts", None)):
        return f"{plan.kernel} is only a formula"
    costed_only = [tensor.type for tensor in form_of(plan.op).tensors if not can_be_run(tensor.type)]
    return f"{costed_only[0]} is costed but not run" if costed_only else None


def _is_quick(kernel: Kernel, patience: int = 1) -> bool:
    is_short = steps_of(kernel) <= _QUICK_STEPS * patience
    return is_short and kernel.op.bytes <= _QUICK_BYTES * patience and kernel.op.flops <= _QUICK_FLOPS * patience


def to_run(plan: Plan) -> Iterator[Plan]:
    """The plan if it is quick to run. Else its kernel on smaller ops, the smallest first, while they are bearable."""
    kernel = plan.made_by
    assert isinstance(kernel, Kernel)
    smaller_ones = () if _is_quick(kernel) else smaller(kernel, _is_quick)
    for one in takewhile(partial(_is_quick, patience=_PATIENCE), chain(smaller_ones, [kernel])):
        yield plan if one is kernel else on_its_op(plan, one)


def precision_of(plan: Plan) -> Precision:
    """That of the narrowest type among the operands, the buffers and the arithmetic."""
    types = {tensor.type for tensor in form_of(plan.op).tensors if not tensor.steering}
    for step in (step for launch in launches_of(plan) for step in launch.pipeline.steps):
        types.update(access.type for access in step.writes)
        if isinstance(step.does, Bound):
            types.update(step.does.arithmetic.types)
    precisions = [_FLOATS.get(type, _QUANTISED) for type in types - {"i32"} | {"f32"}]
    return Precision(*map(max, zip(*precisions, strict=True)))


def tried(plan: Plan, orders: int = 1, tolerance: float | None = None) -> Outcome:
    """With a tolerance that is looser than any type's, the kernel is meant to be rough, and no value is held exact."""
    precision = precision_of(plan)
    examples = form_of(plan.op).examples(precision if tolerance is None else precision._replace(tolerance=tolerance))
    ordinary = next(examples)
    shuffled: list[Any] = [partial(Pipeline.legal_order, seed=seed) for seed in range(orders - 1)]
    runs = run_in_orders(plan, ordinary.given, [unlucky_order, *shuffled])
    runs.sort(key=partial(_worst_error, ordinary), reverse=True)
    error = _worst_error(ordinary, runs[0])
    faults = [fault for results in runs if (fault := _fault(ordinary, results))]
    if faults:
        how_often = f" in {len(faults)} of {orders} legal orders" * (orders > 1)
        return Outcome(error, [f"its result is wrong{how_often} on {ordinary.about}, {faults[0]}"])
    failures = []
    for example in examples:
        if fault := _fault(example, run_in_orders(plan, example.given, [unlucky_order])[0]):
            failures.append(f"its result is wrong on {example.about}, {fault}")
    return Outcome(error, failures)


def _error(result: Any, expected: Expected) -> float:
    """An infinity that should be there, as in a mask, is no error."""
    values = expected.values.reshape(result.shape)
    is_met = np.isinf(values) & (np.asarray(result) == values)
    return reference.nmse(np.where(is_met, 0, result), np.where(is_met, 0, values))


def _worst_error(example: Example, results: Results) -> float:
    return max(map(_error, results, example.expected))


def _fault(example: Example, results: Results) -> str | None:
    for name, result, expected in zip(example.given.result_shapes, results, example.expected, strict=True):
        error = _error(result, expected)
        if error > expected.tolerance:
            place = f"in {name}, " * (len(results) > 1)
            if np.isinf(error):
                return f"{place}with values that are not finite"
            return f"{place}with an NMSE of {error:.2g}, over {expected.tolerance:.2g}"
        if fault := _first_wrong_value(name, np.asarray(result), expected):
            return fault
    return None


@np.errstate(invalid="ignore")
def _first_wrong_value(name: str, result: np.ndarray, expected: Expected) -> str | None:
    values = expected.values.reshape(result.shape)
    slack = np.reshape(expected.slack, result.shape) if np.ndim(expected.slack) else expected.slack
    wrong = np.argwhere(~((result == values) | (np.abs(result - values) <= slack)))
    if not len(wrong):
        return None
    place = tuple(wrong[0].tolist())
    return f"in {len(wrong):,} value(s): {name}{list(place)} is {result[place]:.5g}, and should be {values[place]:.5g}"
