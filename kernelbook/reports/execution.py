"""Running notebooks side by side under papermill, and naming the cell at which one stops."""

import json
import logging
import os
import re
import threading
from collections.abc import Callable
from copy import deepcopy
from tempfile import TemporaryDirectory
from typing import Any

import papermill
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from nbclient.exceptions import DeadKernelError
from nbformat import NotebookNode
from nbformat.v4 import new_code_cell
from papermill.engines import papermill_engines

from kernelbook.errors import InputError
from kernelbook.reports.notebooks import Notebook

_WIDGET = "application/vnd.jupyter.widget-view+json"
_LONGEST_SOCKET = 100  # bytes of its path: macOS takes 103, and Jupyter adds a suffix
# Only numbers are asked for, since other values, such as those from os.environ, may be secrets.
_PROBE = """display({{"text/plain": __import__("json").dumps({{
    name: globals()[name] for name in {names!r} if type(globals().get(name)) in (bool, int, float)
}})}}, raw=True)"""


class Stopped(Exception):
    """A notebook did not reach its end, so nothing of it was written."""

    def __init__(self, message: str, exit_code: int) -> None:
        super().__init__(message)
        self.exit_code = exit_code


class Crew:
    """Notebooks that run side by side. They share the machine, except while one times something, and stop together."""

    def __init__(self) -> None:
        self.is_interrupted = False
        self.kernels: dict[str, AsyncKernelManager] = {}
        self._changed = threading.Condition()
        self._working: set[str] = set()
        self._timing: list[str] = []  # the first has the machine, or is waiting for the others' cells to end

    def take_turn(self, name: str, alone: bool = False) -> None:
        """End that notebook's last turn, and wait for its next."""
        with self._changed:
            self.end_turn(name)
            if alone:
                self._timing.append(name)
                self._changed.wait_for(lambda: self._timing[0] == name and not self._working)
            else:
                self._changed.wait_for(lambda: not self._timing)
                self._working.add(name)

    def end_turn(self, name: str) -> None:
        with self._changed:
            self._working.discard(name)
            self._timing = [other for other in self._timing if other != name]
            self._changed.notify_all()

    def kill_kernels(self) -> None:
        for manager in list(self.kernels.values()):
            if process := getattr(manager.provisioner, "process", None):
                process.kill()


class _Tracker:
    """Follows the cells as they start. Code cells are numbered as in the notebook, not as injected."""

    def __init__(self, name: str, progress: Callable[[str], None], crew: Crew) -> None:
        self.name, self.progress, self.crew = name, progress, crew
        self.place, self.section, self.count = f"{name} before its first cell", "", 0

    def __call__(self, cell: NotebookNode, cell_index: int) -> None:
        if cell.cell_type == "markdown" and (heading := re.search(r"^##? (.*)", cell.source, re.MULTILINE)):
            self.section = f' under "{heading[1]}"'
            self.progress(f"{self.name}: {heading[1]}")
        elif cell.cell_type == "code" and cell.source.strip() and "injected-parameters" not in cell.metadata.tags:
            self.count += 1
            first_line = cell.source.strip().splitlines()[0]
            self.place = f"{self.name} at code cell {self.count}{self.section} (`{first_line:.60}`)"
            self.crew.take_turn(self.name, alone="timing" in cell.metadata.tags)


