"""The parameters of the fallback and of the generic engines, with what is assumed where a device file is silent."""

from collections.abc import Container
from typing import NamedTuple

from kernelbook.device.device import UNITS, Device, Figure
from kernelbook.device.fits import path_of
from kernelbook.structured import read_toml

FEW_TOKENS = 8  # up to this, llama.cpp's backends use vector kernels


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


FALLBACK_RATES = {name: Share(**share) for name, share in read_toml(path_of("cpu"))["shares"].items()}
_LAUNCH = _guess(3, "us", 0.3, 30, "Starting one op.")

# Without library_call, float experts need no call each.
FALLBACK_FIGURES = {name: "bandwidth" if name.endswith("bandwidth") else "rate" for name in FALLBACK_RATES}
FALLBACK_FIGURES |= {"matrix_rate": "rate", "library_call": "time", "attention_tile": "count"}

GENERIC: dict[str, Figure | Share] = {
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
GENERIC_FIGURES = {
    name: UNITS[default.unit].measures if isinstance(default, Figure) else name.rpartition("_")[2]
    for name, default in GENERIC.items()
}
GENERIC_FIGURES["incoherent_line"] = "size"  # without it, caches are coherent


def for_fallback(device: Device) -> Device:
    """The device, with assumed values for the fallback's parameters that it lacks."""
    figures = {} if "launch" in device.figures else {"launch": _LAUNCH}
    figures |= {name: rate.of(device) for name, rate in FALLBACK_RATES.items() if name not in device.figures}
    return device.with_figures(figures) if figures else device


def for_engines(device: Device, known: Container[str]) -> dict[str, Figure]:
    """Assumed values for the generic engines' parameters, but for those that are `known` under another name."""
    lacking = {name: default for name, default in GENERIC.items() if name not in known}
    return {name: default if isinstance(default, Figure) else default.of(device) for name, default in lacking.items()}
