"""The one road from ops to seconds: `price` plans the calls, and their `workload` is timed."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

from kernelbook.catalogue import DesignLike, design_of, load_device
from kernelbook.design.dispatch import Chain, Overlay, planned
from kernelbook.design.graph import Node
from kernelbook.design.kernel import Kernel
from kernelbook.design.ops.forms import form_of
from kernelbook.design.origin import KernelError
from kernelbook.design.plan import VARIANTS, Plan, packs_of
from kernelbook.design.preparing import with_op
from kernelbook.device.device import Device
from kernelbook.errors import InputError, choose
from kernelbook.shapes import AnyOp, BigOp, HostWork, MulMat
from kernelbook.sim.packing import Packed
from kernelbook.sim.workload import Workload

Overrides = tuple[tuple[str, Any], ...]  # of two with one name, an op gets the last that it takes


class Priced(NamedTuple):
    """The calls of one op under one name."""

    plan: Plan
    calls: float
    name: str = ""
    group: str = ""  # that it is reported in, if any
    share: float = 1  # of each call: a joined product has several names
    faster: float = 1  # than the plan, in a what-if
    is_captured: bool = False  # in a graph, and so not launched by itself
    refusal: str = ""  # why it goes without some of the overrides
    why_left: str = ""  # by a user's op that was to replace it

    @property
    def role(self) -> str:
        return self.group or self.name

    @property
    def packs(self) -> list[Packed]:
        packs = packs_of(self.plan)
        if not self.is_captured:
            return packs
        return [_in_a_graph(steps, self.plan.device, is_first=not number) for number, steps in enumerate(packs)]

    @property
    def is_rough(self) -> bool:
        """Whether no design models its op."""
        return self.plan.is_fallback() or self.plan.kernel == "cpu"

    @property
    def is_of_the_design(self) -> bool:
        """Whether it is a product or attention, and the design that was asked for takes it."""
        return isinstance(self.plan.op, BigOp) and not self.plan.is_substitute

    @property
    def whole_calls(self) -> float:
        """Its shares of all its calls, added up."""
        return self.calls * self.share


def price(
    calls: Mapping[AnyOp, float] | Mapping[Node, float],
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
        node = call if isinstance(call, Node) else Node(op, ("",))
        shares = node.shares() if node is call else {"": 1.0}
        for name, share in shares.items():
            priced.append(Priced(plan, count, name, node.group, share, 1, is_captured, refusal, node.why_left))
    return priced


def _planned(op: AnyOp, device: Device, chain: Chain, variant: str, overrides: Overrides) -> tuple[Plan, str]:
    """With the reason for which it refuses the overrides, if it does."""
    try:
        return _after_the_op_before(planned(op, device, chain, variant, dict(overrides)), chain), ""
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


def _after_the_op_before(plan: Plan, chain: Chain) -> Plan:
    """That leaves its result in a GPU's cache, for a user's kernel as for the backend's own."""
    kernel = plan.made_by
    if not (chain.adds(plan) and isinstance(kernel, Kernel) and kernel._its_sm and not kernel._starts_hot()):
        return plan
    hot = with_op(kernel, plan.op, tuple(form_of(plan.op).activations))
    return replace(plan, made_by=hot, _known={})


_remembered = lru_cache(maxsize=2048)(_planned)


def _taken(op: AnyOp, device: Device, chain: Chain, variant: str, overrides: Overrides) -> Overrides:
    """Each override in turn is kept if the op takes it beside those before it."""
    taken: Overrides = ()
    for override in overrides:
        with suppress(InputError):
            planned(op, device, chain, variant, dict([*taken, override]))
            taken += (override,)
    return taken


@lru_cache(maxsize=2048)
def _in_a_graph(steps: Packed, device: Device, is_first: bool) -> Packed:
    """The host pays for the gap before an op. Each further launch of it is another gap."""
    launch, gap = (device.columns[name] for name in ("launch", "enqueue"))
    overhead = steps.overhead.copy()
    launches = overhead[launch] / device.slowdowns[launch]
    overhead[launch] = 0
    overhead[gap] += max(launches - is_first, 0) * device.slowdowns[gap]
    return replace(steps, overhead=overhead)


def workload(ops: Iterable[Priced]) -> Workload:
    """The calls, one after another."""
    calls: dict[Packed, float] = {}
    for one in ops:
        for steps in one.packs:
            calls[steps] = calls.get(steps, 0) + one.whole_calls / one.faster
    return Workload(list(calls.items()))


def roofline_seconds(ops: list[Priced]) -> float:
    """Of the products and attention. The small ops could all be fused away."""
    big = [one for one in ops if isinstance(one.plan.op, BigOp)]
    return sum(one.whole_calls * one.plan.roofline.seconds(one.plan.op) for one in big)


def require_right(ops: Iterable[Priced]) -> None:
    """A model's rate on a wrong kernel would be a speedup that nobody can have."""
    for plan, role in {one.plan: one.role for one in ops}.items():
        for rule, message in plan.check():
            raise InputError(f"the {plan.kernel} kernel fails the check on {role}, {plan.op}: {rule}, {message}")
