"""A kernel's steps on a GPU: each block's demands, times the blocks that share an SM, and what all of them move."""

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Sequence
from math import ceil, prod, sqrt
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from kernelbook.design import generic
from kernelbook.design.generic import Price, Team
from kernelbook.design.gpu import demands
from kernelbook.design.gpu.demands import Computing
from kernelbook.design.gpu.doubt import doubt_of
from kernelbook.design.gpu.places import GLOBAL, SHARED, Demand, Place, in_sectors, place_of
from kernelbook.design.gpu.products import Tiling
from kernelbook.design.gpu.sm import ISSUE, LINK, LOAD_STORE, MATRIX, OF_THE_CHIP, PIPES, Occupancy, Sm
from kernelbook.device.device import Device
from kernelbook.device.gpu import shipped_fit
from kernelbook.shapes import F32, ceil_div
from kernelbook.sim.buffers import REGISTERS, Part
from kernelbook.sim.operands import Operand, Tensor
from kernelbook.sim.steps import IN_FLIGHT, NO_WORK, Access, Overlap, Pipeline, Pipes, Use, Work

if TYPE_CHECKING:
    from kernelbook.design.tracing import Arithmetic

_LOADS_IN_FLIGHT = 16  # of one thread, into registers
_FROM_L2 = generic.pending("from L2")
_OF_THE_WHOLE_SM = {*PIPES[LOAD_STORE], *PIPES[LINK], "barrier"}


class Moved(NamedTuple):
    """The bytes of a window, for all the blocks of a wave."""

    operand: str
    sent: float  # by L2
    distinct: int


def _times(amounts: Any, factor: float) -> Any:
    return Counter({name: amount * factor for name, amount in amounts.items() if amount})


