"""From a kernel's class to a frozen instance for one op. What its methods give is checked on the way."""

import inspect
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from copy import copy
from functools import lru_cache
from math import inf, prod
from numbers import Real
from typing import Any, NamedTuple, TypeVar

from kernelbook.design.gpu.probing import threads_of
from kernelbook.design.gpu.sm import MOST_THREADS
from kernelbook.design.kernel import Kernel
from kernelbook.design.ops.forms import form_of
from kernelbook.design.ops.op import Op
from kernelbook.design.origin import KernelError, blaming_the_author, defined_at
from kernelbook.design.passes import Pass
from kernelbook.device.device import Device
from kernelbook.device.hardware import Hardware
from kernelbook.errors import InputError, require_count, unknown
from kernelbook.shapes import AnyOp, MulMat, pieces
from kernelbook.sim.buffers import BANKS, LOCAL, REGISTERS, TYPES, Buffer, Memory, bytes_used, placed
from kernelbook.sim.checker import Finding
from kernelbook.sim.operands import Tensor

HOT = "hot operands"  # among the overrides of a request, where it is no name that a choice could have
_WITH_SPILLS = 16 << 20  # bytes: the most that a block may ask to keep in registers
SomeKernel = TypeVar("SomeKernel", bound=Kernel)
_METHODS = ("refusal", "solve", "blocks", "layout")
_METHODS_FOR_A_CHIP = ("declines", "memories", "resident", "compulsory_bytes", "check", "why", "remarks")


class Request(NamedTuple):
    """What `kb.plan` was asked, with the overrides read into their types."""

    op: AnyOp
    device: Device
    variant: str
    overrides: Mapping[str, Any]
    hardware: Hardware
    plan: Any = None  # a function that makes the same request for another op


def prepared(cls: type[SomeKernel], request: Request) -> SomeKernel | str:
    """The kernel, solved and laid out, or the reason why it does not take the op."""
    op = request.op
    _require_signatures(cls, dict.fromkeys(_METHODS + _METHODS_FOR_A_CHIP, ("self",)))
    kernel = cls.__new__(cls)
    vars(kernel).update(op=op, device=request.device, variant=request.variant, _hardware=request.hardware)
    kernel._told_hot = request.overrides.get(HOT)
    vars(kernel).update({name: request.overrides.get(name, getattr(cls, name)) for name in cls.CHOICES})
    is_named = request.overrides.get("kernel") == cls.name
    with blaming_the_author():
        reason = None if is_named else _reason_from(kernel.declines)
        reason = reason or _reason_from(kernel.refusal) or _about_batches(kernel) or _reason_from(kernel.solve)
        if reason:
            return reason
        _require_hashable(kernel)
        _lay_out(kernel, type(kernel).__name__)
        kernel._its_passes = _passes_of(kernel)
    reason = _about_threads(kernel) or _about_the_workspace(kernel)
    for one in (kernel, *kernel._its_passes):
        vars(one)["_is_frozen"] = True
    return reason or (None if cls.MAY_OVERFLOW else overflow(kernel)) or kernel


def _about_threads(kernel: Kernel) -> str | None:
    sm = kernel._its_sm
    if sm and (threads := max(map(threads_of, kernel._its_passes))) > (
        most := min(MOST_THREADS, sm.threads_per_worker)
    ):
        return f"a block may have {most:,} threads, not {threads:,}"
    return None


def _about_the_workspace(kernel: Kernel) -> str | None:
    size = round(sum(tensor.size for tensor in kernel._its_workspace))
    is_too_large = size and kernel.op.bytes + size > kernel.device.size("dram_size")
    return f"its workspace of {size:,} B does not fit in the memory beside the op" if is_too_large else None


def with_op(kernel: SomeKernel, op: AnyOp, hot: tuple[str, ...] | None = None) -> SomeKernel:
    """The same kernel and choices on another op of its kind, or with other operands hot. It raises if they refuse."""
    choices = {name: value for name in kernel.CHOICES if (value := getattr(kernel, name)) is not None}
    request = Request(
        op,
        kernel.device,
        kernel.variant,
        choices | {"kernel": kernel.name, HOT: hot or kernel._told_hot},
        kernel._hardware,
    )
    other = prepared(type(kernel), request)
    if isinstance(other, str):
        raise InputError(f"the {kernel.name} kernel cannot take {op}: {other}")
    return other


def overflow(kernel: Kernel) -> str | None:
    """Which memory the buffers do not fit in, if any."""
    for memory, buffers in ((memory, one.buffers) for one in kernel._its_passes for memory in one.places):
        needed = bytes_used(buffers, memory)
        if needed > memory.size:
            return f"it needs {needed:,} B, and {memory.name} holds {memory.size:,}"
    return next(filter(None, map(_over_a_blocks_share, kernel._its_passes)), None)


