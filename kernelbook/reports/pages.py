"""A report, the index and the manual as HTML pages that need no script, and load nothing from a network."""

import ast
import json
import re
from collections import Counter
from collections.abc import Collection, Mapping
from copy import deepcopy
from functools import cache
from html import escape, unescape
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

import latex2mathml.converter
from jinja2 import Environment, FileSystemLoader
from nbconvert import HTMLExporter
from nbconvert.filters.markdown_mistune import IPythonRenderer, MarkdownWithMath
from nbformat.v4 import new_output
from pygments.formatters import HtmlFormatter
from traitlets.config import Config

from kernelbook import files
from kernelbook.reports import records
from kernelbook.reports.notebooks import tagged
from kernelbook.reports.redaction import Redaction

MANUAL = "manual"  # the folder of the docs, beside the reports
_TEMPLATES = Environment(loader=FileSystemLoader(Path(__file__).parent / "templates"), autoescape=True)
_TEMPLATES.globals["colours"] = HtmlFormatter().get_style_defs(".highlight")
_PARTS: Any = _TEMPLATES.get_template("parts.html").module
# The page shows the parameters once, at its foot, and computed prose without the code that writes it.
_HIDDEN = {
    "enabled": True,
    "remove_cell_tags": {"parameters", "injected-parameters", "paste"},
    "remove_input_tags": {"hide-input"},
}
_SLIDERS = "*In JupyterLab (`kernelbook lab`), this picture has sliders.*"
_NEIGHBOURS = re.compile(r'<span class="neighbours">.*?</span>', re.DOTALL)


class _Heading(NamedTuple):
    level: int
    anchor: str
    text: str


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


def _rendered(markdown: str) -> str:
    return MarkdownWithMath(renderer=_Renderer(escape=False, exclude_anchor_links=True)).render(markdown)


def _with_anchors(body: str) -> tuple[str, list[_Heading]]:
    """Each heading links to itself. The anchors are GitHub's, so that the docs' own links go on working."""
    headings: list[_Heading] = []
    uses: Counter[str] = Counter()

    def anchored(found: re.Match[str]) -> str:
        level, inside = found.groups()
        text = unescape(re.sub(r"<[^>]*>", "", inside)).strip()
        slug = re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") or "section"
        anchor = f"{slug}-{uses[slug]}" if uses[slug] else slug
        uses[slug] += 1
        headings.append(_Heading(int(level), anchor, text))
        link = f'<a class="anchor" href="#{anchor}" aria-label="Link to this section">#</a>'
        return f'<h{level} id="{anchor}">{inside} {link}</h{level}>'

    def respelt(link: re.Match[str]) -> str:
        """A notebook links to a heading as JupyterLab spells it, with its capitals."""
        return link[0].lower() if link[1].lower() in uses else link[0]

    body = re.sub(r"<h([23])>(.*?)</h\1>", anchored, body)
    return re.sub(r'href="#([^"]*)"', respelt, body), headings


def _with_links_to_reports(body: str, reports: Collection[str], folder: str = "") -> str:
    """A link to a notebook goes to its report, or becomes text if there is none."""

    def relinked(link: re.Match[str]) -> str:
        return f'<a href="{folder}{link[1]}.html">{link[2]}</a>' if link[1] in reports else link[2]

    return re.sub(r'<a href="(?:\.\./notebooks/)?(\w+)\.ipynb">(.*?)</a>', relinked, body)


def _with_links_to_the_manual(body: str) -> str:
    """A notebook names a page as `docs/api.md`, since where that lies depends on how it was installed."""
    known = files.bundled("docs", ".md") | files.bundled("docs/examples", ".py")

    def linked(page: re.Match[str]) -> str:
        return f'<a href="{MANUAL}/{page[2]}.html">{page[1]}</a>' if page[2] in known else page[0]

    body = re.sub(r'<a href="docs[^"]*">(<code>docs/[^<]*</code>)</a>', r"\1", body)  # as in a copy from `lab`
    return re.sub(r"(<code>docs/(?:examples/)?([\w-]+)\.(?:md|py)</code>)", linked, body)


class Failure(NamedTuple):
    error: str
    parameters: dict[str, Any]

    def redacted(self) -> "Failure":
        redaction = Redaction(self.parameters)
        return Failure(redaction.message(self.error), redaction.parameters(self.parameters))


def _with_pictures(executed: Any) -> Any:
    """A copy in which each pasted picture stands where its cell names it, whether in Markdown or in HTML."""
    copy = deepcopy(executed)
    _frame_figures(copy)
    for cell in copy.cells:
        attachments = cell.get("attachments", {})
        for name in sorted(attachments, key=len, reverse=True):  # one name may be the start of another
            for kind, content in attachments[name].items():
                address = f"data:{kind};base64,{''.join(content.split())}"
                for spelling in (name, quote(name)):
                    cell.source = cell.source.replace(f"attachment:{spelling}", address)
    return copy


