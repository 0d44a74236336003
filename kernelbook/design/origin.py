"""Finding the line of a user's kernel that a step or a mistake comes from."""

import linecache
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from traceback import walk_tb
from types import FrameType

from kernelbook.cost.steps import TooLong
from kernelbook.errors import InputError

_LIBRARIES = {"kernelbook", "jax", "jaxlib", "numpy", "contextlib", "functools", "importlib", "typing"}


class KernelError(InputError):
    """A kernel's own code is at fault. Unlike a refusal, it never passes the op on to another kernel."""


def _is_users(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").partition(".")[0] not in _LIBRARIES


def _place(frame: FrameType, line: int) -> str:
    text = linecache.getline(frame.f_code.co_filename, line).strip()
    place = f"{frame.f_code.co_qualname.replace('.<locals>', '')}, line {line}"
    return f"{place}: `{text}`" if text else place


def calling_line(root: FrameType) -> str:
    """The innermost line of the user's own code that is running now, if `root` called any."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame is not root:
        if _is_users(frame):
            return _place(frame, frame.f_lineno)
        frame = frame.f_back
    return ""


def reworded(error: Exception) -> str:
    if "truth value of an array" in str(error):
        return "all blocks take the same steps, so `if` cannot test `block.index`: use masked() or where()"
    return str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"


@contextmanager
def blaming_the_author() -> Iterator[None]:
    """An error that passes through a user's code comes out as a message that starts with their line."""
    try:
        yield
    except (KernelError, TooLong):
        raise
    except Exception as error:
        own = [(frame, line) for frame, line in walk_tb(error.__traceback__) if _is_users(frame)]
        if not own:
            raise
        raise KernelError(f"{_place(*own[-1])}: {reworded(error)}") from error