class GpuCosts:
    """For one trace of a kernel. It has the methods of `generic.PlainCosts`."""

    def __init__(self, sm: Sm, occupancy: Occupancy, device: Device, is_timed: bool) -> None:
        self.sm = sm
        self.occupancy = occupancy
        self.has_threads = occupancy.states_threads
        self.barrier: Work = {"barrier": 1}
        self.working_registers = 0.0  # the most that a step has liked a thread to have
        self.running_sums: dict[str, int] = {}  # the bytes of the buffers that a compiler keeps in registers
        self.units: set[str] = set()
        self._device = device
        self._is_timed = is_timed
        self._names = dict(sm.renamed)
        self._named_rates: set[str] = set()
        self._is_starting = True
        self._has_staged = False
        self._of_an_sm = self._of_the_chip = 1.0  # the shares of the steps' load that are real
        self._prices: dict[Hashable, Price] = {}
        self._sizes: dict[Hashable, Moved] = {}
        self._in_flight: dict[str, int] = {}  # the bytes of each buffer of registers that is loaded, and not yet read

    def start_wave(self) -> None:
        self._is_starting = True

    def stand_in_for_the_last(self, waves: Sequence[int]) -> None:
        """The steps of a full wave count for the last too, which may be short."""
        on_an_sm = [ceil_div(count, self.sm.workers) for count in (waves[0], waves[-1])]
        self._of_an_sm = 1 - (1 - on_an_sm[1] / on_an_sm[0]) / len(waves)
        self._of_the_chip = sum(waves) / (len(waves) * waves[0])

    def copy(self, source: Access, into: Access, team: Team, vector: int | None, asynchronous: bool | None) -> Price:
        sm, threads = self.sm, self.occupancy.threads
        places = self._place(source), self._place(into)
        if places[0] is None:  # an absent mask
            places = places[1], places[1]
        assert places[0] and places[1]
        is_direct = asynchronous is not False and demands.bypasses_registers(sm, threads, *places, vector)
        demand = demands.of_a_copy(sm, threads, *places, vector, is_direct)
        price = self._price(demand, (source, into), team)
        self._has_staged |= places[1].memory == SHARED
        is_a_prefetch = (places[0].memory, places[1].memory) == (GLOBAL, REGISTERS)
        self._has_read([source])
        if is_a_prefetch and isinstance(into, Part):
            self._in_flight[into.buffer.name] = into.buffer.size
        return price._replace(stalls=not (is_a_prefetch or (asynchronous and is_direct)))

    def compute(
        self,
        arithmetic: "Arithmetic",
        arguments: Sequence[Any],
        results: Sequence[Access],
        team: Team,
        flops: float | None,
        tiling: Tiling,
        has_waited: bool,
    ) -> Price:
        kept = [one for one in results if isinstance(one, Part) and any(map(one.is_same, arguments))]
        products, folded = arithmetic.products
        if not self.has_threads and products:
            self.running_sums.update({part.buffer.name: part.buffer.size for part in kept})
        wanted = arithmetic.flops if flops is None else flops
        scale = min(wanted / folded, 1) if flops is not None and folded else 1
        products = tuple(
            one._replace(
                count=one.count * scale,
                in_f16=one.in_f16 and results[0].type == "f16",
                is_kept=one.is_kept and any(prod(part.shape) % (one.height * one.width) == 0 for part in kept),
            )
            for one in products
            if scale
        )
        places = tuple(map(self._place, arguments))
        step = Computing(places, tuple(map(self._place, results)), products, max(wanted - folded, 0), tiling)  # type: ignore[arg-type]
        demand, units, shared = demands.of_a_compute(self.sm, self.occupancy.threads, step)
        self.units |= units
        if tiling.rate:
            self._named_rates.add(tiling.rate)
        # Waiting for another engine holds all the threads, and so does the barrier that a compiler puts in.
        pays_barrier = has_waited or (self._has_staged and not self.has_threads)
        self._has_staged = False
        accesses = [one for one in (*arguments, *results) if isinstance(one, Operand)]
        self._has_read(arguments)
        price = self._price(demand, accesses, team, pays_barrier)
        own = [one for number, one in enumerate(arguments) if number not in shared]
        return price._replace(private=tuple(one for one in (*own, *results) if isinstance(one, Part)))

    def _has_read(self, accesses: Sequence[Any]) -> None:
        for access in accesses if self._in_flight else ():
            if isinstance(access, Part):
                self._in_flight.pop(access.buffer.name, None)

    def _place(self, access: Any) -> Place | None:
        if isinstance(access, Part):
            place = place_of(access)
            return place._replace(memory=REGISTERS) if access.buffer.name in self.running_sums else place
        return place_of(access) if isinstance(access, Operand) and access.tensor.in_use else None

    def _price(self, demand: Demand, accesses: Sequence[Access], team: Team, pays_barrier: bool = False) -> Price:
        self.working_registers = max(self.working_registers, demand.registers)
        if not self._is_timed:
            return Price(latency={"copy_latency": 1} if demand.loads else NO_WORK)
        windows = [one for one in accesses if isinstance(one, Operand) and one.tensor.in_use]
        moved = tuple([self._moved(one, team) for one in windows])
        delays = ("barrier",) * pays_barrier + ("block_start",) * self._is_starting
        self._is_starting = False
        key = demand, moved, team.sharing, team.presence, delays, sum(self._in_flight.values())
        if key not in self._prices:
            self._prices[key] = self._priced(*key)
        return self._prices[key]

    def _priced(
        self,
        demand: Demand,
        moved: Sequence[Moved],
        sharing: float,
        presence: float,
        delays: Sequence[str],
        in_flight: int,
    ) -> Price:
        """`in_flight` is the bytes of the registers that loads are on their way to."""
        if not sharing:
            return Price()
        occupancy = self.occupancy
        taken = in_flight / (F32 * occupancy.threads)
        spills = sum(loop.steps * occupancy.spilled_of(loop.live + taken) for loop in demand.loops)
        amounts = dict(demand.amounts)
        if demand.loops:  # what is spilled outside the inner loops goes out and comes back once
            amounts["load_bandwidth"] = (
                amounts.get("load_bandwidth", 0) + 2 * F32 * occupancy.threads * occupancy.spilled
            )
            amounts["spill"] = spills * occupancy.beyond_l1 * demand.warps

        work = Counter(dict.fromkeys(delays, 1.0))
        work.update(operand_latency=sum(loop.steps for loop in demand.loops), spill_latency=spills)
        together = self._load(amounts, demand.warps, sharing / presence)
        if demand.first:
            work.update(self._load(demand.first.amounts, demand.first.warps, 1))
            together.update(self._load(demand.first.amounts, demand.first.warps, sharing / presence))
        together = _times(together, presence)
        for name, sent, distinct in moved:
            together.update({_FROM_L2: sent, generic.pending(name): distinct})

        trips = max(
            demand.loads / demand.warps / _LOADS_IN_FLIGHT, amounts.get("worker_bandwidth", 0) / self.sm.load_size, 1
        )
        is_loading = demand.loads and any(one.sent for one in moved)
        return Price(
            work=dict(_times(work, presence)),
            latency={"copy_latency": trips * presence} if is_loading else NO_WORK,
            use=Use(dict(_times(self._load(amounts, demand.warps, 1), presence)), dict(together)),
        )

    def _load(self, amounts: Work, warps: float, blocks: float) -> Counter[str]:
        """Of so many blocks on one SM. A warp stays on one scheduler, so the one with the most warps counts."""
        sm = self.sm
        on_a_scheduler = ceil(round(blocks * warps / sm.schedulers, 9)) / warps
        load: Any = Counter()
        for name, amount in amounts.items():
            if name in _OF_THE_WHOLE_SM:
                amount *= blocks
            else:  # a rate is that of the whole chip
                amount *= on_a_scheduler * (1 if name in PIPES[ISSUE] else sm.schedulers * sm.workers)
            load[self._names.get(name, name)] += amount
        return load

    def _moved(self, window: Operand, team: Team) -> Moved:
        active = window.active if window.tensor.is_result else window.active & team.active
        key = window.name, window.store, generic.geometry(window, active)
        if key not in self._sizes:
            sizes = generic.in_range(window, np.size(window.workers), active).sizes
            sent, distinct = int(sizes.sum()), generic.distinct_bytes(window, sizes)
            if window.store == "added":  # an atomic sum reads as well
                sent *= 2
            elif distinct == sizes.max():  # the blocks of an SM find in its L1 what all of them read
                sent = min(sent, distinct * self.sm.workers)
            self._sizes[key] = Moved(window.name, sent * in_sectors(self.sm, place_of(window)), distinct)
        return self._sizes[key]

    def settle(self, pipeline: Pipeline, tensors: Sequence[Tensor], hot: Collection[str], op_bytes: int) -> None:
        """Once all the steps are known: what comes from DRAM, and so how long loads wait."""
        sm, names = self.sm, self._names
        together = pipeline.together()
        moved = defaultdict(float, {name: size * self._of_the_chip for name, size in together.items()})
        from_l2, from_dram = moved[_FROM_L2], 0.0
        for tensor in tensors:
            cold = generic.lost(op_bytes, sm.cache_size) if tensor.name in hot else 1
            from_dram += generic.from_dram(tensor, moved[generic.pending(tensor.name)], sm.cache_size, cold)
        # Of the blocks that want a line at about the same time, only one waits for DRAM if they are far apart, and all
        # do if they are in step. They are taken to be between the two.
        distinct = sum(moved[generic.pending(tensor.name)] for tensor in tensors)
        missed = min(from_dram / max(sqrt(from_l2 * distinct), 1), 1)
        shares = {
            names.get("copy_latency", "copy_latency"): missed,
            names.get("cache_latency", "cache_latency"): 1 - missed,
        }
        for number, step in enumerate(pipeline.steps):
            if step.engine == IN_FLIGHT:
                work = {name: share * step.work["copy_latency"] for name, share in shares.items()}
                pipeline.steps[number] = step._replace(work=work)

        def as_named(pipes: dict[str, tuple[str, ...]]) -> dict[str, list[str]]:
            named = {pipe: [names.get(name, name) for name in own] for pipe, own in pipes.items()}
            return {pipe: [name for name in own if name in self._device.columns] for pipe, own in named.items()}

        of_a_worker, of_the_chip = as_named(PIPES), as_named(OF_THE_CHIP)
        of_a_worker[MATRIX] += sorted(self._named_rates.difference(*of_a_worker.values()))
        load = {name: size * self._of_an_sm for name, size in together.items() if name in self._device.columns}
        load |= {of_the_chip["L2"][0]: from_l2, of_the_chip["DRAM"][0]: from_dram}
        fit = shipped_fit().constants
        overlap = Overlap(fit.pipes_power, fit.blocks_power, fit.memory_power)
        doubt = doubt_of(self._device, sm, self.units, spills=load.get("spill", 0) > 0)
        pipeline.pipes = Pipes(of_a_worker, of_the_chip, load, overlap, doubt)
