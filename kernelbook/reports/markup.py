"""Markdown as HTML that needs no script, with headings that can be linked to."""

import re
from collections import Counter
from collections.abc import Collection
from html import escape, unescape
from typing import NamedTuple

import latex2mathml.converter
from nbconvert.filters.markdown_mistune import IPythonRenderer, MarkdownWithMath

from kernelbook import files

MANUAL = "manual"  # the folder of the docs, beside the reports


class Heading(NamedTuple):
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


def rendered(markdown: str) -> str:
    return MarkdownWithMath(renderer=_Renderer(escape=False, exclude_anchor_links=True)).render(markdown)


def with_anchors(body: str) -> tuple[str, list[Heading]]:
    """Each heading links to itself. The anchors are GitHub's, so that the docs' own links go on working."""
    headings: list[Heading] = []
    uses: Counter[str] = Counter()

    def anchored(found: re.Match[str]) -> str:
        level, inside = found.groups()
        text = unescape(re.sub(r"<[^>]*>", "", inside)).strip()
        slug = re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") or "section"
        anchor = f"{slug}-{uses[slug]}" if uses[slug] else slug
        uses[slug] += 1
        headings.append(Heading(int(level), anchor, text))
        link = f'<a class="anchor" href="#{anchor}" aria-label="Link to this section">#</a>'
        return f'<h{level} id="{anchor}">{inside} {link}</h{level}>'

    def respelt(link: re.Match[str]) -> str:
        """A notebook links to a heading as JupyterLab spells it, with its capitals."""
        return link[0].lower() if link[1].lower() in uses else link[0]

    body = re.sub(r"<h([23])>(.*?)</h\1>", anchored, body)
    return re.sub(r'href="#([^"]*)"', respelt, body), headings


def with_links_to_reports(body: str, reports: Collection[str], folder: str = "") -> str:
    """A link to a notebook goes to its report, or becomes text if there is none."""

    def relinked(link: re.Match[str]) -> str:
        return f'<a href="{folder}{link[1]}.html">{link[2]}</a>' if link[1] in reports else link[2]

    return re.sub(r'<a href="(?:\.\./notebooks/)?(\w+)\.ipynb">(.*?)</a>', relinked, body)


def with_links_to_the_manual(body: str) -> str:
    """A notebook names a page as `docs/et.md`, since where that lies depends on how it was installed."""
    known = files.bundled("docs", ".md")

    def linked(page: re.Match[str]) -> str:
        return f'<a href="{MANUAL}/{page[1]}.html">{page[0]}</a>' if page[1] in known else page[0]

    return re.sub(r"<code>docs/([\w-]+)\.md</code>", linked, body)
