"""A plan's modelled time, and `kb.speedup`."""

from kernelbook.design.plan import Plan, cached_by_plan, require_plan
from kernelbook.device.device import Device
from kernelbook.errors import InputError
from kernelbook.sim import workload
from kernelbook.sim.packing import Packed, pack, scaled
from kernelbook.sim.steps import Pipeline
from kernelbook.sim.workload import Interval, Workload


def packed_for(pipeline: Pipeline, device: Device) -> Packed:
    """At the speeds of the device's build."""
    steps = pack(pipeline, device.timed)
    return scaled(steps, device.slowdowns) if device.generations else steps


@cached_by_plan(1024)
def packed(plan: Plan) -> Packed:
    return packed_for(plan.pipeline(), plan.device)


def work_of(plan: Plan) -> Workload:
    """One call of a plan."""
    return Workload([(packed(plan), 1)])


def seconds_of(plan: Plan) -> float:
    """The time of one call, on the plan's own device."""
    return work_of(plan).seconds(plan.device)


def speedup(before: Plan, after: Plan) -> Interval:
    """How many times faster `after` is, modelled: its `value`, and the `low` and `high` of an 80% interval.

    Both must pass the check. On one device they see the same draws of its uncertain parameters, so what they share
    cancels.
    """
    require_plan(before)
    require_plan(after)
    cause = after.why_no_speedup() or before.why_no_speedup()
    if cause:
        raise InputError(f"there is no speedup, since {cause}")
    return workload.speedup(work_of(before), work_of(after), before.device, changed=after.device)


def over_its_stock(plan: Plan) -> Interval | None:
    """Its speedup, if it has a stock plan and both are right."""
    if plan.stock is None or plan.why_no_speedup() or plan.stock.why_no_speedup():
        return None
    return speedup(plan.stock, plan)
