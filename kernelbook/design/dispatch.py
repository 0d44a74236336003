"""A design is a chain of kernels and formulas. The first that takes an op makes its plan."""

import inspect
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any

from pydantic import ValidationError

from kernelbook.design.generic import generic_size
from kernelbook.design.graph import Habits, fused
from kernelbook.design.kernel import Choice, Kernel, is_for, stated_op
from kernelbook.design.ops.forms import cold_bytes, form_of
from kernelbook.design.ops.op import Op
from kernelbook.design.origin import KernelError, blaming_the_author
from kernelbook.design.plan import Cost, Plan
from kernelbook.design.preparing import HOT, Request, prepared
from kernelbook.device.device import UNITS, Device, Figure
from kernelbook.device.gpu import in_a_graph, is_gpu
from kernelbook.device.hardware import FALLBACK, Hardware
from kernelbook.errors import InputError, choose, describe
from kernelbook.shapes import AnyOp, BigOp

Refusals = tuple[tuple[str, str], ...]  # kernels, each with why it was not taken
_DOUBT = 2  # a default that states no range may be off by this factor
_OF_A_CALL = ("hot", "graph")  # overrides on a GPU
STOCK = "stock"  # the kernel's name, in the plan of the ops that an `Op` replaces
_GRAPH = Choice(False, type=bool)


class Formula:
    """A cost with no steps to run or check.

    `cost` takes a `Request`, and then its choices by keyword. It gives a `Cost`, or a reason for refusing the op, or
    None if the op is of another kind.
    """

    def __init__(self, name: str, cost: Callable[..., Cost | str | None]) -> None:
        self.name = name
        self.cost = cost
        _, *choices = inspect.signature(cost).parameters.values()
        self.CHOICES = {one.name: Choice(one.default, type=one.annotation) for one in choices}


Link = type[Kernel] | Formula


class Design:
    """A user's kernels, in the order in which they are tried. The ops that they refuse go to the device's design.

    `defaults` gives parameters that a device may lack, each as in a device file.
    """

    def __init__(
        self, kernels: Iterable[type[Kernel]], *, name: str | None = None, defaults: Mapping[str, Any] | None = None
    ) -> None:
        self.kernels = tuple(kernels) if isinstance(kernels, Iterable) else (kernels,)
        if not self.kernels or not all(isinstance(one, type) and issubclass(one, Kernel) for one in self.kernels):
            raise InputError(f"a design is a list of subclasses of Kernel, not {kernels!r:.80}")
        for kernel in self.kernels:
            for hidden in kernel.CHOICES.keys() & {*dir(Plan), *Plan.__annotations__}:
                raise KernelError(f"{kernel.__name__}.{hidden} cannot be a choice: every plan already has a {hidden}")
        self.name = name or ", ".join(kernel.name for kernel in self.kernels)
        self._stated = dict(defaults or {})
        self.defaults()  # a mistake shows where it is made

    def defaults(self) -> dict[str, Figure]:
        """As the kernels' classes have them now."""
        given = {name: value for kernel in self.kernels for name, value in kernel.defaults.items()} | self._stated
        return {name: _as_figure(self.name, name, value) for name, value in given.items()}

    def ops(self) -> list[Op]:
        """Those that its kernels state."""
        return list(dict.fromkeys(filter(None, map(stated_op, self.kernels))))

    def kernels_for(self, op: AnyOp) -> Sequence[type[Kernel]]:
        """An op that some of them state is not handed to those that say nothing."""
        is_stated = isinstance(op, Op) and any(map(op.is_like, self.ops()))
        return [kernel for kernel in self.kernels if kernel.OPS or not is_stated]

    def __repr__(self) -> str:
        return f"Design({self.name!r})"


def _as_figure(design: str, name: str, value: Any) -> Figure:
    try:
        figure = Figure.model_validate(value)
    except ValidationError as error:
        raise KernelError(f"the default of {design} for {name}: {describe(error)}") from None
    update: dict[str, Any] = {"source": figure.source or f"A default of the design {design}."}
    if isinstance(value, str) and UNITS[figure.unit].power:
        update |= {"status": "assumed", "range": (figure.value / _DOUBT, figure.value * _DOUBT)}
    return figure.model_copy(update=update)


