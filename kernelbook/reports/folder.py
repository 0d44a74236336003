"""The folder that reports are written into."""

import mmap
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kernelbook.errors import InputError
from kernelbook.reports import records

MARK = "kernelbook_report"  # in a notebook's metadata, to tell a report from a user's own copy


def prepare(out: Path, sources: Mapping[str, Path]) -> None:
    """Find now, and not after a minute's work, what would stop the writing or lose a file."""
    for name, path in sources.items():
        if (out / f"{name}.ipynb").resolve() == path.resolve():
            raise InputError(f"the report would overwrite the notebook {path}: give --out another folder")
    for name in ["index.html", *(f"{stem}.{kind}" for stem in sources for kind in ("html", "ipynb", "json"))]:
        if os.path.exists(out / name) and not _is_report(out / name):
            raise InputError(f"{out / name} was not written by a report: move it, or give --out another folder")
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot make the folder {out}: {error.strerror}") from None
    if not os.access(out, os.W_OK):
        raise InputError(f"cannot write into {out}: permission denied")


def _is_report(path: Path) -> bool:
    if path.suffix == ".json":
        return records.read(path) is not None
    mark = 'name="generator" content="kernelbook"' if path.suffix == ".html" else f'"{MARK}"'
    try:
        # Mapped and not read, since a file of the user's may have any size.
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            return content.find(mark.encode()) >= 0
    except ValueError:  # it is empty
        return False
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def earlier(out: Path) -> dict[str, dict[str, Any]]:
    """The records of the reports already in `out`, each with its main figure, so that the index keeps them."""
    found = {}
    for path in out.glob("*.json"):
        if path.with_suffix(".html").is_file() and (record := records.read(path)):
            found[path.stem] = record | {"figure": records.stored_figure(path.with_suffix(".ipynb"))}
    return found
