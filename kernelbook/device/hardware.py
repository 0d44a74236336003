"""What a family of chips asks of its device files, and what is assumed where one is silent. It needs no JAX."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from kernelbook.device.backends import PARAMETERS, path_of, unit_of
from kernelbook.device.device import UNITS, Device, Figure
from kernelbook.device.roofline import Roofline
from kernelbook.structured import read_toml

FALLBACK = "roofline"  # the kernel of an op that no design models, and the design that has no other
# Every device file has these parameters.
PEAKS = {"peak_rate": "rate", "dram_bandwidth": "bandwidth", "dram_size": "size"}
# One that shares its memory with its system may say how much of it the system keeps.
RESERVE = "system_reserve"
# A chip with kernels of its own needs these too.
_TIMING = {"clock": "frequency", "launch": "time"}
# For a parameter of the generic engines: the name of the device's own, or a size, or a figure that stands for it.
Equivalents = Mapping[str, str | int | Figure]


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
FALLBACK_RATES = {name: Share(**share) for name, share in read_toml(path_of("cpu"))["shares"].items()}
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


def _measures(assumptions: Mapping[str, Assumption]) -> dict[str, str]:
    """A share is named for what it measures."""
    return {
        name: UNITS[one.unit].measures if isinstance(one, Figure) else name.rpartition("_")[2]
        for name, one in assumptions.items()
    }


# Without incoherent_line, caches are coherent. Without library_call, float experts need no call each.
_OF_ANY_DEVICE = {**_measures(GENERIC), **_TIMING, RESERVE: "size", "incoherent_line": "size"}
_OF_THE_FORMULAS = _measures(FALLBACK_RATES) | {"matrix_rate": "rate", "attention_tile": "count"}
_OF_THE_FORMULAS |= {name: UNITS[unit_of(name)].measures for name in PARAMETERS}


@dataclass(frozen=True, eq=False)
class Hardware:
    needs: Mapping[str, str] = field(default_factory=dict)  # parameters, each with what it measures
    optional: Mapping[str, str] = field(default_factory=dict)
    falls_back: bool = True  # on a formula, for the ops that its kernels do not take
    roofline: Callable[[Device], Roofline] = Roofline.of
    equivalents: Callable[[Device], Equivalents] = lambda device: {}

    def require(self, device: Device) -> None:
        needs = {**PEAKS, **(_TIMING if self.needs else {}), **self.needs}
        optional = _OF_ANY_DEVICE | dict(self.optional) | (_OF_THE_FORMULAS if self.falls_back else {})
        device.require(needs, {name: measures for name, measures in optional.items() if name not in needs})

    def missing_from(self, device: Device) -> list[str]:
        """The parameters that a device of another design lacks for this one."""
        needs = [*self.needs, *(FALLBACK_RATES if self.falls_back else ())]
        return [name for name in needs if name not in device.figures]

    def generic_equivalents(self, device: Device) -> Equivalents:
        # A kernel streams from DRAM no better than the stock kernel that it is compared with.
        fallback = {"copy_bandwidth": "fallback_bandwidth"} if self.falls_back else {}
        return {**fallback, **self.equivalents(device)}
