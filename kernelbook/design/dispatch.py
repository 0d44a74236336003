"""A design is a chain of kernels. The first that takes an op runs it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from pydantic import ValidationError

from kernelbook.design import generic
from kernelbook.design.choices import Choice
from kernelbook.design.kernel import Kernel, Request
from kernelbook.design.origin import KernelError
from kernelbook.design.plan import FALLBACK
from kernelbook.device.device import UNITS, Device, Figure
from kernelbook.device.hardware import Hardware
from kernelbook.errors import InputError, choose, describe
from kernelbook.shapes import BIG_OPS, MulMat, Op

Refusals = tuple[tuple[str, str], ...]  # kernels, each with why it was not taken
_DOUBT = 2  # a default that states no range may be off by this factor


class Habits(NamedTuple):
    """How a backend changes a model's list of ops."""

    joins: Callable[[MulMat], bool] = lambda op: False  # whether it runs these products of one activation as one
    adds: bool = False  # a product takes in a sum that follows it
    host_work: bool = False  # the CPU's preparation of a pass is costed apart from the launches
    captures: bool = False  # a pass is one captured graph, so an op pays for its gap, and not for a launch
    skips_masked: bool = False  # attention does no work for the scores that the mask hides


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
        self.name = name or ", ".join(kernel.name for kernel in self.kernels)
        self._stated = dict(defaults or {})
        self.defaults()  # a mistake shows where it is made

    def defaults(self) -> dict[str, Figure]:
        """As the kernels' classes have them now."""
        given = {name: value for kernel in self.kernels for name, value in kernel.defaults.items()} | self._stated
        return {name: _as_figure(self.name, name, value) for name, value in given.items()}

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


class Backend(Design):
    """A design that has a kernel for every op. Its last kernels take all that the others refuse."""

    def __init__(
        self, name: str, kernels: Sequence[type[Kernel]], hardware: Hardware, habits: Habits | None = None
    ) -> None:
        super().__init__(kernels, name=name)
        self.hardware = hardware
        self.habits = habits or Habits()

    @cached_property
    def choices(self) -> dict[str, Choice]:
        """Those of all its kernels, by name. With "kernel", they are the design's overrides."""
        return {name: one for kernel in reversed(self.kernels) for name, one in kernel.CHOICES.items()}

    @property
    def kernel_names(self) -> list[str]:
        return list(dict.fromkeys(kernel.name for kernel in self.kernels))

    @property
    def override_names(self) -> list[str]:
        return ["kernel", *self.choices]

    def read(self, overrides: Mapping[str, Any]) -> dict[str, Any]:
        """The overrides in their own types."""
        found = {name: self.choices[name].read(name, value) for name, value in overrides.items() if name != "kernel"}
        if overrides.get("kernel") is not None:
            found["kernel"] = choose("kernel", overrides["kernel"], self.kernel_names)
        return found

    def equipped(self, device: Device) -> Device:
        """The device, with all the parameters that the kernels read."""
        return device

    def plan(self, op: Op, device: Device, variant: str, overrides: Mapping[str, Any]) -> Kernel:
        made, _ = self._first_to_take(self.kernels, op, device, variant, overrides)
        assert made
        return _with_unused(made, overrides, self.choices if made.name != FALLBACK else {})

    def fallback(self, op: Op, device: Device, variant: str, reason: str) -> Kernel:
        """The plan for an op that the design's own kernels refused for this reason."""
        fallbacks = [kernel for kernel in self.kernels if kernel.is_fallback()]
        made, _ = self._first_to_take(fallbacks, op, device, variant, {})
        assert made
        return made.described(reason=reason)

    def _first_to_take(
        self, kernels: Sequence[type[Kernel]], op: Op, device: Device, variant: str, overrides: Mapping[str, Any]
    ) -> tuple[Kernel | None, Refusals]:
        named = overrides.get("kernel") if isinstance(op, BIG_OPS) else None
        request = Request(
            op, device, variant, overrides, self.hardware, lambda other: self.plan(other, device, variant, overrides)
        )
        refused: dict[str, str] = {}
        for kernel in kernels:
            is_in_chain = kernel.name == named if named else kernel.is_users() or variant in kernel.VARIANTS
            if not is_in_chain:
                continue
            unsupported = kernel.unsupported(op, bool(named))
            if unsupported:
                refused[kernel.FAMILY or kernel.name] = unsupported
            elif kernel.applies(op):
                made = kernel(request, tuple(refused.items()))
                refusal = made.prepare()
                if refusal is None:
                    return made, made.refused
                refused[kernel.name] = refusal
        if named and refused:
            raise InputError(f"the {named} kernel cannot take this op: {refused.popitem()[1]}")
        if named:
            others = dict.fromkeys(kernel.name for kernel in self.kernels if kernel.applies(op))
            raise InputError(f"{named} is not a kernel for this op, which has {', '.join(others)}")
        return None, tuple(refused.items())


def _with_unused(made: Kernel, overrides: Mapping[str, Any], chain: Mapping[str, Choice]) -> Kernel:
    """`chain` has the choices of the kernels that the op was dispatched among."""
    if not overrides:
        return made
    used = {"kernel", *made.choices(), *(name for name, one in chain.items() if one.for_dispatch)}
    return made.described(unused=tuple(sorted(overrides.keys() - used)))


class Overlay(Backend):
    """A user's design over a device's. It is the pull request: "before" it, the device's design runs as it is now."""

    def __init__(self, design: Design, base: Backend) -> None:
        super().__init__(design.name, [*design.kernels, *base.kernels], base.hardware, base.habits)
        self.design = design
        self.base = base
        self.own_choices = {name: one for kernel in reversed(design.kernels) for name, one in kernel.CHOICES.items()}

    def equipped(self, device: Device) -> Device:
        known = self.hardware.equivalents(device)
        declared = {name: figure for name, figure in self.design.defaults().items() if name not in known}
        wanted = generic.defaults(device, self.hardware) | declared
        clashes = self.own_choices.keys() & {*device.figures, *wanted}
        if clashes:
            raise KernelError(f"the choice {min(clashes)} of {self.name} has the name of a parameter of {device.name}")
        lacking = {name: figure for name, figure in wanted.items() if name not in device.figures}
        if not lacking:
            return device
        equipped = device.with_figures(lacking, extras=(*(device.extras or ()), *lacking))
        self.hardware.require(equipped)
        return equipped

    def plan(self, op: Op, device: Device, variant: str, overrides: Mapping[str, Any]) -> Kernel:
        """A choice of the user's kernels hides any of the same name in the device's design."""
        names = [kernel.name for kernel in self.design.kernels]
        named = overrides.get("kernel")
        refused: Refusals = ()
        if isinstance(op, BIG_OPS) and (named in names or (named is None and variant == "after")):
            made, refused = self._first_to_take(self.design.kernels, op, device, variant, overrides)
            if made:
                return _with_unused(made, overrides, self.own_choices)
            refused = refused or ((self.name, "it takes another kind of op"),)
        theirs = {name: value for name, value in overrides.items() if name not in self.own_choices}
        if named in names:
            del theirs["kernel"]
        made = self.base.plan(op, device, "after", theirs)
        idle = {name for name in overrides if name in self.own_choices and not self.own_choices[name].for_dispatch}
        unused = tuple(sorted({*made.unused, *idle}))
        return made.described(refused=refused + made.refused, is_substitute=bool(refused), unused=unused)
