"""The timing lines of llama-cli and llama-server."""

import re

from kernelbook.logs import values
from kernelbook.logs.formats.server import SPECULATIVE, SPECULATIVE_NOTE
from kernelbook.logs.found import Found
from kernelbook.logs.rows import Row, Test
from kernelbook.logs.values import NUMBER, Unreadable

_OWN_SIDE = "this run"  # beside a baseline that was added by hand
_TIMING = re.compile(rf"(prompt |generation )?eval time *+= *+({NUMBER}) *+ms */ *+(\d{{1,9}}) *+(?:tok|run)")
_RATE = re.compile(rf"token, *+({NUMBER}) *+(?:tokens per second|t/s)")
_BASELINE = re.compile(rf"\( ?vs\.? *+({NUMBER}) *+(?:t/s|tok/s)? *+([^()]{{0,60}}+)\)")
_BRIEF = re.compile(rf"Prompt: *+({NUMBER}) *+t/s *+\| *+Generation: *+({NUMBER}) *+t/s")
_OF_A_CONTEXT = re.compile(r"llama_perf_context_print|llama_print_timings")
_OVERHEAD = re.compile(r"\b(load|sample|sampling|samplers|total|unaccounted) time *=")


class Timings:
    def __init__(self, found: Found) -> None:
        self.found = found
        self.has_baselines = False

    def end(self) -> None:
        if self.has_baselines:
            for row in self.found.rows:
                if row.format == "timings":
                    row.side = row.side or _OWN_SIDE

    def read(self, line: str) -> bool:
        if brief := _BRIEF.search(line):
            phases = zip((values.PREFILL, values.DECODE), brief.groups(), strict=True)
            self.found.add("timings", [Row(test, values.figure(rate).value) for test, rate in phases])
        elif timing := _TIMING.search(line):
            if not (self.found.expects_totals and _OF_A_CONTEXT.search(line)):
                self.found.add("timings", self._rows(timing, line))
        elif re.search(r"eval time *+=|\[ Prompt:", line):
            raise Unreadable("its timing is cut off or damaged")
        elif overhead := _OVERHEAD.search(line):
            if overhead[1] == "total":
                self.found.expects_totals = False
        elif "draft acceptance" in line:
            self._mark_speculative()
        else:
            return False
        return True

    def _mark_speculative(self) -> None:
        """The line follows the two timings of its request."""
        for row in self.found.rows[-2:]:
            if row.format == "timings":
                row.settings = {**row.settings, **SPECULATIVE}
        self.found.note(SPECULATIVE_NOTE)

    def _rows(self, timing: re.Match[str], line: str) -> list[Row | Unreadable]:
        mark = values.decimal_mark(line[timing.start() :])
        milliseconds, tokens = values.number(timing[2], mark), int(timing[3])
        if not tokens or not milliseconds:
            raise Unreadable("it timed no tokens")
        test = Test("pp", tokens, 0, None) if timing[1] == "prompt " else Test("tg", 0, tokens, None)
        printed = _RATE.search(line)
        rate = values.number(printed[1], mark) if printed else tokens * 1e3 / milliseconds
        rows: list[Row | Unreadable] = []
        if baseline := _BASELINE.search(line, timing.end()):
            self.has_baselines = True
            value = values.positive(values.number(baseline[1], mark))
            rows.append(Row(test, value, side=baseline[2].strip() or "baseline"))
        elif re.search(r"\bvs\b|\(vs", line[timing.end() :]):
            rows.append(Unreadable("its baseline is cut off, or is not like (vs 536.00 master)"))
        return [*rows, Row(test, values.positive(rate))]
