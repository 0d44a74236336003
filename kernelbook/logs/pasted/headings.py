"""What stands between rows: headings that label those below, and the sections that any other text starts."""

import re
from collections import deque
from typing import NamedTuple

from kernelbook.logs.pasted.words import BY_A_WITH, PLAINLY, polarity, says_another_run

_MARKED = re.compile(r"(#{1,6}) +(.{1,100})|(?:<details> ?)?(<summary>)(.{1,100})</summary>")
_CHECKOUT = re.compile(r"\$ git (?:checkout|switch) ([\w./-]{1,80})")
_BUILD_FOLDER = re.compile(r"\$ \S{0,200}?([\w.-]{1,80})/(?:bin/)?llama-bench")
_TAG = re.compile(r"</?\w+>|\*\*|`")
_DRESSED_WORDS = re.compile(
    r"""(?:\d\.\ )? [-=*_\[\ ]{0,40}+                       # a list's number, and opening marks
    (?P<words>(?:\w+:\ (?=[A-Z]|\w*\d))?[\w\#](?:[^:=|{}<>"$]|\b=\b){0,99}?)  # with nothing of code or of a log's line
    [-=*_\]\ ]{0,40} (?P<colon>:?) [*_\ ]{0,4}""",
    re.VERBOSE,
)
_PROGRAMS_LINE = re.compile(r"[a-z]\w*_\w+ ?:|(main|slot|srv|load|ggml-hex|llama-bench|sampler)\b.*:|[\d.]+ [IWDE] ")
_OF_THE_SETUP = re.compile(r"\b(device|gpu|build|system_info|flash_attn|n_ubatch|n_batch)\b", re.IGNORECASE)
_PASSING_FIGURE = re.compile(r"[\d.]+ ?(Mi?B|Gi?B|ms)\b|^[\d.]+ [IWDE] ")


class Heading(NamedTuple):
    text: str
    mark: str = ""  # such as ##
    is_a_sentence: bool = False  # it heads only what follows at once


def is_a_programs(line: str) -> bool:
    return bool(_PROGRAMS_LINE.match(line))


def heading_in(line: str, stands_alone: bool) -> Heading | None:
    """A line stands alone below a blank one, a heading or a row. Amid other text, only a side's name is a heading."""
    if marked := _MARKED.fullmatch(line):
        return Heading(_TAG.sub("", marked[2] or marked[4]).strip("*_:# "), marked[1] or marked[3])
    if checkout := _CHECKOUT.match(line):
        return Heading(checkout[1])
    if (folder := _BUILD_FOLDER.match(line)) and polarity(text := re.sub("[-_]", " ", folder[1])):
        return Heading(text)
    if line.endswith(":") and len(line) < 200 and abs(polarity(line[:-1])) == PLAINLY and "  " not in line:
        return Heading(_TAG.sub("", line).strip("*_:#- "))
    short = len(line) < 200 and _DRESSED_WORDS.fullmatch(_TAG.sub("", line))
    if not short or (is_a_programs(line) and not short["colon"]):
        return None
    text = short["words"].removesuffix(".")
    words, side = len(text.split()), abs(polarity(text))
    if (side and short["colon"]) or (side == PLAINLY and words <= 2):
        return Heading(text)
    if stands_alone and (short["colon"] or side or (words <= 8 and not line.endswith("."))):
        return Heading(text, is_a_sentence=words > 4 and not short["colon"])
    return None


def _gist(line: str) -> str:
    """What a line says of the run below it. A program prints much that differs between two runs of the same thing."""
    if says_another_run(line) or (is_a_programs(line) and not _OF_THE_SETUP.search(line)):
        return ""
    text = _PASSING_FIGURE.sub("", _TAG.sub("", line[:200])).strip("#*: ")
    return text if re.search(r"\w", text) else ""


def _likenesses(heading: Heading) -> tuple[object, ...]:
    """What it may share with a heading of its level, the surest sign first."""
    side = abs(polarity(heading.text))
    return side > BY_A_WITH, heading.text.lower(), heading.mark


class Outline:
    """Each level of headings is an axis. A heading takes the level of one like it, or else replaces the innermost."""

    def __init__(self) -> None:
        self.labels: dict[str, str] = {}  # by axis, the outermost first
        self.section = ""  # the other text above the rows. Rows are repeats of each other only within one
        self.new_headings: list[Heading] = []  # since the last row
        self.last_line = ""
        self.new_lines: list[str] = []
        self._sections: deque[str] = deque(maxlen=20)
        self._texts: dict[int, str] = {}
        self._levels: dict[object, int] = {}  # by likeness

    def add(self, line: str, heading: Heading | None) -> None:
        self.last_line = line
        if heading and not says_another_run(heading.text):
            self.new_headings.append(heading)
        elif self.new_headings and self.new_headings[-1].is_a_sentence:
            self.new_lines.append(self.new_headings.pop().text)
        if not heading and (gist := _gist(line)):
            self.new_lines.append(gist)

    def _first_level(self) -> int:
        for alike in zip(*map(_likenesses, self.new_headings), strict=True):
            for place, likeness in reversed(list(enumerate(alike))):
                if likeness and likeness in self._levels:
                    return self._levels[likeness] - place
        return max(max(self._texts, default=0) + 1 - len(self.new_headings), min(self._texts, default=0))

    def settle(self) -> None:
        """A row follows."""
        if self.new_headings:
            first = self._first_level()
            self._texts = {level: text for level, text in self._texts.items() if level < first}
            for level, heading in enumerate(self.new_headings, first):
                self._texts[level] = heading.text
                self._levels |= dict.fromkeys(_likenesses(heading), level)
            self.labels = {f"heading {level + 1}": text for level, text in self._texts.items()}
        if lines := dict.fromkeys(self.new_lines[:100]):  # if they only repeat earlier ones, it is that section again
            alike = (text for text in [self.section, *self._sections] if lines.keys() <= {*text.split("\n")})
            self.section = next(alike, "\n".join(lines))
            self._sections.append(self.section)
        self.new_headings, self.new_lines = [], []
