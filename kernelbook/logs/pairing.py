"""Which rows of two runs are of the same test under the same settings."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from kernelbook.device.builds import AUTO_FLASH_ATTN
from kernelbook.errors import InputError, choose
from kernelbook.logs import repeats
from kernelbook.logs.pasted.words import are_models_or_devices
from kernelbook.logs.rows import DEFAULTS, UNNAMED, Call, Row, Test, grouped, names_in
from kernelbook.logs.setting_names import AUTO, HIDDEN_AT, setting_name
from kernelbook.text import Kind, Note, noted, quoted

_DESCRIPTIVE = {"model", "model_filename", "backend", "cpu_info", "gpu_info"}  # nobody sets these for a run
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


def choose_setting(name: str, rows: Sequence[Row]) -> str:
    """By any of its spellings, such as fa for flash_attn."""
    names = ["side", "title", "build", "table", "test", *names_in(rows, "labels"), *names_in(rows)]
    usual = setting_name(str(name))
    return usual if usual in names else choose("setting", name, names)


def _naming(row: Row, name: str) -> Any:
    """The label of its run does not name its pair."""
    return None if name == row.axis else row.attribute(name)


def _values(rows: Sequence[Row], name: str) -> list[Any]:
    some = {(id(row.settings), id(row.labels), row.axis): row for row in rows}.values()
    return list(dict.fromkeys(_naming(row, name) for row in some))


def _keyed(rows: Sequence[Row], names: Sequence[str]) -> dict[tuple[Any, ...], list[Row]]:
    return grouped(rows, lambda row: (row.test, row.unit, tuple(_naming(row, name) for name in names)))


def _same_model(before: Row, after: Row) -> bool:
    """A build's label often goes into the model's cell."""
    old, new = (str(row.settings.get("model", "")) for row in (before, after))
    return old in new or new in old or (bool(before.details) and before.details == after.details)


def _names(before: list[Row], after: list[Row], notes: list[str]) -> list[str]:
    """The axes that name a pair. A setting that is fixed on each side and differs is the thing being compared."""
    sides, names, uneven = (before, after), list[str](), list[str]()
    is_unnamed = any(row.test == UNNAMED for row in before)  # then only labels say what was measured
    for name in names_in(before + after):
        old, new = values = [_values(rows, name) for rows in sides]
        if name == "model_filename" and not set(old) & set(new):
            continue
        if any(len(set(own) - {None}) > 1 for own in values) or (is_unnamed and old == new != [None]):
            (uneven if [None] in values and name == "model" else names).append(name)
        elif len(old) > 1 or len(new) > 1:
            uneven.append(name)
        elif old != new and None not in old + new:
            if name == "model" and not _same_model(before[0], after[0]):
                raise InputError(f"the runs are of different models ({quoted(old + new)}): --by model compares those")
            notes.append(f"The runs differ in {name}: {old[0]} before, {new[0]} after.")
    for name in names_in(before + after, "labels"):
        old, new = (list(filter(None, _values(rows, name))) for rows in sides)
        if set(old) & set(new):
            (names if is_unnamed else uneven).append(name)
        elif (
            old and new and are_models_or_devices(old + new) and before[0].axis not in (None, "title", "model", "table")
        ):
            names.append(name)
    # Two files may have one model's name. Markdown and JSON spell a size differently, so it counts only within one.
    if all(len({row.format for row in rows}) == 1 for rows in sides):
        uneven.append("size")
    for name in uneven:  # some rows lack it, so it counts only if it tells rows apart
        varies = any(len(_values(rows, name)) > 1 for rows in sides)
        if varies and any(len(_keyed(rows, [*names, name])) > len(_keyed(rows, names)) for rows in sides):
            names.append(name)
    return names


def pair(before: Side, after: Side, join: bool) -> tuple[list[Pair], list[Note]]:
    """With notes that change what the table means."""
    notes: list[str] = []
    names, labels = _names(before.rows, after.rows, notes), names_in(before.rows + after.rows, "labels")
    builds = [int(number) for side in (before, after) for number in re.findall(r"\((\d+)\)$", side.label)]
    if builds != sorted(builds):
        notes.append("The run taken as before has the higher build number: check that the two are the right way round.")
    old, new = _keyed(before.rows, names), _keyed(after.rows, names)
    pairs = []
    for key, rows in (old | new).items():
        settings = {name: value for name, value in zip(names, key[2], strict=True) if name not in labels}
        title = {"title": rows[0].title} if len(settings) < len(names) else {}
        pairs.append(Pair(key[0], settings | title, old.get(key, []), new.get(key, [])))
    pairs = _join_generations(_join_defaults(pairs), notes)
    notes += _one_sided(pairs) + _across_the_new_default(pairs)
    if not join:
        pairs = _kept_apart(pairs, notes)
    return pairs, noted(Kind.REMARK, notes + _pooled_despite_disagreement(pairs))


def _one_sided(pairs: list[Pair]) -> list[str]:
    """llama-bench hides a setting that has its default, so one that a single side shows is a difference."""
    both = (one for one in pairs if one.is_whole)
    distinct = {(id(one.before[0].settings), id(one.after[0].settings)): one for one in both}
    notes = {}
    for one in distinct.values():
        old, new = one.before[0].settings, one.after[0].settings
        for name in sorted((old.keys() ^ new.keys()) - {*_DESCRIPTIVE, *DEFAULTS, one.row.axis}):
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
        f"Rows of {quoted(tests[:_NOTED])} are kept apart: something stands between them, or they differ too much "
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
    older = [one for one in alone if one.row.predates_auto_flash_attn]
    old = {(one.test, bool(one.before), *one.settings.values()): one for one in older}
    for one in [one for one in alone if one.settings["flash_attn"] in (None, AUTO)]:
        keys = [(one.test, not one.before, *(one.settings | {"flash_attn": value}).values()) for value in (1, 0)]
        if partner := next((old.pop(key) for key in keys if key in old), None):
            one.absorb(partner)
    return [one for one in pairs if one.before or one.after]


def _join_generations(pairs: list[Pair], notes: list[str]) -> list[Pair]:
    """Two runs of llama-cli seldom stop after the same number of tokens."""
    alone = [one for one in pairs if not one.is_whole and one.row.kind == "tg"]
    replies = [one for one in alone if one.row.depth is None or one.row.format in ("timings", "ollama")]
    for own in grouped(replies, lambda one: (one.row.depth, *one.settings.values())).values():
        old, new = ([one for one in own if bool(one.before) == is_old] for is_old in (True, False))
        if old and new and 1 in (len(old), len(new)):  # further ones may be of tasks that were cut short
            notes.append(f"{old[0].test} before is paired with {new[0].test} after.")
            old[0].absorb(new[0])
    return [one for one in pairs if one.before or one.after]
