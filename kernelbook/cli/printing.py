"""Results go to stdout, and progress to stderr."""

import io
import json
import sys
from collections.abc import Iterable
from typing import Any


def use_utf8() -> None:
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
