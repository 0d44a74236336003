"""A report and the index as HTML pages that load nothing from a network."""

import json
import re
from collections.abc import Collection
from copy import deepcopy
from html import escape, unescape
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

import latex2mathml.converter
from jinja2 import Environment, FileSystemLoader
from nbconvert import HTMLExporter
from nbconvert.filters.markdown_mistune import IPythonRenderer, MarkdownWithMath
from pygments.formatters import HtmlFormatter
from traitlets.config import Config

_TEMPLATES = Environment(loader=FileSystemLoader(Path(__file__).parent / "templates"), autoescape=True)
# The page shows the parameters once, at its foot, and computed prose without the code that writes it.
_HIDDEN = {
    "enabled": True,
    "remove_cell_tags": {"parameters", "injected-parameters"},
    "remove_input_tags": {"hide-input"},
}


class Failure(NamedTuple):
    error: str
    parameters: dict[str, Any]


class _Renderer(IPythonRenderer):
    """Formulas become MathML, which a browser sets without a script."""

    def _math(self, body: str, display: str) -> str:
        try:
            # The converter leaves a formula's own text as it is, and some of that could pass for tags.
            return latex2mathml.converter.convert(body.replace("<", r"\lt ").replace(">", r"\gt "), display=display)
        except Exception:  # it has no common class of errors
            return f"<code>{escape(body)}</code>"

    def image(self, text: str, url: str, title: str | None = None) -> str:
        if url.startswith("attachment:"):  # the notebook has lost it, which must not cost the report
            return f"(missing picture: {escape(url.removeprefix('attachment:'))})"
        return super().image(text, url, title)

    def inline_math(self, body: str) -> str:
        return self._math(body, "inline")

    def block_math(self, body: str) -> str:
        return self._math(body, "block")

    def latex_environment(self, name: str, body: str) -> str:
        return self._math(rf"\begin{{{name}}}{body}\end{{{name}}}", "block")


def _with_pictures(executed: Any) -> Any:
    """A copy in which each pasted picture stands where its cell names it, whether in Markdown or in HTML."""
    copy = deepcopy(executed)
    for cell in copy.cells:
        attachments = cell.get("attachments", {})
        for name in sorted(attachments, key=len, reverse=True):  # one name may be the start of another
            for kind, content in attachments[name].items():
                address = f"data:{kind};base64,{''.join(content.split())}"
                for spelling in (name, quote(name)):
                    cell.source = cell.source.replace(f"attachment:{spelling}", address)
    return copy


def report(executed: Any, record: dict[str, Any], others: Collection[str]) -> str:
    """A link to one of the `others` goes to its report, and one to any other notebook becomes text."""

    def relinked(link: re.Match[str]) -> str:
        return f'<a href="{link[1]}.html">{link[2]}</a>' if link[1] in others else link[2]

    def markdown(source: str) -> str:
        text = MarkdownWithMath(renderer=_Renderer(escape=False, exclude_anchor_links=True)).render(source)
        return re.sub(r'<a href="(\w+)\.ipynb">(.*?)</a>', relinked, text)

    exporter = HTMLExporter(
        Config({"TagRemovePreprocessor": _HIDDEN}),
        template_name="basic",
        exclude_input_prompt=True,
        exclude_output_prompt=True,
    )
    exporter.markdown2html = markdown
    body, _ = exporter.from_notebook_node(_with_pictures(executed))
    colours = HtmlFormatter().get_style_defs(".highlight")
    return _TEMPLATES.get_template("report.html").render(record, body=body, colours=colours)


def index(records: dict[str, dict[str, Any]], failures: dict[str, Failure]) -> str:
    """The page also holds its failures as data, since no other file does."""
    return _TEMPLATES.get_template("index.html").render(
        title="kernelbook reports", reports=records, failures=failures, failures_as_json=json.dumps(failures)
    )


def listed_failures(page: str) -> dict[str, Failure]:
    """Those of an index."""
    found = re.search(r'<meta name="failures" content="([^"]*)">', page)
    try:
        listed = json.loads(unescape(found[1])) if found else {}
        return {name: Failure(str(error), dict(parameters)) for name, (error, parameters) in listed.items()}
    except (ValueError, TypeError, AttributeError):  # the page was edited
        return {}
