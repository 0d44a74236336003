"""Notes, tables and results, written as text, Markdown, HTML and CSV so that a user's words stay words."""

import csv
import html
import io
import re
import textwrap
from collections.abc import Iterable, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple, Self

from kernelbook.errors import naming_parameters

# Control characters, and the marks that are invisible or turn text around.
UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u200b-\u200f\u2028-\u202e\u2060-\u2069\ufeff\ud800-\udfff]")
_ACTIVE = re.compile(r"[\\`*|~$\[\]]|(?<![^\W_])_|_(?![^\W_])")
_LINKED = re.compile(r"([@#](?=\w)|:(?=//|\w+:)|www(?=\.))")  # GitHub would link these, or notify someone
_HARMLESS = re.compile(r"[0-9.,%a-v x-z]*")  # most cells, which are quicker to pass than to escape
_AS_CODE = r"<code>\1</code>"
_CREDENTIALS = re.compile(r"(?<=://)[^\s/'\"<>]*@|(?<=://)[^\s/:'\"<>]*:(?!\d+/)[^\s@'\"<>]*@")  # of a URL
_TOKEN = re.compile(r"\bhf_[A-Za-z0-9]{20,}")
HIDDEN = "***"
_SHOWN = 200  # rows in a notebook


class Link(str):
    """An address from the package's own data. Unlike a user's text, it may work as one."""


class Kind(Enum):
    """Of a note. It decides where the note is shown."""

    WARNING = auto()  # above the table, which must not be read without it
    FINDING = auto()  # below the table. It is a result in words, which a field holds too
    REMARK = auto()  # below the table
    CAVEAT = auto()  # below the table, and folded away in one that is meant for a pull request
    IGNORED = auto()  # a caveat on a setting that is not modelled, which also goes into a calibrated device's file
    METHOD = auto()  # folded away, in one paragraph


class Note(str):
    """A sentence or two that go with a result. To a user it is plain text."""

    kind: Kind

    def __new__(cls, text: str, kind: Kind = Kind.REMARK) -> Self:
        note = super().__new__(cls, text)
        note.kind = kind
        return note


def noted(kind: Kind, texts: Iterable[str]) -> list[Note]:
    return [Note(text, kind) for text in texts]


def of_kind(notes: Iterable[Note], *kinds: Kind) -> list[Note]:
    return [note for note in notes if note.kind in kinds]


def listed(items: Iterable[object], most: int, between: str = ", ", before_the_rest: str = " and ") -> str:
    """The first few, and a count of the rest."""
    texts = list(map(str, items))
    shown = between.join(texts[:most])
    return shown if len(texts) <= most else f"{shown}{before_the_rest}{len(texts) - most:,} more"


def quoted(labels: Iterable[object]) -> str:
    """The first few of a user's labels."""
    return listed((f"{label!r:.60}" for label in labels), 8)


def plain(text: str) -> str:
    return " ".join(UNPRINTABLE.sub("", text).split())


def without_secrets(text: str) -> str:
    """Those that their form gives away: the user and password of a URL, and a token of Hugging Face's."""
    return _TOKEN.sub(HIDDEN, _CREDENTIALS.sub("", text))


def binary_size(size: float) -> str:
    return f"{size / 2**30:,.2f} GiB" if size >= 2**30 else f"{size / 2**20:,.0f} MiB"


def in_markdown(text: str) -> str:
    if isinstance(text, Link) or _HARMLESS.fullmatch(text):
        return text
    return _LINKED.sub("\\1\u200b", _ACTIVE.sub(r"\\\g<0>", html.escape(plain(text), quote=False)))


def _cell(value: Any) -> str:
    return "" if value is None else str(value)


def _markdown_cells(values: Sequence[Any]) -> list[str]:
    return [in_markdown(value) if isinstance(value, str) else _cell(value) for value in values]


def _in_html(value: Any) -> str:
    """Jupyter would read what lies between two dollar signs as a formula."""
    if isinstance(value, Link):
        return f'<a href="{html.escape(value)}">{html.escape(value.split("/")[2])}</a>'
    return re.sub(r"[$\\]", r"<span>\g<0></span>", html.escape(_cell(value)))


def _paragraph(text: str) -> str:
    """For a notebook."""
    return f"<p>{re.sub(r'`([a-z]+)`', _AS_CODE, _in_html(naming_parameters(text)))}</p>"


def _inert(value: Any) -> Any:
    """A spreadsheet takes a cell that starts like this for a formula."""
    return f"'{value}" if isinstance(value, str) and value.startswith(("=", "+", "-", "@")) else value


