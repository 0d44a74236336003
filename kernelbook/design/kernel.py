"""A kernel is one class: what it takes, its choices, its buffers, and one body."""

import re
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from copy import copy
from dataclasses import FrozenInstanceError
from functools import cached_property, partial
from inspect import get_annotations
from math import prod
from typing import Any, ClassVar, NamedTuple, Self, get_type_hints

import numpy as np

from kernelbook.design import authoring, checking, generic
from kernelbook.design.activity import Activity
from kernelbook.design.block import Block, Rounds
from kernelbook.design.choices import Choice, declared
from kernelbook.design.operands import Softmax, operands_of, softmax_of, tensors_of
from kernelbook.design.origin import KernelError, blaming_the_author
from kernelbook.design.plan import Plan, Trace, cached_by_plan
from kernelbook.device.device import Device
from kernelbook.device.hardware import Hardware
from kernelbook.errors import InputError, require_count
from kernelbook.shapes import BIG_OPS, MulMat, Op, pieces
from kernelbook.sim.buffers import LOCAL, Buffer, Memory, placed
from kernelbook.sim.checker import Finding
from kernelbook.sim.operands import Operand
from kernelbook.sim.sampling import Sampler, Unsteady, ends_of_loop
from kernelbook.sim.steps import END_OF_WAVE, Pipeline

_INSTANCE_NAMES = {"request", "is_named", *Plan.__annotations__}  # which the frame sets on every plan
_TAKEN = {"design", *_INSTANCE_NAMES}  # a choice cannot have one of these names


class Request(NamedTuple):
    """What `kb.plan` was asked, with the overrides read into their types."""

    op: Op
    device: Device
    variant: str
    overrides: Mapping[str, Any]
    hardware: Hardware
    plan: Callable[[Op], "Kernel"]  # the same request for another op


