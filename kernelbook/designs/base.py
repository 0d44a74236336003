"""The bridge for the designs that are not on the frame yet."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Set
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from math import inf
from typing import Any, ClassVar, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, ValidationError, ValidationInfo, field_validator

from kernelbook.cost.buffers import BYTES, Memory, Part
from kernelbook.cost.checker import Finding, check
from kernelbook.cost.device import Device
from kernelbook.cost.roofline import Roofline
from kernelbook.cost.steps import Pipeline, Step
from kernelbook.design import plan as frame
from kernelbook.design.choices import Choice
from kernelbook.design.dispatch import Backend, Habits
from kernelbook.design.hardware import Hardware
from kernelbook.designs.generic import design as generic
from kernelbook.display import Section
from kernelbook.errors import InputError, choose, describe
from kernelbook.shapes import BIG_OPS, Op

VARIANTS = ("before", "after")

# Every device file has these.
FIGURES = {"peak_rate": "rate", "dram_bandwidth": "bandwidth", "dram_size": "size"}
# A design with kernels of its own needs these too.
TIMING = {"clock": "frequency", "launch": "time"}


class Range(Part):
    def __iter__(self) -> Any:
        return iter((self.buffer, self.start, self.stop))


class Buffer(NamedTuple):
    name: str
    memory: str
    offset: int
    size: int

    def part(self, start: int, size: int) -> Range:
        return Range(self, self.offset + start, (size,), BYTES)

    def whole(self) -> Range:
        return self.part(0, self.size)


class BaseOverrides(BaseModel):
    """The choices in a design's plans that a user can change. None leaves one to the backend's own rule."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    KERNELS: ClassVar[tuple[str, ...]]
    DISPATCH: ClassVar[Set[str]] = {"kernel"}  # the overrides that choose among kernels

    kernel: str | None = None

    @field_validator("*", mode="before")
    @classmethod
    def _read(cls, value: Any, field: ValidationInfo) -> Any:
        name = str(field.field_name)
        if isinstance(value, bool) and cls.model_fields[name].annotation not in (bool, bool | None):
            raise ValueError(f"is not a switch, so it cannot be {value}")
        return choose("kernel", value, cls.KERNELS) if name == "kernel" and value is not None else value

    def only(self, names: Iterable[str]) -> Self:
        """With every other override at its default."""
        return self.model_construct(set(), **{name: getattr(self, name) for name in names})


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Plan(frame.Plan, ABC):
    """Frozen data: which kernel runs an op on a device, with what work split and buffers.

    Two plans are equal if their types and their fields are. Times are cached by plan, so the steps must not depend
    on the fields that only describe it, which are marked `compare=False`.
    """

    SWITCHES: ClassVar[tuple[str, ...]] = ()  # the overrides that this kernel reads as they are

    op: Op
    device: Device
    kernel: str
    options: BaseOverrides = field(default_factory=BaseOverrides)
    buffers: tuple[Buffer, ...] = ()  # of one worker
    capacities: tuple[tuple[str, int], ...] = ()  # bytes of each memory; the first is the local memory

    variant: str = field(compare=False)
    reason: str = field(compare=False)
    # The kernels that were tried first, each with why it was not taken.
    refused: tuple[tuple[str, str], ...] = field(default=(), compare=False)
    # `kb.plan` fills in the rest.
    unused: tuple[str, ...] = field(default=(), compare=False)  # overrides that this kernel has no use for
    roofline: Roofline = field(default=Roofline(inf, inf), compare=False)  # its design's
    stock: "Plan | None" = field(default=None, compare=False)  # the plan without the user's overrides, if any

    @abstractmethod
    def add_steps(self, pipeline: Pipeline) -> None:
        """The busiest worker's steps. Every other worker takes the same steps on its own data, or idles."""

    @abstractmethod
    def execute(self, steps: Iterable[Step], *arrays: Any) -> Any:
        """Do the steps' arithmetic in the order given, for all workers at once."""

    def for_operands(self, *arrays: Any) -> Self:
        """The plan as it runs on these values, if they decide any of its steps."""
        return self

    def remarks(self) -> list[Section]:
        """What else a reader should know of this plan."""
        return []

    def switches(self) -> tuple[str, ...]:
        """The overrides that `kb.plan` leaves in `options`. It resets the others, so that they can have no effect."""
        return self.SWITCHES

    def sizes(self) -> dict[str, Any]:
        """What the design worked out for this kernel, by the names of the overrides."""
        return {}

    def choices(self) -> dict[str, Any]:
        """All that was decided for this kernel, by the names of the overrides."""
        switches = {name: getattr(self.options, name) for name in self.switches()}
        return self.sizes() | {name: value for name, value in switches.items() if value is not None}

    @cached_property
    def _identity(self) -> tuple[Any, ...]:
        return type(self), *(getattr(self, one.name) for one in fields(self) if one.compare)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Plan) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    def pipeline(self, whole: bool = False) -> Pipeline:
        pipeline = Pipeline(whole, overhead={"launch": 1})
        self.add_steps(pipeline)
        return pipeline

    def check(self) -> list[Finding]:
        return check(self.pipeline().steps, self.buffers, dict(self.capacities))

    def described(self, **description: Any) -> Self:
        return replace(self, **description)

    @property
    def places(self) -> tuple[Memory, ...]:
        return tuple(Memory(name, size) for name, size in self.capacities)

    def buffer(self, name: str) -> Buffer:
        return next(buffer for buffer in self.buffers if buffer.name == name)

    @property
    def local_buffers(self) -> list[Buffer]:
        return [buffer for buffer in self.buffers if buffer.memory == self.capacities[0][0]]

    @property
    def local_bytes(self) -> int:
        return max((buffer.offset + buffer.size for buffer in self.local_buffers), default=0)

    def sections(self) -> list[Section]:
        rows = [("Op", str(self.op)), ("Device", f"{self.device.name}, {self.variant} the change")]
        rows.append(("Kernel", f"{self.kernel}: {self.reason}"))
        rows += [("Refused", f"{kernel}: {reason}") for kernel, reason in self.refused]
        if choices := self.choices():
            rows.append(("Choices", ", ".join(f"{name}={str(v).lower()}" for name, v in choices.items())))
        if self.local_buffers:
            memory, capacity = self.capacities[0]
            places = "; ".join(f"{b.name} at {b.offset:,} ({b.size:,} B)" for b in self.local_buffers)
            rows.append(("Buffers", f"{self.local_bytes:,} of {capacity:,} B of {memory}: {places}"))
        if self.unused:
            rows.append(("Unused", f"{', '.join(self.unused)}: no effect on the {self.kernel} kernel"))
        return rows + self.remarks()


