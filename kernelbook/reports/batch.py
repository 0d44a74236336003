"""Notebooks run as reports: each becomes an .ipynb, an .html and a .json, listed in an index.html."""

import re
import threading
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any, NamedTuple

from kernelbook import files
from kernelbook.errors import InputError, require_count, unknown
from kernelbook.reports import folder, grids, pages, records
from kernelbook.reports.execution import Crew, Stopped, execute
from kernelbook.reports.notebooks import Notebook, find
from kernelbook.reports.redaction import Redaction


class Job(NamedTuple):
    notebook: Notebook
    parameters: dict[str, Any]


def _in_a_name(parameter: str, value: str) -> str:
    """A config is known by its folder."""
    given = {parameter: value.removesuffix("config.json")}
    shown = Redaction(given).parameters(given)[parameter]
    return re.sub(r"[^\w.+-]", "_", Path(shown).name[:40])


def _labels(parameter: str, values: list[str]) -> dict[str, str]:
    """Files of one name are numbered by their places in the list, since their folders stay private."""
    names = [_in_a_name(parameter, value) for value in values]
    counts = Counter(map(str.lower, names))
    numbered = [f"{name}-{place}" if counts[name.lower()] > 1 else name for place, name in enumerate(names, 1)]
    return dict(zip(values, numbered, strict=True))


def _jobs(names: Sequence[str], axes: grids.Axes) -> dict[str, Job]:
    """By the name of each report, which has in it the values that vary."""
    paths = list(dict.fromkeys(map(find, names))) or list(files.bundled("notebooks", ".ipynb").values())
    notebooks, jobs = [Notebook.read(path) for path in paths], dict[str, Job]()
    known = dict.fromkeys(name for notebook in notebooks for name in notebook.defaults)
    for name in axes:
        if name.lower() not in map(str.lower, known):
            raise unknown("parameter", name, known)
    for notebook in notebooks:
        stem = notebook.path.stem
        if [path.stem for path in paths].count(stem) > 1 or stem == "index":
            raise InputError(f"two reports would both be written as {stem}.html: rename {notebook.path}")
        own = {name: values for name, values in axes.items() if name.lower() in map(str.lower, notebook.defaults)}
        labels = {name: _labels(name, values) for name, values in own.items() if len(values) > 1}
        for point in grids.points(own):
            varying = [labels[name][value] for name, value in point.items() if name in labels]
            name = "--".join([stem, *varying])
            while name.lower() in map(str.lower, jobs):
                name += "_"
            jobs[name] = Job(notebook, notebook.typed(point))
    return jobs


class _Batch:
    def __init__(self, jobs: dict[str, Job], out: Path, progress: Callable[[str], None]) -> None:
        self.jobs, self.out, self.progress = jobs, out, progress
        self.crew = Crew()
        self.writing = threading.Lock()
        self.outcomes: dict[str, Stopped | None] = {}

    def run(self, name: str) -> None:
        job = self.jobs[name]
        try:
            self.crew.take_turn(name)
            if not self.crew.is_interrupted:
                self._store(name, execute(job.notebook, job.parameters, self.progress, self.crew, name))
        except (Stopped, InputError) as error:
            self._fail(name, error if isinstance(error, Stopped) else Stopped(str(error), 2))
        finally:
            self.crew.end_turn(name)

    def _store(self, name: str, executed: Any) -> None:
        job = self.jobs[name]
        redaction = job.notebook.redaction(job.parameters)
        redaction.apply_to(executed)
        run = executed.metadata.papermill
        defaults = redaction.value(job.notebook.defaults)
        record = records.collect(executed, defaults | run["default_parameters"] | run["parameters"])
        with self.writing:
            folder.add_report(self.out, name, executed, record, self.jobs)
            self._count(name, None)

    def _fail(self, name: str, error: Stopped) -> None:
        """The index says that it failed, unless the user stopped it."""
        job = self.jobs[name]
        redaction = job.notebook.redaction(job.parameters)
        failure = pages.Failure(redaction.message(str(error)), job.parameters)
        with self.writing:
            self._count(name, Stopped(redaction.without_secrets(str(error)), error.exit_code))
            if self.crew.is_interrupted:
                return
            try:
                folder.add_failure(self.out, name, failure)
            except InputError as unwritten:  # it must not hide the first error
                self.progress(f"warning: the index does not show this failure: {unwritten}")

    def _count(self, name: str, error: Stopped | None) -> None:
        self.outcomes[name] = error
        self.progress(f"[{len(self.outcomes)}/{len(self.jobs)}] {name}: {'FAILED' if error else 'written'}")


def write(
    names: Sequence[str],
    parameters: Mapping[str, str],
    out: Path,
    progress: Callable[[str], None],
    grid: str | None = None,
    jobs: int = 1,
) -> tuple[list[Path], list[Stopped]]:
    """Run the notebooks (all, if none is named), each with those of the parameters that it has.

    Gives the pages, and why any others were not written.
    """
    require_count("--jobs", jobs)
    listed, axes = grids.read_grid(grid) if grid else ([], {})
    axes = {**axes, **{name.lower(): [value] for name, value in parameters.items()}}
    planned = _jobs(names or listed, axes)
    folder.prepare(out, {name: job.notebook.path for name, job in planned.items()})
    if "host" in map(str.lower, axes.get("device", [])):
        from kernelbook.catalogue import load_device

        load_device("host")  # it is measured now, while nothing else runs
    batch = _Batch(planned, out, progress)
    # Off the main thread, nbclient leaves signals alone, so Ctrl-C arrives here as an exception.
    with ThreadPoolExecutor(jobs) as pool:
        running = [pool.submit(batch.run, name) for name in planned]
        while not all(future.done() for future in running):
            try:
                if batch.crew.is_interrupted:  # again and again, since a kernel may only now be starting
                    batch.crew.kill_kernels()
                wait(running, timeout=0.1)
            except KeyboardInterrupt:
                batch.crew.is_interrupted = True
    for future in running:
        future.result()
    written = [out / f"{name}.html" for name in planned if batch.outcomes.get(name, True) is None]
    failures = [error for name in planned if (error := batch.outcomes.get(name))]
    if batch.crew.is_interrupted and all(error.exit_code != 130 for error in failures):
        failures.append(Stopped("interrupted.", 130))
    if len(planned) > 1 or not failures:
        written.append(out / "index.html")
    return written, failures
