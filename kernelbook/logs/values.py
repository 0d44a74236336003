"""Numbers, test names and ops, as logs and people spell them."""

import re
from functools import lru_cache

from kernelbook.errors import InputError
from kernelbook.logs.rows import Call, Test
from kernelbook.spelling import OP_NAMES, kind_of, outline, without_the_usual


class Unreadable(ValueError):
    """Something that was meant as a measurement. The message says why it gives no row."""


NUMBER = r"\d(?:\d{0,2}(?: \d{3}\b){1,3})?[\d.,'\u202f]{0,30}+(?:[eE][-+]?\d{1,3})?"
# A garbled plus-minus sign is question marks, or a few characters that are not ASCII, nor dashes or arrows.
_GARBLED = r"[^\x00-\x7f\u00d7\u2012-\u2015\u2190-\u21ff\u2212\u2248\u2794-\u27ff]{1,8}|\?{1,6}"
PLUS_MINUS = rf"(?:\+/?[-\u2212]|\$?\\pm\$?|&plusmn;|&#177;|{_GARBLED})"
SPREAD = re.compile(rf"\d ?{PLUS_MINUS} ?\d")
# A whole number before a unit may be the end of a heading, as in "pp 512 t/s".
_MEASURED = re.compile(rf"{SPREAD.pattern}|\d[.,]\d+ ?(t/s|tok\w*/s|tps|\wFLOPS|[uµμm]s\b|->)|\d ?[→⇒] ?\d|usec \d")
_PLAIN = re.compile(r"\d{1,15}(\.\d+)?")
_GROUPED = {
    mark: re.compile(rf"(\d+|[1-9]\d{{0,2}}(?:{re.escape(other)}\d{{3}})+)(?:{re.escape(mark)}(\d*))?(e.*)?", re.I)
    for mark, other in (".,", ",.")
}
TEST_START = r"(?:pp|tg)[ -]?\d"
# ik_llama.cpp writes a depth as the prompt that came before: tg32@pp512.
_DEPTH = r",? ?\(?(?:@ ?pp|@? ?d(?:epth)? ?=?) ?(\d{1,3}(?:,\d{3})+|\d{1,9}k?)\)?"
TEST = rf"(?:pp[ -]?(\d{{1,9}}))?(?: ?\+ ?(?=tg))?(?:tg[ -]?(\d{{1,9}}))?(?:{_DEPTH})?"
PREFILL, DECODE = Test.of("pp", None, None), Test.of("tg", None, None)
_PREFILL = r"prompt[ _](?:eval(?:uation)?|processing)|prompt|prefill|(?:s_)?pp"
PHASE = rf"{_PREFILL}|(?:token |text )?gen(?:eration)?|eval|decod(?:e|ing)|(?:s_)?tg"
OP = r"[A-Z][A-Z0-9_+]{1,80}"


def _readings(text: str) -> dict[str, float]:
    """The value under each decimal mark with which `text` is well formed."""
    text, found = re.sub(r"[ '\u202f]", "", text), {}
    for mark, form in _GROUPED.items():
        if parts := form.fullmatch(text):
            found[mark] = float(f"{re.sub('[.,]', '', parts[1])}.{parts[2] or 0}{parts[3] or ''}")
    return found


def decimal_mark(text: str) -> str | None:
    """The mark that the numbers in `text` use, if one of them settles it."""
    marks = (_readings(found) for found in re.findall(NUMBER, text))
    return next((next(iter(readings)) for readings in marks if len(readings) == 1), None)


def number(text: str, mark: str | None = None) -> float:
    """`mark` decides whether 1,187 is a thousand. Without it, 1.187 is not, since that is how programs write."""
    if mark != "," and _PLAIN.fullmatch(text):
        return float(text)
    readings = _readings(text)
    if len(set(readings.values())) > 1:
        if mark is None and "," in text:
            raise Unreadable(f"{text} may be {readings[',']:g} or {readings['.']:g}: write it as one of those")
        return readings[mark or "."]
    if not readings or (value := next(iter(readings.values()))) > 1e18:
        raise Unreadable(f"{text!r:.40} is not a number")
    return value


def positive(value: float) -> float:
    if not 1e-9 < value < 1e18:
        raise Unreadable(f"{value:g} is not a measurement")
    return value


def measurement(text: str, mark: str | None = None) -> float:
    return positive(number(text, mark))


def looks_measured(text: str) -> bool:
    """No heading or title does, however damaged its line is."""
    return bool(_MEASURED.search(text))


def count(text: object) -> int:
    """A whole number, also as a spreadsheet rewrites it."""
    if (digits := str(text)).isdecimal() and len(digits) < 13:
        return int(digits)
    if re.fullmatch(r"\d{1,4}[kK]", digits):
        return 1024 * int(digits[:-1])
    if found := re.fullmatch(r"(\d{1,12}|[1-9]\d{0,2}(?:[., ]\d{3}){1,3})(?:[.,]0{1,2})?", str(text).strip()):
        return int(re.sub(r"\D", "", found[1]))
    raise Unreadable(f"{text!r:.40} is not a count")


def counted_test(n_prompt: int, n_gen: int, depth: int) -> Test:
    if not n_prompt and not n_gen:
        raise Unreadable("it has no tokens")
    return Test("pp+tg" if n_prompt and n_gen else "pp" if n_prompt else "tg", n_prompt, n_gen, depth)


_TEST = re.compile(TEST, re.IGNORECASE)


@lru_cache(maxsize=4096)
def named_test(text: str) -> Test | None:
    if (found := _TEST.fullmatch(text)) and (int(found[1] or 0) or int(found[2] or 0)):
        return counted_test(int(found[1] or 0), int(found[2] or 0), count(found[3] or 0))
    if re.fullmatch(PHASE, text.lower()):
        return PREFILL if re.fullmatch(_PREFILL, text.lower()) else DECODE
    return None


_REPLAYED = re.compile(r"sources=(\w+)\[(\d{1,12}),(\d{1,12}),1,1\],(\w+)\[\d+,(\d{1,12}),1,1\]")


@lru_cache(maxsize=4096)
def call(op: str, params: str) -> Call:
    """From test-backend-ops' spelling."""
    if len(params) > 2000:
        raise Unreadable("its op has too many parameters")
    params, kind = params.replace(" ", ""), kind_of(op)
    if kind not in OP_NAMES:
        return Call(op, params)
    if kind == "MUL_MAT" and (found := _REPLAYED.search(params)):
        params = "type_a={0},type_b={3},m={2},n={4},k={1}".format(*found.groups())
    params = without_the_usual(params)
    try:
        sizes = outline(kind, params)
        flops = int(positive(sizes.flops))
    except (InputError, Unreadable, OverflowError):
        return Call(op, params)  # its time can still be compared
    return Call(op, params, sizes.weight_type, sizes.rows, sizes.tokens, sizes.k, flops)