class Kernel(Plan):
    """Subclass it, and write `body`. An instance is a plan, which `kb.plan` makes and then freezes.

    The annotation of `op` says which kinds of op it takes. Each other annotated attribute with a value is a choice.
    """

    name: ClassVar[str]  # by default the class's own, as in "split-k"
    defaults: ClassVar[Mapping[str, Any]] = {}  # for parameters that a device lacks, as in a device file
    batched: ClassVar[bool] = False  # it takes batches, so the operands of a MUL_MAT have a first axis for them

    # For the kernels of a chip.
    FAMILY: ClassVar[str] = ""  # stands for all of them where they refuse an op as `unsupported`
    VARIANTS: ClassVar[tuple[str, ...]] = ("before", "after")  # in which the backend has it
    MAY_OVERFLOW: ClassVar[bool] = False  # buffers that do not fit are the checker's finding, and not a refusal
    LAUNCH: ClassVar[str] = "launch"  # the parameter that starting it costs

    CHOICES: ClassVar[dict[str, Choice]] = {}
    OPS: ClassVar[Any] = MulMat
    _is_frozen = False

    def __init_subclass__(cls) -> None:
        try:
            hints = get_type_hints(cls)
        except NameError as error:
            raise KernelError(f"an annotation in {cls.__name__}: {error}") from None
        if "op" in vars(cls):
            raise KernelError(f"{cls.__name__}.op takes an annotation and no value, as in `op: FlashAttn`")
        if "op" in get_annotations(cls):
            cls.OPS = hints["op"]
        inherited = {name: one for base in cls.__bases__ for name, one in getattr(base, "CHOICES", {}).items()}
        no_choices = {*authoring.SETTINGS, *(_INSTANCE_NAMES - get_annotations(cls).keys())}
        cls.CHOICES = {name: one for name, one in declared(cls, inherited).items() if name not in no_choices}
        for name, one in cls.CHOICES.items():
            if name in _TAKEN or hasattr(Kernel, name):
                raise KernelError(f"{cls.__name__}.{name} cannot be a choice: every kernel already has a {name}")
            if name in vars(cls):
                setattr(cls, name, one.default)
        if "name" not in vars(cls):
            cls.name = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "-", cls.__name__).lower()
        if cls.is_users():
            authoring.require_sound_class(cls, {*dir(Kernel), *_INSTANCE_NAMES})

    # What an author writes.

    def refusal(self) -> str | None:
        """Why the kernel cannot take `self.op`, if it cannot."""
        return None

    def solve(self) -> str | None:
        """Set the choices that were left open, and anything else that the body needs. Give a reason if none will do."""
        return None

    def blocks(self) -> int | tuple[int, ...]:
        """The grid. If it has more blocks than the device holds at once, they run in waves."""
        return 1

    def layout(self) -> Iterable[Buffer]:
        """The buffers of one block."""
        return ()

    def body(self, block: Block, *operands: Any) -> None:
        """The steps of a block. The operands are (w, x, y), (w, x, ids, y) or (q, k, v, mask, sinks, y)."""
        raise KernelError(f"{type(self).__name__} needs a method body(self, block, w, x, y)")

    # What the author of a chip's kernels may write too.

    @classmethod
    def unsupported(cls, op: Op, is_named: bool) -> str | None:
        """Why no kernel of the family takes the op, if none does."""
        return None

    def declines(self) -> str | None:
        """Why the backend passes over a kernel that might take the op. Naming the kernel overrules it."""
        return None

    def why(self) -> str:
        """The reason that the plan gives for this kernel."""
        return "it takes this op"

    def memories(self) -> Sequence[Memory]:
        """The local memory first."""
        return [Memory(LOCAL, self.chip.local_size)]

    def resident(self) -> int:
        """How many blocks the device holds at once."""
        fitting = self.chip.local_size // max(self.local_bytes, 1)
        return self.chip.workers * max(min(self.chip.blocks_per_worker, fitting), 1)

    def compulsory_bytes(self) -> float:
        """Those that must cross from or to DRAM. No plan takes less time than they do."""
        return self.op.bytes if isinstance(self.op, BIG_OPS) else 0

    def ignore(self, *names: str) -> None:
        """In `solve`: this plan has no use for these choices, so an override of one is reported as unused."""
        for name in names:
            setattr(self, name, getattr(type(self), name))
        self._ignored += names

    # The frame's own.

    def __init__(self, request: Request | None = None, refused: tuple[tuple[str, str], ...] = (), **_: Any) -> None:
        if not isinstance(request, Request):
            raise InputError(f"give the class itself and its choices, as in kb.plan(op, device, {type(self).__name__})")
        self.request = request
        self.op = request.op
        self.device = request.device
        self.variant = request.variant
        self.kernel = self.name
        self.is_named = request.overrides.get("kernel") == self.name
        self.refused = refused
        self.is_substitute = False
        self.unused = ()
        self.stock = None
        self.roofline = request.hardware.roofline(request.device)
        self._ignored: tuple[str, ...] = ()
        self._edition = object() if self.is_users() else None
        for name in self.CHOICES:
            setattr(self, name, request.overrides.get(name, getattr(type(self), name)))

    @classmethod
    def applies(cls, op: Op) -> bool:
        return isinstance(op, cls.OPS)

    def prepare(self) -> str | None:
        """Make this a frozen plan, or give the reason why the kernel does not take the op."""
        if isinstance(self.op, MulMat) and self.op.slices > 1 and not self.batched:
            return "it takes no batches"
        if self.is_users():
            cls: type = type(self)
            operands = tuple(tensor.name for tensor in tensors_of(self.op, self.batched))
            authoring.require_signatures(cls, operands)
        with self._blaming():
            for method in (self.refusal, self.solve) if self.is_named else (self.declines, self.refusal, self.solve):
                refusal = authoring.reason_from(method)
                if refusal:
                    return refusal
            self._lay_out()
            if not self.MAY_OVERFLOW and self.overflow():
                return self.overflow()
            self.reason = "chosen by an override" if self.is_named else self.why()
        self._is_frozen = True
        return None

    def _lay_out(self) -> None:
        if not self.is_users():
            self.places = tuple(self.memories())
            self.buffers = placed(self.layout())
            return
        place = type(self).__name__
        for name in self.CHOICES:
            authoring.require_constant(f"{place}.{name}", getattr(self, name))
        self.places = authoring.checked_memories(f"{place}.memories", self.memories())
        self.buffers = placed(authoring.checked_buffers(f"{place}.layout", self.layout(), list(self.capacities)))

    def overflow(self) -> str | None:
        """Which memory the buffers do not fit in, if any."""
        for memory in self.places:
            needed = max((one.offset + one.size for one in self.buffers if one.memory == memory.name), default=0)
            if needed > memory.size:
                return f"it needs {needed:,} B, and {memory.name} holds {memory.size:,}"
        return None

    def _blaming(self) -> Any:
        return blaming_the_author() if self.is_users() else nullcontext()

    def __setattr__(self, name: str, value: Any) -> None:
        if self._is_frozen:
            raise FrozenInstanceError(f"a plan is frozen, so {name} cannot be set: use a local variable, or solve()")
        super().__setattr__(name, value)

    def described(self, **description: Any) -> Self:
        """A copy with other values for the attributes that describe the plan and leave its steps alone."""
        other = copy(self)
        vars(other).update(description)
        return other

    def choices(self) -> dict[str, Any]:
        listed = (name for name, one in self.CHOICES.items() if not one.for_dispatch and name not in self._ignored)
        return {name: getattr(self, name) for name in listed if getattr(self, name) is not None}

    def identity(self) -> tuple[Any, ...]:
        """What was asked for and chosen. In a bundled kernel, the variant only sets choices."""
        variant = self.variant if self.is_users() else None
        return type(self), self.op, self.device, variant, *(getattr(self, name) for name in self.CHOICES)

    @cached_property
    def _identity(self) -> tuple[Any, ...]:
        return self.identity()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Kernel) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    @property
    def chip(self) -> generic.Chip:
        return generic.chip_of(self.device, self.request.hardware)

    @property
    def incoherent_line(self) -> int:
        return generic.incoherent_line(self.device, self.request.hardware)

    @cached_property
    def _grid(self) -> int | tuple[int, ...]:
        with self._blaming():
            grid = self.blocks()
        try:
            for extent in grid if isinstance(grid, tuple) else (grid,):
                require_count("each side of the grid", extent)
        except InputError as error:
            raise KernelError(f"{type(self).__name__}.blocks: {error}") from None
        return grid

    @property
    def waves(self) -> list[int]:
        count = prod(self._grid) if isinstance(self._grid, tuple) else self._grid
        if count == 1:
            return [1]
        with self._blaming():
            resident = self.resident()
        try:
            require_count("the blocks that run at once", resident)
        except InputError as error:
            raise KernelError(f"{type(self).__name__}.resident: {error}") from None
        return pieces(count, resident)

    def add_steps(
        self,
        pipeline: Pipeline,
        operands: Sequence[Operand],
        softmax: Softmax | None,
        pick_waves: Callable[[int], Iterable[int]] | None = None,
        pick_rounds: Rounds | None = None,
    ) -> None:
        """Call the body for each wave. Blocks do not affect each other, so to be only checked they make one wave."""
        root = sys._getframe() if self.is_users() else None
        block = Block(pipeline, self.device, self.buffers, lambda: self.chip, softmax, root, pick_rounds)
        waves = self.waves if pipeline.is_timed or pipeline.is_run else [sum(self.waves)]
        for wave in pick_waves(len(waves)) if pick_waves else pipeline.rounds(waves, looks_back=0):
            numbers: Any = np.arange(waves[0])
            active: Any = True
            if pipeline.is_timed and self.TIMES_ONE_BLOCK:
                numbers = 0
            elif wave:
                active = True if waves[wave] == waves[0] else numbers < waves[wave]
                numbers = wave * waves[0] + np.minimum(numbers, waves[wave] - 1)
            block.index = np.unravel_index(numbers, self._grid) if isinstance(self._grid, tuple) else numbers
            block.count = waves[wave]
            block.activity = Activity(waves[wave], is_last_wave=wave == len(waves) - 1)
            with self._blaming():
                self.body(block, *(operand.seen_by(numbers, active) for operand in operands))
            if not pipeline.steps:
                raise KernelError(f"{type(self).__name__}.body adds no step")
            if len(waves) > 1:
                pipeline.fence(END_OF_WAVE, pipeline.steps[-1].engine)
        if block.uses_generic_engines and pipeline.is_timed:
            generic.settle(pipeline, block.chip, [operand.tensor for operand in operands])

    def pipeline(self, whole: bool = False) -> Pipeline:
        short = self.timed_trace().pipeline
        if not whole:
            return short
        short.require_room_for_the_whole()
        return _timed_trace(self, whole=True).pipeline

    def timed_trace(self) -> Trace:
        return _short_trace(self)

    def untimed_trace(self, most_steps: int, skims: bool = False) -> Trace:
        pipeline = Pipeline(is_timed=False, most_steps=most_steps)
        operands = operands_of(self.op, self.batched)
        rounds = partial(ends_of_loop, pipeline) if skims else None
        self.add_steps(pipeline, operands, softmax_of(self.op), pick_rounds=rounds)
        return Trace(pipeline, operands)

    def with_op(self, op: Op) -> Self:
        overrides = {**self.request.overrides, **self.choices(), "kernel": self.name}
        other = type(self)(self.request._replace(op=op, overrides=overrides))
        refusal = other.prepare() if self.applies(op) else "it is of another kind"
        if refusal:
            raise InputError(f"the {self.name} kernel cannot take {op}: {refusal}")
        return other

    def check(self) -> list[Finding]:
        return list(_verdict(self).findings)

    def checked_as(self) -> Op:
        return _verdict(self).op

    def check_locally(self) -> list[Finding]:
        return checking.local_findings(self)


def _timed_trace(kernel: Kernel, whole: bool, skips_rounds: bool = True) -> Trace:
    pipeline = Pipeline(whole, overhead={kernel.LAUNCH: 1}, least={"dram_bandwidth": kernel.compulsory_bytes()})
    trace = Trace(pipeline, operands_of(kernel.op, kernel.batched))
    if whole or kernel.TIMES_ONE_BLOCK:
        kernel.add_steps(*trace, softmax_of(kernel.op))
    else:
        sampler = Sampler(*trace, kernel.device, skips_rounds)
        kernel.add_steps(*trace, softmax_of(kernel.op), sampler.waves, sampler.rounds)
    return trace


@cached_by_plan(4)  # a plan is often timed and checked in a row
def _short_trace(kernel: Kernel) -> Trace:
    try:
        return _timed_trace(kernel, whole=False)
    except Unsteady:
        return _timed_trace(kernel, whole=False, skips_rounds=False)


_verdict = cached_by_plan(1024)(checking.verdict)
