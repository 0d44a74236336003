"""A command's console: results go to stdout, and progress, warnings and errors to stderr."""

import io
import json
import signal
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from kernelbook.errors import InputError


@contextmanager
def console() -> Iterator[None]:
    """Within it a warning is one line, and so is bad input, which exits 2."""
    warnings.showwarning = lambda message, *_, **__: progress(f"warning: {message}")
    _use_utf8()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # clean up as after Ctrl-C
    try:
        yield
    except InputError as error:
        progress(f"error: {error}")
        sys.exit(2)


def _use_utf8() -> None:
    """For output that is redirected, where Windows would use a code page. A terminal keeps its own encoding."""
    for stream, errors in ((sys.stdout, "replace"), (sys.stderr, "backslashreplace")):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding=stream.encoding if stream.isatty() else "utf-8", errors=errors)


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def print_rows(rows: Iterable[str]) -> None:
    """A JSON list with a row to a line, which for a long one is many times faster to write."""
    print("[\n" + ",\n".join(rows) + "\n]")


def progress(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
