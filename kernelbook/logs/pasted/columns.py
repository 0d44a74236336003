"""What each column of a grid holds, by its heading and by its cells."""

import re
from collections.abc import Sequence
from enum import Enum

from kernelbook.logs.pasted import words
from kernelbook.logs.pasted.figures import ARROW, FAILED, RATIO, is_figure, unit_in
from kernelbook.logs.pasted.units import UNIT, meaning
from kernelbook.logs.setting_names import KNOWN, setting_name
from kernelbook.logs.values import SPREAD

MEAN = re.compile(r"(?i)\b(avg|average|mean)\b\.?")
_DERIVED = re.compile(
    r"(?i)speed.?up|[%Δ∆]|^x$|\b(pr|after|new) ?/ ?(master|main|before|old|base)|(?<![a-z])(ratio|diff(?!u)|delta|gain"
    r"|improve|uplift|boost|faster|slow|regress|reduc|vs\b|(?<!this )(?<!my )(?<!after )(?<!before )change)"
)
_BRANCH = re.compile(rf"{UNIT} \w+[-/_](?!up$)\S+")  # as compare-llama-bench.py heads a run, whatever it is called
_SPREAD = re.compile(r"(?i)\b(std|st\.? ?dev|stddev|sd|stderr|deviation)\b|\u03c3|^(±|\+/-)")
_EXTREME = re.compile(r"(?i)\b(min|max|median|best|worst)\b")
_REMARK = re.compile(r"(?i)#|id|notes?|comments?|remarks?|status|verdict|winner")
_COUNT = re.compile(r"(?i)\b([bdkmnt]|size|len|length|tokens|count|ctx|context|batch|threads|slots|cores|layers)\b|^n_")
_WHOLE = re.compile(r"\d{1,3}(,\d{3})+|\d+(\.0)?")
_JUST_A_RATIO = re.compile(rf"\W*{RATIO.pattern}( ?(faster|slower))?\W*")
_UNHEADED = {
    "size": r"^[\d.,]+ [MG]iB$",
    "params": r"^[\d.,]+ [MB]$",
    "model": rf"(?i){words.PARAMETERS}",
    "backend": r"(?i)^((CPU|CUDA|ROCm|Vulkan|Metal|MTL|BLAS|RPC|SYCL|OpenCL|HTP|ET),?)+$",
}

# NUMBERS may be labels or figures. SPEEDUPS stands for all that is computed from the figures.
Role = Enum("Role", "LABELS FIGURES NUMBERS SPREADS SPEEDUPS NOTHING")


def _is_derived(heading: str) -> bool:
    return bool(_DERIVED.search(heading)) and not _BRANCH.fullmatch(heading)


def are_derived(cells: Sequence[str]) -> bool:
    """Whether it is a line of speedups, and not one of a "diff attention"."""
    return _is_derived(cells[0]) and (" " not in cells[0] or not any(map(is_figure, cells)))


def name_of(heading: str, cell: str, place: int) -> str:
    """Of the axis that a column of labels is."""
    guesses = (name for name, form in _UNHEADED.items() if re.search(form, cell[:80]))
    return setting_name(heading) or next(guesses, f"row {place + 1}")


def _role(heading: str, cells: Sequence[str], is_first: bool) -> Role:
    said, name = meaning(heading), setting_name(heading)
    filled = [cell for cell in cells if cell and not FAILED.fullmatch(cell)]
    figures = list(filter(is_figure, filled))
    is_a_count = _COUNT.search(heading) or name in KNOWN - {"cpu_info", "gpu_info"} or (is_first and heading.isalpha())
    is_another_quantity = said.is_no_speed and not is_a_count and not re.search(r"[A-Za-z]{4}", "".join(filled))
    is_a_run = said.is_stated or words.polarity(heading) or words.release(heading)
    if not is_first and (is_another_quantity or _REMARK.fullmatch(heading)):
        return Role.NOTHING
    if any(map(ARROW.search, figures)) or (any(map(SPREAD.search, figures)) and not _is_derived(heading)):
        return Role.FIGURES
    if not is_first and (_is_derived(heading) or (filled and all(map(_JUST_A_RATIO.fullmatch, filled)))):
        return Role.SPEEDUPS
    if _SPREAD.search(heading):
        return Role.SPREADS
    if is_a_run and all(re.match(r"\W*\d", cell) for cell in filled):
        return Role.FIGURES
    if 2 * len(figures) < len(filled) or (is_a_count and all(map(_WHOLE.fullmatch, figures))):
        return Role.LABELS
    if is_a_run or said.unit or said.test:
        return Role.FIGURES
    if is_first or not figures or name in ("size", "params", "version") or heading == "ts":
        return Role.LABELS
    return Role.FIGURES if any(map(unit_in, figures)) else Role.NUMBERS


def by_role(headings: Sequence[str], columns: Sequence[Sequence[str]]) -> dict[Role, list[int]]:
    """Beside a unit, bare numbers are labels, unless they are the other run. So are whole ones beside two runs."""
    places: dict[Role, list[int]] = {role: [] for role in Role}
    for at, heading in enumerate(headings):
        places[_role(heading, columns[at], at == 0)].append(at)
    sure, unsure = places[Role.FIGURES], places[Role.NUMBERS]
    whole = [at for at in unsure if all(map(str.isdecimal, columns[at]))]
    if any(meaning(headings[at]).unit or unit_in(columns[at][0]) for at in sure):
        labels = [] if len(sure) == 1 and words.polarity(headings[sure[0]]) else unsure
    else:
        labels = whole if len(sure) + len(unsure) - len(whole) > 1 else []
    figures = sorted({*sure, *unsure} - {*labels})
    if any(MEAN.search(headings[at]) for at in figures):
        figures = [at for at in figures if not _EXTREME.search(headings[at])]
    return places | {Role.FIGURES: figures, Role.LABELS: sorted(places[Role.LABELS] + labels)}
