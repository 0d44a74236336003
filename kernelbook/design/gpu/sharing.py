"""From one block's demand to a step's price: its spills and delays, and the blocks that share its SM."""

from collections import defaultdict
from collections.abc import Sequence
from math import ceil
from typing import NamedTuple

from kernelbook.design.generic import Price, pending
from kernelbook.design.gpu.places import Demand
from kernelbook.design.gpu.sm import ISSUE, LINK, LOAD_STORE, PIPES, Occupancy, Sm
from kernelbook.shapes import F32
from kernelbook.sim.steps import NO_WORK, Use, Work

FROM_L2 = pending("from L2")
SPILLED = pending("spilled")
_LOADS_IN_FLIGHT = 16  # of one thread, into registers
_OF_THE_WHOLE_SM = {*PIPES[LOAD_STORE], *PIPES[LINK], "barrier"}


class Moved(NamedTuple):
    """The bytes of a window, for all the blocks of a wave."""

    operand: str
    sent: float  # by L2
    distinct: int


class Prefetch(NamedTuple):
    size: int
    loads: float  # of a thread


class Situation(NamedTuple):
    """What a step's price depends on, beside its demand."""

    moved: Sequence[Moved]
    wave: int  # its blocks
    sharing: float  # as in `Team`
    presence: float
    delays: Sequence[str]  # the parameters that it pays once
    in_flight: Sequence[Prefetch]


def price_of(sm: Sm, occupancy: Occupancy, demand: Demand, situation: Situation) -> Price:
    moved, wave, sharing, presence, delays, in_flight = situation
    if not sharing:
        return Price()
    blocks = sharing / presence
    prefetched = sum(one.size for one in in_flight) / (F32 * occupancy.threads)
    # The registers of a thread that go out and come back, each once in the step, or else in every step of a loop.
    in_loops = sum(loop.steps * occupancy.spilled_of(loop.live + prefetched) for loop in demand.loops)
    amounts = demand.amounts.copy()
    if demand.loops:
        amounts["load_bandwidth"] += 2 * F32 * occupancy.threads * (occupancy.spilled + in_loops)
    amounts["spill_time"] = in_loops * demand.warps * occupancy.beyond_l1
    spilled_to_l2 = F32 * occupancy.threads * in_loops * occupancy.beyond_l1 * presence * wave

    # A thread must wait for a load before it can spill it, so a prefetch that finds no room is one no more.
    one_by_one = sum(one.loads for one in in_flight) if in_loops else 0
    waits = {"operand_latency": sum(loop.steps for loop in demand.loops), sm.own_name("cache_latency"): one_by_one}
    work: list[Work] = [dict.fromkeys(delays, 1), waits]
    together = [_load(sm, amounts, demand.warps, blocks)]
    if demand.first:
        work.append(_load(sm, demand.first.amounts, demand.first.warps, 1))
        together.append(_load(sm, demand.first.amounts, demand.first.warps, blocks))
    traffic = [{FROM_L2: one.sent, pending(one.operand): one.distinct} for one in moved]
    traffic.append({SPILLED: spilled_to_l2})

    trips = max(demand.loads / demand.warps / _LOADS_IN_FLIGHT, amounts["worker_bandwidth"] / sm.load_size, 1)
    is_loading = demand.loads and any(one.sent for one in moved)
    alone = _added([_load(sm, amounts, demand.warps, 1)], presence)
    return Price(
        work=_added(work, presence),
        latency={"copy_latency": trips * presence} if is_loading else NO_WORK,
        use=Use(alone, _added(together, presence) | _added(traffic, 1)),
    )


def _load(sm: Sm, amounts: Work, warps: float, blocks: float) -> Work:
    """Of so many blocks on one SM. A warp stays on one scheduler, so the one with the most warps counts."""
    on_a_scheduler = ceil(round(blocks * warps / sm.schedulers, 9)) / warps

    def times(name: str) -> float:
        if name in _OF_THE_WHOLE_SM:
            return blocks
        return on_a_scheduler * (1 if name in PIPES[ISSUE] else sm.schedulers * sm.workers)  # a rate is the chip's

    return {sm.own_name(name): amount * times(name) for name, amount in amounts.items()}


def _added(items: Sequence[Work], factor: float) -> dict[str, float]:
    total: defaultdict[str, float] = defaultdict(float)
    for item in items:
        for name, amount in item.items():
            total[name] += factor * amount
    return {name: amount for name, amount in total.items() if amount}
