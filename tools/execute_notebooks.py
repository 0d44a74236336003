"""Run the notebooks and store their outputs in place, without the times that would change on every run."""

import nbformat

from kernelbook import files
from kernelbook.reports.execution import execute
from kernelbook.reports.notebooks import Notebook

for path in files.bundled("notebooks", ".ipynb").values():
    executed = execute(Notebook.read(path), {}, print)
    del executed.metadata["papermill"]
    for cell in executed.cells:
        cell.metadata = {key: value for key, value in cell.metadata.items() if key in ("tags", "jupyter") and value}
    files.write_texts({path: nbformat.writes(executed) + "\n"})
