"""The JSON of a report. `docs/reports.md` gives its fields."""

import html
import json
import platform
import re
from collections.abc import Iterator
from functools import lru_cache
from importlib.metadata import version
from itertools import pairwise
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


def _answer(notebook: Any) -> str:
    """All that the cell tagged "finding" quotes, as Markdown."""
    quotes = re.findall(r"(?m)(?:^>.*\n?)+", "\n\n".join(_shown(notebook, "finding", "text/markdown")))
    return re.sub(r"(?m)^> ?", "", "\n".join(quotes))


def without_links(markdown: str) -> str:
    return re.sub(r"\[([^\[\]]*)\]\([^()]*\)", r"\1", markdown)


def as_plain_text(markdown: str) -> str:
    return " ".join(html.unescape(re.sub(r"</?code>|[*`]", "", without_links(markdown))).split())


def title_and_lead(markdown: str) -> tuple[str, str]:
    """The paragraph under the title says what a notebook asks, or what a page is for."""
    heading, lead, *_ = [*markdown.split("\n\n"), ""]
    title = heading.partition("\n")[0].removeprefix("# ")
    return title, "" if lead.startswith(("#", "!", "<", "|", "```")) else lead


def pictures(notebook: Any) -> Iterator[tuple[Any, Any, str]]:
    """Each output that is a picture, with its cell and its description, which ends with its caption."""
    parts: list[Any] = [(cell, part) for cell in notebook.cells for part in cell.get("outputs", [cell])]
    parts.append((None, {}))  # nothing follows the last
    for (cell, part), (_, following) in pairwise(parts):
        if "image/png" in part.get("data", {}):
            alt = str(part.get("metadata", {}).get("image/png", {}).get("alt", ""))
            yield cell, part, f"{alt} {_caption(following)}".strip()


def _caption(part: Any) -> str:
    """The first paragraph of a Markdown cell or of an output, if it starts in italics."""
    text = part.get("source") or part.get("data", {}).get("text/markdown", "")
    paragraph = text.strip().partition("\n\n")[0]
    return as_plain_text(paragraph) if re.match(r"\*[^*\s]", paragraph) else ""


def main_figure(notebook: Any) -> str:
    """As base64 of a PNG, or empty."""
    return next(iter(_shown(notebook, "main-figure", "image/png")), "")


def highlights(notebook: Any) -> dict[str, str]:
    """What the index shows of a report, and its record does not hold."""
    return {"figure": main_figure(notebook), "answer": _answer(notebook)}


def stored_highlights(path: Path) -> dict[str, str]:
    try:
        status = path.stat()
        return _stored_highlights(path, status.st_ino, status.st_size, status.st_mtime_ns)
    except (OSError, InputError, LookupError, TypeError, AttributeError):
        return {}


@lru_cache(maxsize=2000)
def _stored_highlights(path: Path, *version: int) -> dict[str, str]:
    """Kept, since the index is rebuilt from the whole folder after each report of a grid."""
    return highlights(read_json(path, LARGEST))


def _plain(value: Any) -> Any:
    """As JSON holds it, or else as Python spells it."""
    try:
        return json.loads(json.dumps(value, default=repr, allow_nan=False))
    except (TypeError, ValueError):
        return repr(value)


def collect(executed: Any, parameters: dict[str, Any]) -> dict[str, Any]:
    prose = (cell.source for cell in executed.cells if cell.cell_type == "markdown")
    title, lead = title_and_lead(next((text for text in prose if text.startswith("# ")), ""))
    pull_request = re.search(r"https://github\.com/[\w.-]+/[\w.-]+/pull/\d+", lead)
    descriptions = (words for cell, _, words in pictures(executed) if tagged([cell], "main-figure"))
    record: dict[str, Any] = {
        "format": FORMAT,
        "title": title,
        "question": as_plain_text(lead),
        "pull_request": pull_request and pull_request[0],
        "figure_description": next(descriptions, ""),
        "finding": as_plain_text(_answer(executed)),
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