@dataclass(frozen=True, eq=False)
class Chain:
    """The kernels and formulas that a device tries in turn. Its last formula takes all that the others refuse.

    A kernel that is listed after that formula runs only if it is named.
    """

    name: str
    links: Sequence[Link]
    hardware: Hardware
    habits: Habits = field(default_factory=Habits)
    before: Sequence[Link] | None = None  # the pull request, if they were others

    def in_variant(self, variant: str) -> Sequence[Link]:
        return self.before if variant == "before" and self.before else self.links

    @cached_property
    def all_links(self) -> list[Link]:
        return list(dict.fromkeys([*self.links, *(self.before or ())]))

    @cached_property
    def choices(self) -> dict[str, Choice]:
        """Those of all its links, by name. With "kernel", they are the design's overrides."""
        return _choices_of(self.all_links)

    @property
    def kernel_names(self) -> list[str]:
        return list(dict.fromkeys(link.name for link in self.all_links))

    @property
    def override_names(self) -> list[str]:
        return ["kernel", *self.choices]

    def read(self, overrides: Mapping[str, Any]) -> dict[str, Any]:
        """The overrides in their own types."""
        found = {name: self.choices[name].read(name, value) for name, value in overrides.items() if name != "kernel"}
        if overrides.get("kernel") is not None:
            found["kernel"] = choose("kernel", overrides["kernel"], self.kernel_names)
        return found

    def adds(self, plan: Plan) -> bool:
        """Whether the plan is that of a kernel which the device's own design lacks."""
        return False

    def plan(self, op: AnyOp, device: Device, variant: str, overrides: Mapping[str, Any]) -> Plan:
        request = self._request(op, device, variant, overrides)
        if isinstance(op, Op):
            return self._without_a_kernel(op, request)
        made = _first_to_take(self.all_links if _named(request) else self.in_variant(variant), request)
        assert isinstance(made, Plan)
        made = _with_unused(made, overrides, {} if made.is_fallback() else self.choices)
        return replace(made, _known=_known_of(made.identity))

    def _without_a_kernel(self, op: Op, request: Request) -> Plan:
        """The ops that it replaces, as the backend runs them. If it names none, there is only its roofline."""
        device, hot = request.device, request.overrides.get(HOT) or ()
        cold = cold_bytes(op, hot, generic_size("cache_size", device, self.hardware))
        if not op.stock:
            peak = "matrix_rate" if op.is_narrow and "matrix_rate" in device.figures else "peak_rate"
            reason = "the op replaces nothing, so it is one launch at the device's peaks"
            cost = Cost(reason, traffic={"dram_bandwidth": cold, peak: op.flops}, compulsory_bytes=cold)
            return _plan_of(FALLBACK, cost, request, ())
        nodes = fused(op.stock, self.habits)
        parts = []
        for node in nodes:
            overrides = {**request.overrides, HOT: _hot_as_in(op, hot, node.op)} if hot else request.overrides
            parts.append(self.plan(node.op, device, request.variant, overrides))
        label = ", ".join("+".join(node.names + node.takes_in) for node in nodes)
        reason = f"the ops that it replaces, as the backend runs them: {label}"
        made = _plan_of(STOCK, Cost(reason, label=label, compulsory_bytes=cold, parts=tuple(parts)), request, ())
        return replace(made, unused=tuple(name for name in parts[0].unused if all(name in one.unused for one in parts)))

    def fallback(self, op: AnyOp, device: Device, variant: str, reason: str) -> Plan:
        """The plan for an op that the design's own kernels cannot take, for this reason."""
        links = [link for link in self.links if link.name == FALLBACK]
        made = _first_to_take(links, self._request(op, device, variant, {}))
        assert isinstance(made, Plan)
        return replace(made, reason=reason)

    def _request(self, op: AnyOp, device: Device, variant: str, overrides: Mapping[str, Any]) -> Request:
        def again(other: AnyOp) -> Plan:
            return self.plan(other, device, variant, overrides)

        return Request(op, device, variant, overrides, self.hardware, again)


