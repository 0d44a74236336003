"""One test's rate, with its interval and the ops that take its time."""

from dataclasses import dataclass
from math import inf
from typing import Any

from kernelbook.cost.workload import Interval, time_of
from kernelbook.designs import design_of, fallback
from kernelbook.models.setup import Priced, Setup, covers, roofline_seconds, workload
from kernelbook.shapes import MulMat, MulMatId

PHASES = {"pp": "prefill", "tg": "decode"}
_ROUGH = (fallback.KERNEL, "cpu")


@dataclass(frozen=True)
class Rate:
    """One test, modelled. `low` and `high` bound an 80% interval."""

    test: str
    kind: str
    n_prompt: int
    n_gen: int
    depth: int
    tokens_per_s: float
    low: float
    high: float
    roofline_tokens_per_s: float
    fallback_share: float  # of the time, in ops that no design models
    validated: bool  # a measurement of this device has such weights in this phase
    ops: list[dict[str, Any]]  # op, type, kernel, calls, seconds, share and bound; the slowest first
    shares: dict[str, float]  # of the time, by device figure
    memory: dict[str, int]  # bytes: weights, cache, compute, needed and present
    speedup: Interval | None = None  # that a what-if gives


def _error_kind(setup: Setup, phase: str, ops: list[Priced]) -> str:
    """The cells whose errors apply: those that fell back if these products do, or else those of an unseen model."""
    flops = dict.fromkeys((False, True), 0.0)
    for plan, _, count, _ in ops:
        flops[plan.kernel == fallback.KERNEL] += count * plan.op.flops * isinstance(plan.op, MulMat | MulMatId)
    kinds = [f"fallback {phase}"] * (flops[True] > flops[False]) + [f"unseen {phase}"]
    return next((kind for kind in kinds if kind in setup.device.fit.errors), phase)


def _breakdown(setup: Setup, ops: list[Priced]) -> list[dict[str, Any]]:
    groups: dict[str, list[Priced]] = {}
    for one in ops:
        groups.setdefault(setup.name_of(one.plan.op), []).append(one)
    total, rows = workload(ops).seconds(setup.device), []
    for name, own in groups.items():
        work = workload(own)
        types = {getattr(plan.op, "weight_type", getattr(plan.op, "key_type", "")) for plan, _, _, _ in own}
        row: dict[str, Any] = {"op": name, "type": ", ".join(sorted(types))}
        row |= {
            "kernel": ", ".join(sorted({one.plan.kernel for one in own})),
            "calls": round(sum(one.calls for one in own)),
        }
        seconds = work.seconds(setup.device)
        row |= {"seconds": seconds, "share": seconds / total, "bound": next(iter(work.shares(setup.device)))}
        rows.append(
            row | {total: sum(n * getattr(plan.op, total) for plan, _, n, _ in own) for total in ("flops", "bytes")}
        )
    return sorted(rows, key=lambda row: -row["seconds"])


def rate_of(setup: Setup, n_prompt: int, n_gen: int, depth: int, ops: list[Priced]) -> Rate:
    kind, tokens, device = "pp" if n_prompt else "tg", n_prompt + n_gen, setup.device
    work = workload(ops)
    time = time_of(work, device, _error_kind(setup, PHASES[kind], ops))
    rough = [one for one in ops if one.plan.kernel in _ROUGH]
    memory, roofline = setup.memory(depth + tokens), tokens / roofline_seconds(ops)
    own_design = design_of(device, setup.design) is design_of(device)
    return Rate(
        f"{kind}{tokens}" + f" @ d{depth}" * bool(depth),
        kind,
        n_prompt,
        n_gen,
        depth,
        tokens_per_s=tokens / time.value,
        low=tokens / time.high,
        high=min(tokens / time.low, roofline if tokens / time.value < roofline else inf),  # a what-if may pass it
        roofline_tokens_per_s=roofline,
        fallback_share=workload(rough).seconds(device) / time.value if rough else 0.0,
        validated=own_design and covers(setup.model, PHASES[kind]) <= set(device.fit.covers),
        ops=_breakdown(setup, ops),
        shares=work.shares(device),
        memory=memory | {"needed": sum(memory.values()), "present": device.size("dram_size")},
    )
