"""A comparison against the hardware: shares of the roofline, what could be won, and what a model would gain."""

from collections import Counter, defaultdict
from collections.abc import Container, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

from kernelbook.catalogue import DeviceLike, design_of, load_device
from kernelbook.device.device import Device
from kernelbook.device.roofline import Roofline
from kernelbook.logs.changes import Change
from kernelbook.logs.costing import counts_of, ignored_parameters, op_of, prompts_in, setup_of_the_log
from kernelbook.logs.machines import require_of_the_device
from kernelbook.logs.naming import mixes_of, require_one_model
from kernelbook.logs.rows import Call, Row, circumstances, grouped, one_of_each
from kernelbook.logs.settings import ignored_settings, setup_for
from kernelbook.models.options import BATCH, Options
from kernelbook.models.passes import ops_of
from kernelbook.models.pricing import Priced, workload
from kernelbook.models.setup import Setup
from kernelbook.models.sources import ModelLike
from kernelbook.shapes import AnyOp, BigOp, MulMat
from kernelbook.text import Kind, Note, noted

CACHE, ABOVE_PEAK = "only possible from cache", "above the arithmetic peak"
_MOST_PASSES = 64  # token counts for which a whole model is costed


class _Work(NamedTuple):
    """What one side of a change did, and how long it took."""

    calls: Mapping[AnyOp, float]
    seconds: float


class _Limit(NamedTuple):
    seconds: float  # at the roofline
    bound: str
    flops: float
    bytes: float
    peak: float
    flag: str | None


def _limit(roofline: Roofline, work: _Work) -> _Limit:
    big: dict[AnyOp, float] = {op: count for op, count in work.calls.items() if isinstance(op, BigOp)}
    by_bound: dict[str, float] = {}
    for op, count in big.items():
        bound = roofline.bound(op)
        by_bound[bound] = by_bound.get(bound, 0) + count * roofline.seconds(op)
    flag = None
    if work.seconds < sum(count * roofline.compute_seconds(op) for op, count in big.items()):
        flag = ABOVE_PEAK
    elif work.seconds < sum(count * roofline.memory_seconds(op) for op, count in big.items()):
        flag = CACHE
    return _Limit(
        seconds=roofline.total_seconds(big),
        bound=max(by_bound, key=lambda bound: by_bound[bound]),
        flops=sum(count * op.flops for op, count in big.items()),
        bytes=sum(count * op.bytes for op, count in big.items()),
        peak=roofline.peak(max(big, key=lambda op: big[op] * op.flops)),
        flag=flag,
    )


def _against(roofline: Roofline, before: _Work, after: _Work) -> dict[str, Any]:
    """Each side's share is of its own roofline, since the change may be one of settings. The rest is of `after`."""
    old = _limit(roofline, before)
    new = _limit(roofline, after)
    shares = {"before": old.seconds / before.seconds, "after": new.seconds / after.seconds}
    flag = ABOVE_PEAK if old.flag == ABOVE_PEAK else new.flag or old.flag
    return shares | new._asdict() | {"flag": flag}


class _Run:
    """One side's rows of one quant, with the model that they are of."""

    def __init__(self, rows: Sequence[Row], device: Device, model: ModelLike, quant: str | None) -> None:
        self.setup, self.notes = setup_of_the_log(rows, model, quant, device)
        self._prompts = prompts_in(rows)
        self._passes: dict[tuple[Any, ...], Counter[AnyOp]] = {}

    def work(self, row: Row, tokens_per_s: float) -> _Work | None:
        """None if the row does not give its counts of tokens."""
        counts = counts_of(row, self._prompts)
        if counts is None:
            return None
        own = setup_for(row, self.setup)
        key = counts, own.options
        if key not in self._passes:
            self._passes[key] = ops_of(own.nodes(*counts))
        n_prompt, n_gen, _ = counts
        return _Work(self._passes[key], own.tokens(n_prompt, n_gen) / tokens_per_s)


def _plain(op: AnyOp) -> AnyOp:
    """Without what a benchmark and a model may differ in, and still run the same kernel on the same weight."""
    return replace(op, activation_type="f32") if isinstance(op, MulMat) else op


