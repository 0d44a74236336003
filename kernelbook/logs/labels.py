"""The headings and short lines that say what the rows below them are."""

import re

_BEFORE = r"before|master|main|base|baseline|old|upstream|original|stock|vanilla|without|w/o|unpatched"
_AFTER = r"after|pr|new|patch|patched|optimi[sz]ed|optimi[sz]ation|branch|mine|ours|with|fixed|this change"
_SIDE = re.compile(rf"(?<![\w.-])(?:({_BEFORE})|({_AFTER}))(?![\w.-])", re.IGNORECASE)
_HEADING = re.compile(r"(#{1,6}) +(.{1,100})|<summary>(.{1,100})</summary>|<details> ?<summary>(.{1,100})</summary>")
_SHORT = re.compile(r"[-=*_` ]{0,40}+(\w[^:=|{}<>\"$]{0,79}?)[-=*_` ]{0,40}(:?)[*_` ]{0,4}")
_PLAIN = 9  # the level of a label that is no heading


def polarity(label: str) -> int:
    """-1 if it reads as the old side, 1 as the new, and otherwise 0. "Before this PR" is old."""
    found = _SIDE.search(label)
    both = re.search(r"\b(vs|versus|and)\b|before ?/ ?after", label, re.IGNORECASE)
    return 0 if not found or both else -1 if found[1] else 1


class Labels:
    """A side holds until the next, or until its section ends. Every other label is part of the title."""

    def __init__(self) -> None:
        self.side: str | None = None
        self.title: str | None = None
        self._side_level, self._titles = 0, dict[int, str]()

    def read(self, line: str, after_gap: bool) -> bool:
        """Whether `line` is a label."""
        if heading := _HEADING.fullmatch(line):
            level = len(heading[1]) if heading[1] else 7
            text = re.sub(r"</?\w+>", "", heading[heading.lastindex or 0]).strip("*_`:# ")
        elif short := _SHORT.fullmatch(line):
            text, level = short[1], _PLAIN - bool(short[2])
            words = len(text.split())
            if not (short[2] and (after_gap or polarity(text))) and not (
                words <= 4 and not text.endswith(".") and (after_gap or (polarity(text) and words <= 2))
            ):
                return False
        else:
            return False
        if polarity(text) or (self.side and level == self._side_level and level != _PLAIN):
            self.side, self._side_level = text, level
            self._titles = {own: title for own, title in self._titles.items() if own < level or own > 7}
        else:
            if level < min(self._side_level, 8):
                self.side = None
            self._titles = {own: title for own, title in self._titles.items() if own < level} | {level: text}
        self.title = ", ".join(self._titles.values()) or None
        return True
