"""The rates of one prompt and its reply, from llama-cli, llama-server and `ollama run --verbose`."""

import re
from typing import Any

from kernelbook.logs import values
from kernelbook.logs.found import Found
from kernelbook.logs.rows import Row, Settings, Test
from kernelbook.logs.values import NUMBER, Unreadable

JSON_KEYS = {"prompt_n", "predicted_n"}
_SPECULATIVE: Settings = {"speculative": 1}
_SPECULATIVE_NOTE = "this run decoded speculatively, so its rate depends on the text as well as on the kernels"
_OWN_SIDE = "this run"  # beside a baseline that was added by hand
_TIMING = re.compile(rf"(prompt |generation )?eval time *+= *+({NUMBER}) *+ms */ *+(\d{{1,9}}) *+(?:tok|run)")
_RATE = re.compile(rf"token, *+({NUMBER}) *+(?:tokens per second|t/s)")
_BASELINE = re.compile(rf"\( ?vs\.? *+({NUMBER}) *+(?:t/s|tok/s)? *+([^()]{{0,60}}+)\)")
_BRIEF = re.compile(rf"Prompt: *+({NUMBER}) *+t/s *+\| *+Generation: *+({NUMBER}) *+t/s")
_PROGRESS = {
    "pp": re.compile(rf"prompt processing, n_tokens = *(\d{{1,9}}), .{{1,60}} s / ({NUMBER}) tokens per second"),
    "tg": re.compile(rf"n_(?:decoded|gen) = *(\d{{1,9}}), tg = *({NUMBER}) t/s"),
}
_TASK = re.compile(r"id +\d+ \| task \d+")
_OF_A_CONTEXT = re.compile(r"llama_perf_context_print|llama_print_timings")
_OVERHEAD = re.compile(r"\b(load|sample|sampling|samplers|total|unaccounted) time *=")
_OLLAMA = re.compile(r"\b(total|load|prompt eval|eval) (duration|count|cached|rate): *(.*)")


def _tokens(fields: dict[str, Any], key: str) -> int:
    """Or 0, if it gives no such count."""
    try:
        return values.count(fields.get(key))
    except Unreadable:
        return 0


def _phase(fields: dict[str, Any], phase: str) -> Row | Unreadable:
    tokens = _tokens(fields, f"{phase}_n")
    try:
        rate = values.positive(values.number(str(fields.get(f"{phase}_per_second")), "."))
        values.positive(tokens)
    except Unreadable:
        return Unreadable(f"its {phase}_n or {phase}_per_second is missing or zero")
    cached = _tokens(fields, "cache_n")
    if phase == "prompt":
        test = Test.of("pp", tokens, cached or None)
    else:
        test = Test.of("tg", tokens, cached + _tokens(fields, "prompt_n") or None)
    return Row(test, rate, settings=_SPECULATIVE if _tokens(fields, "draft_n") else {})


def add_json(fields: dict[str, Any], found: Found) -> None:
    """The `timings` object in a reply of the server."""
    found.add("timings", [_phase(fields, "prompt"), _phase(fields, "predicted")])
    if _tokens(fields, "draft_n"):
        found.note(_SPECULATIVE_NOTE)


class Timings:
    """llama.cpp's own lines."""

    def __init__(self, found: Found) -> None:
        self.found = found
        self.has_baselines = False

    def end(self) -> None:
        if self.has_baselines:
            for row in self.found.rows:
                if row.format == "timings":
                    row.side = row.side or _OWN_SIDE

    def read(self, line: str) -> bool:
        if not (" time" in line or "Prompt:" in line or "draft acceptance" in line):
            return False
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
                row.settings = {**row.settings, **_SPECULATIVE}
        self.found.note(_SPECULATIVE_NOTE)

    def _rows(self, timing: re.Match[str], line: str) -> list[Row | Unreadable]:
        mark = values.decimal_mark(line[timing.start() :])
        milliseconds, tokens = values.number(timing[2], mark), int(timing[3])
        if not tokens or not milliseconds:
            raise Unreadable("it timed no tokens")
        test = Test.of("pp" if timing[1] == "prompt " else "tg", tokens, None)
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


class Progress:
    """The server prints a task's mean rate so far every few seconds. A later line, or a closing one, replaces it."""

    def __init__(self, found: Found) -> None:
        self.found = found
        self.task = ""  # older builds name it once, above its timings
        self.latest: dict[tuple[str, str], Row] = {}  # by task and phase
        self.replaced: set[int] = set()

    def _replace(self, phase: str, tokens: int) -> None:
        """With fewer tokens, it is a task of the same number in another run."""
        last = self.latest.pop((self.task, phase), None)
        if last and (last.n_prompt or last.n_gen) <= tokens and not self.found.is_under_a_label:
            self.replaced.add(id(last))

    def read(self, line: str) -> bool:
        if "| task " in line and (task := _TASK.search(line)):
            self.task = task[0]
        if self.latest and (timing := _TIMING.search(line)):
            self._replace("pp" if timing[1] == "prompt " else "tg", int(timing[3]))
        for phase, form in _PROGRESS.items() if " = " in line else ():
            if (progress := form.search(line)) and (tokens := int(progress[1])):
                row = Row(Test.of(phase, tokens, None), values.figure(progress[2]).value)
                self._replace(phase, tokens)
                self.latest[self.task, phase] = row
                self.found.add("timings", [row])
                return True
        return False

    def end(self) -> None:
        self.found.rows = [row for row in self.found.rows if id(row) not in self.replaced]


class Ollama:
    def __init__(self, found: Found) -> None:
        self.found = found
        self.counts: dict[str, int] = {}  # by phase, until its rate comes

    def read(self, line: str) -> bool:
        if ("eval " not in line and " duration:" not in line) or not (found := _OLLAMA.search(line)):
            return False
        phase, what, rest = found.groups()
        if what == "count":
            self.counts[phase] = values.count(rest.partition(" ")[0])
        elif what == "rate":
            tokens = self.counts.pop(phase, None) or None
            if not (rate := re.match(rf"({NUMBER}) *tokens/s", rest)):
                raise Unreadable("its rate is cut off or damaged")
            test = Test.of("pp" if phase == "prompt eval" else "tg", tokens, 0)
            self.found.add("ollama", [Row(test, values.figure(rate[1]).value)])
        return True
