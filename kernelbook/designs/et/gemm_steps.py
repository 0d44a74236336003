"""Steps of the two matrix-engine kernels, on the first minion. A step is `at` (round, token tile, panel)."""

from typing import TYPE_CHECKING, NamedTuple

from kernelbook.cost.steps import Pipeline, Work
from kernelbook.designs.base import Buffer, Range
from kernelbook.designs.et.hardware import LINE, TILE_BYTES, from_dram, missing_l3
from kernelbook.shapes import ceil_div, pieces

if TYPE_CHECKING:
    from kernelbook.designs.et.gemm_plan import GemmPlan

TILE_INSTRUCTIONS = 32  # to save or reload the sums: one for each register


class _Round(NamedTuple):
    """What sets the cost of a round."""

    tokens: int  # in the first minion's group, which is never the smaller
    fresh: float  # bytes that the whole chip reads from DRAM, for one panel on every minion
    from_l3: int  # the same from L3; minions of one shire that share a strip read it once
    first_reads: int  # the bytes of it that nothing has read before
    rereads: int  # the bytes that all the other minions load

    @property
    def latency(self) -> str:
        return "dram_latency" if self.fresh else "l3_latency"


def _rounds(plan: "GemmPlan") -> list[_Round]:
    l3_size, shires = plan.device.size("l3_size"), plan.device.size("shires")
    size, group, rounds = plan.k_split * TILE_BYTES, plan.group * LINE, []
    for units in map(plan.units_in, range(plan.rounds)):
        fresh = missing_l3(units.start, len(units), plan.strips, plan.op.weight_bytes, l3_size)
        in_one_shire = len({unit % plan.strips for unit in units[::shires]})
        tokens = min(group, plan.op.tokens - units.start // plan.strips * group)
        from_l3 = min(len(units), in_one_shire * shires)
        unread = min(len(units), max(plan.strips - units.start, 0))
        rounds.append(_Round(tokens, fresh * size, from_l3 * size, unread * size, (len(units) - unread) * size))
    return rounds


def _product(tokens: int) -> Work:
    return {"tensor_start": 1, "tensor_row": tokens}


def _finish(plan: "GemmPlan", p: Pipeline, sums: list[Range], at: tuple[int, ...]) -> None:
    """The parts of k pass their sums along a chain, and the last one stores whole lines."""
    if plan.k_split > 1:
        p.add("chain", "hart 0", {"tile_send": plan.k_split - 1}, reads=sums, writes=sums, at=at)
    p.add("store", "hart 0", {"tile_load_l2": 1}, reads=sums, at=at)


def _tile_traffic(plan: "GemmPlan", cost: _Round) -> Work:
    """Nothing in the old kernel keeps the minions in step, so those that need the same tile each load it."""
    traffic = {"dram_bandwidth": cost.fresh, "l3_bandwidth": cost.from_l3}
    if "reread_bandwidth" not in plan.device.figures:  # its tile_bandwidth was fitted to every miss of L3
        return traffic | {"tile_bandwidth": cost.fresh}
    return traffic | {"tile_bandwidth": cost.first_reads, "reread_bandwidth": cost.rereads}


def serial(plan: "GemmPlan", p: Pipeline) -> None:
    """Before: load a tile of each operand, wait, multiply, wait. Hart 1 does nothing."""
    sums, rounds = [plan.buffer("sums").whole()], _rounds(plan)
    tiles = [plan.buffer("activation 0").whole(), plan.buffer("panel").whole()]
    for round in p.rounds(rounds):
        latency = {"tile_load_dram" if rounds[round].fresh else "tile_load_l3": 1}
        traffic, product = _tile_traffic(plan, rounds[round]), _product(rounds[round].tokens)
        last = p.add("clear", "hart 0", writes=sums)
        for panel in p.rounds([0] * plan.panels, looks_back=0):
            at = round, 0, panel
            load = p.add("load tiles", "load unit", latency, traffic=traffic, writes=tiles, after=[last], at=at)
            last = p.add("multiply", "hart 0", product, reads=tiles + sums, writes=sums, after=[load])
        _finish(plan, p, sums, (round, 0, 0))


def pipelined(plan: "GemmPlan", p: Pipeline) -> None:
    """After: hart 1 fills one window with transposed panels while hart 0 multiplies from another."""
    o, rounds = plan.options, _rounds(plan)
    windows = [range(plan.panels)[i : i + plan.window] for i in range(0, plan.panels, plan.window)]
    consumed: list[int] = []  # for each window so far, the step at which hart 0 gave its buffer back
    p.add("barrier", "hart 0", {"barrier": 1}, after=[p.add("counter", "hart 1", {"counter": 2})])
    for round in p.rounds(rounds, looks_back=ceil_div(o.buffer_depth, len(windows))):
        tiles = pieces(rounds[round].tokens, LINE)
        fetched = _prefetch(plan, p, rounds[round], windows[0])
        if plan.group == 1:  # a lone tile's loads run on from one window to the next
            _load_activation(plan, p, (round, 0, 0), is_first=True)
        for panels, upcoming in zip(windows, [*windows[1:], range(0)], strict=True):
            buffer = plan.buffer(f"window {len(consumed) % o.buffer_depth}")
            if o.wait_consumed and len(consumed) >= o.buffer_depth:
                p.add("counter", "hart 1", {"counter": 1}, after=[consumed[-o.buffer_depth]])
            fetching = _prefetch(plan, p, rounds[round], upcoming)
            ready = _produce(p, round, rounds[round], panels, buffer, fetched)
            p.add("counter", "hart 0", {"counter": 1}, after=[ready] if o.wait_ready else [])
            for tile in p.rounds(tiles, looks_back=0):
                consume(plan, p, (round, tile), tiles[tile], panels, buffer)
            consumed.append(p.add("counter", "hart 0", {"counter": 1}))
            fetched = fetching


def _weight_traffic(cost: _Round) -> Work:
    return from_dram(cost.fresh, "row_bandwidth") | {"l3_bandwidth": cost.from_l3}


def _prefetch(plan: "GemmPlan", p: Pipeline, cost: _Round, panels: range) -> dict[int, int]:
    """Hart 1 asks for a window's lines and goes on. Gives the step that brings each panel into L2."""
    if not (plan.options.prefetch and panels):
        return {}
    asked = p.add("ask", "hart 1", {"instruction": len(panels)})
    latency, traffic = {cost.latency: 1}, _weight_traffic(cost)
    return {panel: p.add("prefetch", "prefetcher", latency, traffic=traffic, after=[asked]) for panel in panels}


def _produce(p: Pipeline, round: int, cost: _Round, panels: range, window: Buffer, fetches: dict[int, int]) -> int:
    """Hart 1 transposes a window in software, and posts that it is ready."""
    work = {"panel_transpose": 1, "l2_latency" if fetches else cost.latency: LINE}
    traffic = {} if fetches else _weight_traffic(cost)
    for i, panel in enumerate(panels):
        slot, waits = [window.part(i * TILE_BYTES, TILE_BYTES)], [fetches.get(panel)]
        p.add("transpose", "hart 1", work, traffic=traffic, writes=slot, after=waits, at=(round, 0, panel))
    return p.add("counter", "hart 1", {"counter": 1})


def _load_activation(plan: "GemmPlan", p: Pipeline, at: tuple[int, int, int], is_first: bool) -> None:
    """Into the buffer that hart 0 is not about to use. The first load's prefetch has had no time to arrive."""
    latency = "tile_load_l2" if plan.options.prefetch and not is_first else "tile_load_l3"
    spare = plan.buffer(f"activation {at[2] % 2}").whole()
    p.add("load activation", "load unit", {latency: 1}, writes=[spare], after=[p.last_on["hart 0"]], at=at)


def consume(plan: "GemmPlan", p: Pipeline, at: tuple[int, int], tokens: int, panels: range, window: Buffer) -> None:
    """Hart 0 multiplies a window by one tile of tokens. Only the activation's load overlaps the product."""
    sums = [plan.buffer("sums").whole()]
    xs = [plan.buffer(f"activation {i}").whole() for i in range(2)]
    slot = [plan.buffer("saved sums").part(at[1] * TILE_BYTES, TILE_BYTES)]
    move = {"instruction": TILE_INSTRUCTIONS, "l2_latency": LINE}
    in_group = plan.group > 1  # a lone tile's sums stay in the registers
    # Only the path for a group avoids an erratum in the silicon, by computing four rows as five.
    product = {**_product(5 if in_group and tokens == 4 else tokens), "panel_load": 1}
    if panels.start == 0:
        p.add("clear", "hart 0", writes=sums)
    elif in_group:
        p.add("reload", "hart 0", move, reads=slot, writes=sums)
    if in_group:
        _load_activation(plan, p, (*at, panels.start), is_first=True)
    for i, panel in enumerate(panels):
        loaded = p.last_on["load unit"]
        if panel + 1 < (panels.stop if in_group else plan.panels):
            _load_activation(plan, p, (*at, panel + 1), is_first=False)
        operands = [xs[panel % 2], window.part(i * TILE_BYTES, TILE_BYTES), *sums]
        p.add("multiply", "hart 0", product, reads=operands, writes=sums, after=[loaded])
    if panels.stop == plan.panels:
        _finish(plan, p, sums, (*at, 0))
    elif in_group:
        p.add("save", "hart 0", move, reads=sums, writes=slot)