class Design(Backend):
    def __init__(
        self,
        name: str,
        figures: Mapping[str, str],
        overrides: type[BaseOverrides],
        plan: Callable[..., Plan],
        habits: Habits | None = None,
        **hardware: Any,
    ) -> None:
        self.name, self.overrides, self._plan, self.habits = name, overrides, plan, habits or Habits()
        self.hardware = Hardware(figures, **{"falls_back": False} | hardware)
        self.choices = {name: Choice(one.default) for name, one in overrides.model_fields.items() if name != "kernel"}

    @property
    def kernel_names(self) -> list[str]:
        return list(self.overrides.KERNELS)

    def read(self, overrides: Mapping[str, Any]) -> dict[str, Any]:
        try:
            return self.overrides.model_validate(overrides).model_dump(exclude_unset=True)
        except ValidationError as error:
            raise InputError(describe(error)) from None

    def plan(self, op: Op, device: Device, variant: str, overrides: Mapping[str, Any]) -> Any:
        checked = self.overrides.model_validate(overrides)
        made = self._plan(op, device, variant, checked)
        if isinstance(op, BIG_OPS) and checked.kernel not in (None, made.kernel):
            raise InputError(f"the {checked.kernel} kernel cannot take this op: {made.reason}")
        unused = checked.model_fields_set - {"kernel", *made.choices()}
        if made.kernel == frame.FALLBACK:
            return made.described(unused=tuple(sorted(unused)))
        unused -= set(checked.DISPATCH)
        options = made.options.only(made.switches())
        return replace(made, options=options, unused=tuple(sorted(unused)), roofline=self.hardware.roofline(device))

    def fallback(self, op: Op, device: Device, variant: str, reason: str) -> Any:
        return generic.DESIGN.fallback(op, device, variant, reason)
