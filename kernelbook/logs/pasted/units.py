"""What a label says of the figures beside it: their test, and their unit, which tells whether more is better."""

import re
from collections.abc import Sequence
from functools import lru_cache
from itertools import chain
from typing import NamedTuple

from kernelbook.logs import values
from kernelbook.logs.rows import TIMES, Call, Row, Test


class Unit(NamedTuple):
    name: str  # that of a row
    scale: float = 1  # of a figure, to that unit


TOKENS, RATE, TIME = Unit("t/s"), Unit("rate"), Unit("time")
_PER = r"(?: ?/ ?| per )"
_TIMES = [
    "(?-i:ns)",
    "(?-i:[uµμ]s)|usec|microseconds",
    "(?-i:ms)|msec|milliseconds",
    r"(?<![\dk]_)(?-i:s)|secs?|seconds",
]
_FORMS = {
    rf"t/s|tk/s|tok(?:en)?s?{_PER}s(?:ec|econd)?|tps|(?-i:TS)": TOKENS,
    **{rf"{prefix}FLOP/?S": Unit("GFLOPS", 1e3**power) for power, prefix in enumerate(["", *"kMGT"], -3)},
    **{rf"{prefix}B/s": Unit("GB/s", 1e3**power) for power, prefix in enumerate("MGT", -1)},
    "GiB/s": Unit("GB/s", 2**30 / 1e9),
    **{rf"(?:{name})(?:{_PER}[a-z]+)?": Unit("us", 1e3**power) for power, name in enumerate(_TIMES, -1)},
    r"(?-i:[a-z]{2,}/s)(?:ec)?|fps|[GT]OPS": RATE,
}
UNIT = rf"(?i:{'|'.join(_FORMS)})(?![^\W_]|[/'])"
_UNIT = re.compile(rf"(?<![^\W_]|[/'.-])(?!(?<=\d )(?:[mu]?s|sec\w*)\b(?!$)){UNIT}")  # in "30 s of audio", it is a size
_BETTER = r"(?:values? )?(?:is|are) better"
_WORDS = {
    rf"times?|latency|duration|elapsed|ttft|tpot|cycles|↓|t_(?:pp|tg)|(?:lower|less|smaller) {_BETTER}": TIME,
    rf"speed|throughput|(?<!acceptance )rate|bandwidth|(?:higher|more|larger) {_BETTER}": RATE,
}
_WORD = re.compile(rf"(?i)(?<![^\W_]|-)(?:{'|'.join(_WORDS)})(?![^\W_]|-)")
_NO_SPEED = re.compile(
    r"(?i)\b(ppl|perplexity|kld?|accuracy|quality|wer)\b|(?<![\d ]) ?\b[kmg]i?b\b(?!/)|(prompt|eval) (tokens|count)"
    r"|^(\w+ )?(v?ram|mem(ory)?|rss|bpw|power|energy|temp\w*|util\w*|accept\w*|loss|error|[vs]gprs?)(?![\w-])"
)
_TEST = re.compile(rf"(?i)(?<![^\W_]|[/-])(?:(?={values.TEST_START}){values.TEST}|{values.PHASE})(?![^\W_]|-)")
_IN_PASSING = re.compile(rf"(?<![\w.])[\d.,]+ ?{UNIT}|(?<!in )(?<![(\[])\bus\b")
_CAPTION = re.compile(rf"(?im)\b(?:in|are|all|units?:) ({UNIT})|(\w+ {_BETTER})")
_CALL = re.compile(rf"\b({values.OP})\(([^()]*=[^()]*)\)")


class Meaning(NamedTuple):
    test: Test | Call | None = None
    unit: Unit | None = None  # RATE or TIME, if only a word tells
    is_no_speed: bool = False
    rest: str = ""  # the label without its test and its unit

    @property
    def is_stated(self) -> bool:
        """Whether it has a unit, and more than a word such as latency."""
        return self.unit not in (None, RATE, TIME)