def execute(
    notebook: Notebook,
    parameters: dict[str, Any],
    progress: Callable[[str], None],
    crew: Crew | None = None,
    name: str = "",
) -> NotebookNode:
    """`name` stands for it in messages, and in its crew."""
    crew, name = crew or Crew(), name or notebook.path.stem
    tracker = _Tracker(name, progress, crew)
    kernels = crew.kernels

    class Manager(AsyncKernelManager):
        """With no kernel folders to search, Jupyter starts this interpreter and not some other Python."""

        def __init__(self, **options: Any) -> None:
            super().__init__(kernel_spec_manager=KernelSpecManager(kernel_dirs=[]), **options)
            # A socket that only this user can open is better than Jupyter's TCP ports, if its path is short enough.
            socket = os.path.join(folder, "kernel")
            if os.name == "posix" and len(os.fsencode(socket)) <= _LONGEST_SOCKET:
                self.transport = "ipc"
                self.ip = socket
            kernels[name] = self

    logging.getLogger("papermill").setLevel(logging.CRITICAL)
    # papermill's own last step would raise for any error, even in a cell that is tagged as meant to raise one.
    prepared = papermill.execute_notebook(
        deepcopy(notebook.node), None, parameters, kernel_name="python3", language="python", prepare_only=True
    )
    prepared.metadata.papermill["default_parameters"] = {}  # those of an earlier run
    prepared.metadata.papermill["parameters"] = parameters
    prepared.metadata.papermill["input_path"] = notebook.path.name  # and not the whole notebook, with its old outputs
    probe = _insert_probe(prepared, notebook)
    try:
        with TemporaryDirectory() as folder:
            executed = papermill_engines.execute_notebook_with_engine(
                None,
                prepared,
                kernel_name="python3",
                progress_bar=False,
                kernel_manager_class=Manager,
                on_cell_start=tracker,
                store_widget_state=False,
                extra_arguments=["--IPKernelApp.log_level=CRITICAL"],  # or it reports Ctrl-C as an error of its own
            )
    except Exception as error:
        if crew.is_interrupted:  # what a killed kernel raises depends on how far it had come
            raise Stopped(f"interrupted {tracker.place}.", 130) from None
        if isinstance(error, DeadKernelError):
            raise Stopped(f"the kernel died, perhaps for lack of memory, in {tracker.place}.", 1) from None
        raise
    finally:
        kernels.pop(name, None)
    _require_success(executed, tracker.place)
    if probe is not None:
        _remove_probe(executed, probe)
    for cell in executed.cells:
        for output in cell.get("outputs", []):
            output.get("data", {}).pop(_WIDGET, None)  # it lived in the kernel, so only its text is left to show
    return executed


def _require_success(executed: NotebookNode, place: str) -> None:
    for cell in executed.cells:
        errors = [output for output in cell.get("outputs", []) if output.output_type == "error"]
        if errors and "raises-exception" not in cell.metadata.tags:
            error = errors[0]
            if "".join(error.traceback).startswith(InputError.HEADING):  # whatever its subclass
                raise Stopped(f"{error.evalue}\nThis stopped {place}.", 2)
            if error.ename == "SystemExit" and error.evalue in ("", "0"):
                raise Stopped(f"SystemExit stopped {place}.", 1)  # the report would lack its remaining cells
            raise Stopped(f"{error.ename}: {error.evalue or 'a check failed'}\nThis stopped {place}.", 1)
        if cell.metadata["papermill"].get("exception"):
            raise Stopped(f"an error with no message stopped {place}.", 1)


def _insert_probe(prepared: NotebookNode, notebook: Notebook) -> int | None:
    """Add a cell that asks the kernel for the defaults that are expressions. Gives its place, if there are any."""
    names = [name for name, parameter in notebook.parameters.items() if parameter.is_computed]
    if not names:
        return None
    place = 1 + next(place for place, cell in enumerate(prepared.cells) if "parameters" in cell.metadata.tags)
    metadata = {"tags": ["injected-parameters", "raises-exception"], "papermill": {}}
    prepared.cells.insert(place, new_code_cell(_PROBE.format(names=names), metadata=metadata))
    return place


def _remove_probe(executed: NotebookNode, place: int) -> None:
    """Its answer goes where papermill keeps a notebook's defaults."""
    for output in executed.cells.pop(place).outputs:
        if output.output_type == "display_data":
            executed.metadata.papermill["default_parameters"] = json.loads(output.data["text/plain"])
