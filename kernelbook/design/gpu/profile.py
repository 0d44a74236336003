"""What a profiler would show of a kernel on a GPU."""

from typing import NamedTuple

from kernelbook.design.gpu.sm import MATRIX
from kernelbook.design.kernel import Kernel
from kernelbook.design.preparing import waves_of
from kernelbook.design.tracing import Bound
from kernelbook.device.device import Device
from kernelbook.device.hardware import UNITS_OF_MATRICES
from kernelbook.shapes import ceil_div
from kernelbook.sim.steps import Pipeline, Pipes
from kernelbook.text import Section

_LATENCY_BOUND = 0.5  # of the time: the busiest pipe works less than this


class Profile(NamedTuple):
    """All of it is modelled."""

    threads: int  # of a block
    states_threads: bool
    registers: int  # of a thread
    spilled_registers: int  # that it needs beyond those
    blocks_per_sm: int  # that there is room for
    limited_by: str
    occupancy: float  # the share of its warps that the busiest SM holds
    blocks: int
    waves: float
    units: list[str]  # the matrix units that it uses, as in "mma with sums in f32"
    pipes: dict[str, float]  # the share of the time that each is busy, the busiest first
    doubt: str  # why the interval is wider than usual, if it is

    @property
    def busiest_pipe(self) -> str:
        return next(iter(self.pipes))

    def sections(self) -> list[Section]:
        threads = f"{self.threads:,} threads"
        if not self.states_threads:
            threads += " (assumed: it has no method block_threads, so its barriers are a compiler's)"
        room = f"room for {self.blocks_per_sm} block(s) on an SM, limited by {self.limited_by}"
        spills = f"spills {self.spilled_registers:,} more" if self.spilled_registers else "no spills"
        first, *others = (f"{pipe} {share:.0%}" for pipe, share in self.pipes.items())
        pipes = f"{first} of the time, then {', '.join(others)}"
        if self.pipes[self.busiest_pipe] < _LATENCY_BOUND:
            pipes += ". None is busy half the time: the rest goes on waiting"
        rows = [
            ("Occupancy", f"blocks of {threads}; {room}. The busiest SM holds {self.occupancy:.0%} of its most warps"),
            ("Registers", f"about {self.registers} for each thread, and {spills}"),
            ("Waves", f"{self.waves:,.2f}, of {self.blocks:,} block(s) in all"),
            *[("Products", f"on {', and on '.join(self.units)}")] * bool(self.units),
            ("Busiest pipe", pipes),
        ]
        return rows + [("Interval", f"wider than usual, since {self.doubt}")] * bool(self.doubt)


def _has_int8(pipeline: Pipeline) -> bool:
    functions = {step.does.arithmetic for step in pipeline.steps if isinstance(step.does, Bound)}
    return any(one.first.value == one.second.value == 1 for own in functions for one in own.products.products)


def _units(device: Device, pipes: Pipes, has_int8: bool) -> list[str]:
    found = []
    for name in pipes.of_a_worker[MATRIX]:
        unit, _, sums = name.removesuffix("_rate").partition("_")
        if pipes.load.get(name) and unit in UNITS_OF_MATRICES:
            share = device.cost("matrix_rate") / device.cost(name)
            slower = f", which has {share:.0%} of the chip's matrix peak" * (share < 0.99)
            is_int8 = has_int8 and (sums or f"{unit}_f16_rate" not in device.figures)
            found.append(f"{unit} with sums in {'int32' if is_int8 else sums or 'f32'}{slower}")
    return found


def profile_of(kernel: Kernel, pipeline: Pipeline, seconds: float) -> Profile:
    device, pipes = kernel.device, pipeline.pipes
    assert kernel._its_sm and pipes
    sm, occupancy, waves = kernel._its_sm, kernel._its_occupancy, waves_of(kernel)
    resident = kernel.resident()
    blocks_per_sm = ceil_div(resident, sm.workers)
    warps = ceil_div(waves[0], sm.workers) * ceil_div(occupancy.threads, sm.warp_size)
    busy = {
        pipe: sum(pipes.load.get(name, 0) * device.cost(name) for name in names) / seconds
        for pipe, names in {**pipes.of_a_worker, **pipes.of_the_chip}.items()
    }
    return Profile(
        threads=occupancy.threads,
        states_threads=occupancy.states_threads,
        registers=occupancy.registers,
        spilled_registers=occupancy.spilled,
        blocks_per_sm=blocks_per_sm,
        limited_by=occupancy.limit if blocks_per_sm == occupancy.blocks else "its method resident",
        occupancy=warps * sm.warp_size / sm.threads_per_worker,
        blocks=sum(waves),
        waves=sum(waves) / resident,
        units=_units(device, pipes, _has_int8(pipeline)),
        pipes=dict(sorted(busy.items(), key=lambda item: -round(item[1], 9))),
        doubt=pipes.doubt.reason,
    )