def _over_a_blocks_share(kernel: Kernel) -> str | None:
    """Some GPUs give one block only a part of an SM's shared memory. Running sums in registers do not count."""
    sm = kernel._its_sm
    if not (sm and sm.block_local_size < kernel.local_bytes <= sm.local_size) or kernel.MAY_OVERFLOW:
        return None
    needed = kernel._its_occupancy.shared_bytes
    if needed > sm.block_local_size:
        return f"it needs {needed:,} B of shared memory, and a block may have {sm.block_local_size:,}"
    return None


def own_findings(kernel: Kernel) -> list[Finding]:
    return [Finding(*pair) for pair in _pairs_from(kernel.check, "[('rule', 'message')]")]


def remarks_of(kernel: Kernel) -> list[tuple[str, str]]:
    return _pairs_from(kernel.remarks, "[('Label', 'text')]")


def _pairs_from(method: Callable[[], Any], example: str) -> list[tuple[str, str]]:
    with blaming_the_author():
        given = method() or []
        pairs = list(given) if isinstance(given, Iterable) else [given]
    if not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in pairs):
        raise KernelError(f"{defined_at(method)}: it gives a list of pairs, such as {example}, not {given!r:.60}")
    return [(str(first), str(second)) for first, second in pairs]


def compulsory_bytes_of(kernel: Kernel) -> float:
    with blaming_the_author():
        size = kernel.compulsory_bytes()
    if not (isinstance(size, Real) and 0 <= float(size) < inf):
        raise KernelError(f"{defined_at(kernel.compulsory_bytes)}: it gives a number of bytes, not {size!r:.60}")
    return float(size)


def grid_of(kernel: Kernel) -> int | tuple[int, ...]:
    return _counts_from(kernel, kernel.blocks, "blocks: each side of the grid")


def waves_of(kernel: Kernel) -> list[int]:
    """The blocks in each."""
    grid = grid_of(kernel)
    count = prod(grid) if isinstance(grid, tuple) else grid
    if count == 1:
        return [1]
    return pieces(count, _counts_from(kernel, kernel.resident, "resident: the blocks that run at once"))


def _counts_from(kernel: Kernel, method: Callable[[], Any], what: str) -> Any:
    with blaming_the_author():
        counts = method()
    try:
        for count in counts if isinstance(counts, tuple) else (counts,):
            require_count(f"{type(kernel).__name__}.{what}", count)
    except InputError as error:
        raise KernelError(str(error)) from None
    return counts


def _require_signatures(cls: type[Kernel], wanted: Mapping[str, tuple[str, ...]], hint: str = "") -> None:
    """Python would report a wrong one at the frame's call, and not at the author's line."""
    for name, parameters in wanted.items():
        method = next(vars(base)[name] for base in cls.__mro__ if name in vars(base))
        if not (isinstance(method, staticmethod | classmethod) or (callable(method) and _takes(method, parameters))):
            place = defined_at(method) or f"{cls.__name__}.{name}"
            raise KernelError(f"{place}: it must be a method, `def {name}({', '.join(parameters)})`{hint}")


@lru_cache(maxsize=1024)
def _takes(method: Callable[..., Any], arguments: tuple[str, ...]) -> bool:
    try:
        inspect.signature(method).bind(*arguments)
    except TypeError:
        return False
    return True


def _reason_from(method: Callable[[], Any]) -> str | None:
    """A `solve` that returns its tile size would otherwise refuse every op."""
    reason = method()
    if reason and not isinstance(reason, str):
        raise KernelError(f"{defined_at(method)}: it gives a reason for refusing the op or None, not {reason!r:.60}")
    return reason


def _about_batches(kernel: Kernel) -> str | None:
    has_batches = isinstance(kernel.op, MulMat) and kernel.op.slices > 1
    return "it takes no batches" if has_batches and not kernel.batched else None


def _require_hashable(kernel: Kernel) -> None:
    """Plans are compared by their choices."""
    for name in kernel.CHOICES:
        value = getattr(kernel, name)
        if not isinstance(value, Hashable):
            rule = f"a choice cannot be of the type {type(value).__name__}, so use a tuple"
            raise KernelError(f"{type(kernel).__name__}.{name}: {rule}")


def _lay_out(kernel: Kernel, place: str) -> None:
    kernel._its_tensors = form_of(kernel.op, kernel.batched).tensors
    kernel.places = _checked_memories(f"{place}.memories", kernel.memories())
    if kernel._its_sm and REGISTERS not in (memory.name for memory in kernel.places):
        kernel.places += (Memory(REGISTERS, _WITH_SPILLS),)
    names = [memory.name for memory in kernel.places]
    kernel.buffers = placed(_checked_buffers(f"{place}.layout", kernel.layout(), names))


