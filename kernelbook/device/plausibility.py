"""Refusing datasheet figures that no hardware has. Most are slips of a unit, which would give confident wrong rates."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from kernelbook.errors import InputError

_UNITS = "check the units"
_NOT_LANES = "count compute units, such as SMs or CUs, and not CUDA cores or shaders"


class Span(NamedTuple):
    """Several times wider than all real chips, and narrow enough to catch a factor of 1,000."""

    low: float
    high: float
    unit: str
    scale: float = 1  # of that unit, in bytes, operations and seconds
    advice: str = _UNITS

    def require(self, name: str, base: float) -> None:
        value = base / self.scale
        if not self.low <= value <= self.high:
            possible = f"{self.low:,g} to {self.high:,g}"
            raise InputError(f"{name} comes to {value:,g} {self.unit}, and real chips have {possible}: {self.advice}")


_CLOCK = Span(20, 7000, "MHz", 1e6)
# A what-if may well ask for endless bandwidth, or for no cache.
EVEN_IN_A_WHAT_IF = {"clock": _CLOCK, "workers": Span(1, 4096, "workers", advice=_NOT_LANES)}
_FIGURES = EVEN_IN_A_WHAT_IF | {
    "chip.clock_mhz": _CLOCK._replace(scale=1),
    "chip.power_w": Span(2, 5000, "W"),
    "dram_bandwidth": Span(0.2, 100_000_000, "GB/s", 1e9),
    "dram_size": Span(0.125, 65_536, "GiB", 2**30),
    "cache_size": Span(0.125, 2000, "MiB", 2**20),
}
# Of the first figure to the second.
_RATIOS = {
    ("peak_rate", "dram_bandwidth"): Span(0.5, 2000, "FLOP/B"),
    ("matrix_rate", "peak_rate"): Span(0.25, 200, "times", advice=f"{_UNITS}. Without matrix units, give peak_rate"),
    ("system_reserve", "dram_size"): Span(0, 16, "times"),
    ("dram_size", "dram_bandwidth"): Span(0, 10, "s"),
}
# A few cores may have a server's memory.
_OF_A_CPU = {
    ("peak_rate", "dram_bandwidth"): Span(0.1, 2000, "FLOP/B"),
    ("dram_size", "dram_bandwidth"): Span(0, 60, "s"),
}
_GPU_CLOCK = Span(300, 7000, "MHz")
_EACH_WORKER = Span(15, 5000, "GFLOP/s each", 1e9, f"{_UNITS}, and {_NOT_LANES}")
_FEWEST_LANES = 64  # of a GPU. Fewer workers are compute units, however slow
_LEAST_A_CYCLE = 80  # FLOP. NVIDIA's, AMD's and Apple's compute units do 128 or more, or 64 for each tensor core
_MOST_CORES = 1024  # a device that has more is no CPU


def require_plausible(values: Mapping[str, float], kind: Literal["gpu", "cpu", "other"]) -> None:
    """`values` are in bytes, operations and seconds, but for the chip's own keys."""
    figures, ratios = dict(_FIGURES), dict(_RATIOS)
    workers = values.get("workers", 0)
    if kind == "gpu" or workers > _MOST_CORES:
        figures["chip.clock_mhz"] = _GPU_CLOCK
        ratios["peak_rate", "workers"] = _EACH_WORKER._replace(low=0) if workers < _FEWEST_LANES else _EACH_WORKER
    elif kind == "cpu":
        ratios |= _OF_A_CPU
    for name, span in figures.items():
        if name in values:
            span.require(name, values[name])
    for (first, second), span in ratios.items():
        if first in values and second in values:
            span.require(f"{first} / {second}", values[first] / values[second])


def require_compute_units(values: Mapping[str, float]) -> None:
    """Of a GPU of NVIDIA, AMD or Apple, whose clock shows how wide each of its workers is."""
    if not {"workers", "chip.clock_mhz"} <= values.keys():
        return
    each = values["peak_rate"] / values["workers"] / (values["chip.clock_mhz"] * 1e6)
    if each < _LEAST_A_CYCLE:
        raise InputError(
            f"peak_rate / workers / clock_mhz comes to {each:.0f} FLOP a cycle, and a compute unit does 128 or more: "
            "check all three, and count SMs or CUs, and not tensor cores"
        )
