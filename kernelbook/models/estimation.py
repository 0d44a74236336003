"""`kb.estimate`: a whole model's rates on a device, what limits them, and what would raise them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from math import inf
from typing import Any

import numpy as np
from pydantic import ValidationError

from kernelbook.cost.device import UNITS
from kernelbook.cost.workload import Interval, speedup, swept_seconds, time_of
from kernelbook.designs import DeviceLike, design_of, fallback, load_device
from kernelbook.designs.base import VARIANTS
from kernelbook.display import duration
from kernelbook.errors import InputError, choose, describe, require_count
from kernelbook.models import ModelLike, load_model
from kernelbook.models.setup import KV_TYPES, Priced, Setup, covers, roofline_seconds, workload
from kernelbook.shapes import FlashAttn, MulMat, MulMatId
from kernelbook.text import Document, Table, plain

PHASES = {"pp": "prefill", "tg": "decode"}
_KINDS = {"MUL_MAT": MulMat, "MUL_MAT_ID": MulMatId, "FLASH_ATTN_EXT": FlashAttn}
_ROUGH = (fallback.KERNEL, "cpu")
_SHOWN = 0.02  # the least share of the time for which an op is listed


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


def error_kind(setup: Setup, phase: str, ops: list[Priced]) -> str:
    """The cells whose errors apply. Products that fall back are judged by those that did."""
    flops = dict.fromkeys((False, True), 0.0)
    for plan, _, count, _ in ops:
        flops[plan.kernel == fallback.KERNEL] += count * plan.op.flops * isinstance(plan.op, MulMat | MulMatId)
    return (
        f"fallback {phase}" if flops[True] > flops[False] and f"fallback {phase}" in setup.device.fit.errors else phase
    )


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


def _rate(setup: Setup, n_prompt: int, n_gen: int, depth: int, ops: list[Priced]) -> Rate:
    kind, tokens, device = "pp" if n_prompt else "tg", n_prompt + n_gen, setup.device
    work = workload(ops)
    time = time_of(work, device, error_kind(setup, PHASES[kind], ops))
    rough = [one for one in ops if one.plan.kernel in _ROUGH]
    memory = setup.memory(depth + tokens)
    own_design = design_of(device, setup.design) is design_of(device)
    return Rate(
        f"{kind}{tokens}" + f" @ d{depth}" * bool(depth),
        kind,
        n_prompt,
        n_gen,
        depth,
        tokens_per_s=tokens / time.value,
        low=tokens / time.high,
        high=tokens / time.low,
        roofline_tokens_per_s=tokens / roofline_seconds(ops),
        fallback_share=workload(rough).seconds(device) / time.value if rough else 0.0,
        validated=own_design and covers(setup.model, PHASES[kind]) <= set(device.fit.covers),
        ops=_breakdown(setup, ops),
        shares=work.shares(device),
        memory=memory | {"needed": sum(memory.values()), "present": device.size("dram_size")},
    )


def _figure(rate: float) -> str:
    return f"{rate:,.0f}" if rate >= 100 else f"{rate:.3g}"


def _gib(size: float) -> str:
    return f"{size / 2**30:,.2f} GiB" if size >= 2**30 else f"{size / 2**20:,.0f} MiB"


class Estimate(Document, list[Rate]):
    """A rate for each test."""

    def __init__(self, setup: Setup, rates: Iterable[Rate], remarks: Sequence[str] = ()) -> None:
        super().__init__(rates)
        self._setup, self.model, self.device = setup, plain(setup.model.name), setup.device.name
        self.figures = setup.device.figures
        self.notes = [*remarks, *setup.model.assumptions]
        if unvalidated := dict.fromkeys(PHASES[rate.kind] for rate in self if not rate.validated):
            types = ", ".join(sorted(kind.split()[1] for kind in covers(setup.model, "any")))
            self.notes.append(
                f"No measurement validates {' or '.join(unvalidated)} with {types} weights on this device and design: "
                "the rate may lie outside its interval. Calibrate to a log of your own."
            )
        if setup.kv_type != "f16":
            self.notes.append(f"No published measurement validates a {setup.kv_type} cache.")
        if over := [rate.test for rate in self if rate.memory["needed"] > rate.memory["present"]]:
            self.notes.append(
                f"The model does not fit in the device's memory in {', '.join(over)}. The rates are as if it did."
            )

    def _tests(self) -> list[tuple[int, int, int]]:
        return [(rate.n_prompt, rate.n_gen, rate.depth) for rate in self]

    def what_if(self, faster: Mapping[str, float] | None = None, **changes: Any) -> "Estimate":
        """The rates, each with its `speedup`, if ops were this many times `faster` and after these changes.

        A change is to a device figure (a number in its unit, or a factor such as "2x") or to a choice of the design.
        """
        return what_if(self, faster or {}, changes)

    def sweep(self, figure: str, values: Iterable[float]) -> Any:
        """A table of each test's tokens per second, for each value of a device figure in its own unit."""
        import pandas as pd  # the command does without it

        setup, device = self._setup, self._setup.device
        figure, values = choose("figure", figure, device.figures), list(values)
        if not values or not all(isinstance(value, int | float | np.number) and 0 < value < inf for value in values):
            raise InputError(f"a sweep needs positive values of {figure}, in {device.figures[figure].unit}")
        columns = {}
        for rate, test in zip(self, self._tests(), strict=True):
            if UNITS[device.figures[figure].unit].power:
                seconds = swept_seconds(workload(setup.ops(*test)), device, figure, np.array(values, float))
            else:  # a size or a count changes the plans
                setups = (replace(setup, device=device.with_values({figure: value})) for value in values)
                seconds = np.array([workload(one.ops(*test)).seconds(one.device) for one in setups])
            columns[rate.test] = (rate.n_prompt + rate.n_gen) / seconds
        return pd.DataFrame(columns, pd.Index(values, name=figure))

    def as_json(self) -> list[dict[str, Any]]:
        about = {"model": self.model, "device": self.device, "provenance": "modelled", "notes": self.notes}
        return [asdict(rate) | {"speedup": rate.speedup and rate.speedup._asdict()} | about for rate in self]

    def parts(self) -> list[str | Table]:
        model, gains = self._setup.model, any(rate.speedup for rate in self)
        header = ["model", "size", "params", "device", "test", "t/s (modelled)", "80% interval", "roofline"]
        first = [self.model, _gib(model.bytes), f"{model.parameters / 1e9:.2f} B", self.device]
        rows = [
            [
                *first,
                r.test,
                _figure(r.tokens_per_s),
                f"{_figure(r.low)} to {_figure(r.high)}",
                _figure(r.roofline_tokens_per_s),
            ]
            + (["{:.2f}x ({:.2f} to {:.2f})".format(*r.speedup)] if r.speedup else [])
            for r in self
        ]
        parts: list[str | Table] = [Table(header + ["speedup"] * gains, rows)]
        for rate in {rate.kind: rate for rate in self}.values():  # the last test of each phase
            seconds = (rate.n_prompt + rate.n_gen) / rate.tokens_per_s
            parts.append(
                f"Where {rate.test} spends its {duration(seconds)}; "
                f"{rate.fallback_share:.0%} is in ops that no design models:"
            )
            rows = [
                [f"{op['share']:.0%}", op["op"], op["type"], f"{op['calls']:,}", op["kernel"], op["bound"]]
                for op in rate.ops
                if op["share"] >= _SHOWN
            ]
            parts.append(Table(["share", "of", "type", "calls", "kernel", "limited by"], rows))
        memory = {
            name: _gib(size) for name, size in max((rate.memory for rate in self), key=lambda m: m["needed"]).items()
        }
        text = "Memory: about {needed} of {present} (weights {weights}, cache {cache}, compute {compute})."
        return [*parts, text.format_map(memory), *self.notes]


