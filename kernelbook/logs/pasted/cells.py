"""Cutting a line of a table into its cells."""

import csv
import re

_BARE_PIPE = re.compile(r"(?<!\\)\|")
_DRESS = re.compile(r"</?(?:b|i|em|strong|code|br)>|\*+|`+|^__|__$|\\(?=[_|\[\]])")


def _is_dressed(text: str) -> bool:
    return "*" in text or "`" in text or "<" in text or "\\" in text or "__" in text


def undressed(cell: str) -> str:
    """Without bold, code marks and the like."""
    return _DRESS.sub("", cell).strip() if _is_dressed(cell) else cell


def split(line: str, separator: str) -> list[str]:
    if separator == "|":
        inner = line.strip().removeprefix("|").removesuffix("|")
        cells = _BARE_PIPE.split(inner) if "\\" in inner else inner.split("|")
    elif separator == "  ":
        cells = re.split(r"(?<!±)  ++(?!±)", line.strip())
    elif (
        separator == ","
        and line.startswith('"')
        and line.endswith('"')
        and line.count('"') == 2 * line.count('","') + 2
    ):
        return line[1:-1].split('","')
    else:
        try:
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
        except csv.Error:
            return []
    if _is_dressed(line):
        return [undressed(cell.strip()) for cell in cells]
    return [cell.strip() for cell in cells]


def separators(line: str) -> list[str]:
    """Those that it may use, the likeliest first."""
    return ["|"] if line.lstrip().startswith("|") else [one for one in ("|", "\t", ";", ",", "  ") if one in line]


def decimals(cell: str) -> list[int]:
    return [len(digits) for digits in re.findall(r"\d++(?:[.,](\d*+))?", cell)]
