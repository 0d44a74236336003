"""`kb.run`: a plan's steps, done one by one on real arrays."""

from collections.abc import Callable, Iterable
from math import prod
from typing import Any

import jax

from kernelbook.design import arguments
from kernelbook.design.kernel import Kernel
from kernelbook.design.machine import Dram, LocalMemory
from kernelbook.design.operands import Given, operands_of
from kernelbook.design.origin import KernelError, failing_line, reworded
from kernelbook.design.plan import Plan, require_plan
from kernelbook.errors import InputError
from kernelbook.sim.buffers import Part
from kernelbook.sim.checker import unlucky_order
from kernelbook.sim.steps import Access, Pipeline, Step

Order = Callable[[Pipeline], Iterable[Step]]


def run(plan: Plan, *arrays: Any, **options: Any) -> jax.Array:
    """The op's result from the op's arguments, computed step by step as the device would.

    The steps run in an unlucky legal order, so that a plan with a missing wait gives a wrong answer.
    """
    require_plan(plan)
    assert isinstance(plan, Kernel)
    given = arguments.given(plan.op, arrays, options)
    if plan.is_fallback() and plan.refused:
        refusals = "; ".join(f"{kernel} was refused: {reason}" for kernel, reason in plan.refused)
        raise InputError(f"there is no device kernel to run: {refusals}; and {plan.reason}")
    return run_in_orders(plan, given, [unlucky_order])[0]


def run_in_orders(plan: Kernel, given: Given, orders: Iterable[Order]) -> list[jax.Array]:
    plan.pipeline().require_room_for_the_whole()
    pipeline = Pipeline(whole=True, is_timed=False, is_run=True)
    plan.add_steps(pipeline, operands_of(plan.op, plan.batched, given), given.softmax)
    return [_result(plan, given, pipeline, order) for order in orders]


def _result(plan: Kernel, given: Given, pipeline: Pipeline, order: Order) -> jax.Array:
    machine = _Machine(plan, pipeline.steps, given)
    for step in order(pipeline):
        try:
            machine.take(step)
        except Exception as error:
            if not step.origin:
                raise
            raise KernelError(f"{failing_line(error) or step.origin}: {reworded(error)}") from error
    return jax.device_put(machine.dram.result.reshape(given.result_shape))


class _Machine:
    def __init__(self, plan: Kernel, steps: Iterable[Step], given: Given) -> None:
        self.dram = Dram(given.arrays, prod(given.result_shape), plan.incoherent_line)
        used = {memory.name: 0 for memory in plan.places}
        for part in (access for step in steps for access in step.reads + step.writes if isinstance(access, Part)):
            used[part.buffer.memory] = max(used[part.buffer.memory], part.stop)
        self.local = {memory.name: LocalMemory(memory, plan.waves[0], used[memory.name]) for memory in plan.places}

    def _holder(self, access: Access) -> Any:
        return self.local[access.buffer.memory] if isinstance(access, Part) else self.dram

    def take(self, step: Step) -> None:
        if not (step.writes or step.does):
            return
        values = [self._holder(access).read(access) for access in step.reads + step.writes[: step.updates]]
        results = step.does(*values) if step.does else tuple(values)
        if not isinstance(results, tuple):
            results = () if results is None else (results,)
        if len(results) != len(step.writes):
            raise ValueError(f"the step {step.kind!r} gives {len(results)} value(s) for {len(step.writes)} place(s)")
        for access, result in zip(step.writes, results, strict=True):
            self._holder(access).write(access, result)