def _as_measured(one: Priced, measured: Container[AnyOp]) -> tuple[AnyOp, float]:
    """With its calls. Where the backend fuses products, a timing of one of them stands for its part."""
    op = one.plan.op
    if one.share < 1 and op not in measured:
        part = replace(op, rows=round(op.rows * one.share))
        return replace(part, parts=()) if isinstance(part, MulMat) else part, one.calls
    return op, one.whole_calls


def _model_gains(timed: list[tuple[Change, AnyOp]], setup: Setup) -> tuple[dict[int, float], list[str]]:
    """Sets each change's gain for a pass of as many tokens. Gives its calls in that pass by id, and notes."""
    by_tokens = grouped(((change, _plain(op)) for change, op in timed), lambda one: one[0].tokens or 0)
    counts: dict[int, float] = {}
    totals = []
    for tokens in sorted(n for n in by_tokens if 0 < n <= 8 * BATCH)[:_MOST_PASSES]:
        options = Options(ubatch=tokens, batch=max(tokens, BATCH))
        own = Setup(setup.model, setup.device, variant="before", options=options)
        test = (0, 1, 0) if tokens == 1 else (tokens, 0, 0)
        measured = {op for _, op in by_tokens[tokens]}
        ops = [(one, *_as_measured(one, measured)) for one in own.ops(*test)]
        calls: dict[AnyOp, float] = defaultdict(float)
        for _, op, count in ops:
            calls[op] += count
        if not (used := {op: change for change, op in by_tokens[tokens] if op in calls}):
            continue
        # The pass is modelled, except for the ops that were measured.
        seconds = sum(workload([one]).seconds(own.device) for one, op, _ in ops if op not in used)
        seconds += sum(calls[op] * change.before / 1e6 for op, change in used.items())
        saved = {op: calls[op] * (change.before - change.after) / 1e6 for op, change in used.items()}
        for op, change in used.items():
            change.model_speedup, counts[id(change)] = seconds / (seconds - saved[op]), calls[op]
        if len(used) > 1:
            totals.append(f"{seconds / (seconds - sum(saved.values())) - 1:+.2%} at {tokens:,} token(s)")
    if not counts:
        return counts, [f"{setup.model.name} runs none of these ops, so it gains nothing from them."]
    notes = [
        f"The model's gain is for one pass of as many tokens as the op has. The rest of {setup.model.name} is modelled."
    ]
    return counts, notes + [f"From all these ops together, it gains {'; '.join(totals)}."] * bool(totals)


def _profiled_calls(change: Change) -> int:
    return sum(row.calls for row in change.pair.after if row.format == "profile")


def _about_unranked(changes: Sequence[Change]) -> list[str]:
    """The share of a profile that the ranking cannot speak for."""
    times: Counter[str] = Counter()
    for change in changes:
        if not change.roofline and _profiled_calls(change):
            times[change.pair.after[0].op] += round(_profiled_calls(change) * change.after)
    if not times.total():
        return []
    share = times.total() / sum(_profiled_calls(change) * change.after for change in changes)
    largest = ", ".join(op for op, _ in times.most_common(3))
    return [f"The ranking leaves out {share:.0%} of the profile's time, in ops without a roofline such as {largest}."]


def _ranking(timed: list[tuple[Change, AnyOp]], counts: Mapping[int, float]) -> list[dict[str, Any]]:
    rows = []
    for change, _ in timed:
        if change.roofline and (calls := counts.get(id(change), 0) if counts else _profiled_calls(change) or 1):
            now, least = calls * change.after / 1e6, calls * change.roofline["seconds"]
            rows.append({"test": change.label, "calls": round(calls), "seconds": now, "roofline_seconds": least})
            rows[-1]["could_win"] = max(now - least, 0)
    total = sum(row["could_win"] for row in rows)
    ranked = sorted(
        (row | {"share": row["could_win"] / total} for row in rows if row["could_win"]), key=lambda r: -r["share"]
    )
    return ranked if len(rows) > 1 else []


