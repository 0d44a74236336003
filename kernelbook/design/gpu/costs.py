"""Pricing a kernel's steps on a GPU, one after another, and settling what they move once all are known."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence
from math import prod, sqrt
from typing import Any

import numpy as np

from kernelbook.design import generic
from kernelbook.design.generic import Arithmetic, Price, Team
from kernelbook.design.gpu import demands
from kernelbook.design.gpu.demands import Computing
from kernelbook.design.gpu.doubt import doubt_of
from kernelbook.design.gpu.places import GLOBAL, SHARED, Demand, Place, in_sectors, place_of
from kernelbook.design.gpu.sharing import FROM_L2, SPILLED, Moved, Prefetch, Situation, price_of
from kernelbook.design.gpu.sm import MATRIX, OF_THE_CHIP, PIPES, Occupancy, Sm
from kernelbook.design.tiling import Product, Tiling
from kernelbook.device.device import Device
from kernelbook.device.gpu import shipped_fit
from kernelbook.shapes import ceil_div
from kernelbook.sim.buffers import REGISTERS, Part
from kernelbook.sim.operands import Operand, Tensor
from kernelbook.sim.steps import IN_FLIGHT, NO_WORK, Access, Overlap, Pipeline, Pipes, Work

_PLACES = (Part, Operand)


class GpuCosts:
    """For one trace of a kernel. It has the methods of `PlainCosts`."""

    def __init__(self, sm: Sm, occupancy: Occupancy, device: Device, is_timed: bool) -> None:
        self.barrier: Work = {"barrier": 1}
        self.has_threads = occupancy.states_threads
        self.working_registers = 0.0  # the most that a step has needed of a thread, beside the buffers
        self.running_sums: dict[str, int] = {}  # the bytes of each buffer that a compiler keeps in registers
        self._sm = sm
        self._occupancy = occupancy
        self._device = device
        self._is_timed = is_timed
        self._units: set[str] = set()
        self._named_rates: set[str] = set()
        self._wave = 1  # its blocks
        self._is_starting = True
        self._has_staged = False  # since the last compute
        self._in_flight: dict[str, Prefetch] = {}  # by each buffer of registers that is loaded, and not yet read
        self._of_an_sm = self._of_the_chip = 1.0  # the shares of the steps' load that are real
        self._prices: dict[Hashable, Price] = {}
        self._sizes: dict[Hashable, Moved] = {}

    def start_wave(self, blocks: int) -> None:
        self._wave = blocks
        self._is_starting = True
        self._in_flight.clear()

    def stand_in_for_the_last(self, waves: Sequence[int]) -> None:
        """The steps of a full wave count for the last too, which may be short."""
        first, last = (ceil_div(count, self._sm.workers) for count in (waves[0], waves[-1]))
        self._of_an_sm = 1 - (1 - last / first) / len(waves)
        self._of_the_chip = sum(waves) / (len(waves) * waves[0])

    def copy(self, source: Access, into: Access, team: Team, vector: int | None, asynchronous: bool | None) -> Price:
        sm, threads = self._sm, self._occupancy.threads
        origin, goal = self._place(source), self._place(into)
        is_direct = asynchronous is not False and demands.bypasses_registers(sm, origin, goal, vector)
        is_a_prefetch = (origin.memory, goal.memory) == (GLOBAL, REGISTERS)
        demand = demands.of_a_copy(sm, threads, origin, goal, vector, is_direct)
        price = self._price(demand, (source, into), team)
        self._has_staged |= goal.memory == SHARED
        self._has_read([source])
        if is_a_prefetch and isinstance(into, Part):
            self._in_flight[into.buffer.name] = Prefetch(into.size, demand.amounts["address_issue"] / demand.warps)
        return price._replace(stalls=not (is_a_prefetch or (asynchronous and is_direct)))

    def compute(
        self,
        arithmetic: Arithmetic,
        arguments: Sequence[Any],
        results: Sequence[Access],
        team: Team,
        flops: float | None,
        tiling: Tiling,
        has_waited: bool,
    ) -> Price:
        updated = [one for one in results if isinstance(one, Part) and any(map(one.is_same, arguments))]
        products, other_operations = _counted(arithmetic, flops, results, updated)
        if products and not self.has_threads:
            shared = (part.buffer for part in updated if part.buffer.memory != REGISTERS)
            self.running_sums.update({buffer.name: buffer.size for buffer in shared})
        places = tuple([self._place(one) if isinstance(one, _PLACES) else None for one in arguments])
        step = Computing(places, tuple(map(self._place, results)), products, other_operations, tiling)
        computed = demands.of_a_compute(self._sm, self._occupancy.threads, step)
        self._units |= computed.units
        self._named_rates.update([tiling.rate] if tiling.rate else [])
        self._has_read(arguments)
        # A wait holds all the threads, and so does the barrier that a compiler puts in.
        pays_barrier = has_waited or (self._has_staged and not self.has_threads)
        self._has_staged = False
        delays = ("barrier",) * pays_barrier
        price = self._price(computed.demand, (*arguments, *results), team, delays)
        own = [one for number, one in enumerate(arguments) if number not in arithmetic.products.mixed]
        return price._replace(private=tuple([one for one in (*own, *results) if isinstance(one, Part)]))

    def _has_read(self, accesses: Sequence[Any]) -> None:
        for access in accesses if self._in_flight else ():
            if isinstance(access, Part):
                self._in_flight.pop(access.buffer.name, None)

    def _place(self, access: Access) -> Place:
        """An absent mask is as free as what a thread has already."""
        is_free = access.buffer.name in self.running_sums if isinstance(access, Part) else not access.tensor.in_use
        place = place_of(access)
        return place._replace(memory=REGISTERS) if is_free else place

    def _price(self, demand: Demand, accesses: Sequence[Any], team: Team, delays: tuple[str, ...] = ()) -> Price:
        self.working_registers = max(self.working_registers, demand.registers)
        if not self._is_timed:
            return Price(latency={"copy_latency": 1} if demand.loads else NO_WORK)
        moved = tuple([self._moved(one, team) for one in accesses if isinstance(one, Operand) and one.tensor.in_use])
        delays += ("block_start",) * self._is_starting
        self._is_starting = False
        key = demand, Situation(moved, self._wave, team.sharing, team.presence, delays, tuple(self._in_flight.values()))
        if key not in self._prices:
            self._prices[key] = price_of(self._sm, self._occupancy, *key)
        return self._prices[key]

    def _moved(self, window: Operand, team: Team) -> Moved:
        active = window.active if window.tensor.is_result else window.active & team.active
        key = window.name, window.store, generic.geometry(window, active)
        if key not in self._sizes:
            sizes = generic.in_range(window, np.size(window.workers), active).sizes
            sent, distinct = int(sizes.sum()), generic.distinct_bytes(window, sizes)
            if window.store == "added":  # an atomic sum reads as well
                sent *= 2
            elif distinct == sizes.max():  # the blocks of an SM find in its L1 what all of them read
                sent = min(sent, distinct * self._sm.workers)
            self._sizes[key] = Moved(window.name, sent * in_sectors(self._sm, place_of(window)), distinct)
        return self._sizes[key]

    def settle(self, pipeline: Pipeline, tensors: Sequence[Tensor], hot: Collection[str], op_bytes: int) -> None:
        """What comes from DRAM, and so how long loads wait, and the load on each pipe."""
        sm, together = self._sm, pipeline.together()
        moved = defaultdict(float, {name: size * self._of_the_chip for name, size in together.items()})
        from_dram = distinct = 0.0
        for tensor in tensors:
            size = moved[generic.pending(tensor.name)]
            cold = generic.lost(op_bytes, sm.cache_size) if tensor.name in hot else 1
            from_dram += generic.from_dram(tensor, size, sm.cache_size, cold)
            distinct += size
        # Of the blocks that want a line at about the same time, only one waits for DRAM if they are far apart, and all
        # do if they are in step. They are taken to be between the two.
        missed = min(from_dram / max(sqrt(moved[FROM_L2] * distinct), 1), 1)
        shares = {sm.own_name("copy_latency"): missed, sm.own_name("cache_latency"): 1 - missed}
        for number, step in enumerate(pipeline.steps):
            if step.engine == IN_FLIGHT:
                work = {name: share * step.work["copy_latency"] for name, share in shares.items()}
                pipeline.steps[number] = step._replace(work=work)

        load = {name: size * self._of_an_sm for name, size in together.items() if name in self._device.columns}
        load |= {sm.own_name("cache_bandwidth"): moved[FROM_L2], sm.own_name("copy_bandwidth"): from_dram}
        load["spilling_bandwidth"] = moved[SPILLED]
        of_a_worker = self._as_named(PIPES)
        of_a_worker[MATRIX] += sorted(self._named_rates.difference(*of_a_worker.values()))
        fit = shipped_fit().constants
        overlap = Overlap(fit.pipes_power, fit.blocks_power, fit.memory_power)
        doubt = doubt_of(self._device, sm, self._units, spills=moved[SPILLED] > 0)
        pipeline.pipes = Pipes(of_a_worker, self._as_named(OF_THE_CHIP), load, overlap, doubt)

    def _as_named(self, pipes: Mapping[str, Sequence[str]]) -> dict[str, list[str]]:
        """With the parameters that the device has."""
        named = {pipe: dict.fromkeys(map(self._sm.own_name, names)) for pipe, names in pipes.items()}
        return {pipe: [name for name in names if name in self._device.columns] for pipe, names in named.items()}


def _counted(
    arithmetic: Arithmetic, flops: float | None, results: Sequence[Access], updated: Sequence[Part]
) -> tuple[tuple[Product, ...], float]:
    """A function's products, as its results' places show them, and its other operations. `flops` scales them."""
    found, folded, _ = arithmetic.products
    wanted = arithmetic.flops if flops is None else flops
    scale = min(wanted / folded, 1) if flops is not None and folded else 1
    products = [
        one._replace(
            times=one.times * scale,
            in_f16=one.in_f16 and results[0].type == "f16",
            is_kept=one.is_kept and any(prod(part.shape) % (one.height * one.width) == 0 for part in updated),
        )
        for one in (found if scale else ())
    ]
    return tuple(products), max(wanted - folded, 0)
