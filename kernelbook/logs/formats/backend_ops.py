"""The console output of `test-backend-ops perf`."""

import re
from typing import NamedTuple

from kernelbook.logs import values
from kernelbook.logs.found import Found
from kernelbook.logs.rows import Row, Settings
from kernelbook.logs.values import NUMBER, Unreadable

HEAD = re.compile(r"(?<![\w+])([A-Z][A-Z0-9_+]{1,60}+)\(([^()]{0,2000}+)\):")
_CUT_HEAD = re.compile(r"\s*+[A-Z][A-Z0-9_+]{1,60}+\(type\w*+=[^()]*+\)?")
_TIME = re.compile(rf"runs *+- *+({NUMBER}|-?nan|inf) *+us/run")
_RETYPED = re.compile(r"\):\s*\d+(?:[.,]\d| ?(?:\w?FLOPS|[uµm]s|[-=]>|→))")  # as a list, with no count of runs
_MARKS = ("us/run", "):", "Backend ", "(type")
_BACKEND = re.compile(r"\s*Backend \d+/\d+:? \(?([^\s()]{1,60})")


class _Head(NamedTuple):
    op: str
    params: str
    line: int


class Console:
    """A backend's log lines may come between an op and its figures."""

    def __init__(self, found: Found) -> None:
        self.found = found
        self.backend: Settings = {}
        self.head: _Head | None = None  # an op whose figures have not come yet

    def end(self) -> None:
        if self.head:
            self.found.note("no row, since this op has no figures: the run was cut off, or failed", self.head.line)
        self.head = None

    def _add(self, time: str) -> None:
        if not self.head:
            raise Unreadable("no op stands before its figures")
        head, self.head = self.head, None
        has_decimal_comma = time[-3:-2] == ","
        value = values.measurement(time, "," if has_decimal_comma else None)
        self.found.add("console", Row(values.call(head.op, head.params), value, "us", settings=self.backend))

    def read(self, line: str) -> bool:
        if not self.head and not any(map(line.__contains__, _MARKS)):
            return False
        if backend := _BACKEND.match(line):
            self.end()
            self.backend = {"backend": backend[1]}
            return True
        head, time = HEAD.search(line), _TIME.search(line)
        if head:
            self.end()
            if not time and _RETYPED.search(line):
                return False
            self.head = _Head(head[1], head[2], self.found.line)
        if time:
            self._add(time[1])
        elif self.head and "not supported" in line:
            self.head = None
        elif self.head and head and re.search(r"\b(OK|FAIL)\s*$", line):
            self.head = None
            raise Unreadable("a test has no timing: run test-backend-ops in its perf mode")
        elif "us/run" in line and re.search(r"\d runs", line):
            raise Unreadable("its time is damaged")
        elif _CUT_HEAD.fullmatch(line):
            raise Unreadable("this op is cut off")
        return bool(head or time)
