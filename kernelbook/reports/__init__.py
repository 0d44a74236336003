"""Notebooks run as reports: each becomes an .ipynb, an .html and a .json, listed in an index.html."""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import nbformat

from kernelbook import files
from kernelbook.errors import InputError, unknown
from kernelbook.reports import pages, records
from kernelbook.reports.execution import Stopped, execute
from kernelbook.reports.notebooks import Notebook, find

__all__ = ["Stopped", "write"]

_MARK = "kernelbook_report"  # in a notebook's metadata, to tell a report from a user's own copy


def write(
    names: Sequence[str], parameters: Mapping[str, str], out: Path, progress: Callable[[str], None]
) -> list[Path]:
    """Run the notebooks (all, if none is named), each with those of `parameters` that it has."""
    paths = list(dict.fromkeys(map(find, names))) or list(files.bundled("notebooks", ".ipynb").values())
    notebooks = [Notebook.read(path) for path in paths]
    known = dict.fromkeys(name for notebook in notebooks for name in notebook.defaults)
    for name in parameters:
        if name.lower() not in map(str.lower, known):
            raise unknown("parameter", name, known)
    values = [notebook.typed(parameters) for notebook in notebooks]
    _prepare(out, paths)

    written = []
    for notebook, given in zip(notebooks, values, strict=True):
        executed = execute(notebook, given, progress)
        record = records.collect(executed, notebook.defaults | given)
        name, executed.metadata[_MARK] = notebook.path.stem, records.FORMAT
        texts = {
            out / f"{name}.ipynb": nbformat.writes(executed),
            out / f"{name}.html": pages.report(executed, record),
            out / f"{name}.json": json.dumps(record, indent=2, allow_nan=False) + "\n",
            out / "index.html": pages.index(_earlier(out) | {name: record}),
        }
        files.write_texts(texts)
        written.append(out / f"{name}.html")
    return [*written, out / "index.html"]


def _prepare(out: Path, paths: list[Path]) -> None:
    """Find now, and not after a minute's work, what would stop the writing or lose a file."""
    names = [path.stem for path in paths]
    for path in paths:
        if names.count(path.stem) > 1 or path.stem == "index":
            raise InputError(f"two reports would both be written as {path.stem}.html: rename {path}")
        if (out / f"{path.stem}.ipynb").resolve() == path.resolve():
            raise InputError(f"the report would overwrite the notebook {path}: give --out another folder")
    for name in ["index.html", *(f"{stem}.{kind}" for stem in names for kind in ("html", "ipynb", "json"))]:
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
    mark = 'name="generator" content="kernelbook"' if path.suffix == ".html" else f'"{_MARK}"'
    return mark in files.read_text(path)


def _earlier(out: Path) -> dict[str, dict[str, Any]]:
    """The records of the reports already in `out`, so that the index keeps them."""
    found = {}
    for path in out.glob("*.json"):
        if path.with_suffix(".html").is_file() and (record := records.read(path)):
            found[path.stem] = record
    return found
