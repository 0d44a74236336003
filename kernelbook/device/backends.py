"""llama.cpp's backends: which a chip has, their parameters, and the fit that `make refit` stores for each.

`data/backends/common.toml` has what the GPU backends share, and says what it means.
"""

from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from statistics import median
from typing import Literal, NamedTuple

from kernelbook import files
from kernelbook.device.datasheets import datasheets
from kernelbook.device.device import UNITS, Chip, Device, Generation
from kernelbook.errors import choose
from kernelbook.structured import read_toml

FOLDER = files.ROOT / "data" / "backends"
GPU_BACKENDS = ("cuda", "rocm", "vulkan", "metal")
BACKENDS = (*GPU_BACKENDS, "cpu", "hexagon")
# The backends of the pull requests' chips, by their designs, for a device file that names none.
_OF_DESIGNS = {"rdna": "rocm", "hexagon-vtcm": "hexagon", "hexagon-rx2": "hexagon"}


class Architecture(NamedTuple):
    backends: list[str]
    fitted_as: str
    dual_issue: bool = False


class Constants(NamedTuple):
    power_exponent: float
    usual_clock_mhz: float
    further_token: float
    routing_evenness: float
    usable_cache: float
    empty_wave: float
    tile_rows: int
    attention_tile: int


class Common(NamedTuple):
    architectures: dict[str, Architecture]
    constants: Constants
    decoding: dict[str, float]
    further_tokens: dict[str, float]


@cache
def common() -> Common:
    table = read_toml(FOLDER / "common.toml")
    architectures = {
        name: Architecture(**{"fitted_as": name} | facts) for name, facts in table["architectures"].items()
    }
    return Common(architectures, Constants(**table["constants"]), table["decoding"], table["further_tokens"])


def backend_of(device: Device) -> str | None:
    """The name of the backend that it stands for, if any."""
    return device.backend or _OF_DESIGNS.get(device.design.lower())


def backends_of(device: Device) -> list[str]:
    """Those that its chip has, the usual one first."""
    architecture = device.chip and device.chip.architecture
    if architecture:
        return common().architectures[choose("architecture", architecture, common().architectures)].backends
    if device.design.lower() == "roofline":
        return [*GPU_BACKENDS, "cpu"]
    return list(filter(None, [backend_of(device)]))


# A GPU backend's parameter is a share of one of a chip's peaks, or a time.
DRAM, VECTOR, MATRIX = "dram_bandwidth", "peak_rate", "matrix_rate"
_MOST_POWER_EFFECT = 1.5


class Parameter(NamedTuple):
    peak: str | None
    guess: float  # where a fit starts, and what it is pulled toward: a share of the peak, or microseconds
    doubt: float  # of the guess, as a standard deviation of its logarithm
    words: str  # for the work that it prices

    @property
    def resource(self) -> Literal["latency", "memory", "arithmetic"]:
        return "latency" if self.peak is None else "memory" if self.peak == DRAM else "arithmetic"


PARAMETERS = {
    "enqueue": Parameter(None, 2.5, 0.9, "the gap after each launch"),
    "library_call": Parameter(None, 15, 1, "a call of the library for each expert"),
    "fallback_bandwidth": Parameter(DRAM, 0.9, 0.1, "reading the weights"),
    "vector_rate": Parameter(VECTOR, 2, 1, "matmuls of a few tokens"),  # counted as for Q4_0
    "row_rate": Parameter(VECTOR, 0.0002, 1, "summing each row of floats"),  # counted once for each row
    "fallback_rate": Parameter(MATRIX, 0.6, 0.7, "quantised matmuls"),
    "unpack_bandwidth": Parameter(VECTOR, 0.1, 1, "unpacking the weights"),  # taken as 2 B each
    "weight_bandwidth": Parameter(DRAM, 3, 1.2, "loading tiles of weights"),  # what its arithmetic does not hide
    "float_rate": Parameter(MATRIX, 0.6, 0.5, "float matmuls"),
    "expert_rate": Parameter(MATRIX, 0.3, 1, "float matmuls of single experts"),
    "scalar_rate": Parameter(VECTOR, 0.5, 0.5, "float matmuls off the matrix units"),
    "convert_bandwidth": Parameter(DRAM, 0.8, 0.5, "making f16 copies"),
    "attention_bandwidth": Parameter(DRAM, 0.85, 0.3, "reading the KV cache"),
    "reread_bandwidth": Parameter(DRAM, 6, 1, "reading a cache or an expert again"),
    "decode_attention_rate": Parameter(VECTOR, 0.5, 1, "attention for a few tokens"),
    "attention_rate": Parameter(MATRIX, 0.35, 0.7, "attention's arithmetic"),
    "tiled_attention_rate": Parameter(VECTOR, 0.4, 0.7, "attention on the vector units"),
    "early_attention_rate": Parameter(VECTOR, 0.15, 1, "the earlier attention kernel"),
    "softmax_rate": Parameter(VECTOR, 0.005, 1, "the softmax"),  # counted once for each score
    "spill_bandwidth": Parameter(DRAM, 3, 1.2, "keys and values that the cache lost"),
    "recurrence_rate": Parameter(VECTOR, 0.1, 1, "a delta net or a state space"),
    "small_op_bandwidth": Parameter(DRAM, 1, 0.5, "norms, sums and copies"),
    "hit_bandwidth": Parameter(DRAM, 3, 0.7, "norms, sums and copies in the cache"),
}


