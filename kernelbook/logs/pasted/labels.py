"""What stands between rows: labels that say what those below are, and the sections that any other text starts."""

import re
from collections.abc import Callable
from typing import NamedTuple

from kernelbook.logs.pasted.cells import undressed
from kernelbook.logs.pasted.sides import PLAINLY, polarity

SUMMARY, COLON, PLAIN = 7, 8, 9  # the levels below Markdown's six of headings

_HEADING = re.compile(r"(#{1,6}) +(.{1,100})")
_SUMMARY = re.compile(r"(?:<details> ?)?<summary>(.{1,100})</summary>")
_CHECKOUT = re.compile(r"\$ git (?:checkout|switch) ([\w./-]{1,80})")
_BUILD_FOLDER = re.compile(r"\$ \S{0,200}?([\w.-]{1,80})/(?:bin/)?llama-bench")
_TAG = re.compile(r"</?\w+>")
_SETTING_IN_BRACKETS = re.compile(r"(?<=\w)=(?=[^()]{1,40}\))")
_COLON_BEFORE_A_COMMIT = re.compile(r"(?<=\w): (?=(?:b\d{1,6}|[0-9a-f]{7,40})$)")
_DRESSED_WORDS = re.compile(
    r"""(?:\d\.\ )? [-=*_`\[\ ]{0,40}+         # a list's number, and opening marks
    (?P<words>[\w\#][^:=|{}<>"$]{0,79}?)       # with nothing of code or of a log's line
    [-=*_`\]\ ]{0,40} (?P<colon>:?) [*_`\ ]{0,4}""",
    re.VERBOSE,
)
_ANOTHER_RUN = re.compile(
    r"(and )?(once )?again|re-?run|repeat(ed)?|(first|second|third|another|next) (run|try)"
    r"|(run|try|trial|round|pass|iteration) #?\d+((/| of )\d+)?"
)
_PROGRAMS_LINE = re.compile(r"[a-z]\w*_\w+ ?:|(main|slot|srv|load|ggml-hex|llama-bench|sampler)\b.*:|[\d.]+ [IWDE] ")
_OF_THE_SETUP = re.compile(r"\b(device|gpu|build|system_info|flash_attn|n_ubatch|n_batch)\b", re.IGNORECASE)
_PASSING_FIGURE = re.compile(r"[\d.]+ ?(Mi?B|Gi?B|ms)\b|^[\d.]+ [IWDE] ")


class Label(NamedTuple):
    text: str
    level: int = PLAIN


class Surroundings(NamedTuple):
    after_gap: bool  # a blank line or another label is above it
    after_rows: bool
    following: Callable[[], str]  # the next line that has text


def says_another_run(line: str) -> bool:
    """Such as "Run 2", which shows that the same thing was measured again."""
    return bool(_ANOTHER_RUN.fullmatch(undressed(line).strip("#:.-= ").lower()))


def is_a_programs(line: str) -> bool:
    return bool(_PROGRAMS_LINE.match(line))


def _heading(line: str) -> Label | None:
    if heading := _HEADING.fullmatch(line):
        return Label(_TAG.sub("", heading[2]).strip("*_`:# "), len(heading[1]))
    if summary := _SUMMARY.fullmatch(line):
        return Label(_TAG.sub("", summary[1]).strip("*_`:# "), SUMMARY)
    return None


def _command(line: str) -> Label | None:
    """A branch that is checked out, or a program from a folder such as build-master."""
    if checkout := _CHECKOUT.fullmatch(line):
        return Label(checkout[1], COLON)
    if (folder := _BUILD_FOLDER.match(line)) and polarity(text := re.sub("[-_]", " ", folder[1])):
        return Label(text, COLON)
    return None


def _is_a_name(text: str, around: Surroundings) -> bool:
    """A few words that stand alone, such as a model's or a GPU's."""
    if len(text.split()) > 4:
        return False
    return around.after_gap or around.after_rows or "eval time" in around.following()


def _introduces_a_table(text: str, around: Surroundings) -> bool:
    """A sentence that names a side, directly above a table."""
    return around.after_gap and bool(polarity(text)) and len(text.split()) <= 12 and around.following().startswith("|")


def _heads_the_sides(text: str, around: Surroundings) -> bool:
    """A longer name, directly above a label such as master."""
    if not around.after_gap or polarity(text) or len(text.split()) > 8:
        return False
    below = around.following()
    return len(below) < 20 and bool(polarity(below.strip("*#: ")))


