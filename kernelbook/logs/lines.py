"""Results that are one line each: test-backend-ops' console, timing lines, and per-op profiles."""

import re
from itertools import pairwise

from kernelbook.logs import values
from kernelbook.logs.cells import undressed
from kernelbook.logs.found import Found
from kernelbook.logs.rows import Call, Row, Settings, Test
from kernelbook.logs.values import NUMBER, Unreadable

OWN_SIDE = "this run"  # beside a baseline that was added by hand
_MARKS = ("us/run", "):", " time", "usec", "profile-op", "Backend ", "Prompt:", " us", "(type")

_HEAD = re.compile(r"(?<![\w+])([A-Z][A-Z0-9_+]{1,60}+)\(([^()]{0,2000}+)\):")
_CUT_HEAD = re.compile(r"\s*+[A-Z][A-Z0-9_+]{1,60}+\(type\w*+=[^()]*+\)?")
_START = re.compile(rf"(?:prompt |generation )?eval time|profile-op |{_HEAD.pattern}")
_TIME = re.compile(rf"runs *+- *+({NUMBER}|-?nan|inf) *+us/run")
_TIMING = re.compile(rf"(prompt |generation )?eval time *+= *+({NUMBER}) *+ms */ *+(\d{{1,9}}) *+(?:tok|run)")
_RATE = re.compile(rf"token, *+({NUMBER}) *+(?:tokens per second|t/s)")
_BASELINE = re.compile(rf"\( ?vs\.? *+({NUMBER}) *+(?:t/s|tok/s)? *+([^()]{{0,60}}+)\)")
_BRIEF = re.compile(rf"Prompt: *+({NUMBER}) *+t/s *+\| *+Generation: *+({NUMBER}) *+t/s")
_PROFILE = re.compile(r"(?:profile-op |ggml-hex: (?:HTP\d )?)([A-Z][A-Z0-9_+]{1,80}+) ?[|:]")
_USEC = re.compile(r"(?<![\w])(?:op-)?usec (\d{1,12}) (?:op-)?cyc")
_DIMS = re.compile(r"(?:\d{1,12}(?::\d{1,12}){0,3}!?(?: x | -> |$))++")
_KERNEL = re.compile(r"\|([\w-]{1,30}) vtcm (\d{1,12})")
_VULKAN = re.compile(rf"\b([A-Z][A-Z0-9_]{{1,60}}+)((?:[ (][^:]{{0,200}}+)?): \d{{1,9}} x ({NUMBER}) us")


