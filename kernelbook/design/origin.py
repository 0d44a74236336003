"""Finding the line of a user's kernel that a step or a mistake comes from."""

import linecache
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from traceback import walk_tb
from types import CodeType, FrameType
from typing import Any

from kernelbook.errors import InputError
from kernelbook.sim.sampling import Unsteady
from kernelbook.sim.steps import TooLong

_LIBRARIES = {"kernelbook", "jax", "jaxlib", "numpy", "contextlib", "functools", "importlib", "typing"}


class KernelError(InputError):
    """A kernel's own code is at fault. Unlike a refusal, it never passes the op on to another kernel."""


def _is_users(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").partition(".")[0] not in _LIBRARIES


@lru_cache(maxsize=1024)  # every step asks
def _place(code: CodeType, line: int) -> str:
    text = linecache.getline(code.co_filename, line).strip()
    place = f"{code.co_qualname.replace('.<locals>', '')}, line {line}"
    return f"{place}: `{text}`" if text else place


def defined_at(function: Any) -> str:
    """The first line of a function or a method, and nothing for any other value."""
    code = getattr(function, "__code__", None)
    return _place(code, code.co_firstlineno) if code else ""


def failing_line(error: Exception) -> str:
    """The innermost line of the user's own code that an error passed through, if any."""
    own = [(frame.f_code, line) for frame, line in walk_tb(error.__traceback__) if _is_users(frame)]
    return _place(*own[-1]) if own else ""


def calling_line(root: FrameType) -> str:
    """The innermost line of the user's own code that is running now, if `root` called any."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame is not root:
        if _is_users(frame):
            return _place(frame.f_code, frame.f_lineno)
        frame = frame.f_back
    return ""


def reworded(error: Exception) -> str:
    if "truth value of an array" in str(error):
        return "all blocks take the same steps, so `if` cannot test `block.index`: use masked() or where()"
    if "only integer scalar arrays" in str(error):
        return "all blocks take the same steps, so what comes from `block.index` is an array, and not one number"
    if type(error).__name__.startswith(("Tracer", "Concretization")):
        return "the function of a compute gets JAX's values: use jax.numpy and not NumPy, and jnp.where and not `if`"
    return str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"


@contextmanager
def blaming_the_author() -> Iterator[None]:
    """An error that passes through a user's code comes out as a message that starts with their line."""
    try:
        yield
    except (KernelError, TooLong, Unsteady):
        raise
    except Exception as error:
        line = failing_line(error)
        if not line:
            raise
        raise KernelError(f"{line}: {reworded(error)}") from error
