"""llama-sweep-bench, which times a prompt and a generation at each depth of one context."""

from collections.abc import Mapping

from kernelbook.logs import values
from kernelbook.logs.rows import Row, Test

# By the table's names, with those of the jsonl.
FIELDS = {"PP": "pp", "TG": "tg", "N_KV": "n_kv", "S_PP t/s": "speed_pp", "S_TG t/s": "speed_tg"}


def row(fields: Mapping[str, str], phase: str) -> Row:
    """`phase` is pp or tg."""
    tokens, depth = values.count(fields[phase]), values.count(fields["n_kv"])
    test = Test("pp", tokens, 0, depth) if phase == "pp" else Test("tg", 0, tokens, depth)
    return Row(test, values.figure(fields[f"speed_{phase}"], ".").value)