def unit_of(name: str) -> str:
    if PARAMETERS[name].peak is None:
        return "us"
    return "GB/s" if name.endswith("bandwidth") else "TFLOP/s"


@cache
def _usual_watts(architecture: str) -> float | None:
    """For each TFLOP/s in f32, among the datasheets of an architecture."""
    rows = [row for row in datasheets().values() if row["architecture"] == architecture and row["power_w"]]
    return median(float(row["power_w"]) / float(row["f32_tflops"]) for row in rows) if rows else None


def sustained(chip: Chip, tflops: float) -> float:
    """A card that is allowed less power than its kind does not hold its top clock."""
    usual = _usual_watts(chip.architecture)
    if not (usual and chip.power_w):
        return 1
    effect = (chip.power_w / tflops / usual) ** common().constants.power_exponent
    return min(max(effect, 1 / _MOST_POWER_EFFECT), _MOST_POWER_EFFECT)


def whole(name: str, device: Device) -> float:
    """The value that a share of 1 gives a parameter on this device, in its unit."""
    peak = PARAMETERS[name].peak
    chip = device.chip or Chip()
    if peak is None:
        usual = common().constants.usual_clock_mhz
        return usual / (chip.clock_mhz or usual)
    value = 1 / device.cost(peak) / UNITS[unit_of(name)].scale
    if peak != DRAM:
        value *= sustained(chip, 1e-12 / device.cost(VECTOR))
    architecture = common().architectures.get(chip.architecture)
    if peak == VECTOR and architecture and architecture.dual_issue:
        value /= 2
    return value


Slower = dict[str, float]  # how many times as long each parameter's work takes. One that is left out has 1
Knowledge = Literal["measured", "datasheet", "unknown"]


class BackendFit(NamedTuple):
    """The tables of a file in `data/backends/`. Where several factors apply, they multiply."""

    shares: Mapping[str, float] = {}  # by parameter, in the newest build: a share of its peak, or microseconds
    generations: Mapping[str, Slower] = {}  # by their builds: "-7000" is before that one, and "7000-" from it on
    architectures: Mapping[str, Slower] = {}
    chips: Mapping[str, Slower] = {}
    covers: Mapping[str, list[str]] = {}  # by each chip that has published rates, as `Fit.covers`
    measured_architectures: Sequence[str] = ()
    errors: Mapping[str, dict[str, float]] = {}  # by what is known of a chip, as `Fit.errors`

    def periods(self) -> tuple[Generation, ...]:
        found = []
        for builds, slower in self.generations.items():
            since, before = (int(build) if build else None for build in builds.split("-"))
            found.append(Generation(since=since, before=before, slower=slower))
        return tuple(found)

    def slower(self, parameter: str, chip: Chip) -> float:
        """Than the backend's other chips."""
        of_its_kind = self.architectures.get(fitted_as(chip), {}).get(parameter, 1)
        return of_its_kind * self.chips.get(chip.id, {}).get(parameter, 1)

    def knowledge(self, chip: Chip) -> Knowledge:
        """Whether this chip has published rates, or only others of its architecture, or none."""
        if chip.id in self.covers:
            return "measured"
        return "datasheet" if fitted_as(chip) in self.measured_architectures else "unknown"


def fitted_as(chip: Chip) -> str:
    architecture = common().architectures.get(chip.architecture)
    return architecture.fitted_as if architecture else ""


def path_of(backend: str) -> Path:
    return FOLDER / f"{backend}.toml"


@cache
def shipped(backend: str) -> BackendFit:
    return BackendFit(**read_toml(path_of(backend)))