def _hot_as_in(op: Op, hot: Collection[str], other: AnyOp) -> tuple[str, ...]:
    """The operands of another op: its activations if all of this one's are hot, and likewise the rest."""
    if not isinstance(other, BigOp):
        return ()
    form, own = form_of(other), form_of(op)
    cold_kinds = {tensor.name in own.activations for tensor in own.tensors if tensor.name not in hot}
    return tuple(one.name for one in form.tensors if (one.name in form.activations) not in cold_kinds)


@lru_cache(maxsize=2048)
def _known_of(identity: tuple[Any, ...]) -> dict[str, Any]:
    """A device's own design is never edited, so its equal plans share their time and their verdict."""
    return {}


class Overlay(Chain):
    """A design over a device's. It is the pull request: "before" it, the device's design runs as it is now."""

    design: Design
    base: Chain

    def __init__(self, design: Design, base: Chain) -> None:
        super().__init__(design.name, [*design.kernels, *base.all_links], base.hardware, base.habits)
        self.design = design
        self.base = base

    @cached_property
    def own_choices(self) -> dict[str, Choice]:
        return _choices_of(self.design.kernels)

    def _hides(self, name: str) -> bool:
        """Its own choices hide those of the device's design, unless both decide which kernel runs."""
        both = [chain.get(name) for chain in (self.own_choices, self.base.choices)]
        return name in self.own_choices and not all(one and one.for_dispatch for one in both)

    def adds(self, plan: Plan) -> bool:
        return type(plan.made_by) in self.design.kernels

    def plan(self, op: AnyOp, device: Device, variant: str, overrides: Mapping[str, Any]) -> Plan:
        names = [kernel.name for kernel in self.design.kernels]
        named = overrides.get("kernel")
        refused: Refusals = ()
        if isinstance(op, BigOp) and (named in names or (named is None and variant == "after")):
            made = _first_to_take(self.design.kernels_for(op), self._request(op, device, variant, overrides))
            if isinstance(made, Plan):
                return _with_unused(made, overrides, self.own_choices)
            refused = made or ((self.name, "it takes another kind of op"),)
        theirs = {name: value for name, value in overrides.items() if not self._hides(name)}
        if named in names:
            del theirs["kernel"]
        made = self.base.plan(op, device, "after", theirs)
        idle = {name for name in overrides if name in self.own_choices and not self.own_choices[name].for_dispatch}
        unused = tuple(sorted({*made.unused, *idle}))
        return replace(made, refused=refused + made.refused, is_substitute=bool(refused), unused=unused)

    def why_not(self, op: Op, device: Device, overrides: Mapping[str, Any]) -> str | None:
        """Why none of its own kernels takes the op, if none does."""
        choices = self.read({name: value for name, value in overrides.items() if name in self.own_choices})
        made = _first_to_take(self.design.kernels_for(op), self._request(op, device, "after", choices))
        return None if isinstance(made, Plan) else made[0][1]

    def fallback(self, op: AnyOp, device: Device, variant: str, reason: str) -> Plan:
        try:
            made = self.base.plan(op, device, "after", {})
        except InputError:
            made = self.base.fallback(op, device, "after", reason)
        return replace(made, refused=((self.name, reason), *made.refused), is_substitute=True)


def _choices_of(links: Sequence[Link]) -> dict[str, Choice]:
    return {name: one for link in reversed(links) for name, one in link.CHOICES.items()}


def _named(request: Request) -> str | None:
    return request.overrides.get("kernel") if isinstance(request.op, BigOp) else None


def _offered(link: Link, request: Request) -> Kernel | Cost | str | None:
    if isinstance(link, Formula):
        return link.cost(request, **{name: one for name, one in request.overrides.items() if name in link.CHOICES})
    return prepared(link, request) if is_for(link, request.op) else None


def _first_to_take(links: Sequence[Link], request: Request) -> Plan | Refusals:
    named = _named(request)
    refused: dict[str, str] = {}
    for link in links:
        outcome = _offered(link, request) if named in (None, link.name) else None
        if isinstance(outcome, str):
            refused[link.name] = outcome
        elif outcome is not None:
            return _plan_of(link.name, outcome, request, tuple(refused.items()))
    if named and refused:
        raise InputError(f"the {named} kernel cannot take this op: {refused[named]}")
    if named:
        others = dict.fromkeys(one.name for one in links if isinstance(one, type) and is_for(one, request.op))
        raise InputError(f"{named} is not a kernel for this op, which has {', '.join(others) or 'only formulas'}")
    return tuple(refused.items())


