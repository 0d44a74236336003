"""A line that stands by itself, as a grid of one line. Any other rate or time is named in a note."""

import re

from kernelbook.logs import values
from kernelbook.logs.found import Found
from kernelbook.logs.pasted.cells import CUT_OFF, Line, seems_cut, split, undressed
from kernelbook.logs.pasted.figures import ARROW, MEASURED, RATIO, is_figure, unit_in
from kernelbook.logs.pasted.grid import Grid
from kernelbook.logs.pasted.headings import is_a_programs
from kernelbook.logs.pasted.units import RATE, SILENT, UNIT, meaning, trimmed
from kernelbook.logs.pasted.words import polarity

_LEAD = re.compile(r"(?:[-*+•] |\d\. )?(?:((?:[^:(]|\([^()]*\))*):(?=\s))?")
_TO = rf"(?:{ARROW.pattern}| to )"
# A bare number is a figure if it has decimals and no word after it. In "Llama 3.2 1B" it is of a name.
_IS_A_FIGURE = rf"(?=[~≈]?{values.NUMBER} ?(?:{UNIT}|{values.PLUS_MINUS}| ?{_TO})|\d+[.,]\d++(?! ?\d*[A-Za-z]))"
_ITEM = re.compile(
    rf"(?<![^\s(=])(?<!\bd=)(?:(?P<ratio>[~≈]?{RATIO.pattern})|(?P<sign>[-+\u2212])?{_IS_A_FIGURE}"
    rf"(?P<figure>{MEASURED}(?:{_TO}{MEASURED})?))(?: \((?P<name>[^\W\d][^()]*)\))?"
)
_FILLERS = re.compile(r"(?i)[,;|=/()]|\b(vs\.?|versus|and|from|is)(?!\w)")
_MOST_WORDS = 7  # of a label. More make a sentence
_RATE = re.compile(r"(?i)\d ?(t/s|tok(en)?s?/s|tokens? per sec|tps\b|[kMGT]FLOPS|us/run)|\busec \d")


def _is_their_difference(cells: list[str]) -> bool:
    """Whether the last of three figures is that of the others."""
    old, new, last = (float(re.findall(r"\d+\.?\d*", cell)[0]) * (unit_in(cell) or RATE).scale for cell in cells)
    return abs(abs(new - old) - last) < 0.01 * max(old, new)


def _from_a_list(text: str, above: str) -> tuple[list[str], list[str]] | None:
    """Its header and its cells. The words beside a figure head it, or else those of the line above."""
    lead = _LEAD.match(text)
    assert lead
    header, cells, start = [""], [lead[1] or ""], lead.end()
    for item in _ITEM.finditer(text, start):
        words = _FILLERS.sub(" ", f"{text[start : item.start()]} {item['name'] or ''}")
        header.append("difference" if item["sign"] else trimmed(words))
        cells.append(item["ratio"] or item["figure"].replace(" to ", " → "))
        start = item.end()
    is_a_sentence = max(len(label.split()) for label in [cells[0], *header, text[start:] * 2]) > _MOST_WORDS
    if is_a_sentence or not any(map(is_figure, cells[1:])) or (is_a_programs(text) and any(header[:2])):
        return None
    if not cells[0] and not any(header[2:]):
        cells[0], header[1] = header[1], ""
    names = above.split()
    if len(cells) > 2 and not any(header) and len(cells) - len(names) in (0, 1) and any(map(polarity, names)):
        header[1:] = names[1 - len(cells) :]
    if len(cells) == 4 and not any(header) and _is_their_difference(cells[1:]):
        header[3] = "difference"
    is_named = any(meaning(label)[:2] != SILENT[:2] or polarity(label) for label in [cells[0], *header])
    is_meant = is_named and (len(cells) > 2 or re.search(r"[:=]\s*[\d.,]+$", text))  # "Prefill of Llama 3.2" is not
    return (header, cells) if is_meant or re.search(rf"\d ?{UNIT}", text) or values.looks_measured(text) else None


def _from_a_table(text: str) -> tuple[list[str], list[str]] | None:
    """A line whose header is lost is read if it ends in a test and its figure, as llama-bench's do."""
    cells = split(text, "|" if "|" in text else "\t")
    is_read = len(cells) > 1 and values.named_test(cells[-2]) and is_figure(cells[-1])
    return ([""] * (len(cells) - 1) + ["t/s"], cells) if is_read else None


def read_line(line: str, found: Found) -> bool:
    """`line` has its end, if the log has one there."""
    text = undressed(line.strip())
    is_of_a_table = text.startswith(("|", '"')) or text.endswith("|") or text.count(";") > 25
    grid = _from_a_table(text) or (
        len(text) < 400 and not is_of_a_table and _from_a_list(text, found.outline.last_line)
    )
    is_open = not text.endswith("|") and (is_of_a_table or not line.endswith("\n"))
    if grid and is_open and seems_cut(text.split()[-1], "0.00" if "±" in text or is_of_a_table else grid[1][1]):
        found.note(CUT_OFF)
    elif grid:
        found.table += not found.rows or found.rows[-1].line != found.line - 1
        Grid([grid[0]], [Line(found.line, grid[1])], found).add("list")
    elif is_of_a_table and not is_a_programs(text) and (re.search(r"\d[.,]\d", text) or not line.endswith("\n")):
        found.note("no row, since it is without its header" if line.endswith("\n") else CUT_OFF)
    else:
        is_measured = values.looks_measured(text) and not (is_a_programs(text) or meaning(text[:200]).is_no_speed)
        if is_measured or _RATE.search(text):
            found.note("no row, since no table or list has this rate or time. Write it like 'tg128: 41.2 -> 43.5 t/s'")
        return False
    return True
