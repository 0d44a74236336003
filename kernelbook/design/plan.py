"""A plan: which kernel or formula an op gets on a device. It is a frozen record, and `kb.speedup` compares two."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

from kernelbook.design.checking import Verdict, verdict
from kernelbook.design.kernel import Kernel, choices_of
from kernelbook.design.preparing import remarks_of
from kernelbook.design.stepping import short_trace, timed_passes, whole_trace
from kernelbook.device.device import Device
from kernelbook.device.hardware import FALLBACK, Hardware
from kernelbook.device.roofline import Roofline
from kernelbook.errors import InputError
from kernelbook.shapes import BigOp
from kernelbook.sim import workload
from kernelbook.sim.buffers import Buffer, Memory
from kernelbook.sim.checker import Finding
from kernelbook.sim.packing import Packed, pack, scaled
from kernelbook.sim.steps import NO_WORK, Pipeline, Work
from kernelbook.sim.workload import Interval, Workload
from kernelbook.text import Displayed, Section

VARIANTS = ("before", "after")
_ONE_LAUNCH: Work = {"launch": 1}
_NO_CHOICES: Mapping[str, Any] = {}
Answer = TypeVar("Answer")


class Cost(NamedTuple):
    """What a formula makes of an op. It pays `launch`, then `setup`, and then the longer of `work` and `traffic`."""

    reason: str
    work: Work = NO_WORK  # one item after another
    traffic: Work = NO_WORK  # the slowest item
    launch: Work = _ONE_LAUNCH
    setup: Work = NO_WORK
    engine: str = "chip"
    label: str = ""  # of the backend's kernel that it stands for, if the formula's name does not say
    compulsory_bytes: float | None = None  # that cross from or to DRAM, if not all the op's
    choices: Mapping[str, Any] = _NO_CHOICES
    parts: tuple["Plan", ...] = ()  # or else it costs what these do, one after another
    runs_as: str = ""  # the implementation of the op on arrays that gives its result, if it can be run


@dataclass(frozen=True, eq=False, repr=False)
class Plan(Displayed):
    """The choices and methods of its kernel can be read on it too, as in `plan.tile_k`."""

    op: Any
    device: Device
    variant: str
    kernel: str
    reason: str
    made_by: Kernel | Cost
    device_hardware: Hardware
    refused: tuple[tuple[str, str], ...] = ()  # the kernels that were tried first, each with why it was not taken
    is_substitute: bool = False  # for the kernels that were asked for, which all refused the op
    unused: tuple[str, ...] = ()  # the overrides that this kernel has no use for
    stock: "Plan | None" = None  # the plan without the overrides or the added kernel, if there are any
    _known: dict[str, Any] = field(default_factory=dict)  # its time and its verdict, once they are asked for

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_"):
            if isinstance(self.made_by, Kernel):
                return getattr(self.made_by, name)
            if name in self.choices():
                return self.choices()[name]
        raise AttributeError(f"a plan has no attribute {name!r}")

    def __dir__(self) -> Iterable[str]:
        return {*super().__dir__(), *(dir(self.made_by) if isinstance(self.made_by, Kernel) else ())}

    @cached_property
    def identity(self) -> tuple[Any, ...]:
        """What was asked for and chosen."""
        maker = self.made_by
        if isinstance(maker, Cost):
            return self.op, self.device, self.kernel, maker.parts, str(maker._replace(reason="", parts=()))
        return (
            self.op,
            self.device,
            self.variant,
            type(maker),
            maker._told_hot,
            *(getattr(maker, name) for name in maker.CHOICES),
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Plan) and self.identity == other.identity

    def __hash__(self) -> int:
        return hash(self.identity)

    @property
    def name(self) -> str:
        return self.kernel

    @cached_property
    def roofline(self) -> Roofline:
        return self.device_hardware.roofline(self.device)

    def is_fallback(self) -> bool:
        """Whether it stands for an op that no design models."""
        return self.kernel == FALLBACK

    def backend_kernel(self) -> str:
        """Its kernel's name, or that of the backend's kernel which a fallback stands for."""
        return self.made_by.label or self.kernel if isinstance(self.made_by, Cost) else self.kernel

    def _kernels(self) -> list[Kernel]:
        """Those whose steps it is made of. Most formulas have none."""
        if isinstance(self.made_by, Kernel):
            return list(self.made_by._its_passes)
        return [kernel for part in self.made_by.parts for kernel in part._kernels()]

    def choices(self) -> dict[str, Any]:
        """All that was decided, by the names of the overrides. Of several kernels, that on which they agree."""
        if isinstance(self.made_by, Cost) and not self.made_by.parts:
            return dict(self.made_by.choices)
        each = [choices_of(kernel) for kernel in self._kernels()]
        chosen = {name: value for own in each for name, value in own.items()}
        return {name: value for name, value in chosen.items() if all(own.get(name, value) == value for own in each)}

    @cached_property
    def _largest(self) -> Kernel | None:
        return max(self._kernels(), key=lambda kernel: kernel.local_bytes, default=None)

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        """Of one block, in the pass that has most."""
        return self._largest.buffers if self._largest else ()

    @property
    def places(self) -> tuple[Memory, ...]:
        """The first is the local memory."""
        return self._largest.places if self._largest else ()

    @property
    def local_buffers(self) -> list[Buffer]:
        return [buffer for buffer in self.buffers if buffer.memory == self.places[0].name]

    @property
    def local_bytes(self) -> int:
        return self._largest.local_bytes if self._largest else 0

    def pipeline(self, whole: bool = False) -> Pipeline:
        """The steps of the busiest worker, in a plan of one launch. Unless it is `whole`, long loops are cut short."""
        (launch,) = launches_of(self, whole)
        return launch.pipeline

    def check(self) -> list[Finding]:
        return list(dict.fromkeys(finding for one in verdicts(self) for finding in one.findings))

    def why_no_speedup(self) -> str | None:
        """A speedup is that of a right kernel, and of the one that was asked for."""
        if self.is_substitute:
            return "the {} kernel does not take this op: {}".format(*self.refused[0])
        findings = self.check()
        return "the {} kernel fails the check: {}, {}".format(self.kernel, *findings[0]) if findings else None

    def remarks(self) -> list[Section]:
        if isinstance(self.made_by, Kernel):
            arrays = "; ".join(f"{one.name} ({one.size:,} B)" for one in self.made_by._its_workspace)
            return [("Workspace", arrays)] * bool(arrays) + remarks_of(self.made_by)
        calls = Counter(self.made_by.parts)
        return [("Costed as", f"{count} x {part.op} on {part.backend_kernel()}") for part, count in calls.items()]

    def sections(self) -> list[Section]:
        rows = [("Op", str(self.op)), ("Device", f"{self.device.name}, {self.variant} the change")]
        rows.append(("Kernel", f"{self.kernel}: {self.reason}"))
        for reason in dict.fromkeys(reason for _, reason in self.refused):
            kernels = ", ".join(kernel for kernel, own in self.refused if own == reason)
            rows.append(("Refused", f"{kernels}: {reason}"))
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


class Launch(NamedTuple):
    """One of those that a plan takes in turn: a pass of its kernel, or a part of its formula."""

    name: str
    pipeline: Pipeline
    kernel: Kernel | None = None


def launches_of(plan: Plan, whole: bool = False) -> list[Launch]:
    cost = plan.made_by
    if isinstance(cost, Kernel):
        pipelines = timed_passes(cost, whole_trace if whole else short_trace)
        return [Launch(one.name, own, one) for one, own in zip(cost._its_passes, pipelines, strict=True)]
    compulsory = cost.compulsory_bytes
    if compulsory is None:
        compulsory = plan.op.bytes if isinstance(plan.op, BigOp) else 0
    if cost.parts:
        return _of_the_parts(cost.parts, compulsory, whole)
    pipeline = Pipeline(overhead=cost.launch, least={"dram_bandwidth": compulsory})
    if cost.setup:
        pipeline.add("set up", cost.engine, cost.setup)
    pipeline.add("op", cost.engine, cost.work, traffic=cost.traffic)
    return [Launch(plan.backend_kernel(), pipeline)]


def _of_the_parts(parts: Sequence[Plan], compulsory: float, whole: bool) -> list[Launch]:
    """If together they need not move as much as the op must, they share the rest by their own bytes."""
    launches = [(one, part.op.bytes) for part in parts for one in launches_of(part, whole)]
    floors = [one.pipeline.least["dram_bandwidth"] for one, _ in launches]
    rest = max(compulsory - sum(floors), 0) / sum(size for _, size in launches)
    return [
        one._replace(pipeline=replace(one.pipeline, least={"dram_bandwidth": floor + rest * size}))
        for (one, size), floor in zip(launches, floors, strict=True)
    ]


def _once(plan: Plan, question: str, answer: Callable[[], Answer]) -> Answer:
    known = plan._known
    if question not in known:
        try:
            known[question] = answer()
        except InputError as error:  # finding a plan too long takes seconds
            known[question] = error
    if isinstance(known[question], InputError):
        raise known[question]
    return known[question]


def verdicts(plan: Plan) -> list[Verdict]:
    """One for each of its kernels."""
    maker = plan.made_by
    if isinstance(maker, Cost):
        return [one for part in maker.parts for one in verdicts(part)]
    return [_once(plan, "verdict", lambda: verdict(maker))]


def packs_of(plan: Plan) -> list[Packed]:
    """One for each launch."""
    return _once(plan, "packs", lambda: [packed_for(one.pipeline, plan.device) for one in launches_of(plan)])


def work_of(plan: Plan) -> Workload:
    """One call of a plan."""
    return Workload([(packed, 1) for packed in packs_of(plan)])


def seconds_of(plan: Plan) -> float:
    """The time of one call, on the plan's own device."""
    return work_of(plan).seconds(plan.device)


def packed_for(pipeline: Pipeline, device: Device) -> Packed:
    """As the simulator takes it, at the speeds of the device's build."""
    steps = pack(pipeline, device.timed)
    return scaled(steps, device.slowdowns) if device.generations else steps


def on_its_op(plan: Plan, kernel: Kernel) -> Plan:
    """The plan of a kernel that was given another op."""
    return Plan(kernel.op, kernel.device, kernel.variant, plan.kernel, plan.reason, kernel, plan.device_hardware)


def require_plan(plan: Any) -> None:
    if not isinstance(plan, Plan):
        raise InputError(f"expected the result of kb.plan(op, device), not {type(plan).__name__}")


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
