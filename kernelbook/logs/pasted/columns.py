"""What a table's columns or a record's fields mean. They go by name, since formats drift."""

import re
from collections.abc import Sequence
from functools import lru_cache
from operator import itemgetter
from typing import Any

from kernelbook.logs import values
from kernelbook.logs.pasted.cells import decimals, undressed
from kernelbook.logs.pasted.measures import ARROW, Measure, is_a_setting, measures_in
from kernelbook.logs.pasted.sides import PLAINLY, polarity
from kernelbook.logs.rows import Call, Printed, Row, Settings, Test
from kernelbook.logs.setting_names import SETTINGS, setting_value
from kernelbook.logs.values import Unreadable
from kernelbook.text import plain

NO_TIMINGS = "test-backend-ops' csv has no timings: run it again with --output console or --output sql"

_SPELLINGS = {
    **{name: setting.columns for name, setting in SETTINGS.items()},
    "size": "model_size, model size",
    "params": "model_n_params, num. of par.",
    "test": "stage, phase",
    "op_name": "ggml op, op",
    "op_params": "op parameters",
    "n_depth": "depth",
    "build_commit": "build, commit",
    "side": "variant, version, branch",
}
_NAMES = {spelt: name for name, spellings in _SPELLINGS.items() for spelt in spellings.split(", ") if spelt}
_DETAILS = ("size", "params")
_NOT_SETTINGS = {"test", "op_name", "op_params", "n_prompt", "n_gen", "n_depth", "build_commit", "build_number", "side"}
_NOT_SETTINGS |= {"avg_ts", "stddev_ts", "samples_ts", "avg_ns", "stddev_ns", "samples_ns", "test_time", "time_us"}
_NOT_SETTINGS |= {"test_mode", "supported", "passed", "error_message", "flops", "bandwidth_gb_s", "memory_kb", "n_runs"}
_NOT_SETTINGS |= {"", "#", "note", "notes", "comment", "comments", "rowid", "id"}
_KNOWN = {*_SPELLINGS, "n", "tokens"} | _NOT_SETTINGS
_SCALES = {"": 1, "k": 1e3, "m": 1e6, "g": 1e9, "t": 1e12}
_LABEL_IN_MODEL = re.compile(r"(.*?) *[(\[]([^()\[\]]{1,40})[)\]]|(.*?) +(?:- )?(\S+)")


def setting_name(text: str) -> str:
    """As llama-bench's JSON spells it."""
    joined = text.replace(" ", "_")
    return _NAMES.get(text) or _NAMES.get(joined) or (joined if joined in _KNOWN else text)


