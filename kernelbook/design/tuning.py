"""`kb.tune`: a kernel's choices, searched with the simulator."""

import gc
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from itertools import product
from math import prod
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pandas as pd

from kernelbook.design.checking import local_findings
from kernelbook.design.dispatch import Chain, override_names, planned
from kernelbook.design.kernel import Kernel
from kernelbook.design.plan import Plan, packed_for, seconds_of, work_of
from kernelbook.design.preparing import overflow
from kernelbook.design.stepping import hasty_trace, timed_passes
from kernelbook.design.tracing import sharing_traces
from kernelbook.design.trying import to_run, tried, why_not_run
from kernelbook.device.device import Device
from kernelbook.errors import InputError, choose
from kernelbook.shapes import AnyOp
from kernelbook.sim.checker import Finding
from kernelbook.sim.workload import Workload, as_a_rival, speedup
from kernelbook.text import Document, Table, duration

_MOST_CANDIDATES = 20_000
TIE = 1.01  # a plan within this factor of the fastest counts as winning too
_HOLDS = 0.8  # of the sampled devices, as for an 80% interval
_SHOWN = 10
_SHORT_LIST = 5  # the most plans on it
_FEW = 32  # candidates. Of more on a GPU, only the short list is checked and timed in full
_MOST_DRIFT = 0.03  # of a plan's time, between the sift and the whole
_UNMEASURED = 0.3  # assumed: the error on speedups, in the logarithm, of a device that states none


class Ranking(Document, pd.DataFrame):
    """The plans that pass the check, fastest first. All its numbers are modelled.

    It has a column for each choice, and `kernel`, `seconds` and `local_bytes`. `speedup`, `low` and `high` are over
    the stock plan. `wins` is the fraction of the outcomes that the uncertain parameters and the model's own error
    allow in which the plan is the fastest, or within 1% of it. A plan that is not `checked` has passed a part of
    the check only.
    """

    _metadata: ClassVar[list[str]] = ["plans", "rejected", "holds", "short_list", "verdict"]

    plans: list[Plan]  # one for each row
    rejected: list[tuple[dict[str, Any], str]]  # the choices that were refused or found wrong, each with why
    holds: bool  # whether the first row wins on at least 80% of those outcomes
    short_list: list[Plan]  # the plans that are worth timing on hardware, the winner first
    verdict: str

    @property
    def best(self) -> Plan:
        return self.plans[0]

    def parts(self) -> list[str | Table]:
        choices = list(self.columns[: self.columns.get_loc("kernel") + 1])
        rows = []
        for row in self.head(_SHOWN).to_dict("records"):
            gain = "{speedup:.2f}x ({low:.2f} to {high:.2f})".format_map(row) if np.isfinite(row["speedup"]) else ""
            rows.append([*(row[name] for name in choices), duration(row["seconds"]), gain, f"{row['wins']:.0%}"])
        summary = f"{len(self):,} distinct plan(s) pass the check."
        if not self["checked"].all():
            summary = f"{len(self):,} distinct plan(s) pass the quick part of the check, and the first few all of it."
        if self.rejected:
            overrides, reason = self.rejected[0]
            summary += f" {len(self.rejected):,} candidate(s) were rejected, such as {_spelt(overrides)}: {reason}."
        return [Table([*choices, "time (modelled)", "speedup over stock", "wins"], rows), self.verdict, summary]


def _spelt(overrides: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value}" for name, value in overrides.items())


def _candidates(choices: Mapping[str, Any]) -> list[dict[str, Any]]:
    lists = {}
    for name, given in choices.items():
        values = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
        if not values:
            raise InputError(f"the list of values for {name} is empty")
        lists[name] = [value.item() if isinstance(value, np.generic) else value for value in values]
    count = prod(map(len, lists.values()))
    if count > _MOST_CANDIDATES:
        raise InputError(f"these lists make {count:,} candidates, and a search takes at most {_MOST_CANDIDATES:,}")
    return [dict(zip(lists, values, strict=True)) for values in product(*lists.values())]


