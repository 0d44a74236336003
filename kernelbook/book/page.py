"""Putting computed prose, tables, source and results on a notebook's page."""

import html
import inspect
import json
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import pandas as pd
from IPython.display import HTML, Markdown, display

from kernelbook.display import RECORD_KEY
from kernelbook.errors import choose


def say(text: str) -> None:
    """Show Markdown. Lines may be indented to suit the cell."""
    display(Markdown(re.sub(r"(?m)^ +", "", text).strip()))


def literal(text: object, code: bool = True) -> str:
    """A user's text for `say`, so that nothing in it is read as Markdown, HTML or a formula."""
    escaped = re.sub(r"[^\w .,-]|_", lambda found: f"&#{ord(found[0])};", str(text))
    return f"<code>{escaped}</code>" if code else escaped


def table(rows: pd.DataFrame, columns: Mapping[str, str | Callable[[Any], str]]) -> None:
    """Show `rows` under these headings. A column is a template of a row's fields, or a function of the row."""
    records = rows.reset_index().to_dict("records")
    left = ' style="text-align:left"'

    def line(tag: str, cells: Iterable[str]) -> str:
        return "<tr>" + "".join(f"<{tag}{left}>{html.escape(cell)}</{tag}>" for cell in cells) + "</tr>\n"

    def cells(row: Any) -> Iterable[str]:
        return (cell.format_map(row) if isinstance(cell, str) else cell(row) for cell in columns.values())

    body = "".join(line("td", cells(row)) for row in records)
    display(HTML(f"<table><thead>{line('th', columns)}</thead><tbody>\n{body}</tbody></table>"))


def source(functions: Iterable[Callable[..., Any]]) -> None:
    """Show the code that runs."""
    listing = "\n\n".join(inspect.getsource(inspect.unwrap(function)) for function in functions)
    display(Markdown(f"```python\n{listing}```"))


def record(provenance: str, **results: Any) -> None:
    """Put numbers and tables into the report's JSON, as "modelled", "measured" or "published"."""
    provenance = choose("provenance", provenance, ["modelled", "measured", "published"])
    plain = {name: _plain(value) for name, value in results.items()}
    display({"text/html": ""}, metadata={RECORD_KEY: {provenance: plain}}, raw=True)


def _plain(value: Any) -> Any:
    """As JSON holds it, with null for NaN and infinity."""
    if isinstance(value, pd.DataFrame):
        unnamed = isinstance(value.index, pd.RangeIndex) and not value.index.name
        return json.loads(value.reset_index(drop=unnamed).to_json(orient="records", double_precision=12))
    return json.loads(pd.Series([value]).to_json(orient="values", double_precision=12))[0]
