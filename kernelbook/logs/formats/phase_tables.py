"""llama-sweep-bench and llama-batched-bench, which time a prompt and a generation in each line.

A sweep does so at each depth of one context. A batch has several sequences, and its rates are of all of them.
"""

from collections.abc import Mapping
from contextlib import suppress
from math import isclose
from typing import Any

from kernelbook.logs import values
from kernelbook.logs.formats.preamble import PRINTED_SETTINGS
from kernelbook.logs.found import Found
from kernelbook.logs.pasted.cells import Line
from kernelbook.logs.rows import Row, Settings, Test
from kernelbook.logs.setting_names import setting_value
from kernelbook.logs.values import Unreadable

JSON_KEYS = {"speed_pp", "speed_tg"}
# By the table's names, with those of the jsonl.
_IN_BOTH = {"PP": "pp", "TG": "tg", "N_KV": "n_kv", "S_PP t/s": "speed_pp", "S_TG t/s": "speed_tg"}
_FIELDS = _IN_BOTH | {"B": "pl", "T_PP s": "t_pp"}


def _sharing(fields: Mapping[str, str], row: Row) -> Settings:
    """With -pps all the sequences have one prompt, which shows in its time or in the size of the cache."""
    prompt, reply, sequences = (values.count(fields[name]) for name in ("pp", "tg", "pl"))
    if sequences == 1 or not prompt:
        return {}
    if fields["n_kv"] == str(prompt + sequences * reply):
        return {"is_pp_shared": 1} if row.kind == "pp" else {"shared_cache": 1}
    with suppress(Unreadable):  # the time may have been cut out
        if row.kind == "pp" and isclose(values.number(fields["t_pp"], ".") * row.value, prompt, rel_tol=0.05):
            return {"is_pp_shared": 1}
    return {}


def _row(fields: Mapping[str, str], phase: str, is_batched: bool) -> Row:
    tokens = values.count(fields[phase])
    if not is_batched:
        test = Test.of(phase, tokens, depth=values.count(fields["n_kv"]))
        return Row(test, values.measurement(fields[f"speed_{phase}"], "."))
    # Here N_KV is the size of the whole cache. Each sequence generates after its own prompt.
    test = Test.of(phase, tokens, depth=0 if phase == "pp" else values.count(fields["pp"]))
    row = Row(test, values.measurement(fields[f"speed_{phase}"], "."))
    row.settings = {"sequences": values.count(fields["pl"])}
    row.preamble = _sharing(fields, row)
    return row


def add_record(record: Mapping[str, Any], found: Found, line: int | None = None) -> None:
    """One line, by the names of the jsonl."""
    fields = {name: str(record.get(name)) for name in _FIELDS.values()}
    for name in PRINTED_SETTINGS:
        if name in record:
            found.describe(name, setting_value(name, record[name]))
    for phase in ("pp", "tg"):
        with found.noting(line):
            if fields[phase] != "0":
                found.add("sweep", _row(fields, phase, is_batched="pl" in record), line)
    found.expects_totals = True


def add_line(header: list[str], line: Line, found: Found) -> bool:
    """Whether it is of one of their tables."""
    if is_theirs := all(header.count(name) == 1 for name in _IN_BOTH):
        add_record(dict(zip((_FIELDS.get(name, name) for name in header), line.cells, strict=True)), found, line.number)
    return is_theirs
