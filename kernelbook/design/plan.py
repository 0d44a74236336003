"""A plan: which kernel runs an op on a device, with what choices and buffers."""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

from kernelbook.device.device import Device
from kernelbook.device.roofline import Roofline
from kernelbook.display import Displayed, Section
from kernelbook.errors import InputError
from kernelbook.shapes import Op
from kernelbook.sim.buffers import Buffer, Memory
from kernelbook.sim.checker import Finding
from kernelbook.sim.operands import Operand
from kernelbook.sim.steps import Pipeline

VARIANTS = ("before", "after")
FALLBACK = "roofline"  # the kernel of an op that no design models, and the design that has no other

Result = TypeVar("Result")


class Trace(NamedTuple):
    """The steps that a body added, and the operands that it was given."""

    pipeline: Pipeline
    operands: list[Operand]


class Plan(Displayed):
    """A kernel as those who ask for one see it. `Kernel` is the side that its author sees."""

    ROUGH: ClassVar[str] = ""  # what its steps are, if they are too rough to have buffers
    TIMES_ONE_BLOCK: ClassVar[bool] = False  # its costs come from the op, so timing can index with plain numbers

    op: Op
    device: Device
    variant: str
    kernel: str
    reason: str
    refused: tuple[tuple[str, str], ...]  # the kernels that were tried first, each with why it was not taken
    is_substitute: bool  # for a user's kernels, which all refused the op
    unused: tuple[str, ...]  # the overrides that this kernel has no use for
    stock: "Plan | None"  # the plan without the user's overrides or kernel, if there are any
    roofline: Roofline
    buffers: tuple[Buffer, ...]  # of one block
    places: tuple[Memory, ...]  # the first is the local memory
    _edition: object  # plans share what is cached only if they are equal, and this is too

    @classmethod
    def is_users(cls) -> bool:
        return not cls.__module__.startswith("kernelbook.")

    @classmethod
    def is_fallback(cls) -> bool:
        """Whether it stands for an op that no design models."""
        return getattr(cls, "name", "") == FALLBACK

    def backend_kernel(self) -> str:
        """Its kernel's name, or that of the backend's kernel which a fallback stands for."""
        return self.kernel

    def choices(self) -> dict[str, Any]:
        """All that was decided for this kernel, by the names of the overrides."""
        raise NotImplementedError

    def pipeline(self, whole: bool = False) -> Pipeline:
        """The steps of the busiest worker, for timing. Unless it is `whole`, long loops are cut short."""
        raise NotImplementedError

    def timed_trace(self) -> Trace:
        """With the pipeline that is cut short."""
        raise NotImplementedError

    def untimed_trace(self, most_steps: int, skims: bool = False) -> Trace:
        """All the blocks as one wave. If it `skims`, a loop that does not write the result keeps only its ends."""
        raise NotImplementedError

    def with_op(self, op: Op) -> Self:
        """The same kernel and choices on another op. It raises if they do not take that."""
        raise NotImplementedError

    @property
    def waves(self) -> list[int]:
        """The blocks in each."""
        raise NotImplementedError

    @property
    def incoherent_line(self) -> int:
        raise NotImplementedError

    def all_buffers(self) -> Sequence[Buffer]:
        """For the checker, if the steps use other layouts than that of `buffers`."""
        return self.buffers

    def check_locally(self) -> list[Finding]:
        """The part of the check that needs only one block's timed steps."""
        raise NotImplementedError

    def compulsory_bytes(self) -> float:
        raise NotImplementedError

    def check(self) -> list[Finding]:
        raise NotImplementedError

    def checked_as(self) -> Op:
        """The op that the check followed whole: this one, or a smaller one of the same form."""
        raise NotImplementedError

    def why_no_speedup(self) -> str | None:
        """A speedup is that of a right kernel, and of the one that was asked for."""
        if self.is_substitute:
            return "the {} kernel does not take this op: {}".format(*self.refused[0])
        findings = self.check()
        return "the {} kernel fails the check: {}, {}".format(self.kernel, *findings[0]) if findings else None

    def remarks(self) -> list[Section]:
        """What else a reader should know of this plan, as pairs of a label and a text."""
        return []

    @property
    def capacities(self) -> Mapping[str, int]:
        return {memory.name: memory.size for memory in self.places}

    @property
    def local_buffers(self) -> list[Buffer]:
        return [buffer for buffer in self.buffers if buffer.memory == self.places[0].name]

    @property
    def local_bytes(self) -> int:
        return max((buffer.offset + buffer.size for buffer in self.local_buffers), default=0)

    def sections(self) -> list[Section]:
        rows = [("Op", str(self.op)), ("Device", f"{self.device.name}, {self.variant} the change")]
        rows.append(("Kernel", f"{self.kernel}: {self.reason}"))
        rows += [("Refused", f"{kernel}: {reason}") for kernel, reason in self.refused]
        choices = ", ".join(f"{name}={str(value).lower()}" for name, value in self.choices().items())
        if choices:
            rows.append(("Choices", choices))
        if self.local_buffers:
            memory = self.places[0]
            extents = "; ".join(f"{one.name} at {one.offset:,} ({one.size:,} B)" for one in self.local_buffers)
            rows.append(("Buffers", f"{self.local_bytes:,} of {memory.size:,} B of {memory.name}: {extents}"))
        if self.unused:
            rows.append(("Unused", f"{', '.join(self.unused)}: no effect on the {self.kernel} kernel"))
        return rows + self.remarks()


def require_plan(plan: Any) -> None:
    if not isinstance(plan, Plan):
        raise InputError(f"expected the result of kb.plan(op, device), not {type(plan).__name__}")


def cached_by_plan(size: int) -> Callable[[Callable[[Any], Result]], Callable[[Plan], Result]]:
    """A user's body may read anything, such as a notebook's globals, so each of their plans is a new edition."""

    def decorated(function: Callable[[Any], Result]) -> Callable[[Plan], Result]:
        @lru_cache(size)
        def outcome(plan: Plan, edition: object) -> Result | InputError:
            try:
                return function(plan)
            except InputError as error:  # finding a plan too long takes seconds
                return error

        def cached(plan: Plan) -> Result:
            found = outcome(plan, plan._edition)
            if isinstance(found, InputError):
                raise found
            return found

        return cached

    return decorated
