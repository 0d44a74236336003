"""Mistakes in how a user's class is written, which would otherwise fail far from its lines, or not at all."""

import inspect
from collections.abc import Callable, Container, Hashable, Iterable, Sequence
from typing import Any, get_args

from kernelbook.design.choices import Choice
from kernelbook.design.origin import KernelError, defined_at
from kernelbook.design.plan import FALLBACK
from kernelbook.errors import InputError, require_count, unknown
from kernelbook.shapes import Op
from kernelbook.sim.buffers import Buffer, Memory

_METHODS = ("refusal", "solve", "blocks", "layout", "declines", "why", "memories", "resident", "all_buffers", "remarks")
SETTINGS = ("name", "defaults", "batched")  # an annotation does not make a choice of these
_MAY_BE_SET = {*_METHODS, *SETTINGS, "body", "unsupported"}


def require_sound_class(cls: Any, frames_own: Container[str]) -> None:
    """`frames_own` has the names that every kernel has."""
    for name, value in vars(cls).items():
        is_for_authors = name in _MAY_BE_SET or name.isupper() or (name.startswith("__") and name != "__init__")
        if name in frames_own and not is_for_authors:
            place = defined_at(value) or f"{cls.__name__}.{name}"
            hint = "Use solve() for what the body needs" if name == "__init__" else "Choose another name"
            raise KernelError(f"{place}: every kernel already has its own `{name}`. {hint}")
        if isinstance(value, Choice):
            raise KernelError(f"{cls.__name__}.{name}: a choice needs an annotation, as in `{name}: int = choice(...)`")
    if not all(kind in get_args(Op) for kind in get_args(cls.OPS) or (cls.OPS,)):
        raise KernelError(f"{cls.__name__}.op is MulMat, MulMatId, FlashAttn or a union of them, not {cls.OPS!r:.60}")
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


def require_signatures(cls: type, operands: tuple[str, ...]) -> None:
    """Python would report a wrong one at the frame's call, and not at the author's line."""
    wanted = dict.fromkeys(_METHODS, ("self",)) | {"body": ("self", "block", *operands)}
    for name, parameters in wanted.items():
        method = inspect.getattr_static(cls, name)
        is_sound = isinstance(method, staticmethod | classmethod) or _takes(method, parameters)
        if not is_sound:
            place = defined_at(method) or f"{cls.__name__}.{name}"
            raise KernelError(f"{place}: it must be a method, `def {name}({', '.join(parameters)})`")


def _takes(method: Any, arguments: Sequence[str]) -> bool:
    try:
        inspect.signature(method).bind(*arguments)
    except TypeError:
        return False
    return True


def reason_from(method: Callable[[], Any]) -> str | None:
    """A `solve` that returns its tile size would otherwise refuse every op."""
    reason = method()
    if reason and not isinstance(reason, str):
        raise KernelError(f"{defined_at(method)}: it gives a reason for refusing the op or None, not {reason!r:.60}")
    return reason or None


def require_constant(place: str, value: Any) -> None:
    """Plans are cached by their choices."""
    if not isinstance(value, Hashable):
        raise KernelError(f"{place}: a choice cannot be of the type {type(value).__name__}, so use a tuple")


def checked_memories(place: str, memories: Any) -> tuple[Memory, ...]:
    found = tuple(memories) if isinstance(memories, Iterable) else ()
    if not found or not all(isinstance(memory, Memory) for memory in found):
        raise KernelError(f"{place} must give a list such as [Memory('SRAM', 65536)], not {memories!r:.80}")
    return found


def checked_buffers(place: str, layout: Any, memories: Sequence[str]) -> list[Buffer]:
    is_list = isinstance(layout, Iterable) and not isinstance(layout, Buffer)
    buffers = list(layout) if is_list else []
    if not is_list or not all(isinstance(one, Buffer) and isinstance(one.shape, tuple) for one in buffers):
        example = "[Buffer('sums', (4, 32))]"
        raise KernelError(f"{place} must give buffers in a list, such as {example}, not {buffers or layout!r:.120}")
    names = [buffer.name for buffer in buffers]
    for buffer in buffers:
        try:
            if names.count(buffer.name) > 1:
                raise InputError("another has the same name")
            for extent in (*buffer.shape, 1 if buffer.copies is None else buffer.copies):
                require_count("each size, and the number of copies,", extent)
            if buffer.offset != Buffer._field_defaults["offset"]:
                require_count("its offset", buffer.offset, least=0)
            if buffer.memory not in memories:
                raise unknown("memory", buffer.memory, memories)
            require_count("its bytes", buffer.size)
        except InputError as error:
            raise KernelError(f"{place}, the buffer {buffer.name!r}: {error}") from None
    return buffers
