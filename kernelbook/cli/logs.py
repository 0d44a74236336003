"""The commands that read llama.cpp's output."""

import json
import sys
from typing import Any

import click

import kernelbook as kb
from kernelbook.cli import options
from kernelbook.cli.printing import print_rows, progress
from kernelbook.logs.rows import in_bulk
from kernelbook.text import Kind, of_kind

unit = click.option("--unit", metavar="U", help="The unit of figures that have none, such as t/s or ms.")


@click.command(cls=options.Command)
@click.argument("log")
@unit
@options.as_json
@options.as_csv
def read(log: str, unit: str | None, as_json: bool, as_csv: bool) -> None:
    """List the measurements in a log. LOG is a file, or - for standard input."""
    with in_bulk():
        rows = kb.read(log, unit=unit)
        if as_json:
            print_rows(rows.json_lines())
        else:
            print(rows.as_table().csv() if as_csv else f"{rows}\n", end="")


@click.command(cls=options.Command)
@click.argument("before")
@click.argument("after", required=False)
@click.option("--device", metavar="D", help="Set each row against this device's roofline.")
@options.model
@options.quant
@click.option("-r", "--repetitions", default=5, show_default=True, help="Behind each spread, if the log does not say.")
@click.option(
    "--noise", type=float, metavar="PERCENT", help="Assume this spread between runs where the log gives none."
)
@click.option(
    "--by", metavar="AXIS", help="The setting, column or heading whose two labels are the runs, such as flash_attn."
)
@click.option("--sides", nargs=2, metavar="OLD NEW", help="Which two of a log's runs to compare.")
@unit
@click.option("--join", is_flag=True, help="Take all rows of a test as repeats, whatever stands between them.")
@click.option("--fail-on-regression", is_flag=True, help="Exit 1 if a test is slower or missing.")
@options.as_json
@options.as_csv
def compare(fail_on_regression: bool, as_json: bool, as_csv: bool, **arguments: Any) -> None:
    """Compare two runs, from two logs or from one, as a Markdown table."""
    from kernelbook.logs.comparison import some  # needs SciPy, which the other commands do not

    with in_bulk():
        result = kb.compare(**arguments)
        if as_json:
            print_rows(json.dumps(change.as_dict()) for change in result)
        else:
            print(result.as_csv() if as_csv else f"{result}\n", end="")
    if as_json or as_csv:
        for note in [*of_kind(result.all_notes, Kind.FINDING), *result.notes, *of_kind(result.all_notes, Kind.METHOD)]:
            progress(f"note: {note}")
    if fail_on_regression and (regressions := result.regressions):
        progress(f"{len(regressions):,} regression(s): {some(regressions)}")
        sys.exit(1)
