"""The one road from ops to seconds: each op is planned, and the `Priced` calls make a `Workload` that is timed."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from kernelbook.catalogue import DesignLike, design_of, is_bundled, plan_with
from kernelbook.design.origin import KernelError
from kernelbook.design.plan import Plan, packed
from kernelbook.device.device import Device
from kernelbook.errors import InputError
from kernelbook.shapes import BIG_OPS, Op
from kernelbook.sim.packing import Packed
from kernelbook.sim.workload import Workload


class Priced(NamedTuple):
    """The calls of one op in one role."""

    plan: Plan
    packed: Packed
    calls: float
    role: str = ""
    share: float = 1  # of each call: a fused product has several roles
    faster: float = 1  # than the plan, in a what-if

    @property
    def is_rough(self) -> bool:
        """Whether no design models its op."""
        return self.plan.is_fallback() or self.plan.kernel == "cpu"

    @property
    def whole_calls(self) -> float:
        """Its shares of all its calls, added up."""
        return self.calls * self.share


def _taken(op: Op, device: Device, design: DesignLike, variant: str, overrides: tuple[Any, ...]) -> tuple[Any, ...]:
    """Each override in turn is kept if the op takes it beside those before it."""
    taken: tuple[Any, ...] = ()
    for override in overrides:
        with suppress(InputError):
            plan_with(op, device, design, variant, dict([*taken, override]))
            taken += (override,)
    return taken


def planned(
    op: Op, device: Device, design: DesignLike, variant: str, overrides: tuple[Any, ...]
) -> tuple[Plan, Packed]:
    """For a user's model, which must get an answer: an op does without the overrides that it refuses.

    A user's own design is planned anew each time, since its code may have changed.
    """
    return (_remembered if is_bundled(design) else _planned)(op, device, design, variant, overrides)


def _planned(
    op: Op, device: Device, design: DesignLike, variant: str, overrides: tuple[Any, ...]
) -> tuple[Plan, Packed]:
    try:
        plan = plan_with(op, device, design, variant, dict(overrides))
    except KernelError:
        raise
    except InputError as error:
        if overrides:  # some are meant for other ops
            return planned(op, device, design, variant, _taken(op, device, design, variant, overrides))
        backend = design_of(device, design)
        if not backend.hardware.falls_back:
            raise
        plan = backend.fallback(op, device, variant, str(error))
    return plan, packed(plan)


_remembered = lru_cache(maxsize=2048)(_planned)


@lru_cache(maxsize=2048)
def without_its_launch(steps: Packed, device: Device) -> Packed:
    launch = np.equal(device.timed, "launch")
    return replace(steps, overhead=np.maximum(steps.overhead - launch, 0))


def price(
    calls: Mapping[Op, float], device: Device, variant: str, design: DesignLike = None, **overrides: Any
) -> list[Priced]:
    """For an experiment on a design: every op that the design models must take the overrides, or this raises."""
    ops = []
    for op, count in calls.items():
        own = dict(overrides)
        if "kernel" in own and plan_with(op, device, design, variant, {}).is_fallback():
            del own["kernel"]  # it would be refused for an op that the design does not model
        plan = plan_with(op, device, design, variant, own)
        steps = without_its_launch(packed(plan), device) if design_of(device, design).habits.captures else packed(plan)
        ops.append(Priced(plan, steps, count))
    return ops


def workload(ops: Iterable[Priced]) -> Workload:
    """The calls, one after another."""
    calls: dict[Packed, float] = {}
    for one in ops:
        calls[one.packed] = calls.get(one.packed, 0) + one.whole_calls / one.faster
    return Workload(list(calls.items()))


def roofline_seconds(ops: list[Priced]) -> float:
    """Of the products and attention. The small ops could all be fused away."""
    big = [one for one in ops if isinstance(one.plan.op, BIG_OPS)]
    return sum(one.whole_calls * one.plan.roofline.seconds(one.plan.op) for one in big)


def require_right(ops: Iterable[Priced]) -> None:
    """A model's rate on a wrong kernel would be a speedup that nobody can have."""
    for plan, role in {one.plan: one.role for one in ops}.items():
        for rule, message in plan.check():
            raise InputError(f"the {plan.kernel} kernel fails the check on {role}, {plan.op}: {rule}, {message}")
