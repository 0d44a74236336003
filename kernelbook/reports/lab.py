"""Copying the notebooks out, and opening JupyterLab on them."""

import json
import os
import re
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from hashlib import sha256
from pathlib import Path

from kernelbook import files
from kernelbook.errors import InputError
from kernelbook.reports import pages
from kernelbook.reports.folder import digest
from kernelbook.reports.notebooks import LARGEST
from kernelbook.structured import read_json

# The digest of what a copy was made from, which outlasts edits: a key of a notebook's metadata, or a file in the docs.
_EDITION = ".kernelbook_edition"


def copy_out(folder: Path) -> dict[Path, Path]:
    """The notebooks and the docs. No file is replaced. Gives each copy of another edition, with the current one."""
    if folder.resolve() == (files.ROOT / "notebooks").resolve():
        return {}
    try:
        sources = files.bundled("notebooks", ".ipynb").values()
        copies = {path.name: _place(folder / path.name, _edition(path), _edition) for path in sources}
        docs = _docs(copies)
        edition = sha256(json.dumps(docs).encode()).hexdigest()
        copies["docs"] = _place(folder / "docs", edition, _edition_of_docs)

        texts = {copies[path.name]: _notebook(path, copies) for path in sources}
        texts |= {copies["docs"] / name: text for name, text in ({_EDITION: edition} | docs).items()}
        missing = {path: text for path, text in texts.items() if not os.path.lexists(path)}
        for path in missing:
            path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot copy the notebooks into {folder}: {error.strerror}") from None
    files.write_texts(missing)
    return {old: copy for name, copy in copies.items() for old in _versions(folder / name).values() if old != copy}


def _versions(usual: Path) -> dict[int, Path]:
    """Those of NAME, NAME_v2, NAME_v3 and so on that are there, by number."""
    found = sorted(usual.parent.glob("*"))
    named = (re.fullmatch(rf"{usual.stem}(?:_v(\d+))?{usual.suffix}", path.name) for path in found)
    return {int(name[1] or 1): usual.with_name(name[0]) for name in named if name}


def _place(usual: Path, edition: str, edition_of: Callable[[Path], str]) -> Path:
    """The version that holds this edition, or else a free name that follows the others."""
    versions = _versions(usual)
    for path in versions.values():
        if edition_of(path) == edition:
            return path
    return usual.with_stem(f"{usual.stem}_v{max(versions) + 1}") if versions else usual


def _edition(path: Path) -> str:
    """Of a notebook. One that does not state it is known by its cells, so new outputs alone make no new edition."""
    try:
        notebook = read_json(path, LARGEST)
        return notebook["metadata"].get(_EDITION) or digest(notebook["cells"])
    except (InputError, LookupError, TypeError, AttributeError):
        return ""


def _edition_of_docs(folder: Path) -> str:
    return files.read_text(folder / _EDITION) if (folder / _EDITION).is_file() else ""


def _notebook(source: Path, copies: Mapping[str, Path]) -> str:
    """With its edition, and with links to the current `copies`. A page that it names as `docs/api.md` becomes one."""
    notebook = read_json(source, LARGEST)
    notebook["metadata"][_EDITION] = digest(notebook["cells"])
    text = json.dumps(notebook, indent=1, ensure_ascii=False) + "\n"
    text = re.sub(r"`docs/([\w/-]+\.(?:md|py))`", rf"[\g<0>]({copies['docs'].name}/\1)", text)
    for name, copy in copies.items():
        text = text.replace(f"]({name})", f"]({copy.name})").replace(f"]({name}#", f"]({copy.name}#")
    return text


def _docs(notebooks: Mapping[str, Path]) -> dict[str, str]:
    """Their texts by their paths, with links that work beside these `notebooks` in JupyterLab."""
    texts = {f"examples/{path.name}": files.read_text(path) for path in files.bundled("docs/examples", ".py").values()}
    known = files.bundled("docs", ".md").values()
    links = {f"(../notebooks/{name}": f"(../{copy.name}" for name, copy in notebooks.items()}
    for path in known:
        links |= _links_to_headings(path, path.name)
    for path in known:
        text = files.read_text(path)
        for old, new in (links | _links_to_headings(path, "")).items():
            text = text.replace(old, new)
        texts[path.name] = text
    return texts


def _links_to_headings(page: Path, address: str) -> dict[str, str]:
    """JupyterLab's anchor is the heading itself, where GitHub's has no capitals or punctuation."""
    headings = pages.doc(page).headings
    return {f"({address}#{anchor})": f"({address}#{text.replace(' ', '-')})" for _, anchor, text in headings}


def open_lab(folder: Path, options: Sequence[str]) -> int:
    """Give the exit code of JupyterLab, whose own token stays on. Its kernels are this Python, activated or not."""
    environment = os.environ | {"JUPYTER_PREFER_ENV_PATH": "1"}
    environment["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", "")])
    as_root = ["--allow-root"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    command = [sys.executable, "-m", "jupyterlab", str(folder.resolve()), *as_root, *options]
    server = subprocess.Popen(command, env=environment)

    def stop(number: int, frame: object) -> None:
        # A terminal sends Ctrl-C to JupyterLab too, which then asks its user whether to stop.
        is_ctrl_c = number == signal.SIGINT and (os.name == "nt" or os.isatty(0))
        if not is_ctrl_c:
            server.terminate()

    signal.signal(signal.SIGINT, stop)
    signal.signal(signal.SIGTERM, stop)
    code = server.wait()
    return code if code >= 0 else 128 - code  # as a shell reports death by a signal
