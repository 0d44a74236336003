"""Run the notebooks and store their outputs in place, without the times that would change on every run."""

import base64
import sys

import nbformat

from kernelbook import files
from kernelbook.reports.execution import execute
from kernelbook.reports.notebooks import Notebook, find
from kernelbook.reports.records import main_figure

for path in map(find, sys.argv[1:] or files.bundled("notebooks", ".ipynb")):
    executed = execute(Notebook.read(path), {}, print)
    del executed.metadata["papermill"]
    for cell in executed.cells:
        cell.metadata = {key: value for key, value in cell.metadata.items() if key in ("tags", "jupyter") and value}
    files.write_texts({path: nbformat.writes(executed) + "\n"})
    if path.stem.startswith("01"):  # the README's figure
        (files.ROOT / "docs" / "speedup.png").write_bytes(base64.b64decode(main_figure(executed)))
