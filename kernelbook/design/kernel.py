"""A kernel is one class: what it takes, its buffers, one body, and the choices that a user can override or tune."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import FrozenInstanceError, dataclass, replace
from functools import cached_property
from inspect import get_annotations
from typing import Annotated, Any, ClassVar, get_args, get_origin, get_type_hints

from pydantic import Field, TypeAdapter, ValidationError

from kernelbook.design import generic
from kernelbook.design.block import Block
from kernelbook.design.gpu import probing
from kernelbook.design.gpu.sm import Occupancy, Sm, sm_of
from kernelbook.design.ops.forms import cold_bytes
from kernelbook.design.ops.op import Op
from kernelbook.design.origin import KernelError, defined_at
from kernelbook.device.device import Device
from kernelbook.device.hardware import FALLBACK, Hardware
from kernelbook.errors import InputError, describe
from kernelbook.shapes import BigOp, MulMat
from kernelbook.sim.buffers import LOCAL, Buffer, Memory, bytes_used
from kernelbook.sim.checker import Finding
from kernelbook.sim.operands import Tensor
from kernelbook.text import Section


@dataclass(frozen=True)
class Choice:
    default: Any
    least: int | None = None
    most: int | None = None
    multiple_of: int | None = None
    for_dispatch: bool = False
    type: Any = None  # from the attribute's annotation

    @property
    def has_limits(self) -> bool:
        return (self.least, self.most, self.multiple_of) != (None, None, None)

    @cached_property
    def _reader(self) -> TypeAdapter[Any]:
        limited: Any = Annotated[self.type, Field(ge=self.least, le=self.most, multiple_of=self.multiple_of)]
        return TypeAdapter(limited)

    def read(self, name: str, value: Any) -> Any:
        """The value in the choice's own type. From the command line it comes as text."""
        if value is None and self.default is None:
            return None
        if isinstance(value, bool) and self.type not in (bool, bool | None):
            raise InputError(f"{name}: is not a switch, so it cannot be {value}")
        if isinstance(value, str) and any(get_origin(one) is tuple for one in (self.type, *get_args(self.type))):
            value = re.split(r",|(?<=\d)x(?=\d)", value.strip("()[] ").replace(" ", ""))
        try:
            return self._reader.validate_python(value)
        except ValidationError as error:
            raise InputError(f"{name}: {describe(error)}") from None


def choice(
    default: Any = None,
    *,
    least: int | None = None,
    most: int | None = None,
    multiple_of: int | None = None,
    for_dispatch: bool = False,
) -> Any:
    """A choice with limits. With no default it is None, until the user or the kernel's `solve` sets it.

    A choice `for_dispatch` decides which kernel runs, so it is in use even when another kernel does.
    """
    return Choice(default, least, most, multiple_of, for_dispatch)


def declared(cls: type, inherited: dict[str, Choice]) -> dict[str, Choice]:
    """The choices of a new class, its own first: each public attribute with both an annotation and a value."""
    hints = get_type_hints(cls, include_extras=True)
    own = {}
    for name, value in vars(cls).items():
        hint = hints.get(name)
        if name.startswith("_") or hint is None or ClassVar in (hint, get_origin(hint)):
            continue
        if isinstance(value, Choice):
            own[name] = replace(value, type=hint)
        else:  # a new default keeps the limits that it inherits
            own[name] = replace(inherited.get(name, Choice(None)), default=value, type=hint)
    return own | {name: one for name, one in inherited.items() if name not in own}


_SETTINGS = ("op", "name", "defaults", "batched")  # an annotation does not make a choice of these
_FRAMES_OWN = ("device", "variant", "buffers", "places", "chip", "local_bytes", "__init__")
_OF_A_REQUEST = ("design", "kernel")  # arguments of `kb.plan`