class Lines:
    def __init__(self, found: Found) -> None:
        self.found = found
        self.backend: Settings = {}
        self.head: tuple[str, str, int] | None = None  # an op whose figures have not come yet
        self.has_baselines = False

    def read(self, line: str) -> bool:
        """Whether `line` is one of these."""
        if line.startswith('"') or (line.startswith("| ") and "eval time" not in line):
            return False
        if not (self.head or any(map(line.__contains__, _MARKS))):
            return False
        if "*" in line or "`" in line:
            line = undressed(line)
        if any(line.count(mark) > 1 for mark in ("us/run", "eval time", "profile-op")):  # a line end was lost
            starts = [found.start() for found in _START.finditer(line)][1:]
            return sum(self._one(line[start:stop]) for start, stop in pairwise([0, *starts, len(line)])) > 0
        return self._one(line)

    def _one(self, line: str) -> bool:
        try:
            if "usec" in line or "profile-op" in line:
                return self._profile(line)
            if "eval time" in line or "Prompt:" in line:
                return self._timing(line)
            return ("us/run" not in line and self._vulkan(line)) or self._console(line)
        except Unreadable as error:
            self.found.add("", [error])
            return True

    def end(self) -> None:
        if self.head:
            self.found.note("no row, since this op has no figures: the run was cut off, or failed", self.head[2])
        self.head = None

    def _console(self, line: str) -> bool:
        if backend := re.match(r"\s*Backend \d+/\d+:? \(?([^\s()]{1,60})", line):
            self.end()
            self.backend = {"backend": backend[1]}
            return True
        head, time = _HEAD.search(line), _TIME.search(line)
        if head:
            self.end()
            self.head = head[1], head[2], self.found.line
        if time:
            if not self.head:
                raise Unreadable("no op stands before its figures")
            (op, params, _), self.head = self.head, None
            value = values.figure(time[1], None if time[1][-3:-2] != "," else ",").value
            self.found.add("console", [Row(values.call(op, params), us_per_run=value, settings=self.backend)])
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

    def _timing(self, line: str) -> bool:
        if brief := _BRIEF.search(line):
            phases = zip((values.PREFILL, values.DECODE), brief.groups(), strict=True)
            self.found.add("timings", [Row(test, values.figure(rate).value) for test, rate in phases])
            return True
        if not (timing := _TIMING.search(line)):
            if re.search(r"eval time *+=|\[ Prompt:", line):
                raise Unreadable("its timing is cut off or damaged")
            return False
        mark, tokens = values.decimal_mark(line[timing.start() :]), int(timing[3])
        milliseconds = values.number(timing[2], mark)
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
        self.found.add("timings", [*rows, Row(test, values.positive(rate))])
        return True

    def _profile(self, line: str) -> bool:
        if not (op := _PROFILE.search(line)):
            if "profile-op" in line:
                raise Unreadable("its profile is cut off or damaged")
            return False
        if op[1] == "OPBATCH":  # a total of other lines
            return True
        fields, time = re.split(r"\|| : ", line[op.end() :]), _USEC.search(line)
        place = next((n for n, field in enumerate(fields[:-1]) if _DIMS.fullmatch(field.strip())), None)
        if not time or place is None:
            raise Unreadable("its profile is cut off or damaged")
        kernel = _KERNEL.search(line)
        details: Settings = {"kernel": kernel[1], "vtcm_bytes": int(kernel[2])} if kernel else {}
        test = _profiled(op[1], fields[place].strip(), fields[place + 1].strip())
        # The clock counts whole microseconds, so 0 is under one.
        self.found.add("profile", [Row(test, us_per_run=int(time[1]) or 0.5, details=details)])
        return True

    def _vulkan(self, line: str) -> bool:
        if not (found := _VULKAN.search(line)):
            return False
        sizes = re.fullmatch(r"(?:(\w+) )?m=(\d+) n=(\d+) k=(\d+)", found[2].strip())
        if sizes and found[1] in ("MUL_MAT", "MUL_MAT_VEC"):
            test = values.call(
                "MUL_MAT", f"type_a={sizes[1]}," * bool(sizes[1]) + "m={1},n={2},k={3}".format(*sizes.groups())
            )
        else:
            test = Call(found[1], ",".join(found[2].split()) if found[2][:1] != "(" else found[2][1:-1])
        self.found.add("profile", [Row(test, us_per_run=values.figure(found[3], ".").value)])
        return True


def _profiled(op: str, dims: str, types: str) -> Call:
    """Dims are innermost first, so a product reads k:m x k:n."""
    inputs = [
        [*map(int, one.rstrip("!").split(":")), 1, 1, 1][:4] for one in dims.partition(" -> ")[0].split(" x ") if one
    ]
    kinds, names = types.partition(" -> ")[0].split(" x "), op.split("+")
    if len(inputs) == len(kinds) > names.count("MUL_MAT") and all(map(all, inputs)) and len(inputs) > 1:
        (k, m, *batch), (_, n, *slices), both = inputs[0], inputs[1], f"type_a={kinds[0]},type_b={kinds[1]}"
        if names[0] == "MUL_MAT":
            rows = "+".join(str(weight[1]) for weight in [inputs[0], *inputs[2 : 1 + names.count("MUL_MAT")]])
            repeat = [own // shared for own, shared in zip(slices, batch, strict=True)]
            return values.call(op, f"{both},m={rows},n={n},k={k},bs={batch},nr={repeat}")
        if op == "MUL_MAT_ID" and len(inputs) == 3:
            used, tokens = inputs[2][:2]
            return values.call(op, f"{both},n_mats={batch[0]},n_used={used},b={n < used:d},m={m},n={tokens},k={k}")
        if op == "FLASH_ATTN_EXT" and len(inputs) > 2:
            heads = f"nh={slices[0]},nr23=[{batch[0] // slices[0]},{batch[1]}]"
            return values.call(
                op, f"hsk={k},hsv={inputs[2][0]},{heads},kv={n},nb={m},type_K={kinds[1]},type_V={kinds[2]}"
            )
    return Call(op, f"{dims}, {types}"[:300])
