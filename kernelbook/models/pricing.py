"""The one road from ops to seconds: `price` plans the calls, and their `workload` is timed."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from kernelbook.catalogue import DesignLike, design_of, load_device
from kernelbook.design.dispatch import Chain, Overlay, planned
from kernelbook.design.origin import KernelError
from kernelbook.design.plan import VARIANTS, Plan, packed
from kernelbook.device.device import Device
from kernelbook.errors import InputError, choose
from kernelbook.models.layers.block import Node
from kernelbook.shapes import BIG_OPS, HostWork, MulMat, Op
from kernelbook.sim.packing import Packed
from kernelbook.sim.workload import Workload

Overrides = tuple[tuple[str, Any], ...]  # of two with one name, an op gets the last that it takes


class Priced(NamedTuple):
    """The calls of one op in one role."""

    plan: Plan
    calls: float
    role: str = ""
    share: float = 1  # of each call: a fused product has several roles
    faster: float = 1  # than the plan, in a what-if
    is_captured: bool = False  # in a graph, and so not launched by itself
    refusal: str = ""  # why it goes without some of the overrides

    @property
    def packed(self) -> Packed:
        steps = packed(self.plan)
        return _without_its_launch(steps, self.plan.device) if self.is_captured else steps

    @property
    def is_rough(self) -> bool:
        """Whether no design models its op."""
        return self.plan.is_fallback() or self.plan.kernel == "cpu"

    @property
    def is_of_the_design(self) -> bool:
        """Whether it is a product or attention, and the design that was asked for takes it."""
        return isinstance(self.plan.op, BIG_OPS) and not self.plan.is_substitute

    @property
    def whole_calls(self) -> float:
        """Its shares of all its calls, added up."""
        return self.calls * self.share


def price(
    calls: Mapping[Op, float] | Mapping[Node, float],
    device: Device,
    design: DesignLike = None,
    variant: str = "after",
    overrides: Overrides = (),
) -> list[Priced]:
    """Plan the calls of some ops, or of a model's nodes, in the device's build.

    - An op goes without the overrides that it refuses, and says why.
    - An op that no kernel takes gets the design's fallback. Without one, a fused product is costed as a plain one.
    - A whole pass pays the host for the gaps between its ops. If the backend captures it, they pay for no launch.
    """
    variant = choose("variant", variant, VARIANTS)
    device = load_device(device, design)
    chain = design_of(device, design)
    plan_of = _planned if isinstance(chain, Overlay) else _remembered  # a user's code may have changed
    ops = [call.op if isinstance(call, Node) else call for call in calls]
    is_captured = chain.habits.captures and any(isinstance(op, HostWork) for op in ops)
    priced = []
    for op, (call, count) in zip(ops, calls.items(), strict=True):
        plan, refusal = plan_of(op, device, chain, variant, overrides)
        shares = call.shares() if isinstance(call, Node) else {"": 1.0}
        for role, share in shares.items():
            priced.append(Priced(plan, count, role, share, is_captured=is_captured, refusal=refusal))
    return priced


def _planned(op: Op, device: Device, chain: Chain, variant: str, overrides: Overrides) -> tuple[Plan, str]:
    """With the reason for which it refuses the overrides, if it does."""
    try:
        return planned(op, device, chain, variant, dict(overrides)), ""
    except KernelError:
        raise
    except InputError as error:
        if overrides:  # some are meant for other ops
            plan, _ = _planned(op, device, chain, variant, _taken(op, device, chain, variant, overrides))
            return plan, str(error)
        if chain.hardware.falls_back:
            return chain.fallback(op, device, variant, str(error)), ""
        if isinstance(op, MulMat) and op.parts:
            return _planned(replace(op, parts=()), device, chain, variant, ())
        raise


_remembered = lru_cache(maxsize=2048)(_planned)


def _taken(op: Op, device: Device, chain: Chain, variant: str, overrides: Overrides) -> Overrides:
    """Each override in turn is kept if the op takes it beside those before it."""
    taken: Overrides = ()
    for override in overrides:
        with suppress(InputError):
            planned(op, device, chain, variant, dict([*taken, override]))
            taken += (override,)
    return taken


@lru_cache(maxsize=2048)
def _without_its_launch(steps: Packed, device: Device) -> Packed:
    launch = np.equal(device.timed, "launch")
    return replace(steps, overhead=np.maximum(steps.overhead - launch, 0))


def workload(ops: Iterable[Priced]) -> Workload:
    """The calls, one after another."""
    calls: dict[Packed, float] = {}
    for one in ops:
        steps = one.packed
        calls[steps] = calls.get(steps, 0) + one.whole_calls / one.faster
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
