"""Which rows of two runs are of the same test under the same settings."""

import math
from collections.abc import Callable, Sequence
from pathlib import PureWindowsPath
from typing import Any, NamedTuple

from kernelbook.device.builds import AUTO_FLASH_ATTN
from kernelbook.errors import InputError, choose
from kernelbook.logs import repeats
from kernelbook.logs.pasted.columns import setting_name
from kernelbook.logs.pasted.labels import says_another_run
from kernelbook.logs.pasted.sides import polarity
from kernelbook.logs.rows import Call, Log, Row, Settings, Test, names_in
from kernelbook.logs.setting_names import AUTO, HIDDEN_AT
from kernelbook.text import Kind, Note, listed, noted

# A row that lacks one of these has llama-bench's default.
DEFAULTS: Settings = {name: HIDDEN_AT[name] for name in ("n_ubatch", "n_batch", "type_k", "type_v")}
_DESCRIPTIVE = {"model", "model_filename", "backend", "cpu_info", "gpu_info"}  # nobody sets these for a run
_UNREMARKABLE = {"title", "model_filename"}
_LISTED = 8  # runs that an error names
_NOTED = 3  # tests that a note names


class Side(NamedTuple):
    label: str
    rows: list[Row]


class Pair(NamedTuple):
    test: Test | Call
    settings: dict[str, Any]  # that tell it from other pairs of its test
    before: list[Row]  # repeats of one measurement
    after: list[Row]

    @property
    def is_whole(self) -> bool:
        return bool(self.before and self.after)

    @property
    def row(self) -> Row:
        """Its first."""
        return (self.before or self.after)[0]

    def absorb(self, other: "Pair") -> None:
        for own, others in ((self.before, other.before), (self.after, other.after)):
            own.extend(others)
            others.clear()


class Pairing(NamedTuple):
    pairs: list[Pair]
    notes: list[Note]  # they change what the table means


def attribute(row: Row, name: str) -> Any:
    """A setting, or the row's side, title, build, table or size."""
    if name in ("side", "title", "build", "table"):
        return getattr(row, name)
    if name == "size":
        return row.details.get(name)
    value = row.settings.get(name, DEFAULTS.get(name) if row.level == "model" else None)
    return PureWindowsPath(str(value)).name if name == "model_filename" and value else value


def choose_setting(name: str, rows: Sequence[Row]) -> str:
    """By any of its spellings, such as fa for flash_attn."""
    names = ["side", "title", "build", "table", *names_in(rows)]
    usual = setting_name(str(name).lower())
    return usual if usual in names else choose("setting", name, names)


def _some(labels: Sequence[Any]) -> str:
    return listed((f"{label!r:.60}" for label in labels), _LISTED)


def _groups(rows: Sequence[Row], label_of: Callable[[Row], Any]) -> list[Side]:
    groups: dict[str, Side] = {}
    for row in rows:
        if (label := label_of(row)) is not None:
            groups.setdefault(str(label).lower(), Side(str(label), [])).rows.append(row)
    return list(groups.values())


def _build_number(label: str) -> int:
    digits = label.rpartition("(")[2].rstrip(")")
    return int(digits) if digits.isdecimal() and label.endswith(")") else 0


def _speedups_run_backwards(first: Side, second: Side) -> bool:
    """Whether a table's own speedups are clearly of its first column over its second."""
    in_line = {row.line: row for row in first.rows}
    forwards = backwards = 0.0
    for row in second.rows:
        if row.printed and (other := in_line.get(row.line)):
            gain = math.log(other.value / row.value if row.unit == "us" else row.value / other.value)
            forwards += abs(gain - math.log(row.printed.relative))
            backwards += abs(gain + math.log(row.printed.relative))
    return backwards < forwards / 4


def _measured(row: Row) -> object:
    """Two replies are seldom of one length."""
    return row.kind if row.format == "timings" else row.test


def whole(log: Log, default: str) -> Side:
    """A log that is all of one side."""
    for name in ("side", "build"):
        labels = list(dict.fromkeys(filter(None, (getattr(row, name) for row in log))))
        if len({label.lower() for label in labels}) > 1:
            raise InputError(f"{log.name} holds more than one run ({labels[0]!r}, {labels[1]!r}): compare it alone")
    return Side(log[0].build or default, log)