def _plan_of(name: str, maker: Kernel | Cost, request: Request, refused: Refusals) -> Plan:
    with blaming_the_author():
        reason = maker.reason if isinstance(maker, Cost) else str(maker.why())
    if name == FALLBACK:  # a design's reason for not modelling the op becomes the plan's own
        reason = "; ".join([*(cause for _, cause in refused[-1:]), reason])
        refused = ()
    if _named(request):
        reason = "chosen by an override"
    return Plan(request.op, request.device, request.variant, name, reason, maker, request.hardware, refused)


def _with_unused(made: Plan, overrides: Mapping[str, Any], chain: Mapping[str, Choice]) -> Plan:
    """`chain` has the choices of the links that the op was dispatched among."""
    if not overrides:
        return made
    used = {"kernel", HOT, *made.choices(), *(name for name, one in chain.items() if one.for_dispatch)}
    return replace(made, unused=tuple(sorted(overrides.keys() - used)))


def override_names(chain: Chain, device: Device) -> list[str]:
    """A choice hides anything else of its name."""
    return list(dict.fromkeys([*chain.override_names, *device.figures, *(_OF_A_CALL if is_gpu(device) else ())]))


def planned(op: AnyOp, device: Device, chain: Chain, variant: str, overrides: Mapping[str, Any]) -> Plan:
    """With its stock plan, if it has one.

    An override is to a choice, to a parameter of the device, or to how the op is called, which its stock plan shares.
    """
    if not overrides and not isinstance(chain, Overlay):
        return _if_it_fits(op, device, chain, variant, {})
    choices = spelt_out(overrides, override_names(chain, device))
    others = {name: choices.pop(name) for name in list(choices) if name not in chain.override_names}
    call = {HOT: _hot_operands(op, others.pop("hot"))} if "hot" in others else {}
    if _GRAPH.read("graph", others.pop("graph", False)):
        device = in_a_graph(device, chain.hardware)
    changed = device.with_values(others) if others else device
    made = _if_it_fits(op, changed, chain, variant, chain.read(choices) | call)
    if isinstance(op, Op) and not op.replaces:  # a gain over its roofline would mean nothing
        return made
    try:
        if isinstance(chain, Overlay) and chain.adds(made):
            return replace(made, stock=_if_it_fits(op, changed, chain.base, "after", call))
        return replace(made, stock=_if_it_fits(op, device, chain, variant, call)) if choices or others else made
    except KernelError:
        raise
    except InputError:  # only the overrides make the op possible, as with more memory
        return made


def _hot_operands(op: AnyOp, given: Any) -> tuple[str, ...]:
    """From True for all, or from their names, in a list or with commas between them."""
    names = [tensor.name for tensor in form_of(op).tensors] if isinstance(op, BigOp) else []
    if str(given).lower() in ("true", "false", "none", "") or not names:
        return tuple(names) if str(given).lower() == "true" else ()
    if not isinstance(given, str | tuple | list | set):
        raise InputError(f"hot names operands, as in hot='w,x', or is True for all of them, and not {given!r:.40}")
    wanted = {choose("operand", name, names) for name in (given.split(",") if isinstance(given, str) else given)}
    return tuple(name for name in names if name in wanted)


def spelt_out(overrides: Mapping[str, Any], names: list[str]) -> dict[str, Any]:
    spelt = {choose("override", name, names): value for name, value in overrides.items()}
    if len(spelt) < len(overrides):
        raise InputError(f"an override is given twice, in another letter case: {', '.join(overrides)}")
    return spelt


def _if_it_fits(op: AnyOp, device: Device, chain: Chain, variant: str, choices: Mapping[str, Any]) -> Plan:
    if op.bytes > device.size("dram_size"):
        raise InputError(f"{op} needs {op.bytes:,} B, and {device.name} has {device.size('dram_size'):,}")
    return chain.plan(op, device, variant, choices)