class Columns:
    """Turns the cells under one header into rows."""

    def __init__(self, header: Sequence[str], prefill: bool, test: Test | None) -> None:
        self.test = test
        texts = [plain(undressed(name)) for name in header]
        names = [setting_name(text.lower()) for text in texts]
        self.at = {name: column for column, name in reversed(list(enumerate(names)))}
        if prefill and "test" not in self.at and (tokens := {"n", "tokens"} & self.at.keys()):
            names[self.at[min(tokens)]], self.at["n_prompt"] = "n_prompt", self.at[min(tokens)]
        self.width, self.is_record = len(header), bool({"avg_ts", "avg_ns", "time_us"} & self.at.keys())
        unknown = {column: text for column, text in enumerate(texts) if names[column] not in _KNOWN}
        lists_tests = bool({"test", "n_prompt"} & self.at.keys())
        self.measures = [] if self.is_record else measures_in(texts, unknown, lists_tests)
        self._speedups = next((n for n, name in enumerate(names) if re.fullmatch(r"speed.?up", name)), None)
        taken = {measure.column for measure in self.measures}
        self._kept = [
            (column, name)
            for column, name in enumerate(names)
            if column not in taken and name not in _NOT_SETTINGS and (name in _KNOWN or is_a_setting(name))
        ]
        self.setting_columns = [column for column, _ in self._kept]
        self._pick = itemgetter(*self.setting_columns) if len(self._kept) > 1 else None
        self._in_order = names[-1] == "speedup" and all(" " in texts[measure.column] for measure in self.measures)
        self._seen: dict[tuple[Any, ...], tuple[Settings, Settings, str | None]] = {}

    @property
    def names_tests(self) -> bool:
        has_column = bool({"test", "op_name", "n_prompt"} & self.at.keys())
        return has_column or bool(self.test) or any(measure.test for measure in self.measures)

    def _about(self, cells: Sequence[Any]) -> tuple[Settings, Settings, str | None]:
        """Settings, details, and a side that was written into the model's cell. Most rows repeat an earlier one's."""
        key = self._pick(cells) if self._pick else tuple(cells[column] for column, _ in self._kept)
        try:
            return self._seen[key]
        except TypeError:  # JSON has a list there
            key = tuple(map(str, key))
        except KeyError:
            pass
        if key not in self._seen:
            given = {
                name: setting_value(name, v)
                for (_, name), v in zip(self._kept, key, strict=True)
                if v not in ("", None)
            }
            side = None
            if found := _LABEL_IN_MODEL.fullmatch(str(given.get("model", ""))):
                model, label = found[1] or found[3], found[2] or found[4]
                if model and abs(polarity(label)) == PLAINLY and label.lower() != "base":
                    given["model"], side = model, label
            details = {name: given.pop(name) for name in _DETAILS if name in given}
            self._seen[key] = given, details, side
        return self._seen[key]

    def _text(self, cells: Sequence[Any], name: str) -> str:
        return "" if name not in self.at or cells[self.at[name]] is None else str(cells[self.at[name]])

    def _test(self, cells: Sequence[Any]) -> Test | Call:
        at = self.at
        if "op_name" in at:
            op, bracket, params = plain(self._text(cells, "op_name")).partition("(")
            if not re.fullmatch(r"[A-Z][A-Z0-9_+]{1,80}", op):
                raise Unreadable(f"{op!r:.40} is not an op")
            return values.call(op, params.rstrip(")") if bracket else plain(self._text(cells, "op_params")))
        if "test" in at:
            if (test := values.named_test(str(cells[at["test"]]))) is None:
                raise Unreadable(f"{cells[at['test']]!r:.40} is not a test such as pp512 or tg128")
            return test._replace(depth=values.count(cells[at["n_depth"]] or 0)) if "n_depth" in at else test
        if self.test and "n_prompt" not in at:
            return self.test._replace(depth=values.count(cells[at["n_depth"]] or 0)) if "n_depth" in at else self.test
        if "n_prompt" not in at or (self.is_record and "n_gen" not in at):
            raise Unreadable("it does not say which test it is of")
        n_gen, depth = cells[at["n_gen"]] if "n_gen" in at else 0, cells[at["n_depth"]] if "n_depth" in at else 0
        return values.counted_test(values.count(cells[at["n_prompt"]]), values.count(n_gen), values.count(depth or 0))

    def rows(self, cells: Sequence[Any], mark: str | None = None) -> list[Row | Unreadable]:
        """A row for each figure in `cells`, or the reason that it gives none."""
        found: list[Row | Unreadable] = []
        settings, details, side = self._about(cells)
        side = plain(self._text(cells, "side")) or side if "side" in self.at else side
        build = _build(self._text(cells, "build_commit"), self._text(cells, "build_number"))
        row: Row | None
        for measure, cell in self._figures(cells):
            try:
                if measure:
                    row = _measured(measure.test or self._test(cells), measure.unit, cell, mark)
                    row.printed = self._printed(measure, cells)
                elif (row := self._record(cells, mark)) is None:
                    break
                row.settings, row.details, row.build = settings, details, build
                row.side, row.in_order = (measure and measure.side) or side, self._in_order
                found.append(row)
            except Unreadable as error:
                found.append(error)
        if self.measures:
            found += self._among_the_settings(settings)
        return found

    def _among_the_settings(self, settings: Settings) -> list[Unreadable]:
        """A figure with a spread is a measurement, whatever its heading says."""
        return [
            Unreadable(f"its column {name!r:.40} has no unit: head it {f't/s {name}'!r:.44}")
            for name, value in settings.items()
            if isinstance(value, str)
            and value[:1].isdigit()
            and values.SPREAD.search(value)
            and values.is_figure(value)
        ]

    def _printed(self, measure: Measure, cells: Sequence[str]) -> Printed | None:
        """Where two columns have a speedup beside them."""
        if self._speedups is None or len(self.measures) != 2 or measure not in self.measures:
            return None
        cell = cells[measure.column]
        try:
            speedup = values.figure(cells[self._speedups].rstrip("xX\u00d7"), ".").value
            rounding = 0.5 * 10.0 ** -decimals(cell)[0] / values.figure(cell, ".").value
        except Unreadable:
            return None
        return Printed(1 if measure == self.measures[0] else speedup, rounding)

    def _figures(self, cells: Sequence[Any]) -> list[tuple[Measure | None, str]]:
        """A cell such as 50.1 → 55.2 holds both sides."""
        found: list[tuple[Measure | None, str]] = []
        for measure in self.measures:
            cell = cells[measure.column]
            two = [one.strip() for one in ARROW.split(cell)]
            if len(two) == 2 and not measure.side and all(map(values.is_figure, two)):
                found += [(measure._replace(side=s), one) for s, one in zip(measure.arrow_sides, two, strict=True)]
            elif measure.spread_column and (spread := cells[measure.spread_column].lstrip("±+/- ")):
                found.append((measure, f"{cell} ± {spread}"))
            else:
                found.append((measure, cell))
        return found or [(None, "")]

    def _number(self, cells: Sequence[Any], name: str, mark: str | None) -> float:
        if name not in self.at or (cell := cells[self.at[name]]) in ("", None):
            return 0.0
        try:
            value = float(cell) if mark != "," else values.number(cell, mark)
        except (OverflowError, TypeError):
            value = -1
        except ValueError:
            value = values.number(str(cell), mark)
        if not 0 <= value < 1e18:
            raise Unreadable(f"{name} is {cell!r:.40}")
        return value

    def _record(self, cells: Sequence[Any], mark: str | None) -> Row | None:
        if "time_us" in self.at:
            if self._text(cells, "supported") in ("0", "false"):
                return None
            if not (time := self._number(cells, "time_us", mark)):
                raise Unreadable("it has no timing: run test-backend-ops in its perf mode")
            return Row(self._test(cells), us_per_run=values.positive(time))
        test, rate, time = self._test(cells), *(self._number(cells, name, mark) for name in ("avg_ts", "avg_ns"))
        if not isinstance(test, Test):
            raise Unreadable("an op has no rate in tokens")
        from_time = ((test.n_prompt or 0) + (test.n_gen or 0)) * 1e9 / time if time else 0
        if rate > 500 * from_time > 0:
            raise Unreadable(
                f"avg_ts is {rate:g}, and avg_ns gives {from_time:g}: a spreadsheet lost the decimal point"
            )
        spread = self._number(cells, "stddev_ts", mark)
        samples = cells[self.at["samples_ts"]] if "samples_ts" in self.at else ()
        is_sound = isinstance(samples, list) and {*map(type, samples)} <= {int, float}
        samples = tuple(samples) if is_sound and all(0 < sample < 1e18 for sample in samples) else ()
        return Row(test, values.positive(rate or from_time), None, None, spread or None, samples, len(samples) or None)