def split(log: Log, by: str | None, sides: Sequence[str] | None) -> tuple[Side, Side]:
    """The two runs in one log."""
    ways: dict[str, Callable[[Row], Any]] = {
        "side": lambda row: row.side,
        "label": lambda row: row.side or row.title,
        "build": lambda row: row.build,
        "table": lambda row: f"table {row.table}",
    }
    if by is not None:
        name = choose_setting(by, log)
        ways = {name: lambda row: attribute(row, name)}
    for way, label_of in ways.items():
        groups = _groups(log, label_of)
        tests = [test for group in groups for test in set(map(_measured, group.rows))]
        if len(set(tests)) == len(tests):
            continue  # no test stands in two of them
        labels = [group.label for group in groups]
        if sides is not None:
            commits = {label.partition(" (")[0]: label for label in labels if way == "build"}
            first, second = (choose("side", side, [*labels, *commits]) for side in sides)
            return groups[labels.index(commits.get(first, first))], groups[labels.index(commits.get(second, second))]
        if len(groups) > 2:
            raise InputError(f"{log.name} has {len(groups)} runs ({_some(labels)}): pick two with --sides OLD NEW")
        if not any(map(polarity, labels)) and _speedups_run_backwards(groups[0], groups[1]):
            return groups[1], groups[0]
        if groups[0].rows[0].in_order and not polarity(labels[0]):
            return groups[0], groups[1]
        before, after = sorted(groups, key=lambda side: polarity(side.label))
        return before, after
    two = [name for name in names_in(log) if name != "model" and len({attribute(row, name) for row in log}) == 2]
    hint = f", or compare two values of a setting with --by {two[0]}" if two else ""
    raise InputError(f"{log.name} holds one run: give a second log, or label its parts Before and After{hint}")


def _values(rows: Sequence[Row], name: str) -> list[Any]:
    some = rows if name == "title" else {id(row.settings): row for row in rows}.values()
    return list(dict.fromkeys(attribute(row, name) for row in some))


def _keyed(rows: Sequence[Row], names: Sequence[str]) -> dict[tuple[Any, ...], list[Row]]:
    groups: dict[tuple[Any, ...], list[Row]] = {}
    known: dict[tuple[int, str | None], tuple[Any, ...]] = {}
    for row in rows:
        if (place := (id(row.settings), row.title)) not in known:
            known[place] = tuple(attribute(row, name) for name in names)
        groups.setdefault((row.test, row.unit, known[place]), []).append(row)
    return groups


def _same_model(before: Row, after: Row) -> bool:
    """A build's label often goes into the model's cell."""
    old, new = (str(row.settings.get("model", "")) for row in (before, after))
    return old in new or new in old or (bool(before.details) and before.details == after.details)


def pair(before: Side, after: Side, ignored: str | None = None, join: bool = False) -> Pairing:
    """A setting that is fixed on each side and differs between them is the thing being compared."""
    sides, names, notes, uneven = (before.rows, after.rows), list[str](), list[str](), list[str]()
    for name in names_in([*before.rows, *after.rows]):
        old, new = values = [_values(rows, name) for rows in sides]
        if name == ignored or (name == "model_filename" and not set(old) & set(new)):
            continue
        if any(len(set(own) - {None}) > 1 for own in values):
            (uneven if [None] in values and name == "model" else names).append(name)
        elif len(old) > 1 or len(new) > 1:
            uneven.append(name)
        elif old != new and None not in old + new and name not in _UNREMARKABLE:
            if name == "model" and not _same_model(before.rows[0], after.rows[0]):
                raise InputError(
                    f"the runs are of different models, {old[0]!r} and {new[0]!r}: --by model compares those"
                )
            notes.append(f"The runs differ in {name}: {old[0]} before, {new[0]} after.")
    if 0 < _build_number(after.label) < _build_number(before.label):
        notes.append("The run taken as before has the higher build number: check that the two are the right way round.")
    titles = [set(_values(rows, "title")) for rows in sides]
    only_count_runs = all(says_another_run(title) for title in titles[0] | titles[1] if title)
    if ignored != "title" and titles[0] & titles[1] and not only_count_runs:
        uneven.append("title")
    # Two files may have one model's name. Markdown and JSON spell a size differently, so it counts only within one.
    if all(len({row.format for row in rows}) == 1 for rows in sides):
        uneven.append("size")
    for name in uneven:  # some rows lack it, so it counts only if it tells rows apart
        varies = any(len(_values(rows, name)) > 1 for rows in sides)
        if varies and any(len(_keyed(rows, [*names, name])) > len(_keyed(rows, names)) for rows in sides):
            names.append(name)
    old_groups, new_groups = (_keyed(rows, names) for rows in sides)
    pairs = [
        Pair(key[0], dict(zip(names, key[2], strict=True)), rows, new_groups.pop(key, []))
        for key, rows in old_groups.items()
    ]
    pairs += [Pair(key[0], dict(zip(names, key[2], strict=True)), [], rows) for key, rows in new_groups.items()]
    pairs = _join_generations(_join_defaults(pairs), notes)
    notes += _one_sided(pairs, ignored) + _across_the_new_default(pairs)
    if not join:
        pairs = _kept_apart(pairs, notes)
    return Pairing(pairs, noted(Kind.REMARK, notes + _pooled_despite_disagreement(pairs)))


