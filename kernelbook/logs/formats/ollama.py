"""The figures that `ollama run --verbose` prints after a reply."""

import re

from kernelbook.logs import values
from kernelbook.logs.found import Found
from kernelbook.logs.rows import Row, Test
from kernelbook.logs.values import NUMBER, Unreadable

_LINE = re.compile(r"\b(total|load|prompt eval|eval) (duration|count|cached|rate): *(.*)")


class Ollama:
    def __init__(self, found: Found) -> None:
        self.found = found
        self.counts: dict[str, int] = {}  # by phase, until its rate comes

    def read(self, line: str) -> bool:
        if not (found := _LINE.search(line)):
            return False
        phase, what, rest = found.groups()
        if what == "count":
            self.counts[phase] = values.count(rest.partition(" ")[0])
        elif what == "rate":
            tokens = self.counts.pop(phase, None) or None
            if not (rate := re.match(rf"({NUMBER}) *tokens/s", rest)):
                raise Unreadable("its rate is cut off or damaged")
            test = Test("pp", tokens, 0, 0) if phase == "prompt eval" else Test("tg", 0, tokens, 0)
            self.found.add("ollama", [Row(test, values.figure(rate[1]).value)])
        return True
