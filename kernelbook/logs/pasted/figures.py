"""The numbers in a cell: a figure with its spread and its unit, two such figures, or a speedup."""

import re

from kernelbook.logs import values
from kernelbook.logs.pasted.units import UNIT, Unit, unit_named
from kernelbook.logs.rows import UNNAMED, Printed, Row
from kernelbook.logs.values import NUMBER, PLUS_MINUS, Unreadable

ARROW = re.compile(r" *(?:→|⇒|⟶|➡\ufe0f?|[-=]{1,2}>) *")
BETWEEN = re.compile(rf"{ARROW.pattern}| ?/ ?(?=\d)")  # two figures
FAILED = re.compile(r"(?i)-?(?:nan|inf)\b.*|oom|n/?a|fail\w*|crash\w*|error|[-\u2013\u2014?]+")
RATIO = re.compile(r"([-+\u2212\u2013]?) ?(\d{1,9}(?:[.,](\d{1,9}))?) ?(%|[xX\u00d7](?!\w))")
MEASURED = rf"[~≈]?({NUMBER})(?: ?({UNIT}))?(?: *\(?{PLUS_MINUS} *({NUMBER})(%?)\)?)?(?: *({UNIT}))?"
_REMARK = rf"\([^()]{{0,40}}\)|:\w+:|[^\w\s.,%]|_|(?<![\d.,]){RATIO.pattern}"
_FIGURE = re.compile(rf"[^\x00-\u22ff]{{0,2}}[ _]?{MEASURED}(?:,? *(?:{_REMARK})){{0,4}}")
_WITH_A_UNIT = re.compile(rf"[^a-z(]*?\d ?(?=[^\W\d])({UNIT})")
_GAIN = re.compile(r"(?i)speed.?up|gain|improve|uplift|faster|boost")
_LOSS = re.compile(r"(?i)slow|regress|overhead|drop|loss|reduc")


def is_figure(cell: str) -> bool:
    """Or two."""
    return not cell[:1].isalpha() and all(map(_FIGURE.fullmatch, BETWEEN.split(cell, 1)))


def is_numeric(cell: str) -> bool:
    return bool(is_figure(cell) or FAILED.fullmatch(cell) or RATIO.fullmatch(cell))


def unit_in(cell: str) -> Unit | None:
    return (found := _WITH_A_UNIT.match(cell)) and unit_named(found[1])


def row_of(text: str, mark: str | None) -> Row:
    """With no test or unit yet. `mark` is the decimal one. llama-bench prints a spread of 0 when it knows none."""
    if not (found := _FIGURE.fullmatch(text)):
        raise Unreadable(f"{text!r:.40} is not a measurement" if text else "its figure is missing")
    value, decimals = values.measurement(found[1], mark), len(found[1].partition(mark or ".")[2])
    spread = values.number(found[3] or "0", mark or values.decimal_mark(found[1])) * (value / 100 if found[4] else 1)
    return Row(UNNAMED, value, "", spread or None, rounding=0.5 * 10.0**-decimals / value)


def speedups_in(cell: str, heading: str) -> list[Printed]:
    """The ratios that it may mean. A bare number counts only under a heading."""
    found = RATIO.search(cell) or (heading and RATIO.search(cell + ("%" if "%" in heading else "x")))
    if not found or _LOSS.search(heading + cell) or (found[1] and found[4] != "%"):
        return []
    number, slack = float(found[2].replace(",", ".")), 0.5 * 10.0 ** -len(found[3] or "")
    is_gain = bool(_GAIN.search(heading + cell))
    if found[4] != "%":
        return [Printed(number, slack, is_gain or not heading)]
    change = number / 100 if found[1] in ("", "+") else -number / 100
    # A time that is cut by 20% is a gain of 25%, and a difference with no sign may be either way.
    other = 1 / max(1 - change, 0.01) if is_gain else 1 + change if found[1] else 1 - change
    return [Printed(ratio, slack / 100, is_gain) for ratio in {1 + change, other}]
