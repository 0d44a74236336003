"""From plans to seconds."""

from kernelbook.cost.workload import Workload
from kernelbook.designs.base import Plan
from kernelbook.designs.explanation import packed


def work_of(plan: Plan) -> Workload:
    return Workload([(packed(plan), 1)])


def seconds_of(plan: Plan) -> float:
    return work_of(plan).seconds(plan.device)