@lru_cache(maxsize=256)
def _build(commit: str, number: str) -> str | None:
    return plain(f"{commit} ({number})" if number not in ("", "0") else commit)[:100] or None


def _measured(test: Test | Call, unit: str, cell: str, mark: str | None) -> Row:
    value, spread = values.figure(cell, mark)
    if isinstance(test, Test):
        if not unit.startswith("t") or unit.endswith("flops"):
            raise Unreadable(f"a model's test needs tokens per second, not {unit}")
        return Row(test, value, stddev=spread)
    if unit.endswith("gb/s"):
        return Row(test, gb_per_s=value, stddev=spread)
    if unit.endswith("flops"):
        if not test.flops_per_run:
            raise Unreadable(f"the operations of {test.op} are not known, so {unit.upper()} gives no time")
        scale = test.flops_per_run / _SCALES[unit[:-5]] * 1e6 / value**2
    elif unit.startswith("t"):
        raise Unreadable("an op has no rate in tokens")
    else:
        scale = 1e3 if unit.startswith("m") else 1
    return Row(test, us_per_run=values.positive(value * scale), stddev=spread and spread * scale)


@lru_cache(maxsize=64)
def columns(header: tuple[str, ...], prefill: bool = False, test: Test | None = None) -> Columns:
    """`prefill` says that a column of tokens holds prompt lengths. `test` is one that is named above the table."""
    return Columns(header, prefill, test)
