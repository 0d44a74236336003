"""A line that stands by itself, as a grid of one line. Any other rate or time is named in a note."""

import re

from kernelbook.logs import values
from kernelbook.logs.found import Found
from kernelbook.logs.pasted.cells import CUT_OFF, Line, seems_cut, split, undressed
from kernelbook.logs.pasted.figures import ARROW, MEASURED, RATIO, is_figure, unit_in
from kernelbook.logs.pasted.grid import Grid
from kernelbook.logs.pasted.headings import is_a_programs
from kernelbook.logs.pasted.units import RATE, UNIT, meaning, trimmed
from kernelbook.logs.pasted.words import polarity

_LEAD = re.compile(r"^(?:[-*+•] |\d\. )?(?:((?:[^:(]|\([^()]*\))*):(?=\s))?(.*)")
_TO = rf"(?:{ARROW.pattern}| to )"
# A bare number is a figure if it has decimals and no word after it. In "Llama 3.2 1B" it is of a name.
_IS_A_FIGURE = rf"(?=[~≈]?{values.NUMBER} ?(?:{UNIT}|{values.PLUS_MINUS}| ?{_TO})|\d+[.,]\d++(?! ?\d*[A-Za-z]))"
_ITEM = re.compile(
    rf"(?<![^\s(=])(?<!\bd=)(?P<cell>[~≈]?{RATIO.pattern}|[-+\u2212]?{_IS_A_FIGURE}{MEASURED}(?:{_TO}{MEASURED})?)"
    r"(?: \((?P<name>[^\W\d][^().]*)\))?"
)
_FILLERS = re.compile(r"(?i)[,;:|=/()]|\.$|\b(vs\.?|versus|and|is|faster|slower)(?!\w)")
_MOST_WORDS = 7  # of a label. More make a sentence
_TIME = re.compile(r"\d ?[uµμm]s\b")
_RATE = re.compile(r"(?i)\d ?(t/s|tok(en)?s?/s|tokens? per sec|tps\b|[kMGT]FLOPS|us/run)|\busec \d")


def _is_their_difference(cells: list[str]) -> bool:
    """Whether the last of three figures is that of the others."""
    old, new, last = (float(re.findall(r"\d+\.?\d*", cell)[0]) * (unit_in(cell) or RATE).scale for cell in cells)
    return abs(abs(new - old) - last) < 0.01 * max(old, new)


def _from_a_list(text: str, above: list[str]) -> tuple[list[str], list[str]] | None:
    """Its header and its cells. The words before each figure head it, or those after each, or those above."""
    ((lead, rest),) = _LEAD.findall(text)
    items = list(_ITEM.finditer(rest))
    cells = [item["cell"].replace(" to ", " → ") for item in items]
    between = [trimmed(_FILLERS.sub(" ", words)) for words in _ITEM.sub("\n", rest).split("\n")]
    is_noise = is_a_programs(text) and between[0]
    if (
        is_noise
        or not any(map(is_figure, cells))
        or max(len(label.split()) for label in [lead, *between]) > _MOST_WORDS
    ):
        return None
    is_labelled = lead or len(cells) > 1 or ARROW.search(cells[0]) or not (between[0] and between[-1])
    if not lead and (polarity(between[-1]) or not any(between[1:-1])):
        lead, between[0] = between[0], ""
    words = between[1:] if between[-1] and not between[0] else between[:-1]
    header = [f"{own} {item['name'] or ''}".strip() for own, item in zip(words, items, strict=True)]
    if len(cells) > 1 and not any(header) and len(above) - len(cells) in (0, 1) and any(map(polarity, above)):
        header = above[-len(cells) :]
    if len(cells) == 3 and not header[2] and _is_their_difference(cells):
        header[2] = "difference"
    is_named = any(meaning(label).test or meaning(label).unit or polarity(label) for label in [lead, *header])
    is_meant = is_named and (len(cells) > 1 or re.search(r"[:=]\s*[\d.,]+$", text))  # "Prefill of Llama 3.2" is not
    is_measured = re.search(rf"\d ?{UNIT}", text) or values.looks_measured(text)
    return (["", *header], [lead, *cells]) if is_meant or (is_measured and (is_named or is_labelled)) else None


def _from_a_table(text: str) -> tuple[list[str], list[str]] | None:
    """A line whose header is lost is read if it ends in a test and its figure, as llama-bench's do."""
    cells = split(text, "|" if "|" in text else "\t")
    is_read = len(cells) > 1 and values.named_test(cells[-2]) and is_figure(cells[-1])
    return ([""] * (len(cells) - 1) + ["t/s"], cells) if is_read else None


def read_line(line: str, found: Found) -> bool:
    """`line` has its end, if the log has one there."""
    text = undressed(line.strip())
    is_of_a_table = text.startswith(("|", '"')) or text.endswith("|") or text.count(";") > 25
    may_be_listed = len(text) < 400 and not is_of_a_table
    grid = _from_a_table(text) or (may_be_listed and _from_a_list(text, found.outline.last_line.split()))
    is_open = not text.endswith("|") and (is_of_a_table or not line.endswith("\n"))
    if grid and is_open and seems_cut(text.split()[-1], "0.00" if "±" in text or is_of_a_table else grid[1][1]):
        found.note(CUT_OFF)
    elif grid:
        found.table += not found.rows or found.rows[-1].line != found.line - 1
        Grid([grid[0]], [Line(found.line, grid[1])], found).add("list")
    elif is_of_a_table and not is_a_programs(text) and (re.search(r"\d[.,]\d", text) or not line.endswith("\n")):
        found.note("no row, since it is without its header" if line.endswith("\n") else CUT_OFF)
    else:
        is_measured = values.looks_measured(text) or _TIME.search(text)
        is_no_result = is_a_programs(text) or meaning(text[:200]).is_no_speed
        if (is_measured and not is_no_result) or _RATE.search(text):
            found.note("no row, since no table or list has this rate or time. Write it like 'tg128: 41.2 -> 43.5 t/s'")
        return False
    return True