def _html_cells(tag: str, cells: Sequence[Any], style: str = "text-align:left") -> str:
    return "".join(f'<{tag} style="{style}">{_in_html(cell)}</{tag}>' for cell in cells)


class Table(NamedTuple):
    """Every table that kernelbook shows is written by one of these methods."""

    header: Sequence[str]
    rows: Sequence[Sequence[Any]]

    def text(self) -> str:
        """For a terminal, in columns."""
        lines = [[_cell(value) for value in row] for row in (self.header, *self.rows)]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)

    def markdown(self) -> str:
        """Padded, so that it also reads well in a terminal."""
        columns = []
        for name, *values in zip(self.header, *self.rows, strict=True):
            cells = _markdown_cells([name, *values])
            width = min(max(3, *map(len, cells)), 100)
            right = all(cell[:1].isdigit() or not cell for cell in cells[1:])
            cells.insert(1, "-" * (width - 1) + (":" if right else "-"))
            columns.append([cell.rjust(width) if right else cell.ljust(width) for cell in cells])
        return "\n".join(f"| {' | '.join(row)} |" for row in zip(*columns, strict=True))

    def compact_markdown(self) -> str:
        """For a page under version control, where a wider cell should change only its own line."""
        lines = []
        for row in (self.header, *self.rows):
            lines.append("|" + "".join(f" {cell} |" if cell else " |" for cell in _markdown_cells(row)))
        lines.insert(1, "|---" * len(self.header) + "|")
        return "\n".join(lines)

    def html(self, most_rows: int | None = _SHOWN) -> str:
        shown = self.rows[:most_rows]
        head = f"<tr>{_html_cells('th', self.header)}</tr>\n"
        body = "".join(f"<tr>{_html_cells('td', row)}</tr>\n" for row in shown)
        table = f"<table><thead>{head}</thead><tbody>\n{body}</tbody></table>"
        hidden = len(self.rows) - len(shown)
        return f"{table}<p>And {hidden:,} more rows.</p>" if hidden else table

    def sideways_html(self) -> str:
        """With the header down the left side, for a few records that have long values."""
        style = "text-align:left;vertical-align:top"
        lines = [
            f"<tr>{_html_cells('th', [name], style)}{_html_cells('td', values, style)}</tr>"
            for name, *values in zip(self.header, *self.rows, strict=True)
        ]
        return f"<table>{''.join(lines)}</table>"

    def csv(self) -> str:
        text = io.StringIO()
        csv.writer(text, lineterminator="\n").writerows(map(_inert, row) for row in [self.header, *self.rows])
        return text.getvalue()


class Folded(NamedTuple):
    """Paragraphs that a reader opens with a click, on GitHub as in a notebook."""

    title: str
    paragraphs: Sequence[str]

    def markdown(self) -> str:
        paragraphs = "\n\n".join(in_markdown(paragraph) for paragraph in self.paragraphs if paragraph)
        return f"<details><summary>{html.escape(self.title)}</summary>\n\n{paragraphs}\n\n</details>"

    def html(self) -> str:
        paragraphs = "".join(map(_paragraph, self.paragraphs))
        return f"<details><summary>{_in_html(self.title)}</summary>{paragraphs}</details>"


class Document:
    """Paragraphs and tables: Markdown in a terminal, and HTML in a notebook."""

    def parts(self) -> Sequence[str | Table | Folded]:
        raise NotImplementedError

    def __repr__(self) -> str:
        return "\n\n".join(in_markdown(part) if isinstance(part, str) else part.markdown() for part in self.parts())

    __str__ = __repr__

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(repr(self))

    def _repr_html_(self) -> str:
        return "".join(_paragraph(part) if isinstance(part, str) else part.html() for part in self.parts())


Section = tuple[str, str]  # a label and its text
RECORD_KEY = "kernelbook"  # in the metadata of a cell's output: the results for the report's JSON


class Displayed:
    def sections(self) -> list[Section]:
        raise NotImplementedError

    def __repr__(self) -> str:
        sections = self.sections()
        indent = " " * max(12, *(len(label) + 1 for label, _ in sections))
        return "\n".join(
            textwrap.fill(
                text, 100, initial_indent=label.ljust(len(indent)), subsequent_indent=indent, break_long_words=False
            )
            for label, text in sections
        )

    def _repr_html_(self) -> str:
        labels, texts = zip(*self.sections(), strict=True)
        return Table(labels, [texts]).sideways_html()


def duration(seconds: float) -> str:
    """Three digits, in the unit that suits them."""
    rounded = float(f"{seconds:.3g}")
    scale, unit = (1, "s") if rounded >= 1 else (1e3, "ms") if rounded >= 1e-3 else (1e6, "us")
    return f"{rounded * scale:g} {unit}"
