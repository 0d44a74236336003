"""The JSON of a report. `docs/api.md` gives its fields."""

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


def collect(executed: Any, parameters: dict[str, Any]) -> dict[str, Any]:
    headings = (re.match(r"# (.*)", cell.source) for cell in executed.cells if cell.cell_type == "markdown")
    record: dict[str, Any] = {
        "format": FORMAT,
        "title": next((heading[1] for heading in headings if heading), ""),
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
