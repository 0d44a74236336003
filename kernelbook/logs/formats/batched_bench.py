"""llama-batched-bench, which times several sequences together. Its rates are of all of them."""

from collections.abc import Mapping

from kernelbook.logs import values
from kernelbook.logs.rows import Row, Test

# By the table's names, with those of the jsonl. N_KV is the size of the whole cache, and so no depth.
FIELDS = {"PP": "pp", "TG": "tg", "B": "pl", "S_PP t/s": "speed_pp", "S_TG t/s": "speed_tg"}


def row(fields: Mapping[str, str], phase: str) -> Row:
    """`phase` is pp or tg. Each sequence generates after its own prompt."""
    prompt = values.count(fields["pp"])
    test = Test("pp", prompt, 0, 0) if phase == "pp" else Test("tg", 0, values.count(fields["tg"]), prompt)
    rate = values.figure(fields[f"speed_{phase}"], ".").value
    return Row(test, rate, settings={"sequences": values.count(fields["pl"])})
