"""The generic engines' costs on a device without warps, where the blocks on a worker move in step."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from math import prod
from typing import Any

import numpy as np

from kernelbook.design.generic import (
    CODES_AT_ONCE,
    PACKING,
    Arithmetic,
    Price,
    Resources,
    Team,
    distinct_bytes,
    from_dram,
    in_range,
    lost,
    pending,
)
from kernelbook.design.tiling import Tiling
from kernelbook.shapes import ceil_div, round_up
from kernelbook.sim.buffers import Part, is_in_blocks
from kernelbook.sim.operands import Operand, Tensor
from kernelbook.sim.steps import NO_WORK, Access, Pipeline, Work


class PlainCosts:
    """For one trace of a kernel. What only a GPU can use of a step is passed over."""

    def __init__(self, chip: Resources, is_timed: bool) -> None:
        self.chip = chip
        self.barrier: Work = {chip.barrier: 1}
        self._is_timed = is_timed

    def copy(self, source: Access, into: Access, team: Team, vector: int | None, asynchronous: bool | None) -> Price:
        work = self._converting([source], [into], team) if source.type != into.type else {}
        price = self._price(work, [source], [into], team, trips=int(_loaded([source], team) > 0))
        return price._replace(stalls=not asynchronous)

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
        chip = self.chip
        reads = [argument for argument in arguments if isinstance(argument, Part | Operand)]
        work = self._converting(reads, results, team, coded=[arguments[number] for number in arithmetic.coded])
        work[chip.step_time] += team.presence
        work[tiling.rate or chip.compute_rate] += self._as_whole_chip(
            arithmetic.flops if flops is None else flops, team
        )
        return self._price(work, reads, results, team, trips=ceil_div(_loaded(reads, team), chip.load_size))

    def _as_whole_chip(self, operations: float, team: Team) -> float:
        """A rate is that of all workers together, and the blocks on one worker take turns."""
        return operations * team.sharing * self.chip.workers

    def _converting(
        self, reads: Sequence[Access], writes: Sequence[Access], team: Team, coded: Sequence[Access] = ()
    ) -> defaultdict[str, float]:
        """From and to block formats."""
        chip = self.chip
        values = _quantised(reads) - _quantised(coded) * (1 - 1 / CODES_AT_ONCE) + _quantised(writes) * PACKING
        return defaultdict(float, {chip.compute_rate: self._as_whole_chip(values * chip.unpack_ops, team)})

    def _price(self, work: Work, reads: Sequence[Access], writes: Sequence[Access], team: Team, trips: int) -> Price:
        moved: defaultdict[str, float] = defaultdict(int)
        for access in (*reads, *writes):
            if isinstance(access, Part):
                moved[self.chip.local_bandwidth] += team.sharing * access.size
            elif self._is_timed and access.tensor.in_use:
                for name, size in self._traffic(access, team).items():
                    moved[name] += size
        return Price(work, dict(moved), {self.chip.copy_latency: trips * team.presence} if trips else NO_WORK)

    def _traffic(self, window: Operand, team: Team) -> dict[str, int]:
        chip, along = self.chip, window.tensor.contiguous_axis
        active = window.active if window.tensor.is_result else window.active & team.active
        rows, row, sizes = in_range(window, np.size(window.workers), active)
        if window.stored_axes()[along].length == window.tensor.shape[along]:
            in_lines = round_up(sizes, chip.line_size)
        else:
            in_lines = rows * round_up(row, chip.line_size) * (sizes > 0)
        if window.store == "added":  # an atomic sum reads the line as well
            in_lines *= 2
        on_a_worker = min(ceil_div(np.count_nonzero(sizes), chip.workers), team.sharing)
        moved = {chip.worker_bandwidth: on_a_worker * in_lines.max(), pending(window.name): sizes.sum()}
        if chip.cache_size:
            moved |= {chip.cache_bandwidth: in_lines.sum(), pending(window.name): distinct_bytes(window, sizes)}
        return {name: int(size) for name, size in moved.items()}

    def settle(self, pipeline: Pipeline, tensors: Sequence[Tensor], hot: Collection[str], op_bytes: int) -> None:
        """Turn the pending traffic into DRAM's. An operand's misses are spread evenly over the steps that touch it."""
        counts = pipeline.counts()
        missed: dict[str, float] = {}
        for tensor in tensors:
            name = pending(tensor.name)
            moved = sum(count * step.traffic.get(name, 0) for step, count in zip(pipeline.steps, counts, strict=True))
            cold = lost(op_bytes, self.chip.cache_size) if tensor.name in hot else 1
            missed[name] = from_dram(tensor, moved, self.chip.cache_size, cold) / (moved or 1)
        for number, step in enumerate(pipeline.steps):
            if missed.keys() & step.traffic.keys():
                settled = {name: size for name, size in step.traffic.items() if name not in missed}
                uncached = sum(size * missed[name] for name, size in step.traffic.items() if name in missed)
                settled |= {self.chip.copy_bandwidth: uncached, "dram_bandwidth": uncached}
                pipeline.steps[number] = step._replace(traffic=settled)


def _quantised(accesses: Sequence[Access]) -> int:
    return sum(prod(access.shape) for access in accesses if is_in_blocks(access.type))


def _loaded(reads: Sequence[Access], team: Team) -> int:
    """The bytes that one block asks for, if any takes part."""
    windows = [access for access in reads if isinstance(access, Operand) and access.tensor.in_use]
    return sum(window.size for window in windows if team.sharing and np.any(window.active))