def _add_to_ops(changes: Sequence[Change], roofline: Roofline) -> list[tuple[Change, AnyOp]]:
    """Gives the changes that got a roofline, each with its op."""
    timed = []
    for change in changes:
        test = change.pair.test
        op = op_of(test) if isinstance(test, Call) and change.unit == "us" else None
        if op:
            before = _Work({op: 1}, change.before / 1e6)
            after = _Work({op: 1}, change.after / 1e6)
            change.roofline = _against(roofline, before, after)
            timed.append((change, op))
    return timed


def _by_file(changes: Sequence[Change]) -> list[list[Change]]:
    """Those whose runs are of the same two files. An op names no file, so it goes with the first."""
    rates = [change for change in changes if change.unit == "t/s"]
    alike = grouped(rates, lambda change: (circumstances(change.pair.before[0]), circumstances(change.pair.after[0])))
    by_file = grouped(alike.values(), lambda own: (_file(own[0].pair.before[0]), _file(own[0].pair.after[0])))
    first, *others = [list(chain(*groups)) for groups in by_file.values()] or [[]]
    return [first + [change for change in changes if change.unit != "t/s"], *others]


def _file(row: Row) -> tuple[object, ...]:
    return *mixes_of(row), row.details.get("size")


def _rows(changes: Sequence[Change], side: str) -> list[Row]:
    return [row for change in changes for row in one_of_each(getattr(change.pair, side))]


def _about_bare_rows(changes: Sequence[Change], has_model: bool) -> list[str]:
    """Why some rows got no roofline."""
    bare = Counter(change.pair.after[0].level for change in changes if not change.roofline)
    notes = []
    if bare["model"] and not has_model:
        notes.append("A whole model's rows get a roofline only with --model.")
    elif bare["model"]:
        notes.append(f"{bare['model']:,} rate(s) get no roofline, since the log does not give their counts of tokens.")
    if bare["op"]:
        notes.append(f"{bare['op']:,} op(s) get no roofline: only the time of a matmul or of attention has one.")
    return notes


class Limits(NamedTuple):
    ranking: list[dict[str, Any]]
    notes: list[Note]


def add_limits(changes: Sequence[Change], device: DeviceLike, model: ModelLike | None, quant: str | None) -> Limits:
    """Sets the `roofline` of each change, and its `model_speedup`."""
    device = load_device(device)
    roofline = design_of(device).hardware.roofline(device)
    require_of_the_device(_rows(changes, "before") + _rows(changes, "after"), device)
    timed = _add_to_ops(changes, roofline)
    notes = ignored_parameters([change.pair.after[0] for change in changes])
    calls: dict[int, float] = {}
    if model is not None:
        require_one_model(_rows(changes, "before"))
        require_one_model(_rows(changes, "after"))
        setups = []
        for own in _by_file(changes):
            new = _Run(_rows(own, "after"), device, model, quant)
            # The run before is of the same weights, unless its own rows say otherwise.
            old = _Run(_rows(own, "before"), device, model if quant else new.setup.model, quant)
            for change in own:
                before, after = (
                    old.work(change.pair.before[0], change.before),
                    new.work(change.pair.after[0], change.after),
                )
                change.roofline = _against(roofline, before, after) if before and after else change.roofline
            setups.append(new.setup)
            notes += old.notes + new.notes
        rows = [row for change in changes for row in change.pair.before + change.pair.after]
        notes = [*dict.fromkeys(notes), *ignored_settings(rows)]
        if timed:
            calls, said = _model_gains(timed, setups[0])
            notes += noted(Kind.CAVEAT, said)
    caveats = _about_bare_rows(changes, has_model=model is not None) + _about_unranked(changes)
    flags = {change.roofline["flag"] for change in changes if change.roofline}
    if flags:
        notes.append(
            Note(f"The roofline is that of {device.name}, with each operand read from DRAM once.", Kind.METHOD)
        )
    if CACHE in flags:
        caveats.append("A row from cache moves its bytes faster than DRAM could. In a model, its weight would be cold.")
    if ABOVE_PEAK in flags:
        caveats.append("A row above the arithmetic peak is of another device, or of a kernel that skips work.")
    return Limits(_ranking(timed, calls), notes + noted(Kind.CAVEAT, caveats))
