"""Cutting a line of a table into its cells."""

import csv
import re
from typing import NamedTuple

CUT_OFF = "no row, since it seems cut off. If it is whole, end the line as the others end"
_BARE_PIPE = re.compile(r"(?<!\\)\|")
_DRESS = re.compile(r"</?(?:b|i|em|strong|code|sub|sup)>|\*+|`+|^__|__$|\\(?=[_|\[\]])")


class Line(NamedTuple):
    number: int
    cells: list[str]


def undressed(text: str) -> str:
    """Without bold, code marks and the like."""
    if "*" in text or "`" in text or "<" in text or "\\" in text or "__" in text:
        return _DRESS.sub("", re.sub(r"<br ?/?>", " ", text)).strip()
    return text


def split(line: str, separator: str) -> list[str]:
    if separator == "|":
        inner = line.strip().removeprefix("|").removesuffix("|")
        cells = _BARE_PIPE.split(inner) if "\\" in inner else inner.split("|")
    elif separator == "  ":
        cells = re.split(r"(?<![±>→ ])  ++(?![±→(]|->)", line.strip())
    else:
        try:
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
        except csv.Error:
            return []
    cells = list(map(str.strip, cells))
    return cells if undressed(line) is line else list(map(undressed, cells))


def seems_cut(cell: str, whole: str) -> bool:
    """Whether it ends in a number with fewer decimals than a whole cell like it has."""
    decimals = zip(*(re.findall(r"\d++(?:[.,](\d*+))?", text) for text in (cell, whole)), strict=False)
    return cell[-1:] in "0123456789.," and any(len(own) < len(other) for own, other in decimals)
