"""One test's rate, with its interval and the ops that take its time."""

from dataclasses import dataclass
from math import inf
from typing import Any, TypedDict

from kernelbook.catalogue import design_of
from kernelbook.device.backends import backend_of
from kernelbook.device.builds import ANY_BUILD, LAST_NARROW
from kernelbook.device.device import Device
from kernelbook.models import memory
from kernelbook.models.pricing import Priced, roofline_seconds, workload
from kernelbook.models.published import Nearest, nearest
from kernelbook.models.setup import Setup, covers
from kernelbook.models.speculation import Draft, accepted
from kernelbook.shapes import MulMat, MulMatId
from kernelbook.sim.workload import Interval, speedup, time_of
from kernelbook.text import plain

PHASES = {"pp": "prefill", "tg": "decode"}
SEVERAL = "several"  # decode with several tokens in a pass, which has errors of its own


class Speculation(TypedDict):
    draft: str
    acceptance: float  # the chance that a drafted token is kept, if those before it were
    length: int
    best_length: int
    tokens_per_step: float
    accepted_share: float  # of the drafted tokens, which is the figure that llama-server prints
    speedup: dict[str, float]  # over plain decoding: value, low and high
    lengths: list[dict[str, float]]  # each length with its tokens_per_s. The length 0 is plain decoding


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
    ops: list[dict[str, Any]]  # a row for each role, the slowest first
    shares: dict[str, float]  # of the time, by device figure
    memory: dict[str, int]  # bytes: weights, cache, compute, needed, host, reserve and present
    fits: bool  # in what the system leaves of the device's memory
    largest_context: int  # that fits, in tokens of each sequence
    quant: str | None
    backend: str | None
    build: int
    flash_attn: bool
    parallel: int  # the rates are those of all the sequences together
    nearest: Nearest | None  # of the published measurements
    speedup: Interval | None = None  # that a what-if gives
    speculation: Speculation | None = None  # of decode with a draft


def regime(phase: str, tokens_in_a_pass: int) -> str:
    """The kind of test whose errors apply."""
    return SEVERAL if phase == "decode" and tokens_in_a_pass > 1 else phase


def _error_kind(setup: Setup, regime: str, ops: list[Priced]) -> str:
    """The cells whose errors apply: those that fell back if these products do, or else those of an unseen model.

    Where no rate has several tokens in a pass of decode, that gets the wider of the two phases' errors.
    """
    errors = setup.device.fit.errors
    flops = dict.fromkeys((False, True), 0.0)
    for one in ops:
        if isinstance(one.plan.op, MulMat | MulMatId):
            flops[one.plan.is_fallback()] += one.whole_calls * one.plan.op.flops
    kinds = [f"{ANY_BUILD} {regime}", f"unseen {regime}", regime]
    if any(generation.has(setup.build) for generation in setup.device.generations or ()):
        kinds.insert(0, f"other-build {regime}")
    if flops[True] > flops[False]:
        kinds.insert(0, f"fallback {regime}")
    if regime == SEVERAL and not errors.keys() & kinds:
        return max((_error_kind(setup, phase, ops) for phase in PHASES.values()), key=lambda one: errors.get(one, 0))
    return next((kind for kind in kinds if kind in errors), regime)


def _row(role: str, ops: list[Priced], device: Device, total_seconds: float) -> dict[str, Any]:
    owed = workload(ops).seconds_by_figure(device)
    seconds = float(owed.sum())
    types = {getattr(one.plan.op, "weight_type", getattr(one.plan.op, "key_type", "")) for one in ops}
    return {
        "op": role,
        "type": ", ".join(sorted(filter(None, types))),
        "kernel": ", ".join(sorted({one.plan.kernel for one in ops})),
        "backend_kernel": ", ".join(sorted({one.plan.backend_kernel() for one in ops})),
        "calls": round(sum(one.calls for one in ops)),
        "seconds": seconds,
        "share": seconds / total_seconds,
        "bound": device.timed[owed.argmax()],
        "flops": round(sum(one.whole_calls * one.plan.op.flops for one in ops)),
        "bytes": round(sum(one.whole_calls * one.plan.op.bytes for one in ops)),
    }