class Kernel:
    """Subclass it, and write `body`. `kb.plan` makes an instance, has it `solve`, and then freezes it.

    `op = Op(...)` states its op, or an annotation of `op` says which of ggml's it takes. Each other annotated attribute
    with a value is a choice. A method `passes` may give several launches, and `workspace` the arrays between them.
    A method `block_threads` gives the threads of a block. They count only on a GPU, which then needs barriers.
    """

    name: ClassVar[str]  # by default the class's own, as in "split-k"
    defaults: ClassVar[Mapping[str, Any]] = {}  # for parameters that a device lacks, as in a device file
    batched: ClassVar[bool] = False  # it takes batches, so the operands of a MUL_MAT have a first axis for them
    MAY_OVERFLOW: ClassVar[bool] = False  # buffers that do not fit are the checker's finding, and not a refusal

    # The frame sets these.
    OPS: ClassVar[Any] = None  # the annotation of `op`
    CHOICES: ClassVar[dict[str, Choice]] = {}
    op: Any
    device: Device
    variant: str
    places: tuple[Memory, ...]  # from `memories`
    buffers: tuple[Buffer, ...]  # from `layout`, each copy with its offset
    _hardware: Hardware
    _told_hot: tuple[str, ...] | None = None  # the override `hot`
    _its_passes: tuple["Kernel", ...]  # itself, or else a copy of it for each, with that one's body, grid and buffers
    _its_tensors: Sequence[Tensor]  # that its body takes
    _its_workspace: Sequence[Tensor] = ()
    _is_frozen = False

    def declines(self) -> str | None:
        """Why the backend passes over the kernel, though it might take the op. Naming the kernel overrules that."""
        return None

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
        """The steps of a block. It is given the op's operands and then its results, such as (w, x, y)."""
        raise KernelError(f"{type(self).__name__} needs a method body(self, block, w, x, y)")

    def memories(self) -> Sequence[Memory]:
        """The local memory first."""
        if not self._its_sm:
            return [Memory(LOCAL, self.chip.local_size)]
        # With no threads stated, a compiler may keep some of the buffers in registers.
        size = self._its_sm.block_local_size if probing.states_threads(self) else self._its_sm.local_size
        return [Memory(LOCAL, size)]

    def resident(self) -> int:
        """How many blocks the device holds at once."""
        if self._its_sm:
            return self._its_sm.workers * self._its_occupancy.blocks
        fitting = self.chip.local_size // max(self.local_bytes, 1)
        return self.chip.workers * max(min(self.chip.blocks_per_worker, fitting), 1)

    def compulsory_bytes(self) -> float:
        """Those that must cross from or to DRAM. No plan takes less time than they do."""
        return cold_bytes(self.op, self._starts_hot(), self._its_sm.cache_size) if self._its_sm else self.op.bytes

    def check(self) -> list[Finding]:
        """The faults that break rules of the chip's own. The checker adds them to its findings."""
        return []

    def why(self) -> str:
        """The reason that the plan gives for this kernel."""
        return "it takes this op"

    def remarks(self) -> list[Section]:
        """What else a reader should know of the plan, as pairs of a label and a text."""
        return []

    @property
    def chip(self) -> generic.Resources:
        return generic.resources_of(self.device, self._hardware)

    def _starts_hot(self) -> tuple[str, ...]:
        """The operands that start in the cache."""
        return self._told_hot or ()

    @cached_property
    def _its_sm(self) -> Sm | None:
        return sm_of(self.device, self._hardware)

    @cached_property
    def _its_occupancy(self) -> Occupancy:
        assert self._its_sm
        vars(self)["_its_occupancy"] = probing.from_the_layout(
            self, self._its_sm
        )  # for a grid that asks what is resident
        return probing.from_the_steps(self, self._its_sm, self._its_occupancy)

    @property
    def local_bytes(self) -> int:
        return bytes_used(self.buffers, self.places[0])

    def __init__(self, *_: Any, **choices: Any) -> None:
        raise InputError(f"give the class itself and its choices, as in kb.plan(op, device, {type(self).__name__})")

    def __setattr__(self, name: str, value: Any) -> None:
        if self._is_frozen:
            raise FrozenInstanceError(f"a plan is frozen, so {name} cannot be set: use a local variable, or solve()")
        super().__setattr__(name, value)

    def __init_subclass__(cls) -> None:
        try:
            hints = get_type_hints(cls)
        except NameError as error:
            raise KernelError(f"an annotation in {cls.__name__}: {error}") from None
        if "op" in vars(cls):
            if not isinstance(cls.op, Op):
                rule = "is an Op(...), or has an annotation and no value, as in `op: FlashAttn`"
                raise KernelError(f"{cls.__name__}.op {rule}")
            cls.OPS = Op
        elif "op" in get_annotations(cls):
            cls.OPS = hints["op"]
        if "name" not in vars(cls):
            cls.name = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "-", cls.__name__).lower()
        inherited = {name: one for base in cls.__bases__ for name, one in getattr(base, "CHOICES", {}).items()}
        no_choices = {*_SETTINGS, *(set(_FRAMES_OWN) - get_annotations(cls).keys())}
        cls.CHOICES = {name: one for name, one in declared(cls, inherited).items() if name not in no_choices}
        for name, one in cls.CHOICES.items():
            if name in (*_FRAMES_OWN, *_OF_A_REQUEST) or hasattr(Kernel, name):
                raise KernelError(f"{cls.__name__}.{name} cannot be a choice: every kernel already has a {name}")
            if name in vars(cls):
                setattr(cls, name, one.default)
        _require_sound(cls)


