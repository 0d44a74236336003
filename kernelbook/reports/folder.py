"""The folder that reports are written into."""

import json
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from hashlib import sha256
from pathlib import Path
from typing import Any

import nbformat
from filelock import FileLock
from papermill.translators import PythonTranslator

from kernelbook import files
from kernelbook.errors import InputError
from kernelbook.reports import pages, records
from kernelbook.reports.notebooks import LARGEST, tagged
from kernelbook.structured import read_json

MARK = "kernelbook_report"  # in a notebook's metadata, to tell a report from a user's own copy
_SEAL = "kernelbook_cells"  # there too: the digest of its cells as they were written
_MANUAL_INDEX = f"{pages.MANUAL}/index.html"


def prepare(out: Path, sources: Mapping[str, Path]) -> None:
    """Find now, and not after a minute's work, what would stop the writing or lose a file."""
    for name, path in sources.items():
        if (out / f"{name}.ipynb").resolve() == path.resolve():
            raise InputError(f"the report would overwrite the notebook {path}: give --out another folder")
    _require_replaceable(out, sources)
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot make the folder {out}: {error.strerror}") from None
    if not os.access(out, os.W_OK):
        raise InputError(f"cannot write into {out}: permission denied")


def _require_replaceable(out: Path, reports: Iterable[str]) -> None:
    for name in ["index.html", *(f"{stem}.{kind}" for stem in reports for kind in ("html", "ipynb", "json"))]:
        path = out / name
        files.require_plain(path)
        if not os.path.exists(path):
            continue
        if not _is_report(path):
            raise InputError(f"{path} was not written by a report: move it, or give --out another folder")
        if path.suffix == ".ipynb" and is_edited(path):
            raise InputError(f"{path} has been edited, so it is kept: move it, or give --out another folder")


def _is_report(path: Path) -> bool:
    if path.suffix == ".json":
        return records.read(path) is not None
    mark = 'name="generator" content="kernelbook"' if path.suffix == ".html" else f'"{MARK}"'
    return files.has_mark(path, mark.encode())


def digest(cells: list[Any]) -> str:
    """Without empty cells, since Jupyter adds one when the last is run."""
    contents = [
        (cell["cell_type"], source, cell["metadata"].get("tags") or [], sorted(cell.get("attachments") or {}))
        for cell in cells
        if (source := "".join(cell["source"]))
    ]
    return sha256(json.dumps(contents, ensure_ascii=False).encode(errors="replace")).hexdigest()


def seal(executed: Any) -> None:
    executed.metadata[_SEAL] = digest(executed.cells)


def is_edited(path: Path) -> bool:
    """Of a report's notebook. To open it, run it and save it is no edit."""
    try:
        notebook = read_json(path, LARGEST)
        cells, metadata = notebook.get("cells", []), notebook["metadata"]
        if _SEAL in metadata:
            return digest(cells) != metadata[_SEAL]
        return _differs_from_its_input(cells, metadata.get("papermill", {}))
    except (InputError, LookupError, TypeError, AttributeError):  # no report is written so
        return True


def _differs_from_its_input(cells: list[Any], run: dict[str, Any]) -> bool:
    """A report with no seal has, in papermill's metadata, the whole notebook that was run and its parameters."""
    injected = tagged(cells, "injected-parameters")
    lines = [line for cell in injected for line in "".join(cell["source"]).splitlines()]
    given = PythonTranslator.codify(run["parameters"]).splitlines() if run.get("parameters") else []
    own = [cell for cell in cells if cell not in injected]
    return sorted(lines) != sorted(given) or digest(own) != digest(run.get("input_path", {}).get("cells", []))


def stored(out: Path) -> dict[str, dict[str, Any]]:
    """The records of the reports in `out`, each with its highlights."""
    found = {}
    for path in out.glob("*.json"):
        record = records.read(path) if path.with_suffix(".html").is_file() else None
        if record:
            found[path.stem] = record | records.stored_highlights(path.with_suffix(".ipynb"))
    return found


def add_report(out: Path, name: str, executed: Any, record: dict[str, Any], planned: Collection[str]) -> None:
    """Write a report's three files and the index. It may link to the `planned` reports, and to those that are there."""
    executed.metadata[MARK] = records.FORMAT
    seal(executed)
    page = pages.report(name, executed, record, {*stored(out), *planned})
    with _locked(out):
        _require_replaceable(out, [name])  # again, since the notebook may have run for minutes
        failures = _failures(out)
        failures.pop(name, None)
        reports = stored(out) | {name: record | records.highlights(executed)}
        needs_manual = f'href="{pages.MANUAL}/' in page or any(map(_is_report, out.glob(f"{pages.MANUAL}/*.html")))
        manual = _manual(out, reports) if needs_manual else {}
        texts = {
            out / f"{name}.ipynb": nbformat.writes(executed),
            out / f"{name}.html": pages.with_neighbours(page, name, reports),
            out / f"{name}.json": json.dumps(record, indent=2, allow_nan=False) + "\n",
            out / "index.html": pages.index(reports, failures, out / _MANUAL_INDEX in manual),
        }
        files.write_texts(texts | manual | _relinked_neighbours(out, name, reports))


def _manual(out: Path, reports: Collection[str]) -> dict[Path, str]:
    """The pages of the docs, apart from any whose name a file of the user's has."""
    folder = out / pages.MANUAL
    try:
        folder.mkdir(exist_ok=True)
    except FileExistsError:
        return {}
    texts = {folder / f"{name}.html": text for name, text in pages.manual(reports).items()}
    return {path: text for path, text in texts.items() if not os.path.lexists(path) or _is_report(path)}


def _relinked_neighbours(out: Path, name: str, reports: dict[str, dict[str, Any]]) -> dict[Path, str]:
    """The pages before and after a new report, which must now link to it."""
    texts = {}
    for other in pages.neighbours(name, reports).values():
        path = out / f"{other}.html"
        if _is_report(path):
            texts[path] = pages.with_neighbours(path.read_text("utf-8", "replace"), other, reports)
    return texts


def add_failure(out: Path, name: str, failure: pages.Failure) -> None:
    """The index shows it until a report of that name is written. An earlier one's files are kept."""
    with _locked(out):
        _require_replaceable(out, [])
        index = pages.index(stored(out), _failures(out) | {name: failure}, _is_report(out / _MANUAL_INDEX))
        files.write_texts({out / "index.html": index})


def _failures(out: Path) -> dict[str, pages.Failure]:
    index = out / "index.html"
    return pages.listed_failures(index.read_text("utf-8", "replace")) if index.is_file() else {}


@contextmanager
def _locked(out: Path) -> Iterator[None]:
    """Against other threads and other commands, from reading the folder until its index is written."""
    path = out / ".index.lock"
    try:
        with FileLock(path):
            try:
                yield
            finally:
                # filelock tries again if the file that it locked is gone. On Windows it removes the file itself.
                with suppress(OSError):
                    path.unlink()
    except OSError as error:
        raise InputError(f"cannot write into {out}: {error.strerror}") from None