def _fault(made: Plan, chain: Chain) -> str | None:
    """Why a candidate is rejected.

    Following the operands takes long, and the tests show that no size upsets them in a device's own design. There
    it is left for the winner, unless a switch is flipped.
    """
    kernel = made.made_by
    if made.is_substitute:
        return made.refused[0][1]
    if not isinstance(kernel, Kernel):
        return _first(made.check())
    defaults = {name: getattr(type(kernel), name) for name in kernel.CHOICES}
    flips_a_switch = any(type(one) is bool and getattr(kernel, name) is (not one) for name, one in defaults.items())
    is_in_doubt = chain.adds(made) or flips_a_switch or local_findings(kernel)
    return overflow(kernel) or _first(made.check() if is_in_doubt else [])


def _first(findings: list[Finding]) -> str | None:
    return f"{findings[0].rule}, {findings[0].message}" if findings else None


class _Run(NamedTuple):
    fault: str | None
    remark: str = ""  # for the verdict


def _run(made: Plan) -> _Run:
    """The checker does not test arithmetic, so a winner must also match the reference."""
    fault = _first(made.check())
    if fault:
        return _Run(fault)
    cause = why_not_run(made)
    if cause or not isinstance(made.made_by, Kernel):
        return _Run(None, f"It was not run, since {cause or 'its time is a formula'}.")
    for small in to_run(made):
        if small.check():  # a kernel may be written for some sizes only
            fault = fault or f"on {small.op}, {_first(small.check())}"
        elif failures := tried(small).failures:
            return _Run(f"on {small.op}, {failures[0]}")
        else:
            return _Run(None, f"It was run on {small.op}, and matches the reference.")
    return _Run(fault, "It was not run, since the op is too large and the kernel takes no smaller one.")


class Search(NamedTuple):
    passed: dict[Plan, dict[str, Any]]  # each plan with its overrides, fastest first
    works: dict[Plan, Workload]
    rejected: list[tuple[dict[str, Any], str]]
    sifted: set[Plan]  # those that were checked and timed in haste