def _require_sound(cls: type[Kernel]) -> None:
    """These mistakes would otherwise fail far from the class's lines, or not at all."""
    for name, value in vars(cls).items():
        if name in _FRAMES_OWN:
            place = defined_at(value) or f"{cls.__name__}.{name}"
            hint = "Use solve() for what the body needs" if name == "__init__" else "Choose another name"
            raise KernelError(f"{place}: every kernel already has its own `{name}`. {hint}")
        if isinstance(value, Choice):
            raise KernelError(f"{cls.__name__}.{name}: a choice needs an annotation, as in `{name}: int = choice(...)`")
    kinds = get_args(cls.OPS) or (cls.OPS or MulMat,)
    if not all(isinstance(kind, type) and issubclass(kind, BigOp) for kind in kinds):
        rule = "is MulMat, MulMatId, FlashAttn, Op or a union of them"
        raise KernelError(f"{cls.__name__}.op {rule}, not {cls.OPS!r:.60}")
    if not isinstance(cls.name, str) or cls.name.lower() == FALLBACK:
        raise KernelError(f"{cls.__name__} cannot have the name {cls.name!r}: set `name` to some other text")
    if not hasattr(cls.defaults, "items"):
        raise KernelError(f"{cls.__name__}.defaults is a dict, such as {{'wmma_rate': '40 TFLOP/s'}}")
    for name, one in cls.CHOICES.items():
        if one.has_limits:
            try:
                one.read(name, one.default)
            except InputError as error:
                raise KernelError(f"the default of {cls.__name__}.{error}") from None


def stated_op(cls: type[Kernel]) -> Op | None:
    return getattr(cls, "op", None) if cls.OPS is Op else None


def is_for(cls: type[Kernel], op: Any) -> bool:
    """Whether the op is of the kernel's kind. One that says nothing takes a MUL_MAT, or an `Op` that it is handed."""
    if stated := stated_op(cls):
        return isinstance(op, Op) and op.is_like(stated)
    return isinstance(op, cls.OPS or MulMat | Op)


def choices_of(kernel: Kernel) -> dict[str, Any]:
    """All that was decided for it. A choice that `solve` leaves at None is not in use."""
    values = {name: getattr(kernel, name) for name, one in kernel.CHOICES.items() if not one.for_dispatch}
    return {name: value for name, value in values.items() if value is not None}
