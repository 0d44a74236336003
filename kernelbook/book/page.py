"""Putting computed prose, tables, source and results on a notebook's page."""

import inspect
import json
import re
import textwrap
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import pandas as pd
from IPython.display import HTML, Markdown, display

from kernelbook.errors import choose
from kernelbook.text import RECORD_KEY, Table


def say(text: str) -> None:
    """Show Markdown. Lines may be indented to suit the cell."""
    display(Markdown(re.sub(r"(?m)^ +", "", text).strip()))


def literal(text: object, code: bool = True) -> str:
    """A user's text for `say`, so that nothing in it is read as Markdown, HTML or a formula."""
    escaped = re.sub(r"[^\w .,-]|_", lambda found: f"&#{ord(found[0])};", str(text))
    return f"<code>{escaped}</code>" if code else escaped


def table(rows: pd.DataFrame, columns: Mapping[str, str | Callable[[Any], str]]) -> None:
    """Show `rows` under these headings. A column is a template of a row's fields, or a function of the row."""
    cells = [
        [column.format_map(row) if isinstance(column, str) else column(row) for column in columns.values()]
        for row in rows.reset_index().to_dict("records")
    ]
    display(HTML(Table(list(columns), cells).html(most_rows=None)))


def source(functions: Iterable[Callable[..., Any]]) -> None:
    """Show the code that runs, each function under its full name."""
    listings = []
    for function in map(inspect.unwrap, functions):
        listings.append(
            f"# {function.__qualname__}, in {function.__module__}\n{textwrap.dedent(inspect.getsource(function))}"
        )
    display(Markdown("```python\n" + "\n\n".join(listings) + "```"))


def record(provenance: str, **results: Any) -> None:
    """Put numbers and tables into the report's JSON, as "modelled", "measured" or "published"."""
    provenance = choose("provenance", provenance, ["modelled", "measured", "published"])
    plain = {name: _plain(value) for name, value in results.items()}
    # No reader sees the text. nbval compares it, and so holds the stored fields to those that the notebook gives.
    fields = "; ".join(f"{name}: {', '.join(_fields(value))}" for name, value in plain.items())
    display({"text/html": "", "text/plain": fields}, metadata={RECORD_KEY: {provenance: plain}}, raw=True)


def _fields(value: Any) -> list[str]:
    row = value[0] if isinstance(value, list) and value else value
    return list(row) if isinstance(row, dict) else []


def _plain(value: Any) -> Any:
    """As JSON holds it, with null for NaN and infinity."""
    if isinstance(value, pd.DataFrame):
        unnamed = isinstance(value.index, pd.RangeIndex) and not value.index.name
        return json.loads(value.reset_index(drop=unnamed).to_json(orient="records", double_precision=12))
    return json.loads(pd.Series([value]).to_json(orient="values", double_precision=12))[0]
