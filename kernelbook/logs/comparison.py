"""`kb.compare`: the speedups between two runs, with their uncertainty, as a table fit for a pull request."""

import math
from collections import Counter
from collections.abc import Sequence
from statistics import geometric_mean
from typing import TYPE_CHECKING, Any

from kernelbook.errors import InputError, require_count
from kernelbook.logs import changes as statistics
from kernelbook.logs import pairing, runs
from kernelbook.logs.changes import Change, Crossover, crossovers
from kernelbook.logs.pairing import Pair, Side
from kernelbook.logs.reading import read
from kernelbook.logs.rows import Log, in_bulk
from kernelbook.logs.source import Source
from kernelbook.text import Document, Folded, Kind, Note, Table, listed, noted, of_kind

if TYPE_CHECKING:
    from kernelbook.catalogue import DeviceLike
    from kernelbook.models.sources import ModelLike

_LISTED = 20  # rows that a note names
_PHASES = {"pp": "in prefill", "tg": "in decode", "pp+tg": "in both together", None: "in single ops"}
_CONTEXT = {"model": "Model", "gpu_info": "GPU", "backend": "Backend"}
_COARSE = 0.01  # figures that may be off by less give the speedup themselves


def _figure(value: float) -> str:
    return f"{value:,.2f}" if value >= 1 else f"{value:.3g}"


def _shown(change: Change, value: float) -> tuple[str, str]:
    """With its unit. An op's time stays in microseconds, as its tools print it."""
    is_long = change.unit == "us" and change.before >= 1e3 and not change.pair.row.op
    return (_figure(value / 1e3), "ms") if is_long else (_figure(value), change.unit)


def some(items: Sequence[str]) -> str:
    return listed(items, _LISTED, "; ", "; and ")


class Comparison(Document, list[Change]):
    """A change for each test that both runs have."""

    def __init__(
        self, changes: list[Change], labels: tuple[str, str], unpaired: list[dict[str, Any]], notes: list[Note]
    ) -> None:
        super().__init__(changes)
        self.labels, self.unpaired = labels, unpaired
        self.crossovers: list[Crossover] = crossovers(changes)
        self.all_notes = self._findings() + notes
        self.ranking: list[dict[str, Any]] = []
        self.tolerance = 5.0  # percent: a greater loss is a regression, even with no spread to judge it by

    @property
    def notes(self) -> list[Note]:
        """Without the findings and the method."""
        return of_kind(self.all_notes, Kind.REMARK, Kind.CAVEAT, Kind.IGNORED)

    @property
    def summary(self) -> str:
        counts = Counter(change.verdict for change in self)
        verdicts = ", ".join(f"{counts[v]:,} {v}" for v in ("faster", "slower", "within noise", "unknown") if counts[v])
        by_phase: dict[str, list[float]] = {}
        for change in self:
            by_phase.setdefault(_PHASES[change.pair.after[0].kind], []).append(change.speedup)
        means = {phase: f"{geometric_mean(speedups):.3f}x" for phase, speedups in by_phase.items()}
        said = [f"{mean} {phase}" if len(means) > 1 else mean for phase, mean in means.items()]
        return f"{verdicts}. The geometric mean of the speedups is {', and '.join(said)}."

    @property
    def regressions(self) -> list[str]:
        """Each test that is slower, or that lost more than the tolerance and has no verdict, or that is missing."""
        found = []
        for change in self:
            if change.verdict == "slower":
                found.append(f"{change.label} is slower ({change.speedup:.3f}x)")
            elif change.verdict == "unknown" and change.is_slower_by(self.tolerance):
                found.append(f"{change.label} is over {self.tolerance:g}% slower ({change.speedup:.3f}x)")
        missing = [row["test"] for row in self.unpaired if row["side"] == "before"]
        return found + [f"{test} is missing from the second run" for test in missing]

    def _context(self) -> list[str]:
        """What was taken as before and after, and what all the rows share, which the table therefore leaves out."""
        rows = [rows[0] for change in self for rows in (change.pair.before, change.pair.after)]
        better = " and ".join(sorted({"less time" if row.is_a_time else f"more {row.unit}" for row in rows}))
        axis = f"{rows[0].axis}=" if rows[0].axis in rows[0].settings and rows[0].side in ("0", "1") else ""
        said = [f'Before is "{axis}{self.labels[0]}", after is "{axis}{self.labels[1]}", and {better} is better.']
        for name, word in _CONTEXT.items():
            values = {row.settings.get(name) for row in rows} - {None, ""}
            if len(values) == 1:
                said.append(f"{word}: {values.pop()}.")
        return [" ".join(said)]

    def as_table(self) -> Table:
        names = [name for name in self[0].settings if len({change.settings[name] for change in self}) > 1]
        names = names or [name for name in self[0].settings if not self[0].test]
        units = {_shown(change, change.before)[1] for change in self}
        columns: dict[str, Any] = {f"{name} ": lambda c, name=name: c.settings[name] for name in names}
        if any(change.test for change in self):
            columns["Test"] = lambda c: c.test
        for side, label in zip(("before", "after"), self.labels, strict=True):
            heading = side.title() if label.lower() == side else f"{side.title()}: {label}"
            if len(units) == 1:
                columns[f"{heading} ({min(units)})"] = lambda c, side=side: _shown(c, getattr(c, side))[0]
            else:
                columns[heading] = lambda c, side=side: " ".join(_shown(c, getattr(c, side)))
        columns["Speedup"] = lambda c: f"{c.speedup:.3f}x"
        if any(change.low for change in self):
            columns["95% interval"] = lambda c: c.low and f"{c.low:.3f} to {c.high:.3f}"
        columns["Verdict"] = lambda c: c.verdict
        if any(change.verdict == "within noise" for change in self):
            many = f"over {statistics.MOST_REPETITIONS:,}"
            columns["Repetitions to settle"] = lambda c: (
                (c.repetitions_needed or many) if c.verdict == "within noise" else None
            )
        if any(change.roofline for change in self):
            columns["Of the roofline"] = lambda c: c.roofline and "{before:.0%} → {after:.0%}".format_map(c.roofline)
            columns["Bound by"] = lambda c: (
                c.roofline and ", ".join(filter(None, [c.roofline["bound"], c.roofline["flag"]]))
            )
        if any(change.model_speedup for change in self):
            columns["The model gains (modelled)"] = lambda c: c.model_speedup and f"{c.model_speedup - 1:+.2%}"
        return Table([name.strip() for name in columns], [[cell(c) for cell in columns.values()] for c in self])

    def as_csv(self) -> str:
        names = ["test", "before", "after", "unit", "speedup", "low", "high", "verdict", "repetitions_needed"]
        rows = [[*change.settings.values(), *(getattr(change, name) for name in names)] for change in self]
        return Table([*self[0].settings, *names], rows).csv()

    def _ranking_table(self) -> Table:
        times = {"seconds": "Now (us)", "roofline_seconds": "At the roofline (us)"}
        rows = [
            [row["test"], row["calls"], *(_figure(row[name] * 1e6) for name in times), f"{row['share']:.0%}"]
            for row in self.ranking[:10]
        ]
        return Table(["Op, by the time that could be won", "Calls", *times.values(), "Share of all to win"], rows)

    def _findings(self) -> list[Note]:
        lone = {side: [row["test"] for row in self.unpaired if row["side"] == side] for side in ("before", "after")}
        found = [f"No partner, {side} only: {some(tests)}." for side, tests in lone.items() if tests]
        return noted(Kind.FINDING, [*map(str, self.crossovers[:_LISTED]), *found])

    def parts(self) -> list[str | Table | Folded]:
        ranking = [self._ranking_table()] if self.ranking else []
        caveats = of_kind(self.all_notes, Kind.CAVEAT, Kind.IGNORED)
        findings = of_kind(self.all_notes, Kind.FINDING, Kind.REMARK)
        title = f"Method, and {len(caveats):,} caveat(s)" if caveats else "Method"
        folded = Folded(title, [*caveats, " ".join(of_kind(self.all_notes, Kind.METHOD))])
        return [*self._context(), self.as_table(), self.summary, *ranking, *findings, folded]


