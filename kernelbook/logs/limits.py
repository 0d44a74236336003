"""A comparison against the hardware: shares of the roofline, what could be won, and what a model would gain."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from kernelbook.cost.roofline import Roofline
from kernelbook.designs import DeviceLike, design_of, load_device
from kernelbook.errors import InputError
from kernelbook.logs.changes import Change
from kernelbook.logs.comparison import Comparison
from kernelbook.logs.costing import counts_of, model_for, op_of, prompts_in
from kernelbook.logs.rows import Call, Row
from kernelbook.logs.settings import setup_for
from kernelbook.models import ModelLike
from kernelbook.models.passes import BATCH, ops_of
from kernelbook.models.setup import BIG_OPS, Setup, workload
from kernelbook.shapes import MulMat, Op

CACHE, ABOVE_PEAK = "only possible from cache", "above the arithmetic peak"
_MOST_PASSES = 64  # token counts for which a whole model is costed


def _against(roofline: Roofline, calls: Mapping[Op, float], before: float, after: float) -> dict[str, Any]:
    """From the seconds of each side."""
    big = {op: count for op, count in calls.items() if isinstance(op, BIG_OPS)}
    bounds: Counter[str] = Counter()
    for op, count in big.items():
        bounds[roofline.bound(op)] += count * roofline.seconds(op)  # type: ignore[assignment]
    flops, size = (sum(count * getattr(op, total) for op, count in big.items()) for total in ("flops", "bytes"))
    least, arithmetic = min(before, after), sum(count * op.flops / roofline.peak(op) for op, count in big.items())
    flag = ABOVE_PEAK if least < arithmetic else CACHE if least < size / roofline.bytes_per_s else None
    seconds = bounds.total()
    shares = {"before": seconds / before, "after": seconds / after, "bound": bounds.most_common(1)[0][0], "flag": flag}
    return shares | {
        "seconds": seconds,
        "flops": flops,
        "bytes": size,
        "peak": roofline.peak(max(big, key=lambda op: big[op] * op.flops)),
    }


def _plain(op: Op) -> Op:
    """Without what a benchmark and a model may differ in, and still run the same kernel on the same weight."""
    return replace(op, activation_type="f32") if isinstance(op, MulMat) else op


def _model_gains(timed: list[tuple[Change, Op]], setup: Setup) -> tuple[dict[int, float], list[str]]:
    """Sets each change's gain for a pass of as many tokens. Gives its calls in that pass by id, and notes."""
    by_tokens: dict[int, list[tuple[Change, Op]]] = {}
    for change, op in timed:
        by_tokens.setdefault(change.tokens or 0, []).append((change, _plain(op)))
    counts, totals = {}, []
    for tokens in sorted(n for n in by_tokens if 0 < n <= 8 * BATCH)[:_MOST_PASSES]:
        own = replace(setup, ubatch=tokens, batch=max(tokens, BATCH), variant="before")
        test = (0, 1, 0) if tokens == 1 else (tokens, 0, 0)
        ops = own.ops(*test)
        calls = ops_of(own.nodes(*test))
        if not (used := {op: change for change, op in by_tokens[tokens] if op in calls}):
            continue
        # The pass is modelled, except for the ops that were measured.
        seconds = sum(workload([one]).seconds(own.device) for one in ops if one.plan.op not in used)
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


def _ranking(timed: list[tuple[Change, Op]], counts: Mapping[int, float]) -> list[dict[str, Any]]:
    rows = []
    for change, _ in timed:
        profiled = len(change.pair.after) if change.pair.after[0].format == "profile" else 1
        if change.roofline and (calls := counts.get(id(change), 0) if counts else profiled):
            now, least = calls * change.after / 1e6, calls * change.roofline["seconds"]
            rows.append({"test": change.label, "calls": round(calls), "seconds": now, "roofline_seconds": least})
            rows[-1]["could_win"] = max(now - least, 0)
    total = sum(row["could_win"] for row in rows)
    ranked = sorted(
        (row | {"share": row["could_win"] / total} for row in rows if row["could_win"]), key=lambda r: -r["share"]
    )
    return ranked if len(rows) > 1 else []


def add_limits(result: Comparison, device: DeviceLike, model: ModelLike | None, quant: str | None) -> None:
    device, notes, timed = load_device(device), list[str](), []
    roofline, setup = design_of(device).roofline(device), None
    rows: list[Row] = [change.pair.after[0] for change in result]
    if model is not None:
        if len({row.settings.get("model") for row in rows}) > 1:
            raise InputError("the log has several models, and --model can stand for only one: cut the others out")
        loaded, notes = model_for(rows, model, quant)
        setup = Setup(loaded, device)
    prompts = prompts_in(rows)
    passes: dict[tuple[Any, ...], Counter[Op]] = {}
    for change, row in zip(result, rows, strict=True):
        if isinstance(row.test, Call):
            if change.unit == "us" and (op := op_of(row.test)):
                change.roofline = _against(roofline, {op: 1}, change.before / 1e6, change.after / 1e6)
                timed.append((change, op))
        elif setup and (counts := counts_of(row, prompts)):
            own, tokens = setup_for(row, setup), counts[0] + counts[1]
            if (key := (counts, own.ubatch, own.batch, own.cache)) not in passes:
                passes[key] = ops_of(own.nodes(*counts))
            change.roofline = _against(roofline, passes[key], tokens / change.before, tokens / change.after)
    calls: dict[int, float] = {}
    if setup and timed:
        calls, said = _model_gains(timed, setup)
        notes += said
    result.ranking = _ranking(timed, calls)
    if setup is None and any(row.level == "model" for row in rows):
        notes.append("A whole model's rows get a roofline only with --model.")
    flags = {change.roofline["flag"] for change in result if change.roofline}
    if flags:
        result.method.append(f"The roofline is that of {device.name}, with each operand read from DRAM once.")
    if CACHE in flags:
        notes.append("A row from cache moves its bytes faster than DRAM could. In a model, its weight would be cold.")
    if ABOVE_PEAK in flags:
        notes.append("A row above the arithmetic peak is of another device, or of a kernel that skips work.")
    result.notes += notes
