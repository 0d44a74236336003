"""The `timings` object in llama-server's replies."""

from typing import Any

from kernelbook.logs import values
from kernelbook.logs.found import Found
from kernelbook.logs.rows import Row, Settings, Test
from kernelbook.logs.values import Unreadable

KEYS = {"prompt_n", "predicted_n"}
SPECULATIVE: Settings = {"speculative": 1}
SPECULATIVE_NOTE = "this run decoded speculatively, so its rate depends on the text as well as on the kernels"


def _tokens(fields: dict[str, Any], key: str) -> int:
    count = fields.get(key)
    return count if type(count) is int and 0 < count < 1e9 else 0


def _phase(fields: dict[str, Any], phase: str) -> Row | Unreadable:
    try:
        tokens = values.count(str(fields.get(f"{phase}_n")))
        rate = values.positive(values.number(str(fields.get(f"{phase}_per_second")), "."))
        values.positive(tokens)
    except Unreadable:
        return Unreadable(f"its {phase}_n or {phase}_per_second is missing or zero")
    cached = _tokens(fields, "cache_n")
    if phase == "prompt":
        test = Test("pp", tokens, 0, cached or None)
    else:
        test = Test("tg", 0, tokens, cached + _tokens(fields, "prompt_n") or None)
    return Row(test, rate, settings=SPECULATIVE if _tokens(fields, "draft_n") else {})


def add(fields: dict[str, Any], found: Found) -> None:
    found.add("timings", [_phase(fields, "prompt"), _phase(fields, "predicted")])
    if _tokens(fields, "draft_n"):
        found.note(SPECULATIVE_NOTE)
