"""What a family of chips asks of its device files, and what is assumed where one is silent. It needs no JAX."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from kernelbook.device.backends import CPU_PARAMETERS, PARAMETERS, path_of, unit_of
from kernelbook.device.device import UNITS, Device, Figure
from kernelbook.device.roofline import Roofline
from kernelbook.structured import read_toml

FALLBACK = "roofline"  # the kernel of an op that no design models, and the design that has no other
RESERVE = "system_reserve"  # what a system keeps of the memory that it shares with the device
# For a parameter of the generic engines: the name of the device's own, or a size, or a figure that stands for it.
Equivalents = Mapping[str, str | int | Figure]


class Need(NamedTuple):
    measures: str  # a kind of unit
    words: str = ""  # for a rate or a time: what the device is doing when it limits an op


def needs(measures: str, *names: str, **words: str) -> dict[str, Need]:
    """Parameters of one kind of unit: by name, or each with its words. Rates and times need those."""
    return {name: Need(measures, words.get(name, "")) for name in (*names, *words)}


# Every device file has these.
PEAKS = {
    **needs("rate", peak_rate="arithmetic at its peak"),
    **needs("bandwidth", dram_bandwidth="DRAM at its peak"),
    **needs("size", "dram_size"),
}
# A chip with kernels of its own has these too.
_TIMING = needs("frequency", "clock") | needs("time", launch="starting the op")


class Share(NamedTuple):
    """A rate that is assumed to reach this share of a peak."""

    peak: str
    share: float
    low: float
    high: float
    what: str

    def of(self, device: Device) -> Figure:
        follows = self.peak if self.peak in device.figures else "peak_rate"
        peak = device.figures[follows]
        value, low, high = (float(f"{share * peak.value:.4g}") for share in (self.share, self.low, self.high))
        source = f"{self.what}. Nothing validates it."
        return Figure(value=value, unit=peak.unit, status="assumed", range=(low, high), follows=follows, source=source)


def _guess(value: float, unit: str, low: float, high: float, what: str) -> Figure:
    return Figure(value=value, unit=unit, status="assumed", range=(low, high), source=what)


Assumption = Figure | Share
FALLBACK_RATES = {name: Share(**share) for name, share in read_toml(path_of("fallback"))["shares"].items()}
OF_THE_FALLBACK: dict[str, Assumption] = {"launch": _guess(3, "us", 0.3, 30, "Starting one op."), **FALLBACK_RATES}
GENERIC: dict[str, Assumption] = {
    "workers": _guess(16, "count", 1, 256, "Compute units or cores."),
    "blocks_per_worker": _guess(8, "count", 1, 32, "The most blocks that a worker holds at once."),
    "local_size": _guess(64, "KiB", 32, 256, "A worker's local memory, which its blocks share out."),
    "cache_size": _guess(4, "MiB", 1, 96, "The cache that all workers share."),
    "line_size": _guess(64, "B", 32, 128, "The least that a load or a store moves."),
    "load_size": _guess(8, "KiB", 2, 32, "What a block can have on its way from DRAM without a buffer."),
    "unpack_ops": _guess(3, "count", 2, 6, "Operations to decode one quantised value."),
    "copy_bandwidth": Share("dram_bandwidth", 0.75, 0.4, 1, "What all workers together get from DRAM"),
    "cache_bandwidth": Share("dram_bandwidth", 3, 1.5, 8, "What all workers together get from the cache"),
    "compute_rate": Share("peak_rate", 0.5, 0.15, 0.9, "The arithmetic of all workers together"),
    "worker_bandwidth": _guess(50, "GB/s", 15, 150, "The most that one worker moves to or from the cache."),
    "local_bandwidth": _guess(200, "GB/s", 60, 600, "Between one worker and its local memory."),
    "copy_latency": _guess(500, "ns", 150, 1000, "From asking for a load to its first byte."),
    "step_time": _guess(10, "ns", 2, 40, "Addresses, branches and signals, for each call of `compute`."),
    "barrier": _guess(30, "ns", 10, 200, "A barrier among the engines of a block."),
}
# Without incoherent_line, caches are coherent.
_OF_ANY_DEVICE = {
    **_TIMING,
    **needs("count", "workers", "blocks_per_worker", "unpack_ops"),
    **needs("size", "local_size", "cache_size", "line_size", "load_size", "incoherent_line", RESERVE),
    **needs("rate", compute_rate="arithmetic"),
    **needs("time", copy_latency="waiting for loads", step_time="each step's fixed cost", barrier="barriers"),
    **needs(
        "bandwidth",
        copy_bandwidth="DRAM",
        cache_bandwidth="the shared cache",
        worker_bandwidth="a worker's link to the cache",
        local_bandwidth="local memory",
    ),
}
UNITS_OF_MATRICES = ("mma", "wgmma", "tcgen05")
# What only a GPU has. `gpu.figures_of` describes each.
OF_A_GPU = {
    **needs("count", "warp_size", "schedulers", "threads_per_worker", "thread_registers"),
    **needs("size", "register_size", "l1_size", "access_size"),
    **needs("time", instruction="issuing instructions"),
    **needs("time", address_issue="issuing loads and their addresses", convert_issue="converting integers"),
    **needs("time", spill_time="spilled registers", cache_latency="waiting for L2", block_start="starting blocks"),
    **needs("time", operand_latency="waiting for operands"),
    **needs("bandwidth", load_bandwidth="L1", spilling_bandwidth="spills in L2"),
    **{f"{unit}{sums}_rate": Need("rate", "the matrix units") for unit in UNITS_OF_MATRICES for sums in ("", "_f16")},
}
_OF_THE_BACKENDS = CPU_PARAMETERS | PARAMETERS
# The fallback's rates are among the GPU backends'. Without library_call, float experts need no call each.
_OF_THE_FORMULAS = {
    **{
        name: Need(UNITS[unit_of(name)].measures, one.words)
        for name, one in _OF_THE_BACKENDS.items()
        if name != "launch"
    },
    **needs("rate", matrix_rate="the matrix units at their peak"),
    **needs("count", "attention_tile"),
}


@dataclass(frozen=True, eq=False)
class Hardware:
    needs: Mapping[str, Need] = field(default_factory=dict)
    falls_back: bool = True  # on a formula, for the ops that its kernels do not take
    roofline: Callable[[Device], Roofline] = Roofline.of
    equivalents: Callable[[Device], Equivalents] = lambda device: {}
    architecture: str = ""  # if it is a GPU whose own kernels use the generic engines

    @cached_property
    def parameters(self) -> dict[str, Need]:
        """All that its files may have."""
        return {**_OF_ANY_DEVICE, **(OF_A_GPU | _OF_THE_FORMULAS if self.falls_back else {}), **PEAKS, **self.needs}

    def require(self, device: Device) -> None:
        required = [*PEAKS, *(_TIMING if self.needs else ()), *self.needs]
        # A design's default may have the name of a GPU's parameter, and mean something else.
        names = [name for name in self.parameters if not (name in OF_A_GPU and name in (device.extras or ()))]
        device.require({name: self.parameters[name].measures for name in (*required, *names)}, required)

    def in_words(self, name: str) -> str:
        """What limits an op, and then the parameter's name. One that a kernel brought has only its name."""
        words = self.parameters[name].words if name in self.parameters else ""
        return f"{words} ({name})" if words else name

    def missing_from(self, device: Device) -> list[str]:
        """The parameters that a device of another design lacks for this one."""
        wanted = [*self.needs, *(FALLBACK_RATES if self.falls_back else ())]
        return [name for name in wanted if name not in device.figures]

    def generic_equivalents(self, device: Device) -> Equivalents:
        # A kernel streams from DRAM no better than the stock kernel that it is compared with.
        fallback = {"copy_bandwidth": "fallback_bandwidth"} if self.falls_back else {}
        return {**fallback, **self.equivalents(device)}