def _breakdown(ops: list[Priced], key: str, device: Device, total_seconds: float) -> list[dict[str, Any]]:
    """By role or by name. The row of a group has those of its ops as `parts`."""
    alike: dict[str, list[Priced]] = {}
    for one in ops:
        alike.setdefault(getattr(one, key), []).append(one)
    rows = []
    for label, own in alike.items():
        is_a_group = key == "role" and own[0].group
        parts = _breakdown(own, "name", device, total_seconds) if is_a_group else []
        rows.append(_row(label, own, device, total_seconds) | {"parts": parts})
    return sorted(rows, key=lambda row: -row["seconds"])


def is_covered(setup: Setup, kind: str) -> bool:
    """Whether the device was fitted to such weights in this phase."""
    own_design = design_of(setup.device, setup.design) is design_of(setup.device)
    return own_design and covers(setup.model, PHASES[kind]) <= set(setup.device.fit.covers)


def beyond_its_rates(setup: Setup) -> str:
    """What else sets a run apart from all the published rates of its backend, if anything."""
    device = setup.device
    if device.calibrated:
        return ""
    if device.backend == "hexagon" and setup.build > LAST_NARROW:
        return f"a build after {LAST_NARROW} on Hexagon"
    if device.backend == "cpu" and any(matrix.experts for matrix in setup.model.matrices):
        return "experts on a CPU"
    return ""


def _speculation(setup: Setup, draft: Draft, n_gen: int, depth: int, length: int) -> Speculation:
    by_length = {0: setup.plain_ops(0, n_gen, depth)} | setup.ops_by_length(n_gen, depth)
    work = {one: workload(ops) for one, ops in by_length.items()}
    rates = {one: setup.tokens(0, n_gen) / own.seconds(setup.device) for one, own in work.items()}
    return Speculation(
        draft=plain(draft.model.name),
        acceptance=draft.acceptance,
        length=length,
        best_length=max(draft.lengths, key=rates.__getitem__),
        tokens_per_step=draft.tokens_per_step(length),
        accepted_share=accepted(draft.acceptance, length) / length,
        speedup=speedup(work[0], work[length], setup.device, "decode")._asdict(),
        lengths=[{"length": one, "tokens_per_s": rate} for one, rate in rates.items()],
    )


def rate_of(setup: Setup, n_prompt: int, n_gen: int, depth: int, ops: list[Priced]) -> Rate:
    device = setup.device
    options = setup.options
    kind = "pp" if n_prompt else "tg"
    tokens = setup.tokens(n_prompt, n_gen)
    work = workload(ops)
    draft = setup.draft
    length = setup.draft_length(n_prompt, n_gen, depth)
    time = time_of(work, device, _error_kind(setup, regime(PHASES[kind], options.parallel + length), ops))
    rough = [one for one in ops if one.is_rough]
    sizes = setup.needs(depth + n_prompt + n_gen, length)
    needed = sum(sizes.values())
    sizes |= {
        "needed": needed,
        "host": memory.host_bytes(setup.model, device) + (memory.host_bytes(draft.model, device) if draft else 0),
        "reserve": memory.reserve(device),
        "present": device.size("dram_size"),
    }
    roofline = tokens / roofline_seconds(ops)
    ceiling = roofline * device.headroom()
    return Rate(
        f"{kind}{n_prompt + n_gen}" + f" @ d{depth}" * bool(depth),
        kind,
        n_prompt,
        n_gen,
        depth,
        tokens_per_s=tokens / time.value,
        low=tokens / time.high,
        high=min(tokens / time.low, ceiling if tokens / time.value < roofline else inf),  # a what-if may pass it
        roofline_tokens_per_s=roofline,
        fallback_share=workload(rough).seconds(device) / time.value if rough else 0.0,
        validated=is_covered(setup, kind) and not (draft or beyond_its_rates(setup)),
        ops=_breakdown(ops, "role", device, time.value),
        shares=work.shares(device),
        memory=sizes,
        fits=needed <= memory.room(device),
        largest_context=memory.largest_context(
            setup.model, device, lambda context: sum(setup.needs(context, length).values())
        ),
        quant=setup.model.quant,
        backend=backend_of(device),
        build=setup.build,
        flash_attn=options.flash_attn,
        parallel=options.parallel,
        nearest=nearest(setup, kind, n_prompt + n_gen, depth),
        speculation=_speculation(setup, draft, n_gen, depth, length) if draft and n_gen else None,
    )
