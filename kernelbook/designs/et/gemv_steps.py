"""Steps of the two vector kernels, on the first hart."""

from typing import TYPE_CHECKING

from kernelbook.cost.steps import Pipeline
from kernelbook.designs.base import Range
from kernelbook.designs.et.hardware import LANES, LINE, TILE_BYTES, from_dram, missing_l3
from kernelbook.shapes import F32, ceil_div

if TYPE_CHECKING:
    from kernelbook.designs.et.gemv_plan import GemvPlan

BLOCK = 4 * LANES  # weights in one pass over the four accumulators
BLOCK_INSTRUCTIONS = 12  # 8 loads and 4 multiply-adds
SPAN = 8 * BLOCK  # weights from one prefetch to the next
PREFETCH_AHEAD = 2  # spans
TREE_INSTRUCTIONS = 10  # 3 sums of vectors and 7 of lanes


def _sources(plan: "GemvPlan") -> list[tuple[int, float]]:
    """For each round: its outputs, and the weight rows that must come from DRAM rather than from L3."""
    weight = plan.op.rows, plan.op.weight_bytes, plan.device.size("l3_size")
    return [(len(r), missing_l3(r.start, len(r), *weight)) for r in map(plan.outputs_in, range(plan.rounds))]


def _weight_traffic(outputs: int, fresh: float, size: float) -> dict[str, float]:
    return from_dram(fresh * size, "row_bandwidth") | {"l3_bandwidth": outputs * size}


def chunked(plan: "GemvPlan", p: Pipeline) -> None:
    """Before: a hart computes 16 neighbouring outputs, and stores each as it is done."""
    total, k, sources = [plan.buffer("sums").whole()], plan.op.k, _sources(plan)
    for round in p.rounds(sources):
        outputs, fresh = sources[round]
        blocks, count = ceil_div(k, LINE), min(outputs, LINE)
        work = dict.fromkeys(["chunked_block", "l2_latency", "dram_latency" if fresh else "l3_latency"], blocks)
        traffic = _weight_traffic(outputs, fresh, k * F32 / count)
        for i in range(count):
            p.add("dot row", "hart", work, traffic=traffic, writes=total, at=(round, i))
            p.add("store", "hart", {"global_store": 1}, reads=total, at=(round, i))


def striped(plan: "GemvPlan", p: Pipeline) -> None:
    """After: a hart computes one output in a round, from a staged activation and a prefetched row."""
    k, sources, sums = plan.op.k, _sources(plan), [plan.buffer("sums").whole()]
    store = {"global_store" if plan.options.atomic_store else "l2_latency": 1}
    staged = _stage(plan, p) if plan.stage else []
    for round in p.rounds(sources):
        outputs, fresh = sources[round]
        far, prefetched = "dram_latency" if fresh else "l3_latency", {}
        last = p.add("clear", "hart", writes=sums)
        for span, start in enumerate(range(0, k, SPAN)):
            if plan.options.prefetch and start + (PREFETCH_AHEAD + 1) * SPAN <= k:
                traffic = _weight_traffic(outputs, fresh, SPAN * F32)
                fetch = p.add("prefetch", "prefetcher", {far: 1}, traffic=traffic, after=[last])
                prefetched[span + PREFETCH_AHEAD] = fetch
            width = min(SPAN, k - start)
            # The core is in order, so it waits out every line: one of the weight, one of the activation.
            work = {"instruction": ceil_div(width, BLOCK) * BLOCK_INSTRUCTIONS}
            for latency in ("l2_latency" if span in prefetched else far, "l2_latency" if staged else "l3_latency"):
                work[latency] = work.get(latency, 0) + ceil_div(width, LINE)
            traffic = {} if span in prefetched else _weight_traffic(outputs, fresh, width * F32)
            waits, at = [prefetched.get(span)], (round, start)
            last = p.add("dot", "hart", work, traffic=traffic, reads=sums + staged, writes=sums, after=waits, at=at)
        p.add("sum lanes", "hart", {"instruction": TREE_INSTRUCTIONS}, reads=sums + staged, writes=sums, at=(round,))
        p.add("store", "hart", store, reads=sums, at=(round, 0))


def _stage(plan: "GemvPlan", p: Pipeline) -> list[Range]:
    """One hart of each shire copies the activation into the scratchpad, while the rest wait at a barrier."""
    buffer = plan.buffer("activation")
    for start in range(0, buffer.size, TILE_BYTES):
        part = buffer.part(start, min(TILE_BYTES, buffer.size - start))
        copied = p.add("stage", "staging hart", {"tile_load_l3": 1}, writes=[part], at=(start // F32,))
    if plan.options.wait_staged:
        p.add("barrier", "hart", {"barrier": 1}, after=[copied])
    return [buffer.whole()]