def unit_named(text: str) -> Unit | None:
    return next((unit for form, unit in (_FORMS | _WORDS).items() if re.fullmatch(form, text, re.IGNORECASE)), None)


@lru_cache(maxsize=4096)
def trimmed(text: str) -> str:
    """Without the marks that a word leaves behind when it is cut out."""
    words = re.sub(r"[(\[][ ,;]*[)\]]|(?<=[(\[])[ ,]+|[ ,]+(?=[)\]])", "", text).split()
    return re.sub(r"^[(\[]([^()\[\]]*)[)\]]$", r"\1", " ".join(words).strip("-\u2013\u2014:,_ "))


def _test_in(label: str) -> tuple[Test | Call | None, str]:
    """If it names just one. A phase beside it is a gloss, as in "pp512 (prefill)"."""
    if usual := values.named_test(label):
        return usual, ""
    if (call := _CALL.search(label)) and len(label) < 2000:
        return values.call(call[1], call[2]), label.replace(call[0], "")
    tests = {test for found in _TEST.finditer(label) if (test := values.named_test(found[0].strip()))}
    counted = {test for test in tests if test.n_prompt or test.n_gen}
    return (min(counted or tests), _TEST.sub("", label)) if len(counted or tests) == 1 else (None, label)


@lru_cache(maxsize=4096)
def meaning(label: str, has_test: bool = True) -> Meaning:
    """`has_test` says whether to look for one."""
    test, rest = _test_in(label) if has_test else (None, label)
    units = {unit_named(found) for found in _UNIT.findall(rest) or _WORD.findall(rest)}
    unit = units.pop() if len(units) == 1 else None
    is_no_speed = not unit and bool(_NO_SPEED.search(label))
    rest = _UNIT.sub("", _WORD.sub("", rest) if test else rest)
    return Meaning(test, unit, is_no_speed, label if rest == label else trimmed(rest))


def merged(meanings: Sequence[Meaning]) -> Meaning:
    """The first decides, but pp512 says more than prefill, and ms more than latency."""
    tests = sorted((one.test for one in meanings if one.test), key=lambda test: test in (values.PREFILL, values.DECODE))
    units = [one.unit for one in meanings if one.unit]
    alike = (one for one in units if one not in (RATE, TIME) and (one.name in TIMES) == (units[0].name in TIMES))
    return Meaning(next(iter(tests), None), next(chain(alike, units), None), any(one.is_no_speed for one in meanings))


def above(text: str) -> Meaning:
    """A sentence may speak of time in passing, so a unit counts only in a short line, and a word only at its start."""
    words = _IN_PASSING.sub("", text[:300]).split()
    said = meaning(" ".join(words))
    return said if said.is_stated and len(words) <= 8 else said._replace(unit=meaning(" ".join(words[:2])).unit)


def by_default(row: Row, hint: Unit | None, captions: set[Unit]) -> Unit | None:
    """A phase's name means tokens per second, unless a heading or a caption speaks of times."""
    if row.kind:
        return None if any(unit.name in TIMES for unit in (hint or TOKENS, *captions)) else TOKENS
    return hint or (min(captions) if len(captions) == 1 else None)


def captions_in(text: str) -> set[Unit]:
    """Anywhere in a log, such as "All figures are in ms"."""
    found = (_CAPTION.search(line) for line in text.split("\n") if not _NO_SPEED.search(line))
    units = {unit for caption in found if caption and (unit := unit_named(caption[1] or caption[2]))}
    return units - {RATE, TIME} or units


def give(row: Row, unit: Unit | None) -> None:
    """An op's FLOPS become its time, if its operations are known."""
    name, scale = unit or ("", 1)
    if name == "GFLOPS" and row.flops_per_run:
        name, scale = "us", row.flops_per_run / 1e3 / scale / row.value**2
    row.unit = TOKENS.name if unit == RATE and row.kind else name
    row.value, row.stddev = row.value * scale, row.stddev and row.stddev * scale
