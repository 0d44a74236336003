"""`kb.speedup`: of one plan over another, or as a table for two sweeps."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from kernelbook.design import plan
from kernelbook.design.plan import VARIANTS, Plan, seconds_of
from kernelbook.errors import InputError
from kernelbook.models.estimation import Estimate, Test, tests_of
from kernelbook.models.pricing import workload
from kernelbook.models.rates import PHASES
from kernelbook.shapes import BigOp
from kernelbook.sim.workload import Interval
from kernelbook.sim.workload import speedup as speedup_of

if TYPE_CHECKING:
    import pandas as pd


def speedup(before: Any, after: Any) -> Any:
    """How many times faster `after` is, modelled, with an 80% interval. Every plan must pass the check.

    Two plans give a `value`, a `low` and a `high`. Two dicts of plans with the same keys give a table by key, and two
    estimates of the same tests a table by tokens. It has `before` and `after` in its `unit`, which is "s" or "t/s";
    `speedup`, `speedup_low` and `speedup_high`; and the `flops` and `bytes` that place a row on the roofline.
    """
    if isinstance(before, Estimate) and isinstance(after, Estimate):
        return _of_estimates(before, after)
    if isinstance(before, Mapping) and isinstance(after, Mapping):
        return _of_plans(before, after)
    return plan.speedup(before, after)


def _columns(name: str, interval: Interval) -> dict[str, float]:
    return {name: interval.value, f"{name}_low": interval.low, f"{name}_high": interval.high}


def _of_plans(before: Mapping[Any, Plan], after: Mapping[Any, Plan]) -> "pd.DataFrame":
    import pandas as pd  # slow to import

    if not before or before.keys() != after.keys():
        raise InputError(f"both sides need a plan for each of the same keys, not {list(before)} and {list(after)}")
    rows = []
    for key, old in before.items():
        new = after[key]
        gain = _columns("speedup", plan.speedup(old, new))
        times = {"before": seconds_of(old), "after": seconds_of(new), "unit": "s"}
        rows.append({"flops": new.op.flops, "bytes": new.op.bytes} | times | gain)
    return pd.DataFrame(rows, pd.Index(list(before)))


def _of_estimates(before: Estimate, after: Estimate) -> "pd.DataFrame":
    import pandas as pd

    old_tests, new_tests = ([rate.test for rate in side] for side in (before, after))
    if old_tests != new_tests:
        raise InputError(f"both estimates need the same tests, not {', '.join(old_tests)} and {', '.join(new_tests)}")
    return pd.DataFrame(map(_row, tests_of(before), tests_of(after))).set_index("tokens")


def _row(old: Test, new: Test) -> dict[str, Any]:
    rate = new.rate
    big = [one for one in new.ops if isinstance(one.plan.op, BigOp)]  # as on every roofline: the rest could be fused
    tokens = new.setup.tokens(rate.n_prompt, rate.n_gen)
    row = {
        "tokens": tokens,
        "test": rate.test,
        "depth": rate.depth,
        "flops": round(sum(one.whole_calls * one.plan.op.flops for one in big)),
        "bytes": round(sum(one.whole_calls * one.plan.op.bytes for one in big)),
        "unit": "t/s",
    }
    for variant, side in zip(VARIANTS, (old.rate, rate), strict=True):
        row |= _columns(variant, Interval(side.tokens_per_s, side.low, side.high))
    gain = speedup_of(workload(old.ops), workload(new.ops), old.setup.device, PHASES[rate.kind], new.setup.device)
    # The sides may advance different numbers of sequences.
    more_tokens = tokens / old.setup.tokens(rate.n_prompt, rate.n_gen)
    return row | _columns("speedup", Interval(*(more_tokens * end for end in gain)))