def _short_line(line: str, around: Surroundings) -> Label | None:
    line = _COLON_BEFORE_A_COMMIT.sub(" ", _SETTING_IN_BRACKETS.sub(" ", _TAG.sub("", line)))
    if not (short := _DRESSED_WORDS.fullmatch(line)):
        return None
    text = short["words"].removesuffix(".")
    if short["colon"] and (around.after_gap or around.after_rows or polarity(text)):
        return Label(text, COLON)
    is_only_a_side = len(text.split()) <= 2 and abs(polarity(text)) == PLAINLY
    if is_only_a_side or _introduces_a_table(text, around):
        return Label(text)
    if not line.endswith(".") and (_is_a_name(text, around) or _heads_the_sides(text, around)):
        return Label(text)
    return None


def label_in(line: str, around: Surroundings) -> Label | None:
    return _heading(line) or _command(line) or _short_line(line, around)


class Labels:
    """A side holds until the next, or until its section ends. Every other label is part of the title."""

    def __init__(self) -> None:
        self.side: str | None = None
        self.unused: str | None = None  # the last label, if it names no side and has no rows yet
        self.title: str | None = None
        self._side_level = 0
        self._titles: dict[int, str] = {}
        self._group: str | None = None  # a label directly above a side, such as a GPU's name
        self._branches: set[str] = set()  # names that have stood in a side's place
        self._last: Label | None = None
        self._last_has_rows = False

    def use(self) -> None:
        """A row stands under them."""
        self.unused = None
        self._last_has_rows = True

    def names_a_side(self, text: str) -> bool:
        return bool(polarity(text)) or text in self._branches

    def _stands_in_the_sides_place(self, label: Label) -> bool:
        """As a branch's name does after master, in the same style."""
        if not self.side or label.level != self._side_level or says_another_run(label.text):
            return False
        is_below_the_sides_rows = self._last == Label(self.side, label.level) and self._last_has_rows
        if label.level == PLAIN:
            return is_below_the_sides_rows and polarity(self.side) <= 0
        return is_below_the_sides_rows or (self._last is not None and self._last.level > label.level)

    def take_as_branch(self, label: Label) -> str | None:
        """The last label, if `label` is a baseline in the same style, which shows that it was a side too."""
        last = self._last
        if self.side or not last or polarity(label.text) != -PLAINLY or last.level != label.level:
            return None
        self._branches.add(last.text)
        self._titles.pop(last.level, None)
        self._set_title()
        return last.text

    def _add_side(self, label: Label) -> None:
        if self.unused:
            self._group = self.unused
            self._branches.discard(self.unused)
            self._titles.pop(PLAIN, None)
        self.side, self._side_level = label
        self._titles = {level: text for level, text in self._titles.items() if level < label.level or level == PLAIN}

    def _add_title(self, label: Label) -> None:
        if label.level < min(self._side_level, COLON):
            self.side = self._group = None
        if self.unused and self._last and self._last.level == label.level and not self.side:
            self._group = self.unused
        self._titles = {level: text for level, text in self._titles.items() if level < label.level}
        self._titles[label.level] = label.text

    def _set_title(self) -> None:
        parts = [*self._titles.values(), self._group]
        self.title = ", ".join(dict.fromkeys(filter(None, parts))) or None

    def add(self, label: Label) -> None:
        is_known_side = self.names_a_side(label.text)
        if is_known_side:
            self._add_side(label)
        elif self._stands_in_the_sides_place(label):
            self._add_side(label)
            self._branches.add(label.text)
        else:
            self._add_title(label)
        self.unused = None if is_known_side else label.text
        self._last = label
        self._last_has_rows = False
        self._set_title()


def _gist(line: str) -> str:
    """What a line says of the run below it. A program prints much that differs between two runs of the same thing."""
    if says_another_run(line) or (is_a_programs(line) and not _OF_THE_SETUP.search(line)):
        return ""
    text = _PASSING_FIGURE.sub("", _TAG.sub("", line[:200])).strip("#*:` ")
    return text if re.search(r"\w", text) else ""


class Sections:
    """Rows are repeats of each other only within one section, which is named by its first line.

    Lines that only repeat those above the last rows start no new one.
    """

    def __init__(self) -> None:
        self.pending: list[str] = []  # the lines since the last row
        self._current = ""
        self._lines: dict[str, set[str]] = {"": set()}

    def pass_over(self, line: str) -> None:
        if gist := _gist(line):
            self.pending.append(gist)

    def of_the_next_row(self) -> str:
        if self.pending:
            new = [line for line in self.pending if line not in self._lines[self._current]]
            if new:
                lines = set(self.pending)
                earlier = [name for name in list(self._lines)[-20:] if lines <= self._lines[name]]
                self._current = earlier[0] if earlier else self._free_name(new[0])
                self._lines.setdefault(self._current, lines)
            self.pending = []
        return self._current

    def _free_name(self, line: str) -> str:
        return line if line not in self._lines else f"{len(self._lines)}. {line}"