def _lone(pair: Pair) -> dict[str, Any]:
    about = pair.settings if str(pair.test) else {**pair.row.labels, **pair.row.settings}
    names = [str(pair.test), *(f"{name}={value}" for name, value in about.items() if value is not None)]
    side, rows = ("before", pair.before) if pair.before else ("after", pair.after)
    return {"side": side, "test": ", ".join(filter(None, names)), "line": rows[0].line}


def _method(changes: list[Change], bases: set[str], repetitions: int, noise: float | None) -> list[str]:
    tested = [change for change in changes if change.low and change.high]
    by_chance = [c.label for c in tested if c.verdict == "within noise" and not (c.low or 0) <= 1 <= (c.high or 0)]
    said = {
        "assumed": f"Each ± is taken to come from {repetitions} repetitions (set it with --repetitions).",
        "given": "The repetitions are those that the log gives.",
        "runs": "Where a test recurs, its runs are the samples, and the repetitions to settle count runs.",
        "noise": f"A figure without a spread is assumed to vary by {noise or 0:g}% between runs. "
        "A greater loss is slower, or else unknown.",
        "none": "A verdict is unknown where the log gives no spread. Append repeated runs, or assume one with --noise.",
    }
    notes = [text for basis, text in said.items() if basis in bases]
    if bases & {"assumed", "given"}:
        notes.append(
            "The spread within one process understates the spread between runs: alternate the builds to be sure."
        )
    if len(tested) > 1:
        notes.append(
            f"Intervals are for one row. Verdicts allow for chance findings among {len(tested):,} (Holm's method)."
        )
    if by_chance:
        notes.append(f"These intervals exclude 1, but by too little for so many rows: {some(by_chance)}.")
    return notes


def _odd_samples(changes: list[Change]) -> list[str]:
    odd = []
    for change in changes:
        for side in ("before", "after"):
            first, *rest = getattr(change.pair, side)[0].samples or [0]
            if len(rest) > 2 and min(rest) - first > max(3 * (max(rest) - min(rest)), 0.05 * first):
                odd.append(f"{change.label}, {side}")
    return [f"The first repetition is much slower than the rest, and is counted: {some(odd)}."] if odd else []