def _one_sided(pairs: list[Pair], ignored: str | None) -> list[str]:
    """llama-bench hides a setting that has its default, so one that a single side shows is a difference."""
    both = (one for one in pairs if one.is_whole)
    distinct = {(id(one.before[0].settings), id(one.after[0].settings)): one for one in both}
    notes = {}
    for one in distinct.values():
        old, new = one.before[0].settings, one.after[0].settings
        for name in sorted((old.keys() ^ new.keys()) - _DESCRIPTIVE - {ignored, *DEFAULTS}):
            if old.get(name, new.get(name)) != HIDDEN_AT.get(name):
                shown = f"{old.get(name, 'not shown')} before, {new.get(name, 'not shown')} after"
                notes[name] = f"The runs differ in {name}: {shown}."
    return list(notes.values())


def _across_the_new_default(pairs: list[Pair]) -> list[str]:
    """Two runs of one command may differ in flash attention, and neither table shows it."""
    for one in pairs:
        for old, new in [(one.before, one.after), (one.after, one.before)] if one.is_whole else ():
            if old[0].settings.get("flash_attn") != 0 or new[0].told.get("flash_attn", AUTO) != AUTO:
                continue
            if old[0].predates_auto_flash_attn and not new[0].predates_auto_flash_attn:
                return [
                    f"llama-bench has flash attention by default only since build {AUTO_FLASH_ATTN}, and build "
                    f"{old[0].build_number} ran without it. To compare the builds alone, give both the same -fa."
                ]
    return []


def _kept_apart(pairs: list[Pair], notes: list[str]) -> list[Pair]:
    """Rows that nothing shows to be repeats become pairs of their own, named by their lines."""
    parted = [(one, repeats.parts_of(one.before, one.after)) for one in pairs]
    if not (tests := list(dict.fromkeys(str(one.test) for one, parts in parted if len(parts) > 1))):
        return pairs
    notes.append(
        f"Rows of {_some(tests[:_NOTED])} are kept apart: something stands between them, or they differ too much "
        "to be repeats. If they are repeats, give --join. If not, put a name above each table."
    )
    apart = []
    for one, parts in parted:
        for part in parts:
            lines = " and ".join(str(rows[0].line) for rows in part if rows) if len(parts) > 1 else None
            apart.append(Pair(one.test, one.settings | {"lines": lines}, *part))
    return apart


def _pooled_despite_disagreement(pairs: list[Pair]) -> list[str]:
    groups = [(one.test, rows) for one in pairs for rows in (one.before, one.after) if repeats.disagree(rows)]
    notes = [f"Taken as repeats, though {repeats.disagreement(str(test), rows)}." for test, rows in groups[:_NOTED]]
    if len(groups) > _NOTED:
        notes.append(f"So are the runs of {len(groups) - _NOTED:,} more tests that disagree.")
    return notes


def _join_defaults(pairs: list[Pair]) -> list[Pair]:
    """Today's default pairs with an older build's flash attention, or else with that build's own default."""
    alone = [one for one in pairs if "flash_attn" in one.settings and not one.is_whole]
    old = {}
    for one in alone:
        if one.row.predates_auto_flash_attn:
            old[one.test, bool(one.before), *one.settings.values()] = one
    for one in [one for one in alone if one.settings["flash_attn"] in (None, AUTO)]:
        keys = [(one.test, not one.before, *(one.settings | {"flash_attn": value}).values()) for value in (1, 0)]
        if partner := next((old.pop(key) for key in keys if key in old), None):
            one.absorb(partner)
    return [one for one in pairs if one.before or one.after]


def _join_generations(pairs: list[Pair], notes: list[str]) -> list[Pair]:
    """Two runs of llama-cli seldom stop after the same number of tokens."""
    alone: dict[tuple[Any, ...], list[Pair]] = {}
    for one in pairs:
        row = one.row
        is_a_reply = row.kind == "tg" and (row.depth is None or row.format in ("timings", "ollama"))
        if is_a_reply and not one.is_whole:
            alone.setdefault((row.depth, *one.settings.values()), []).append(one)
    for two in alone.values():
        if len(two) == 2 and two[0].before and two[1].after:
            notes.append(f"{two[0].test} before is paired with {two[1].test} after.")
            two[0].absorb(two[1])
    return [one for one in pairs if one.before or one.after]