def _sped_up(setup: Setup, ops: list[Priced], faster: Mapping[str, float]) -> list[Priced]:
    def factor(one: Priced) -> float:
        names = [
            *setup.name_of(one.plan.op).split(", "),
            *(k for k, kind in _KINDS.items() if isinstance(one.plan.op, kind)),
        ]
        return float(np.prod([faster.get(name, 1) for name in names]))

    return [one._replace(faster=factor(one)) for one in ops]


def what_if(stock: Estimate, faster: Mapping[str, Any], changes: Mapping[str, Any]) -> Estimate:
    setup, device = stock._setup, stock._setup.device
    overrides = design_of(device, setup.design).overrides
    known = [*device.figures, *overrides.model_fields]
    changes = {choose("figure or override", name, known): value for name, value in changes.items()}
    choices = {name: value for name, value in changes.items() if name not in device.figures}
    try:
        overrides.model_validate(choices)
    except ValidationError as error:
        raise InputError(describe(error)) from None
    figures = {name: value for name, value in changes.items() if name in device.figures}
    changed = replace(setup, device=device.with_values(figures), overrides=setup.overrides + tuple(choices.items()))
    groups = dict.fromkeys(op["op"] for rate in stock for op in rate.ops)
    names = dict.fromkeys([*(name for group in groups for name in group.split(", ")), *_KINDS])
    factors = {}
    for name, factor in faster.items():
        try:
            factors[choose("op", name, names)] = number = float(str(factor).lower().removesuffix("x"))
        except ValueError as error:
            raise (
                error
                if isinstance(error, InputError)
                else InputError(f"{name} needs a factor such as 2, not {factor!r}")
            ) from None
        if not 1e-6 < number < 1e6:
            raise InputError(f"{name} needs a positive factor such as 2, not {factor!r}")

    said = [f"{name}={value}" for name, value in changes.items()] + [f"{n} {f:g}x as fast" for n, f in factors.items()]
    remarks = [f"What if: {', '.join(said)}."]
    remarks += [
        f"These have one shape, so all are made faster: {g}."
        for g in groups
        if "," in g and factors.keys() & set(g.split(", "))
    ]
    rates, faults = [], set()
    for rate, test in zip(stock, stock._tests(), strict=True):
        before, after = setup.ops(*test), _sped_up(changed, changed.ops(*test), factors)
        faults |= {finding.rule for one in after if choices for finding in one.plan.check()}
        gain = speedup(workload(before), workload(after), device, PHASES[rate.kind], changed.device)
        rates.append(replace(_rate(changed, *test, after), speedup=gain))
    remarks += [
        f"The changed plans fail the check ({', '.join(sorted(faults))}), so they can give wrong answers."
    ] * bool(faults)
    return Estimate(changed, rates, remarks)


