"""Copying the notebooks out, and opening JupyterLab on them."""

import filecmp
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from kernelbook import files
from kernelbook.errors import InputError


def copy_out(folder: Path) -> list[Path]:
    """The notebooks, with the docs that they refer to. Gives the files that differ from ours, which are left alone."""
    if folder.resolve() == (files.ROOT / "notebooks").resolve():
        return []
    copies = {folder / path.name: path for path in files.bundled("notebooks", ".ipynb").values()}
    copies |= {folder / "docs" / path.name: path for path in files.bundled("docs", ".md").values()}
    copies |= {folder / "docs/examples" / path.name: path for path in files.bundled("docs/examples", ".py").values()}
    kept = []
    try:
        for copy, source in copies.items():
            copy.parent.mkdir(parents=True, exist_ok=True)
            if not os.path.lexists(copy):
                files.write_texts({copy: files.read_text(source, source.stat().st_size)})
            elif not copy.is_file() or not filecmp.cmp(copy, source, shallow=False):
                kept.append(copy)
    except OSError as error:
        raise InputError(f"cannot copy the notebooks into {folder}: {error.strerror}") from None
    return kept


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
