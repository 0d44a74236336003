"""What every design provides: a plan that yields steps, and the arithmetic of those steps."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from pydantic import BaseModel

from kernelbook.cost.checker import Finding, check
from kernelbook.cost.device import Device
from kernelbook.cost.steps import Buffer, Pipeline, Step
from kernelbook.display import Displayed, Section
from kernelbook.shapes import Op

VARIANTS = ("before", "after")


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Plan(Displayed, ABC):
    """Frozen data: which kernel runs an op on a device, with what work split and buffers."""

    op: Op
    device: Device
    variant: str
    kernel: str
    reason: str
    buffers: tuple[Buffer, ...] = ()  # of one worker
    capacities: tuple[tuple[str, int], ...] = ()  # bytes of each memory; the first is the local memory
    unused: tuple[str, ...] = ()  # overrides that this kernel has no use for
    stock: "Plan | None" = None  # the plan without the user's overrides, if there are any

    @abstractmethod
    def add_steps(self, pipeline: Pipeline) -> None:
        """The busiest worker's steps. Every other worker takes the same steps on its own data, or idles."""

    @abstractmethod
    def execute(self, steps: Iterable[Step], *arrays: Any) -> Any:
        """Do the steps' arithmetic in the order given, for all workers at once."""

    def choices(self) -> dict[str, Any]:
        """All that was decided for this kernel, by the names of the overrides."""
        return {}

    def _identity(self) -> tuple[Any, ...]:
        return self.op, self.device, self.kernel, self.buffers, tuple(self.choices().items())

    def __eq__(self, other: object) -> bool:
        """Plans that do the same work are equal, whatever the reason for each."""
        return isinstance(other, Plan) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def pipeline(self, whole: bool = False) -> Pipeline:
        pipeline = Pipeline(whole, overhead={"launch": 1})
        self.add_steps(pipeline)
        return pipeline

    def check(self) -> list[Finding]:
        return check(self.pipeline().steps, self.buffers, dict(self.capacities))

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
        if choices := self.choices():
            rows.append(("Choices", ", ".join(f"{name}={str(v).lower()}" for name, v in choices.items())))
        if self.local_buffers:
            memory, capacity = self.capacities[0]
            places = "; ".join(f"{b.name} at {b.offset:,} ({b.size:,} B)" for b in self.local_buffers)
            rows.append(("Buffers", f"{self.local_bytes:,} of {capacity:,} B of {memory}: {places}"))
        if self.unused:
            rows.append(("Unused", f"{', '.join(self.unused)}: no effect on the {self.kernel} kernel"))
        return rows


class Design(NamedTuple):
    figures: Mapping[str, str]  # that its device files must have, and what each measures
    overrides: type[BaseModel]
    refusal: Callable[[Op], str | None]  # why it does not model an op, if it does not
    plan: Callable[[Any, Device, str, Any], Plan]  # (op, device, variant, overrides)
