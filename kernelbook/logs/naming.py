"""What a log says of a row's model: in its cells, in its file's name, or in the headings above it."""

import re
from collections.abc import Iterable
from pathlib import PureWindowsPath

from kernelbook.errors import InputError
from kernelbook.logs.pasted.words import families_pattern
from kernelbook.logs.rows import Row, one_of_each
from kernelbook.models.families import families
from kernelbook.models.model import Model
from kernelbook.models.quants import QUANTS

QUANT_COLUMNS = ("quant", "quantization", "quantisation")
FAR = 1.5  # sizes that differ by this factor are of two models. A name rounds, and a file may repeat its embeddings
_NEAR = 0.03  # of an exact count of parameters, within which a fine-tune or another conversion stays
_SAME_SHAPES = 0.003  # the same, for another architecture, such as a model's variant for vision
_EXACT = re.compile(r"\d+\.\d\d [BM]|\d{7,15}")  # as llama-bench prints a count
_QUANT = re.compile(r"(?<![A-Z\d])(?:UD-)?(?:[IT]?Q\d(?:_[A-Z\d]{1,3}){1,2}|[A-Z]{2}FP4|F8_E4M3|B?F16|F32)(?![A-Z\d])")
# How llama-bench describes a mix, and what llama-quantize calls it.
_DESCRIPTIONS = {
    "Q2_K - MEDIUM": "Q2_K",
    "IQ3_S MIX": "IQ3_M",
    " - SMALL": "_S",
    " - MEDIUM": "_M",
    " - LARGE": "_L",
}
_OF_OTHER_TENSORS = re.compile(r"\b(kv|cache|ct[kv]|acc\w*|activations?)\b", re.IGNORECASE)
_SIZED = re.compile(r"([a-z]{2,})[-_ ]?([\d.]*)[-_ ]+((?:e|\d+x)?\d+(?:\.\d+)?b(?:[-x]\d+e)?|(?<=-)\d+m)(?![a-z\d])")
_COUNT = re.compile(r"(\d{1,15}(?:\.\d+)?) ?([bm]?)")
_SCALES = {"b": 1e9, "m": 1e6, "": 1}


def _files_and_cells(row: Row) -> list[str]:
    file = PureWindowsPath(str(row.told.get("model_filename", ""))).name
    return [text for text in (str(row.settings.get("model", "")), file) if text]


def _headings(row: Row) -> list[str]:
    """The nearest first. A sentence counts only if it plainly names a model."""
    if row.level != "model":
        return []
    sentences = [
        line for line in row.section.split("\n") if _SIZED.search(line.lower()) and not re.search(r"[:=|]| -", line)
    ]
    texts = [row.side, *reversed((row.title or "").split(", ")), *sentences[:1]]
    return [text for text in texts if text]


def _mixes_in(text: str) -> list[str]:
    """One that is not listed counts only if there is no other."""
    text = text.upper()
    for description, name in _DESCRIPTIONS.items():
        text = text.replace(description, name)
    named = set(_QUANT.findall(text))
    return [known for known in QUANTS if known in named] or sorted(named)[:1]


def mixes_of(row: Row) -> list[str]:
    columns = [str(row.settings.get(name, "")) for name in QUANT_COLUMNS]
    headings = [text for text in _headings(row) if not _OF_OTHER_TENSORS.search(text)]
    return next(filter(None, map(_mixes_in, [*columns, *_files_and_cells(row), *headings])), [])


def _name(row: Row) -> tuple[str, str] | None:
    """Its model's name without the quant, and the words that it is from."""
    certain = _files_and_cells(row)
    for text in [*certain, *_headings(row)]:
        bare = _QUANT.split(text.upper())[0].lower().removesuffix(".gguf").strip("-_.,: (")
        sized = _SIZED.search(text.lower())
        is_a_model = text in certain or _mixes_in(text) or re.search(rf"\b({families_pattern()})", bare)
        if sized and (is_a_model or "-" in sized[0]):  # in "loads of 16B" it is bytes
            return " ".join(sized.groups()), text
        if unsized := re.search(
            rf"\b(?:{families_pattern()})(?:-oss|[- ]?m?\d[\d.]*)(?:-[a-z]+)*", bare
        ):  # such as Phi-4
            return unsized[0], text
        if text in certain:
            return bare, text
    return None


def require_one_model(rows: Iterable[Row]) -> None:
    names = dict(filter(None, map(_name, one_of_each(rows))))
    if len(names) > 1:
        first, second, *_ = names.values()
        several = f"the log has several models ({first!r:.60}, {second!r:.60})"
        raise InputError(f"{several}, and --model can stand for only one: cut the others out")


def _parameters(row: Row) -> float | None:
    """llama-bench's own names go by the count of layers, and may be far off, but it prints the size beside them."""
    text = str(row.details.get("params", "")).lower()
    if not row.details and (name := _name(row)):
        text = name[0].rpartition(" ")[2] if name[0].endswith("b") else ""
    count = _COUNT.fullmatch(text)
    if not count or not (count[2] or float(count[1]) > 1e6):
        return None
    return float(count[1]) * _SCALES[count[2]]


def _counts(model: Model) -> list[int]:
    """Of the parameters in its files. One may store tied embeddings twice, and keep or drop a multi-token head."""
    draft, spare = (sum(matrix.values for matrix in head) for head in (model.draft, model.spare_draft))
    return [model.parameters + twice + kept for twice in (0, model.head.values) for kept in (0, spare, -draft)]


def _may_be(row: Row, count: float, model: Model) -> bool:
    if not (model.family.is_checked and _EXACT.fullmatch(str(row.details.get("params")))):
        return 1 / FAR < count / model.parameters < FAR
    architecture = str(row.settings.get("model", "")).partition(" ")[0]
    is_another = architecture in families() and architecture != model.family.architecture
    return any(abs(count / own - 1) < (_SAME_SHAPES if is_another else _NEAR) for own in _counts(model))


def require_of_the_model(rows: Iterable[Row], model: Model) -> None:
    for row in one_of_each(rows):
        if (count := _parameters(row)) and not _may_be(row, count, model):
            sizes = f"{count / 1e9:.3g} B parameters, and {model.name} has {model.parameters / 1e9:.3g} B"
            raise InputError(f"the model in the log's line {row.line} has {sizes}: give --model the one that ran")
