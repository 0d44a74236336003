"""The JSON of a report. `docs/api.md` gives its fields."""

import html
import json
import platform
import re
from importlib.metadata import version
from pathlib import Path
from typing import Any

from kernelbook import __version__, machine
from kernelbook.display import RECORD_KEY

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


def _shown(notebook: Any, tag: str, kind: str) -> list[str]:
    cells = [cell for cell in notebook["cells"] if tag in cell["metadata"].get("tags", [])]
    outputs = [output.get("data", {}) for cell in cells for output in cell.get("outputs", [])]
    return ["".join(data[kind]) for data in outputs if kind in data]


def _finding(executed: Any) -> str:
    """The first two quoted paragraphs of the cell tagged "finding", as plain text."""
    lines = [line for text in _shown(executed, "finding", "text/markdown") for line in [*text.split("\n"), ">"]]
    quoted = "\n".join(line[1:].strip() for line in lines if line.startswith(">"))
    text = " ".join(re.split(r"\n\n+", quoted.strip())[:2])
    return " ".join(html.unescape(re.sub(r"</?code>|[*`]", "", text)).split())


def main_figure(notebook: Any) -> str:
    """As base64 of a PNG, or empty."""
    return next(iter(_shown(notebook, "main-figure", "image/png")), "")


def stored_figure(path: Path) -> str:
    try:
        return main_figure(json.loads(path.read_bytes()))
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return ""


def collect(executed: Any, parameters: dict[str, Any]) -> dict[str, Any]:
    headings = (re.match(r"# (.*)", cell.source) for cell in executed.cells if cell.cell_type == "markdown")
    record: dict[str, Any] = {
        "format": FORMAT,
        "title": next((heading[1] for heading in headings if heading), ""),
        "finding": _finding(executed),
        "parameters": json.loads(json.dumps(parameters, default=repr)),
        "environment": environment(),
        "modelled": {},
        "measured": {},
        "published": {},
    }
    for cell in executed.cells:
        for output in cell.get("outputs", []):
            for provenance, results in output.get("metadata", {}).get(RECORD_KEY, {}).items():
                record[provenance] |= results
    return record


def read(path: Path) -> dict[str, Any] | None:
    """The record in `path`, or None if the file is something else."""
    try:
        record = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return None
    return record if isinstance(record, dict) and "format" in record and "modelled" in record else None
