"""Pictures of plans, which are given as a dict by label."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from kernelbook.book.plots import rooflines, speedups, workers
from kernelbook.book.plots.style import Picture
from kernelbook.design.explanation import timeline_of
from kernelbook.design.plan import Plan, require_plan, seconds_of
from kernelbook.design.plan import speedup as speedup_of
from kernelbook.device.roofline import Roofline
from kernelbook.errors import InputError


def _plans(given: Any) -> Mapping[str, Plan]:
    if not isinstance(given, Mapping) or not given:
        raise InputError('give the plans as a dict by label, such as {"mine": plan}')
    for plan in given.values():
        require_plan(plan)
    return given


def roofline(peaks: Any, modelled: pd.DataFrame | None = None, published: pd.DataFrame | None = None) -> Picture:
    """Plans on one device under its roofline, or else (FLOP/s, B/s) with a model's tables of rates."""
    if modelled is not None:
        return rooflines.roofline(peaks, modelled, published)
    plans = _plans(peaks)
    if len({(plan.device.name, Roofline.of(plan.device)) for plan in plans.values()}) > 1:
        raise InputError("a roofline is that of one device, and these plans are on several, or with different peaks")
    peak = max(plan.roofline.peak(plan.op) for plan in plans.values())
    bandwidth = max(plan.roofline.bytes_per_s for plan in plans.values())
    rows = {label: (plan.op.flops, plan.op.bytes, seconds_of(plan)) for label, plan in plans.items()}
    table = pd.DataFrame.from_dict(rows, "index", columns=["flops", "bytes", "seconds"])
    return rooflines.plan_points((peak, bandwidth), table)


def speedup(modelled: Any, published: pd.DataFrame | None = None, *, of: str = "") -> Picture:
    """Each plan against the first, or else a model's table of rates against the length of the prompt."""
    if isinstance(modelled, pd.DataFrame):
        return speedups.speedup(modelled, published, of=of)
    plans = _plans(modelled)
    first = next(iter(plans.values()))
    rows = {label: (seconds_of(plan), *speedup_of(first, plan)) for label, plan in plans.items()}
    return speedups.plan_speedups(pd.DataFrame.from_dict(rows, "index", columns=["seconds", "speedup", "low", "high"]))


def timeline(timelines: Mapping[str, Any]) -> Picture:
    """The engines of one worker in time, for each plan or for each `timeline` of an explanation."""
    if isinstance(timelines, Mapping) and any(isinstance(one, pd.DataFrame) for one in timelines.values()):
        given = timelines
    else:
        given = _plans(timelines)
    return workers.timeline({label: timeline_of(one) if isinstance(one, Plan) else one for label, one in given.items()})
