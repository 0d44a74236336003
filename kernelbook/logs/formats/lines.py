"""Handing a line to the tool that printed it, of those whose results are one line each."""

import re
from itertools import pairwise

from kernelbook.logs.formats import backend_ops, hexagon, vulkan
from kernelbook.logs.formats.ollama import Ollama
from kernelbook.logs.formats.timings import Timings
from kernelbook.logs.found import Found
from kernelbook.logs.pasted.cells import undressed
from kernelbook.logs.values import Unreadable

# A line with none of these is no tool's, which is quicker to see than to try every form.
_MARKS = ("us/run", "):", " time", "usec", "profile-op", "Backend ", "Prompt:", " us", "(type", "Vulkan T")
_OLLAMA_MARKS = (" duration:", "eval count:", "eval cached:", "eval rate:")
_TIMING_MARKS = (" time", "Prompt:", "draft acceptance")
_ALL_MARKS = (*_MARKS, *_OLLAMA_MARKS, *_TIMING_MARKS)
_ONCE_A_LINE = ("us/run", "eval time", "profile-op")
_START = re.compile(rf"(?:prompt |generation )?eval time|profile-op |{backend_ops.HEAD.pattern}")


class Lines:
    def __init__(self, found: Found) -> None:
        self.found = found
        self.console, self.timings, self.ollama = backend_ops.Console(found), Timings(found), Ollama(found)

    def read(self, line: str) -> bool:
        """Whether `line` is one of theirs."""
        is_of_a_table = line.startswith('"') or (line.startswith("| ") and "eval time" not in line)
        if is_of_a_table or not (self.console.head or any(map(line.__contains__, _ALL_MARKS))):
            return False
        if "*" in line or "`" in line:
            line = undressed(line)
        if any(line.count(mark) > 1 for mark in _ONCE_A_LINE):  # a line end was lost
            starts = [found.start() for found in _START.finditer(line)][1:]
            were_read = [self._one(line[start:stop]) for start, stop in pairwise([0, *starts, len(line)])]
            return any(were_read)
        return self._one(line)

    def _one(self, line: str) -> bool:
        try:
            if "usec" in line or "profile-op" in line:
                return hexagon.read(line, self.found)
            if any(mark in line for mark in _OLLAMA_MARKS):
                return self.ollama.read(line)
            if any(mark in line for mark in _TIMING_MARKS) and self.timings.read(line):
                return True
            return ("us/run" not in line and vulkan.read(line, self.found)) or self.console.read(line)
        except Unreadable as error:
            self.found.add("", [error])
            return True

    def end(self) -> None:
        self.console.end()
        self.timings.end()
