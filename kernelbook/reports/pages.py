"""A report and the index as HTML pages that load nothing from a network."""

from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader
from nbconvert import HTMLExporter
from pygments.formatters import HtmlFormatter
from traitlets.config import Config

_TEMPLATES = Environment(loader=FileSystemLoader(Path(__file__).parent / "templates"), autoescape=True)
# The page shows the parameters once, at its foot, and computed prose without the code that writes it.
_HIDDEN = {
    "enabled": True,
    "remove_cell_tags": {"parameters", "injected-parameters"},
    "remove_input_tags": {"hide-input"},
}


def report(executed: Any, record: dict[str, Any]) -> str:
    exporter = HTMLExporter(
        Config({"TagRemovePreprocessor": _HIDDEN}),
        template_name="basic",
        exclude_input_prompt=True,
        exclude_output_prompt=True,
        exclude_anchor_links=True,
    )
    body, _ = exporter.from_notebook_node(executed)
    colours = HtmlFormatter().get_style_defs(".highlight")
    return _TEMPLATES.get_template("report.html").render(record, body=body, colours=colours)


def index(records: dict[str, dict[str, Any]]) -> str:
    return _TEMPLATES.get_template("index.html").render(title="kernelbook reports", reports=sorted(records.items()))
