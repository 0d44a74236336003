"""Finding the line of a kernel that a step or a mistake comes from."""

import linecache
from collections.abc import Iterator
from contextlib import contextmanager
from traceback import walk_stack, walk_tb
from types import CodeType, FrameType
from typing import Any, NamedTuple

from kernelbook import errors
from kernelbook.errors import InputError
from kernelbook.sim.sampling import Unsteady
from kernelbook.sim.steps import TooLong

_LIBRARIES = {"kernelbook", "jax", "jaxlib", "numpy", "contextlib", "functools", "importlib", "typing"}


class KernelError(InputError):
    """A kernel's own code is at fault. Unlike a refusal, it never passes the op on to another kernel."""


class Line(NamedTuple):
    """Every step has one, so its text is looked up only when it is shown."""

    code: CodeType
    number: int

    def __str__(self) -> str:
        text = linecache.getline(self.code.co_filename, self.number).strip()
        place = f"{self.code.co_qualname.replace('.<locals>', '')}, line {self.number}"
        return f"{place}: `{text}`" if text else place


def _is_in_a_kernel(frame: FrameType) -> bool:
    package, *within = frame.f_globals.get("__name__", "").split(".")
    return package not in _LIBRARIES or within[:1] == ["chips"]


def defined_at(function: Any) -> str:
    """The first line of a function or a method, and nothing for any other value."""
    code = getattr(function, "__code__", None)
    return str(Line(code, code.co_firstlineno)) if code else ""


def failing_line(error: Exception) -> str:
    """The innermost line of a kernel's code that an error passed through, if any."""
    own = [Line(frame.f_code, line) for frame, line in walk_tb(error.__traceback__) if _is_in_a_kernel(frame)]
    return str(own[-1]) if own else ""


def _is_deliberate(error: Exception) -> bool:
    """Whether a kernel raised it to tell its user of a bad choice. It may have used a function of `errors` for that."""
    frames = [frame for frame, _ in walk_tb(error.__traceback__) if frame.f_globals is not vars(errors)]
    return isinstance(error, InputError) and _is_in_a_kernel(frames[-1])


def reworded(error: Exception) -> str:
    if "truth value of an array" in str(error):
        return "all blocks take the same steps, so `if` cannot test `block.index`: use masked() or where()"
    if "only integer scalar arrays" in str(error):
        return "all blocks take the same steps, so what comes from `block.index` is an array, and not one number"
    if type(error).__name__.startswith(("Tracer", "Concretization")):
        return "the function gets JAX's values: use jax.numpy and not NumPy, and jnp.where and not `if`"
    return str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"


@contextmanager
def blaming_the_author() -> Iterator[None]:
    """An error that passes through a kernel's code comes out as a message that starts with its line."""
    try:
        yield
    except (KernelError, TooLong, Unsteady):
        raise
    except Exception as error:
        line = failing_line(error)
        if not line or _is_deliberate(error):
            raise
        raise KernelError(f"{line}: {reworded(error)}") from error


@contextmanager
def blaming_the_caller() -> Iterator[None]:
    """As `blaming_the_author`, for what a user calls. An error that is in none of their code gets the call's line."""
    try:
        with blaming_the_author():
            yield
    except KernelError:
        raise
    except InputError as error:
        lines = [Line(frame.f_code, line) for frame, line in walk_stack(None) if _is_in_a_kernel(frame)]
        raise KernelError(f"{lines[0]}: {error}" if lines else str(error)) from None
