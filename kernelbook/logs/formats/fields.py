"""A result of llama-bench or test-backend-ops with named fields. They go by name, since formats drift."""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from kernelbook.logs import values
from kernelbook.logs.found import Found
from kernelbook.logs.rows import Row
from kernelbook.logs.setting_names import setting_name, settings_and_details
from kernelbook.logs.values import Unreadable
from kernelbook.text import plain

_OF_A_RESULT = {"avg_ts", "avg_ns", "time_us", "test_mode"}
_NOT_SETTINGS = {
    *("", "id", "rowid", "build_commit", "build_number", "test_time", "test", "n_prompt", "n_gen", "n_depth"),
    *("stddev_ts", "samples_ts", "stddev_ns", "samples_ns", "op_name", "op_params", "supported", "passed"),
    *("error_message", "flops", "bandwidth_gb_s", "memory_kb", "n_runs", *_OF_A_RESULT),
}


@lru_cache(maxsize=64)
def _names(header: tuple[str, ...]) -> list[str]:
    return [setting_name(plain(name), _NOT_SETTINGS) for name in header]


def _number(record: dict[str, Any], name: str) -> float:
    cell = str(record.get(name) or 0)
    try:
        return values.number(cell, "," if cell.count(",") == 1 and "." not in cell else ".")
    except Unreadable:
        raise Unreadable(f"{name} is {cell!r:.40}") from None


def _op(record: dict[str, Any]) -> Row:
    if not (time := _number(record, "time_us")):
        raise Unreadable("it has no timing: run test-backend-ops in its perf mode, with --output console or sql")
    if not re.fullmatch(values.OP, op := str(record["op_name"])):
        raise Unreadable(f"{op!r:.40} is not an op")
    return Row(values.call(op, plain(str(record.get("op_params", "")))), values.positive(time), "us")


def _rate(record: dict[str, Any]) -> Row:
    counts = record.get("n_prompt"), record.get("n_gen"), record.get("n_depth", 0)
    if not (test := values.named_test(str(record.get("test")))) and None in counts:
        raise Unreadable("it does not say which test it is of")
    test = test or values.counted_test(*map(values.count, counts))
    rate, spread, time = (_number(record, name) for name in ("avg_ts", "stddev_ts", "avg_ns"))
    from_time = ((test.n_prompt or 0) + (test.n_gen or 0)) * 1e9 / time if time else 0
    if rate > 500 * from_time > 0:
        raise Unreadable(f"avg_ts is {rate:g}, and avg_ns gives {from_time:g}: a spreadsheet lost the decimal point")
    row = Row(test, values.positive(rate or from_time), stddev=spread or None)
    samples = record.get("samples_ts")
    if isinstance(samples, list) and all(type(one) in (int, float) and 0 < one < 1e18 for one in samples):
        row.samples, row.repetitions = tuple(samples), len(samples) or None
    return row


def add_result(header: Iterable[str], cells: Iterable[Any], found: Found, format: str, line: int | None = None) -> bool:
    """Whether it is one of theirs."""
    if _OF_A_RESULT.isdisjoint(names := _names(tuple(header))):
        return False
    record = {name: cell for name, cell in zip(names, cells, strict=True) if cell not in ("", None)}
    if str(record.get("supported")) not in ("0", "false"):
        with found.noting(line):
            row = _op(record) if "op_name" in record else _rate(record)
            texts = tuple((name, str(cell)) for name, cell in record.items() if name not in _NOT_SETTINGS)
            row.settings, row.details = settings_and_details(texts)
            commit, number = record.get("build_commit", ""), record.get("build_number", 0)
            row.build = plain(f"{commit} ({number})" if str(number) != "0" else str(commit))[:100] or None
            found.add(format, row, line)
    return True
