"""Lines that no reader took. One with a rate or a time in it is never passed over in silence."""

import re

from kernelbook.logs import values
from kernelbook.logs.found import Found
from kernelbook.logs.pasted.cells import split
from kernelbook.logs.pasted.labels import is_a_programs
from kernelbook.logs.pasted.measures import ARROW

_RATE_UNITS = r"t/s|tok(en)?s?/s|tokens? per sec|tps\b|[kMGT]FLOPS|us/run"
_RATE = re.compile(rf"\d ?({_RATE_UNITS})", re.IGNORECASE)
_TIME = re.compile(r"\d ?[uµμm]s\b|\busec \d")
# A whole number before a unit may be the end of a heading, as in "pp 512 t/s".
_DECIMALS_AND_A_UNIT = re.compile(rf"\d[.,]\d+ ?({_RATE_UNITS}|[uµμm]s\b)|\busec \d", re.IGNORECASE)
_CHANGE = re.compile(r"\d ?(→|⇒) ?\d|\.\d+ ?-> ?\d")
_UNIT = re.compile(r"t/s|tok(en)?s?/s|\btps\b|FLOPS|\b[uµμm]s\b|speed|\b(pp|tg)", re.IGNORECASE)
_DECIMAL = re.compile(r"\d[.,]\d")
_OF_QUALITY = re.compile(r"\b(ppl|perplexity|kld|accuracy)\b", re.IGNORECASE)
_IS_WORDS = re.compile(r"[A-Za-z][A-Za-z ]+")  # as at least one heading is, unless the header is damaged
_RATIO = re.compile(r"speed.?up|ratio|%|Δ", re.IGNORECASE)


def looks_measured(text: str) -> bool:
    """No heading or title does, however damaged its line is."""
    return any(form.search(text) for form in (values.SPREAD, _DECIMALS_AND_A_UNIT, _CHANGE))


def _has_decimals(cell: str) -> bool:
    """As a rate has, alone or on each side of an arrow."""
    return bool(_DECIMAL.search(cell)) and values.is_figure(ARROW.split(cell)[0].strip())


def readable_header(names: list[str], cells: list[str]) -> str:
    """The header under which these cells would be read, keeping as much of `names` as it can."""
    if len(names) != len(cells):
        names = [""] * len(cells)
    has_spreads = any(values.SPREAD.search(cell) for cell in cells)
    header = []
    for name, cell in zip(names, cells, strict=True):
        is_rate = values.SPREAD.search(cell) if has_spreads else _has_decimals(cell)
        if values.named_test(cell):
            header.append("test")
        elif is_rate and not _RATIO.search(name) and "t/s" not in name:
            header.append(f"t/s {name:.30}".strip())
        else:
            header.append(name[:30] or "a setting")
    return f"| {' | '.join(header)} |"


class Leftovers:
    def __init__(self, found: Found) -> None:
        self.found = found
        self.names: list[str] = []  # the header of a table that is not being read
        self.last = 0

    def _table_line(self, line: str) -> None:
        cells = split(line, "|" if "|" in line else "\t")[:40]
        has_figures = any(map(_has_decimals, cells))
        if self.found.line > self.last + 2:  # a rule may stand under a header
            self.names = []
        self.last = self.found.line
        if not has_figures and not looks_measured(line):
            self.names = self.names or cells
            return
        heading = " ".join(self.names)
        has_a_header = any(map(_IS_WORDS.fullmatch, self.names))
        could_be_rates = looks_measured(line) or _UNIT.search(heading) or not has_a_header
        if could_be_rates and not _OF_QUALITY.search(heading):
            header = readable_header(self.names, cells)
            advice = "" if "| test |" in header else ", with the test, such as pp512, in a column or on the line above"
            self.found.note(f"no row, since its table is not understood. This header would do{advice}: {header}")

    def read(self, line: str) -> None:
        if is_a_programs(line):  # its times are of loading and the like, unless it is a profile
            is_measurement = bool(_RATE.search(line) or "usec" in line)
        elif line.startswith("|") or line.endswith("|") or line.count("\t") > 1:
            self._table_line(line)
            return
        else:
            has_spread = values.SPREAD.search(line) and not _OF_QUALITY.search(line)
            is_measurement = bool(has_spread or _RATE.search(line) or _TIME.search(line) or _CHANGE.search(line))
        if is_measurement:
            self.found.note("no row, since no table or tool has this rate or time. Write it like 'tg128: 41.27 t/s'")
