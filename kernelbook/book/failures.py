"""In JupyterLab, nothing below a failed cell may pass for a result of this run."""

from time import monotonic
from typing import Any

from IPython import get_ipython
from IPython.display import HTML, display

# A kernel cannot withdraw stored outputs, but a style reaches them. It goes when the failed cell is run again.
_FADED_BELOW = """<style class="kernelbook-failed">
.jp-Cell:has(.kernelbook-failed) ~ .jp-Cell .jp-OutputArea-child { opacity: 0.25; filter: grayscale(1); }
.jp-Cell:has(.kernelbook-failed) ~ .jp-Cell .jp-OutputArea:has(.jp-OutputArea-output > *)::before {
  content: "Not current: a cell above failed. Mend that cell, and run from there.";
  display: block;
  margin-left: var(--jp-cell-prompt-width);
  color: var(--jp-error-color1);
}
</style>"""


class _StopAtErrors:
    QUIET = 0.5  # seconds with no request, after which the failed run is over
    until = 0.0

    def after_cell(self, result: Any) -> None:
        if result is None or result.success or not result.info.cell_id:  # papermill and nbval name no cell
            return
        request = get_ipython().kernel.get_parent()
        if "raises-exception" not in request["metadata"].get("tags", []):
            display(HTML(_FADED_BELOW))
            self.until = monotonic() + self.QUIET

    def code_to_run(self, lines: list[str]) -> list[str]:
        """The kernel drops only the requests that it already has. The rest of Run All would draw the old variables."""
        if monotonic() > self.until:
            return lines
        self.until = monotonic() + self.QUIET
        return ['print("Not run: a cell above has just failed.")\n']


def stop_at_errors() -> None:
    if shell := get_ipython():
        stop = _StopAtErrors()
        shell.events.register("post_run_cell", stop.after_cell)
        shell.input_transformers_post.append(stop.code_to_run)