def _counts(name: str, given: int | str | Iterable[int]) -> list[int]:
    if isinstance(given, str):
        parts = [part.strip() for part in given.split(",")]
        counts = [int(part) if part.isascii() and part.isdigit() and len(part) < 19 else part for part in parts]
    else:
        counts = list(given) if isinstance(given, Iterable) else [given]
    for count in counts:
        require_count(name, count, 0)
    return list(dict.fromkeys(map(int, counts)))


def estimate(
    model: ModelLike,
    device: DeviceLike,
    quant: str | None = None,
    n_prompt: int | str | Iterable[int] = 512,
    n_gen: int | str | Iterable[int] = 128,
    depth: int | str | Iterable[int] = 0,
    ubatch: int = 512,
    design: str | None = None,
    variant: str = "after",
    *,
    kv_type: str = "f16",
) -> Estimate:
    """What llama-bench would give. As there, the counts may be lists, and 0 skips a test."""
    require_count("ubatch", ubatch)
    tests = [(n, 0) for n in _counts("n_prompt", n_prompt) if n] + [(0, n) for n in _counts("n_gen", n_gen) if n]
    if not tests or not (depths := _counts("depth", depth)):
        raise InputError("there is no test to estimate: n_prompt and n_gen are both 0")
    variant, kv_type = choose("variant", variant, VARIANTS), choose("cache type", kv_type, KV_TYPES)
    setup = Setup(load_model(model, quant), load_device(device), design, variant, int(ubatch), kv_type)
    return Estimate(
        setup, [_rate(setup, *test, cached, setup.ops(*test, cached)) for cached in depths for test in tests]
    )