@contextmanager
def _collecting_only_new_objects() -> Iterator[None]:
    """Python's collector would otherwise go through all of JAX again after every few candidates."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


@_collecting_only_new_objects()
@sharing_traces()
def search(op: AnyOp, device: Device, chain: Chain, variant: str, choices: Mapping[str, Any]) -> Search:
    """Many candidates on a GPU are sifted in haste. If that proves wrong about one of the best, it is not trusted."""
    if not choices:
        raise InputError(f"give a list of values for one or more of {', '.join(chain.override_names)}")
    for name in choices:
        choose("override", name, override_names(chain, device))
    candidates = _candidates(choices)
    found = _searched(op, device, chain, variant, candidates, is_hasty=len(candidates) > _FEW)
    while doubtful := [made for made in list(found.passed)[:_SHORT_LIST] if made in found.sifted]:
        for made in doubtful:
            drift = found.works[made].seconds(made.device) / seconds_of(made) - 1
            if made.check() or abs(drift) > _MOST_DRIFT:
                return _searched(op, device, chain, variant, candidates, is_hasty=False)
            found.works[made] = work_of(made)
            found.sifted.remove(made)
        found = _in_order(found)
    return found


def _searched(
    op: AnyOp, device: Device, chain: Chain, variant: str, candidates: list[dict[str, Any]], is_hasty: bool
) -> Search:
    found = Search({}, {}, [], set())
    for overrides in candidates:
        try:
            made = planned(op, device, chain, variant, overrides)
            if made in found.passed:
                continue
            kernel = made.made_by
            is_sifted = (
                is_hasty and isinstance(kernel, Kernel) and kernel._its_sm is not None and not made.is_substitute
            )
            fault, work = _sifted(made) if is_sifted else (_fault(made, chain), None)
            if not fault:
                found.works[made] = work or work_of(made)
        except InputError as error:
            fault = str(error)
        if fault:
            found.rejected.append((overrides, fault))
        else:
            found.passed[made] = overrides
            found.sifted.update([made] * is_sifted)
    return _in_order(found)


def _sifted(made: Plan) -> tuple[str | None, Workload]:
    kernel = made.made_by
    assert isinstance(kernel, Kernel)
    trace_of = cache(hasty_trace)
    fault = overflow(kernel) or _first(local_findings(kernel, trace_of))
    return fault, Workload([(packed_for(pipeline, made.device), 1) for pipeline in timed_passes(kernel, trace_of)])


def _in_order(found: Search) -> Search:
    """Of plans that are equally fast, the one with the least local memory comes first."""

    def place(made: Plan) -> tuple[float, int]:
        return float(f"{found.works[made].seconds(made.device):.9g}"), made.local_bytes

    return found._replace(passed={made: found.passed[made] for made in sorted(found.passed, key=place)})


def ranking_of(found: Search) -> Ranking:
    """The fastest plan that also gives the right result wins."""
    passed, rejected = found.passed, found.rejected
    for made in list(passed):
        run = _run(made)
        if not run.fault:
            found.works[made] = work_of(made)
            ranking = _ranked(found._replace(sifted=found.sifted - {made}))
            ranking.rejected = rejected
            ranking.verdict += f" {run.remark}"
            return ranking
        rejected.insert(0, (passed.pop(made), run.fault))
    commonest, _ = Counter(fault for _, fault in rejected).most_common(1)[0]
    raise InputError(f"none of the {len(rejected):,} candidate(s) gives a plan that passes: {commonest}")


def _ranked(found: Search) -> Ranking:
    passed, works, _, sifted = found
    plans = list(passed)
    best = plans[0]
    error = best.device.fit.speedup_errors.get("all", _UNMEASURED)
    rows, samples = [], []
    for made in plans:
        samples.append(as_a_rival(works[made], made.device, works[best], best.device, error))
        gain = (np.nan, np.nan, np.nan)
        if made.stock and not made.stock.check():
            gain = speedup(work_of(made.stock), works[made], made.stock.device, changed=made.device)
        row = {name: value for name, value in passed[made].items() if name != "kernel"}
        row |= {"kernel": made.kernel, "seconds": works[made].seconds(made.device), "local_bytes": made.local_bytes}
        rows.append(row | dict(zip(["speedup", "low", "high"], gain, strict=True)))
    times = np.array(samples)
    wins = (times <= TIE * times.min(axis=0)).mean(axis=1)
    ranking = Ranking(pd.DataFrame(rows).assign(wins=wins, checked=[made not in sifted for made in plans]))
    ranking.plans = plans
    ranking.holds = bool(wins[0] >= _HOLDS)
    # A rival is close if it beats the winner in one outcome of five. Several that are not may still do so together.
    upsets = (TIE * times < times[0]).mean(axis=1)
    close = [] if ranking.holds else np.flatnonzero(upsets >= min(1 - _HOLDS, upsets.max())).tolist()
    ranking.short_list = [best, *(plans[number] for number in close[: _SHORT_LIST - 1])]
    ranking.verdict = _verdict(ranking, passed, len(close))
    return ranking


def _verdict(ranking: Ranking, passed: Mapping[Plan, Mapping[str, Any]], close: int) -> str:
    """So many plans are `close` to the winner."""
    best = ranking.best
    if all(name in made.unused for made in ranking.plans for name in passed[best]):
        return f"These choices have no effect on the {best.kernel} kernel, which runs this op."
    wins = f"the fastest, or within 1%, in {ranking['wins'][0]:.0%} of the outcomes that the model's error allows"
    if ranking.holds:
        return f"The winner, {_spelt(passed[best])}, holds: it is {wins}."
    varied = [name for name in passed[best] if len({str(passed[made][name]) for made in ranking.short_list}) > 1]
    listed = "; ".join(_spelt({name: passed[made][name] for name in varied}) for made in ranking.short_list)
    return (
        f"It is too close to call. The winner, {_spelt(passed[best])}, does not hold: it is {wins}, and {close:,} "
        f"other plan(s) may well beat it. These {len(ranking.short_list)} are worth timing on hardware: {listed}."
    )