def _printed_speedup(pair: Pair, ratio: float) -> float | None:
    """The table's own, if its figures have too few digits to give one as exact, and they allow it."""
    old, new = pair.before[0], pair.after[0]
    if len(new.printed) != 1 or old.line != new.line or len(pair.after) > 1:
        return None
    (printed,) = new.printed
    doubt = -math.log1p(-min(old.rounding, 0.5)) - math.log1p(-min(new.rounding, 0.5))
    is_coarse = printed.is_gain and doubt > max(2 * printed.slack, _COARSE) / min(ratio, 1)
    return printed.ratio if is_coarse and printed.fits(ratio, doubt) else None


def _speedups(logs: list[Log], old: Side, new: Side, repetitions: int, noise: float | None, join: bool) -> Comparison:
    pairs, remarks = pairing.pair(old, new, join)
    # A lone figure of no known test, in a unit that no pair has, is no missing test. It may be a card's bandwidth.
    units = {pair.row.unit for pair in pairs if pair.is_whole or str(pair.test)}
    pairs = kept = [pair for pair in pairs if pair.row.unit in units or not units]
    unpaired = [_lone(pair) for pair in pairs if not pair.is_whole]
    if not (pairs := [pair for pair in pairs if pair.is_whole]):
        each = (some([row["test"] for row in unpaired if row["side"] == side][:3]) for side in ("before", "after"))
        raise InputError("no test has a partner. Before has {}. After has {}.".format(*each))

    olds = [statistics.mean_of(pair.before, repetitions, noise and noise / 100) for pair in pairs]
    news = [statistics.mean_of(pair.after, repetitions, noise and noise / 100) for pair in pairs]
    ratios = [pair.row.speedup(a.value, b.value) for pair, a, b in zip(pairs, olds, news, strict=True)]
    printed = list(map(_printed_speedup, pairs, ratios))
    ratios = [own or ratio for own, ratio in zip(printed, ratios, strict=True)]
    judgements = statistics.judge(ratios, olds, news)
    changes = []
    for pair, a, b, ratio, judgement in zip(pairs, olds, news, ratios, judgements, strict=True):
        change = Change(str(pair.test), pair.settings, a.value, b.value, pair.row.unit, ratio, *judgement, pair)
        is_assumed = "noise" in (a.basis, b.basis)
        if noise and is_assumed and change.verdict == "within noise" and change.is_slower_by(noise):
            change.verdict = "unknown"  # a spread that is only assumed cannot excuse a loss greater than itself
            change.repetitions_needed = None
        changes.append(change)
    caveats = _odd_samples(changes)
    if left_out := sum(map(len, logs)) - sum(len(pair.before + pair.after) for pair in kept):
        remarks.append(Note(f"{left_out:,} row(s) belong to neither run, and are left out.", Kind.REMARK))
    if rounded := sum(map(bool, printed)):
        caveats.append(f"{rounded:,} speedup(s) are the table's own, since its figures have too few digits.")
    unread = [Note(f"{log.name}, {note}.", note.kind) for log in logs for note in log.notes]
    method = _method(changes, {mean.basis for mean in olds + news}, repetitions, noise)
    notes = unread + remarks + noted(Kind.CAVEAT, caveats) + noted(Kind.METHOD, method)
    result = Comparison(changes, (old.label, new.label), unpaired, notes)
    result.tolerance = noise or result.tolerance
    return result


def compare(
    before: Source | Log,
    after: Source | Log | None = None,
    device: "DeviceLike | None" = None,
    model: "ModelLike | None" = None,
    *,
    quant: str | None = None,
    repetitions: int = 5,
    noise: float | None = None,
    by: str | None = None,
    sides: Sequence[str] | None = None,
    join: bool = False,
    unit: str | None = None,
) -> Comparison:
    """The speedup of each test, from two logs or from two runs in one. `docs/logs.md` has the options."""
    if (model is not None and device is None) or (quant is not None and model is None):
        raise InputError("--model needs --device, and --quant needs --model")
    require_count("repetitions", repetitions, 2)
    if noise is not None and not (isinstance(noise, int | float) and 0 < noise <= 100):
        raise InputError(f"noise is a percentage above 0 and up to 100, not {noise!r}")
    if sides is not None and (after is not None or len(sides) != 2 or isinstance(sides, str)):
        raise InputError("sides names two of the runs in one log")
    with in_bulk():
        logs = [read(log, unit=unit) for log in (before, after) if log is not None]
        by = by and pairing.choose_setting(by, [row for log in logs for row in log])
        old, new = (
            runs.split(logs[0], by, sides) if after is None else map(runs.whole, logs, ("before", "after"), (by, by))
        )
        result = _speedups(logs, old, new, repetitions, noise, join)
    if device is not None:
        from kernelbook.logs.limits import add_limits  # needs JAX, which the speedups do not

        result.ranking, notes = add_limits(result, device, model, quant)
        result.all_notes += notes
    return result