def _frame_figures(notebook: Any) -> None:
    """Each picture that a cell drew gets its description, and a way to enlarge it."""
    for _, output, description in records.pictures(notebook):
        if "text/html" not in output.data:
            png = "".join(output.data["image/png"].split())
            output.data = {"text/html": str(_PARTS.figure(png, description or "A picture that this cell drew"))}
    for cell in tagged(notebook.cells, "explorer"):
        cell.get("outputs", []).append(new_output("display_data", {"text/markdown": _SLIDERS}))


def report(name: str, executed: Any, record: dict[str, Any], others: Collection[str]) -> str:
    """A link to one of the `others` goes to its report, and one to any other notebook becomes text."""

    def markdown(source: str) -> str:
        return _with_links_to_the_manual(_with_links_to_reports(_rendered(source), others))

    exporter = HTMLExporter(
        Config({"TagRemovePreprocessor": _HIDDEN}),
        template_name="basic",
        exclude_input_prompt=True,
        exclude_output_prompt=True,
    )
    exporter.markdown2html = markdown
    body, _ = exporter.from_notebook_node(_with_pictures(executed))
    body, headings = _with_anchors(body)
    page = _TEMPLATES.get_template("report.html")
    return page.render(record, name=name, body=body, headings=headings)


def _beside(name: str, order: list[str]) -> dict[str, str]:
    """The pages before and after it, by the words that link to them."""
    names = ["", *order, ""]
    place = names.index(name)
    beside = {"Previous": names[place - 1], "Next": names[place + 1]}
    return {word: other for word, other in beside.items() if other}


def neighbours(name: str, reports: Collection[str]) -> dict[str, str]:
    return _beside(name, sorted(reports, key=str.lower))


def with_neighbours(page: str, name: str, reports: Mapping[str, dict[str, Any]]) -> str:
    links = _PARTS.neighbours(neighbours(name, reports), reports)
    return _NEIGHBOURS.sub(lambda _: links, page)


class Doc(NamedTuple):
    title: str
    job: str  # its first paragraph, as plain text
    body: str
    headings: list[_Heading]


@cache
def doc(path: Path) -> Doc:
    """A page of the docs, or an example."""
    text = path.read_text("utf-8")
    if path.suffix == ".py":
        text = f"# {path.name}\n\n{ast.get_docstring(ast.parse(text))}\n\n```python\n{text}```"
    body = re.sub(r'(<a href=")examples/(\w+)\.py"', r'\1\2.html"', _rendered(text))
    body = re.sub(r'(<a href="[\w-]+)\.md(?=[#"])', r"\1.html", body)
    title, job = records.title_and_lead(text)
    return Doc(records.as_plain_text(title), records.as_plain_text(job), *_with_anchors(body))


def _docs_in_reading_order() -> dict[str, Path]:
    """That of the README's table. Any page that it lacks comes last."""
    known = files.bundled("docs", ".md")
    listed = re.findall(r"(?m)^\|.*?\]\(docs/([\w-]+)\.md\)", files.read_text(files.ROOT / "README.md"))
    return {name: known[name] for name in [*listed, *known] if name in known}


def manual(reports: Collection[str]) -> dict[str, str]:
    """The docs, their examples and an index, by name."""
    chapters = {name: doc(path) for name, path in _docs_in_reading_order().items()}
    examples = {name: doc(path) for name, path in files.bundled("docs/examples", ".py").items()}
    docs = chapters | examples
    found = {"index": _TEMPLATES.get_template("manual-index.html").render(chapters=chapters, examples=examples)}
    for name, page in docs.items():
        body = _with_links_to_reports(page.body, reports, "../")
        links = _PARTS.neighbours(_beside(name, list(docs)), docs)
        found[name] = _TEMPLATES.get_template("manual.html").render(page._asdict(), body=body, neighbours=links)
    return found


def _entry(record: dict[str, Any]) -> dict[str, Any]:
    """The record may be an earlier release's, which held whole paths, and only the start of the answer."""
    parameters = record.get("parameters") or {}
    redaction = Redaction(parameters)
    finding, answer = str(record.get("finding") or ""), record.get("answer", "")
    if answer and records.as_plain_text(answer).startswith(finding):
        shown = _rendered(redaction.text(records.without_links(answer)))
    else:  # the notebook is gone, or has been run since
        shown = finding and f"<p>{escape(redaction.text(finding))}</p>"
    return record | {"parameters": redaction.parameters(parameters), "answer": shown}


def index(reports: dict[str, dict[str, Any]], failures: dict[str, Failure], has_manual: bool) -> str:
    """The page also holds its failures as data, since no other file does."""
    failures = {name: failure.redacted() for name, failure in failures.items()}
    return _TEMPLATES.get_template("index.html").render(
        reports={name: _entry(record) for name, record in reports.items()},
        failures=failures,
        failures_as_json=json.dumps(failures),
        has_manual=has_manual,
    )


def listed_failures(page: str) -> dict[str, Failure]:
    """Those of an index."""
    found = re.search(r'<meta name="failures" content="([^"]*)">', page)
    try:
        listed = json.loads(unescape(found[1])) if found else {}
        return {name: Failure(str(error), dict(parameters)) for name, (error, parameters) in listed.items()}
    except (ValueError, TypeError, AttributeError):  # the page was edited
        return {}
