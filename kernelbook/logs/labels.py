"""The headings and short lines that say what the rows below them are."""

import re
from collections.abc import Callable
from functools import lru_cache

_CHANGE = r"(?:(?:this|the|my) )?(?:pr|patch)|(?:this|the|my) (?:changes?|branch|commit|fix)"
_BEFORE = r"before|(?:\w+/)?master|baseline|upstream|vanilla|unpatched|pre-(?:pr|patch)"
_AFTER = rf"after|{_CHANGE}|patched|post-(?:pr|patch)|optimi[sz]ed|optimi[sz]ation|#\d+"
_PLAINLY = re.compile(
    rf"(?<![\w.-])(?:((?:without|w/o|before) (?:{_CHANGE}|it)|(?:{_BEFORE}|main)(?! ?\+| with (?:{_CHANGE})))"
    rf"|{_AFTER})(?![\w-]|\.\w)"
)
# Everyday words, which name a side only in a label of a word or two, or at its end.
_BRIEFLY = re.compile(r"(?<![\w.-])(?:(main|base|old|original|stock)|new|branch|mine|ours|fixed)(?![\w.-])")
_WITH = re.compile(r"(?:\w+ )?(?:(without|w/o)|with)\b")
_HEADING = re.compile(r"(#{1,6}) +(.{1,100})|<summary>(.{1,100})</summary>|<details> ?<summary>(.{1,100})</summary>")
_SHORT = re.compile(r"(?:\d\. )?[-=*_`\[ ]{0,40}+([\w#][^:=|{}<>\"$]{0,79}?)[-=*_`\] ]{0,40}(:?)[*_` ]{0,4}")
_SETTING = re.compile(r"(?<=\w)=(?=[^()]{1,40}\))")
_COMMIT = re.compile(r"(?<=\w): (?=(?:b\d{1,6}|[0-9a-f]{7,40})$)")
_COMMAND = re.compile(r"\$ (?:git (?:checkout|switch) ([\w./-]{1,80})$|\S{0,200}?([\w.-]{1,80})/(?:bin/)?llama-bench)")
_COLON, _PLAIN = 8, 9  # the levels of labels that are no headings


@lru_cache(maxsize=1024)
def polarity(label: str) -> int:
    """Negative if it reads as the old side, and positive as the new: 2 plainly, and 1 by a with or a without."""
    text = label.lower()
    if re.search(r"\b(vs|versus)\b|\w ?(/| and ) ?(after|before|pr)\b|\w and (master|this|the pr)\b", text):
        return 0
    briefly, is_short = _BRIEFLY.search(text), len(text.split()) <= 2
    found = _PLAINLY.search(text)
    if found and (found[0] != "main" or is_short or text.endswith("main")):
        return -2 if found[1] else 2
    if briefly and (is_short or briefly.end() == len(text) or text.startswith("with")):
        return -2 if briefly[1] else 2
    return (-1 if found[1] else 1) if (found := _WITH.match(text)) else 0


def _parsed(line: str, after_gap: bool, following: Callable[[], str]) -> tuple[str, int] | None:
    """A label's text and level."""
    if heading := _HEADING.fullmatch(line):
        text = re.sub(r"</?\w+>", "", heading[heading.lastindex or 0]).strip("*_`:# ")
        return text, len(heading[1]) if heading[1] else 7
    if command := _COMMAND.match(line):
        text = command[1] or re.sub("[-_]", " ", command[2])
        return (text, _COLON) if command[1] or polarity(text) else None
    line = _COMMIT.sub(" ", _SETTING.sub(" ", re.sub(r"</?(?:b|i|strong|h\d)>", "", line)))
    if not (short := _SHORT.fullmatch(line)):
        return None
    text, words = short[1].removesuffix("."), len(short[1].split())
    if short[2] and (after_gap or polarity(text)):
        return text, _COLON
    if (words <= 2 and abs(polarity(text)) == 2) or (words <= 4 and after_gap and not line.endswith(".")):
        return text, _PLAIN
    # A sentence or a long name counts only directly above what it would be the label of.
    if after_gap and polarity(text) and words <= 12:
        return (text, _PLAIN) if following().startswith("|") else None
    if after_gap and words <= 8 and not line.endswith("."):
        return (text, _PLAIN) if len(below := following()) < 20 and polarity(below.strip("*#: ")) else None
    return None


class Labels:
    """A side holds until the next, or until its section ends. Every other label is part of the title."""

    def __init__(self) -> None:
        self.side: str | None = None
        self.title: str | None = None
        self.unused: str | None = None  # the last label, if it names no side and has no rows yet
        self._side_level, self._titles = 0, dict[int, str]()
        self._group: str | None = None  # a label directly above a side, such as a GPU's name

    def read(self, line: str, after_gap: bool, following: Callable[[], str]) -> bool:
        """Whether `line` is a label. `following` gives the next line that has text."""
        if label := _parsed(line, after_gap, following):
            self.add(*label)
        return bool(label)

    def add(self, text: str, level: int = _PLAIN) -> None:
        if polarity(text) or (self.side and level == self._side_level and level != _PLAIN):
            self.side, self._side_level, self._group = text, level, self.unused or self._group
            self._titles = {own: title for own, title in self._titles.items() if own < level or own == _PLAIN}
        else:
            if level < min(self._side_level, _COLON):
                self.side = self._group = None
            self._titles = {own: title for own, title in self._titles.items() if own < level} | {level: text}
        self.unused = None if polarity(text) else text
        self.title = ", ".join(dict.fromkeys(filter(None, [*self._titles.values(), self._group]))) or None
