"""The JSON of a report. `docs/api.md` gives its fields."""

import html
import json
import platform
import re
from functools import lru_cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from kernelbook import __version__, machine
from kernelbook.errors import InputError
from kernelbook.reports.notebooks import LARGEST, tagged
from kernelbook.structured import read_json
from kernelbook.text import RECORD_KEY

FORMAT = 1


def environment() -> dict[str, Any]:
    return {
        "kernelbook": __version__,
        "python": platform.python_version(),
        **{package: version(package) for package in ("jax", "numpy", "numba")},
        "system": f"{platform.system()} {platform.machine()}",
        "processor": machine.processor(),
        "cores": machine.cores(),
    }


def _outputs(cells: list[Any]) -> list[Any]:
    return [output for cell in cells for output in cell.get("outputs", [])]


def _shown(notebook: Any, tag: str, kind: str) -> list[str]:
    outputs = _outputs(tagged(notebook["cells"], tag))
    return ["".join(output["data"][kind]) for output in outputs if kind in output.get("data", {})]


def _finding(executed: Any) -> str:
    """The first two quoted paragraphs of the cell tagged "finding", as plain text."""
    lines = [line for text in _shown(executed, "finding", "text/markdown") for line in [*text.split("\n"), ">"]]
    quoted = "\n".join(line[1:].strip() for line in lines if line.startswith(">"))
    text = " ".join(re.split(r"\n\n+", quoted.strip())[:2])
    return _as_plain_text(text)


def _as_plain_text(markdown: str) -> str:
    without_links = re.sub(r"\[([^\[\]]*)\]\([^()]*\)", r"\1", markdown)
    return " ".join(html.unescape(re.sub(r"</?code>|[*`]", "", without_links)).split())


def _lead(executed: Any) -> str:
    """The paragraph under the title, which says what the notebook asks."""
    for cell in executed.cells:
        if cell.cell_type == "markdown" and cell.source.startswith("# "):
            paragraphs = cell.source.split("\n\n")
            return paragraphs[1] if len(paragraphs) > 1 and not paragraphs[1].startswith(("#", "!", "<")) else ""
    return ""


def description_of(output: Any) -> str:
    """Of the picture in a cell's output, if it has one."""
    return str(output.get("metadata", {}).get("image/png", {}).get("alt", ""))


def main_figure(notebook: Any) -> str:
    """As base64 of a PNG, or empty."""
    return next(iter(_shown(notebook, "main-figure", "image/png")), "")


def stored_figure(path: Path) -> str:
    try:
        status = path.stat()
        return _stored_figure(path, status.st_ino, status.st_size, status.st_mtime_ns)
    except (OSError, InputError, LookupError, TypeError, AttributeError):
        return ""


@lru_cache(maxsize=2000)
def _stored_figure(path: Path, *version: int) -> str:
    """Kept, since the index is rebuilt from the whole folder after each report of a grid."""
    return main_figure(read_json(path, LARGEST))


def _plain(value: Any) -> Any:
    """As JSON holds it, or else as Python spells it."""
    try:
        return json.loads(json.dumps(value, default=repr, allow_nan=False))
    except (TypeError, ValueError):
        return repr(value)


def collect(executed: Any, parameters: dict[str, Any]) -> dict[str, Any]:
    headings = (re.match(r"# (.*)", cell.source) for cell in executed.cells if cell.cell_type == "markdown")
    pull_request = re.search(r"https://github\.com/[\w.-]+/[\w.-]+/pull/\d+", _lead(executed))
    descriptions = map(description_of, _outputs(tagged(executed.cells, "main-figure")))
    record: dict[str, Any] = {
        "format": FORMAT,
        "title": next((heading[1] for heading in headings if heading), ""),
        "question": _as_plain_text(_lead(executed)),
        "pull_request": pull_request and pull_request[0],
        "figure_description": next(filter(None, descriptions), ""),
        "finding": _finding(executed),
        "parameters": {name: _plain(value) for name, value in parameters.items()},
        "environment": environment(),
        "modelled": {},
        "measured": {},
        "published": {},
    }
    for output in _outputs(executed.cells):
        for provenance, results in output.get("metadata", {}).get(RECORD_KEY, {}).items():
            record[provenance] |= results
    return record


def read(path: Path) -> dict[str, Any] | None:
    """The record in `path`, or None if the file is something else."""
    try:
        record = read_json(path, LARGEST)
    except InputError:
        return None
    return record if isinstance(record, dict) and "format" in record and "modelled" in record else None
