"""`Pass`: one launch of a kernel that has several."""

import inspect
import sys
from collections.abc import Callable, Iterable, Sequence
from functools import partial

from kernelbook.design.origin import KernelError, Line, defined_at
from kernelbook.errors import InputError, require_count, unknown
from kernelbook.sim.buffers import Buffer
from kernelbook.sim.operands import Tensor


class Pass:
    """`body` takes the block, and then by name the operands, results and arrays of the workspace that it uses.

    `blocks`, `layout` and `threads` are by default what the kernel's methods give.
    """

    def __init__(
        self,
        body: Callable[..., None],
        blocks: int | tuple[int, ...] | None = None,
        layout: Iterable[Buffer] | None = None,
        threads: int | None = None,
    ) -> None:
        if not callable(body):
            raise InputError(f"a pass starts with its body, as in Pass(self.combine), and not with {body!r:.60}")
        for count in () if blocks is None else blocks if isinstance(blocks, tuple) else (blocks,):
            require_count("each side of the grid", count)
        if threads is not None:
            require_count("threads", threads)
        self.body = body
        self.blocks = blocks
        self.layout = layout
        self.threads = threads
        caller = sys._getframe(1)
        self.line = Line(caller.f_code, caller.f_lineno)

    @property
    def name(self) -> str:
        name = getattr(self.body.func if isinstance(self.body, partial) else self.body, "__name__", "")
        return name if name.isidentifier() else "pass"

    def takes(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Of these, in the order of its arguments."""
        by_name = {tensor.name: tensor for tensor in tensors}
        place = defined_at(self.body) or self.line
        parameters = inspect.signature(self.body).parameters.values()
        names = [one.name for one in parameters if one.default is one.empty]
        if not names or names[0] in by_name:
            raise KernelError(f"{place}: the body of a pass takes the block first, as in (self, block, x, y)")
        for name in names[1:]:
            if name not in by_name:
                raise KernelError(f"{place}: {unknown('operand, result or array of the workspace:', name, by_name)}")
        return [by_name[name] for name in names[1:]]
