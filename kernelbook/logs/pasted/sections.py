"""What stands between tables. Rows are repeats of each other only within one section."""

import re

from kernelbook.logs.pasted.cells import undressed

_ANOTHER_RUN = re.compile(
    r"(and )?(once )?again|re-?run|repeat(ed)?|(first|second|third|another|next) (run|try)"
    r"|(run|try|trial|round|pass|iteration) #?\d+((/| of )\d+)?"
)
_PROGRAMS_LINE = re.compile(r"[a-z]\w*_\w+ ?:|(main|slot|srv|load|ggml-hex|llama-bench|sampler)\b.*:|[\d.]+ [IWDE] ")
_OF_THE_SETUP = re.compile(r"\b(device|gpu|build|system_info|flash_attn|n_ubatch|n_batch)\b", re.IGNORECASE)
_PASSING_FIGURE = re.compile(r"[\d.]+ ?(Mi?B|Gi?B|ms)\b|^[\d.]+ [IWDE] ")
_MARKUP = re.compile(r"</?\w+>")


def says_another_run(line: str) -> bool:
    """Such as "Run 2", which shows that the same thing was measured again."""
    return bool(_ANOTHER_RUN.fullmatch(undressed(line).strip("#:.-= ").lower()))


def is_a_programs(line: str) -> bool:
    return bool(_PROGRAMS_LINE.match(line))


def _gist(line: str) -> str:
    """What a line says of the run below it. A program prints much that differs between two runs of the same thing."""
    if says_another_run(line) or (is_a_programs(line) and not _OF_THE_SETUP.search(line)):
        return ""
    text = _PASSING_FIGURE.sub("", _MARKUP.sub("", line[:200])).strip("#*:` ")
    return text if re.search(r"\w", text) else ""


class Sections:
    """A section is named by its first line. Lines that only repeat those above the last rows start no new one."""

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
