"""Running a plan in another order than the unlucky one that `kb.run` picks."""

from kernelbook.design.ops.forms import form_of
from kernelbook.design.running import run_in_orders


def run_shuffled(plan, *arrays, seed, **options):
    given = form_of(plan.op).given(arrays, options)
    return run_in_orders(plan, given, [lambda pipeline: pipeline.legal_order(seed=seed)])[0][0]


def run_as_written(plan, *arrays):
    return run_in_orders(plan, form_of(plan.op).given(arrays, {}), [lambda pipeline: pipeline.steps])[0][0]
