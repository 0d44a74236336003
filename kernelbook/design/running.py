"""`kb.run`: a plan's steps, done one by one on real arrays."""

from collections.abc import Callable, Iterable, Sequence
from math import prod
from typing import Any

import jax
import jax.numpy as jnp

from kernelbook.design import arguments
from kernelbook.design.generic import incoherent_line
from kernelbook.design.kernel import Kernel
from kernelbook.design.machine import Dram, LocalMemory
from kernelbook.design.operands import Given
from kernelbook.design.origin import KernelError, failing_line, reworded
from kernelbook.design.plan import Cost, Plan, require_plan
from kernelbook.design.preparing import waves_of
from kernelbook.design.stepping import steps_to_run
from kernelbook.errors import InputError
from kernelbook.shapes import MulMat
from kernelbook.sim.buffers import Part
from kernelbook.sim.checker import unlucky_order
from kernelbook.sim.steps import Access, Pipeline, Step

Order = Callable[[Pipeline], Iterable[Step]]


def run(plan: Plan, *arrays: Any, **options: Any) -> jax.Array:
    """The op's result from the op's arguments, computed step by step as the device would.

    The steps run in an unlucky legal order, so that a plan with a missing wait gives a wrong answer.
    """
    require_plan(plan)
    return run_in_orders(plan, arguments.given(plan.op, arrays, options), [unlucky_order])[0]


def run_in_orders(plan: Plan, given: Given, orders: Sequence[Order]) -> list[jax.Array]:
    maker = plan.made_by
    if isinstance(maker, Kernel):
        pipeline = steps_to_run(maker, given)
        return [_result(maker, given, pipeline, order) for order in orders]
    if isinstance(plan.op, MulMat) and plan.op.parts and maker.parts:
        return _side_by_side(maker, given, orders)
    if not maker.runs_as:
        refusals = [f"{kernel} was refused: {reason}" for kernel, reason in plan.refused]
        raise InputError(f"there is no device kernel to run: {'; '.join([*refusals, plan.reason])}")
    return [given.call(implementation=maker.runs_as).reshape(given.result_shape)] * len(orders)


def _side_by_side(cost: Cost, given: Given, orders: Sequence[Order]) -> list[jax.Array]:
    """Each part multiplies the activation by the next rows of the weight."""
    results = []
    w = given.arrays["w"]
    for part in cost.parts:
        assert isinstance(part.op, MulMat)
        own, w = w[..., : part.op.rows, :], w[..., part.op.rows :, :]
        shape = (*given.result_shape[:-1], part.op.rows)
        results.append(
            run_in_orders(part, given._replace(arrays={**given.arrays, "w": own}, result_shape=shape), orders)
        )
    return [jnp.concatenate(pieces, axis=-1) for pieces in zip(*results, strict=True)]


def _result(kernel: Kernel, given: Given, pipeline: Pipeline, order: Order) -> jax.Array:
    machine = _Machine(kernel, pipeline.steps, given)
    for step in order(pipeline):
        try:
            machine.take(step)
        except Exception as error:
            raise KernelError(f"{failing_line(error) or step.origin}: {reworded(error)}") from error
    return jax.device_put(machine.dram.result.reshape(given.result_shape))


class _Machine:
    def __init__(self, kernel: Kernel, steps: Iterable[Step], given: Given) -> None:
        self.dram = Dram(given.arrays, prod(given.result_shape), incoherent_line(kernel.device, kernel._hardware))
        used = {memory.name: 0 for memory in kernel.places}
        for part in (access for step in steps for access in step.reads + step.writes if isinstance(access, Part)):
            used[part.buffer.memory] = max(used[part.buffer.memory], part.stop)
        blocks = waves_of(kernel)[0]
        self.local = {memory.name: LocalMemory(memory, blocks, used[memory.name]) for memory in kernel.places}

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
