"""The rates of one prompt and its reply, from llama-cli, llama-server and `ollama run --verbose`."""

import re
from typing import Any

from kernelbook.logs import values
from kernelbook.logs.found import Found
from kernelbook.logs.rows import Row, Settings, Test, amend
from kernelbook.logs.values import NUMBER, Unreadable

JSON_KEYS = {"prompt_n", "predicted_n"}
_SPECULATIVE: Settings = {"speculative": 1}
_SPECULATIVE_NOTE = "this run decoded speculatively, so its rate depends on the text as well as on the kernels"
_OWN_SIDE = "this run"  # beside a baseline that was added by hand
_TIMING = re.compile(rf"(prompt |generation )?eval time *+= *+({NUMBER}) *+ms */ *+(\d{{1,9}}) *+(?:tok|run)")
_RATE = re.compile(rf"token, *+({NUMBER}) *+(?:tokens per second|t/s)")
_BASELINE = re.compile(rf"\( ?vs\.? *+({NUMBER}) *+(?:t/s|tok/s)? *+([^()]{{0,60}}+)\)")
_BRIEF = re.compile(rf"Prompt: *+({NUMBER}) *+t/s *+\| *+Generation: *+({NUMBER}) *+t/s")
_PROGRESS = re.compile(
    rf"n_(tokens|decoded|gen) = *(\d{{1,9}}), (?:progress.{{1,40}} s /|tg =) *({NUMBER}) (?:t/s|tokens per second)"
)
_MARKS = (" time", "Prompt:", "draft acceptance", ", tg =", ", progress =")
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


def add_json(fields: dict[str, Any], found: Found) -> None:
    """The `timings` object in a reply of the server."""
    cached, is_speculative = _tokens(fields, "cache_n"), _tokens(fields, "draft_n")
    for name, phase, depth in (("prompt", "pp", cached), ("predicted", "tg", cached + _tokens(fields, "prompt_n"))):
        with found.noting():
            if not (tokens := _tokens(fields, f"{name}_n")) or not (rate := fields.get(f"{name}_per_second")):
                raise Unreadable(f"its {name}_n or {name}_per_second is missing or zero")
            row = Row(Test.of(phase, tokens, depth or None), values.measurement(str(rate), "."))
            row.settings = _SPECULATIVE if is_speculative else {}
            found.add("timings", row)
    if is_speculative:
        found.note(_SPECULATIVE_NOTE)


class Timings:
    """llama.cpp's own lines. The server also prints a task's mean rate so far, every few seconds."""

    def __init__(self, found: Found) -> None:
        self.found = found
        self.has_baselines = False
        self.task = ""  # older builds name it once, above its timings
        self.progress: dict[tuple[str, str], Row] = {}  # the latest, by task and phase
        self.replaced: set[int] = set()

    def end(self) -> None:
        self.found.rows = [row for row in self.found.rows if id(row) not in self.replaced]
        if self.has_baselines:
            own = (row for row in self.found.rows if row.format == "timings" and "baseline" not in row.labels)
            amend(own, "labels", {"baseline": _OWN_SIDE})

    def read(self, line: str) -> bool:
        if "| task " in line and (task := _TASK.search(line)):
            self.task = task[0]
        if not any(map(line.__contains__, _MARKS)):
            return False
        if brief := _BRIEF.search(line):
            self.found.add("timings", Row(values.PREFILL, values.measurement(brief[1])))
            self.found.add("timings", Row(values.DECODE, values.measurement(brief[2])))
        elif (so_far := _PROGRESS.search(line)) and int(so_far[2]):
            phase = "pp" if so_far[1] == "tokens" else "tg"
            self.progress[self.task, phase] = self._add(phase, int(so_far[2]), values.measurement(so_far[3]))
        elif timing := _TIMING.search(line):
            if not (self.found.expects_totals and _OF_A_CONTEXT.search(line)):
                self._add_timing(timing, line)
        elif re.search(r"eval time *+=|\[ Prompt:", line):
            raise Unreadable("its timing is cut off or damaged")
        elif overhead := _OVERHEAD.search(line):
            self.found.expects_totals &= overhead[1] != "total"
        elif "draft acceptance" in line:  # it follows the two timings of its request
            amend((row for row in self.found.rows[-2:] if row.format == "timings"), "settings", _SPECULATIVE)
            self.found.note(_SPECULATIVE_NOTE)
        else:
            return False
        return True

    def _add(self, phase: str, tokens: int, rate: float) -> Row:
        """It replaces its task's progress line. With fewer tokens, it is of a task of that number in another run."""
        last = self.progress.pop((self.task, phase), None)
        is_unbroken = not (self.found.outline.new_headings or self.found.outline.new_lines)
        if (
            last
            and (last.n_prompt or last.n_gen) <= tokens
            and is_unbroken
            and last.labels is self.found.outline.labels
        ):
            self.replaced.add(id(last))
        self.found.add("timings", row := Row(Test.of(phase, tokens, None), values.positive(rate)))
        return row

    def _add_timing(self, timing: re.Match[str], line: str) -> None:
        mark = values.decimal_mark(line[timing.start() :])
        milliseconds, tokens = values.number(timing[2], mark), int(timing[3])
        if not tokens or not milliseconds:
            raise Unreadable("it timed no tokens")
        phase, printed = "pp" if timing[1] == "prompt " else "tg", _RATE.search(line)
        if baseline := _BASELINE.search(line, timing.end()):
            self.has_baselines = True
            row = Row(Test.of(phase, tokens, None), values.measurement(baseline[1], mark))
            row.labels = {"baseline": baseline[2].strip() or "baseline"}
            self.found.add("timings", row)
        elif re.search(r"\bvs\b|\(vs", line[timing.end() :]):
            self.found.note("no row, since its baseline is cut off, or is not like (vs 536.00 master)")
        self._add(phase, tokens, values.number(printed[1], mark) if printed else tokens * 1e3 / milliseconds)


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
            self.found.add("ollama", Row(test, values.measurement(rate[1])))
        return True