def _stated_passes(kernel: Kernel) -> list[Pass]:
    """Empty if it runs its `body`. Beside one, `passes` may be a choice or a helper, as in released kernels."""
    cls = type(kernel)
    method: Any = getattr(kernel, "passes", None)
    if not inspect.isroutine(method) or inspect.signature(method).parameters:
        return []
    given = method()
    passes: list[Any] = list(given) if isinstance(given, Iterable) else [given]
    looks_like_passes = any(isinstance(one, Pass) or callable(one) for one in passes)
    if cls.body is not Kernel.body and not looks_like_passes:
        return []
    if not (passes and all(isinstance(one, Pass) for one in passes)):
        rule = "it gives a list such as [Pass(self.split, blocks=8), Pass(self.combine)]"
        raise KernelError(f"{defined_at(method)}: {rule}, not {given!r:.60}")
    newest = next(vars(base) for base in cls.__mro__ if vars(base).keys() & {"body", "passes"})
    if "passes" not in newest and all(one.body != kernel.body for one in passes):
        raise KernelError(f"{defined_at(cls.body)}: the class inherits passes, and none of those has this body")
    return passes


def _passes_of(kernel: Kernel) -> tuple[Kernel, ...]:
    passes = _stated_passes(kernel)
    if not passes:
        _require_a_body(kernel)
        return (kernel,)
    kernel._its_workspace = _workspace_of(kernel)
    tensors = [*kernel._its_tensors, *kernel._its_workspace]
    launches = []
    for one in passes:
        launches.append(_as_a_kernel(one, kernel, tensors))
        taken = {tensor.name for tensor in launches[-1]._its_tensors}
        tensors = [tensor._replace(is_from_a_pass=True) if tensor.name in taken else tensor for tensor in tensors]
    return tuple(launches)


def _require_a_body(kernel: Kernel) -> None:
    cls = type(kernel)
    names = [tensor.name for tensor in kernel._its_tensors]
    is_a_guess = cls.OPS is None and isinstance(kernel.op, MulMat)
    hint = ". For another op than a MUL_MAT, say so in the class, as in `op = Op(...)`" * is_a_guess
    _require_signatures(cls, {"body": ("self", "block", *names)}, hint)
    own = list(inspect.signature(kernel.body).parameters)[1:]
    if own != names and sorted(own) == sorted(names) and isinstance(kernel.op, Op):
        raise KernelError(f"{defined_at(cls.body)}: the operands come in the function's order, {', '.join(names)}")


def _workspace_of(kernel: Kernel) -> list[Tensor]:
    method: Any = getattr(kernel, "workspace", list)
    _require_signatures(type(kernel), {"workspace": ("self",)} if method is not list else {})
    arrays = _checked_buffers(defined_at(method), method(), [LOCAL])
    for array in arrays:
        if array != Buffer(array.name, array.shape, array.type):
            raise KernelError(f"{defined_at(method)}: {array.name} is in DRAM, so it has only a shape and a type")
        if not array.name.isidentifier() or array.name in (tensor.name for tensor in kernel._its_tensors):
            raise KernelError(f"{defined_at(method)}: {array.name!r} must be a name in Python that the op lacks")
    return [Tensor(one.name, one.shape, one.type, is_result=True, is_workspace=True) for one in arrays]


def _as_a_kernel(one: Pass, kernel: Kernel, tensors: Sequence[Tensor]) -> Kernel:
    launch = copy(kernel)
    stated = {"blocks": one.blocks, "layout": one.layout, "block_threads": one.threads}
    vars(launch).update({name: _giving(value) for name, value in stated.items() if value is not None})
    vars(launch).update(body=one.body, name=one.name, compulsory_bytes=_giving(0), _its_passes=(launch,))
    vars(launch).pop("_its_occupancy", None)
    _lay_out(launch, f"{one.line}: Pass")
    launch._its_tensors = one.takes(tensors)
    return launch


def _giving(value: Any) -> Callable[[], Any]:
    return lambda: value


def _checked_memories(place: str, memories: Any) -> tuple[Memory, ...]:
    found = tuple(memories) if isinstance(memories, Iterable) else ()
    if not found or not all(isinstance(memory, Memory) for memory in found):
        raise KernelError(f"{place} must give a list such as [Memory('SRAM', 65536)], not {memories!r:.80}")
    return found


def _checked_buffers(place: str, layout: Any, memories: Sequence[str]) -> list[Buffer]:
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
            if buffer.memory not in (*memories, REGISTERS):
                raise unknown("memory", buffer.memory, dict.fromkeys([*memories, REGISTERS]))
            if buffer.banks not in BANKS:
                raise unknown("layout of banks", buffer.banks, BANKS)
            if buffer.transposed and (len(buffer.shape) < 2 or TYPES.get(buffer.type, (1,))[0] > 1):
                raise InputError("only one with two axes or more, and not quantised, can be transposed")
            require_count("its bytes", buffer.size)
        except InputError as error:
            raise KernelError(f"{place}, the buffer {buffer.name!r}: {error}") from None
    # Where there are no registers, the local memory stands for them.
    return [one if one.memory in memories else one._replace(memory=memories[0]) for one in buffers]
