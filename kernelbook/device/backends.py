"""llama.cpp's backends: which a chip has, their parameters, and the fit that `make refit` stores for each.

`data/backends/common.toml` has what they share, and says what it means.
"""

from collections.abc import Mapping, Sequence
from functools import cache, lru_cache
from math import hypot
from pathlib import Path
from statistics import median
from typing import Literal, NamedTuple

from kernelbook import files
from kernelbook.device import builds
from kernelbook.device.datasheets import datasheets
from kernelbook.device.device import UNITS, Chip, Device, Generation
from kernelbook.errors import choose, require_count
from kernelbook.structured import read_toml

FOLDER = files.ROOT / "data" / "backends"
GPU_BACKENDS = ("cuda", "rocm", "vulkan", "metal")
FITTED_BACKENDS = (*GPU_BACKENDS, "cpu")  # their parameters are shares of a chip's peaks
BACKENDS = (*FITTED_BACKENDS, "hexagon")
# The backends of the pull requests' chips, by their designs, for a device file that names none.
_OF_DESIGNS = {"rdna": "rocm", "hexagon-vtcm": "hexagon", "hexagon-rx2": "hexagon"}


class Architecture(NamedTuple):
    """The defaults are for a chip whose file names none."""

    maker: str = ""
    backends: Sequence[str] = ()
    fitted_as: str = ""
    dual_issue: bool = False
    integer_lanes: float = 1
    integer_gain: float = 1
    even_stride: int = 0
    f32_a_cycle: int = 0
    int8_a_cycle: int = 0
    amx: bool = False


class Constants(NamedTuple):
    power_exponent: float
    usual_clock_mhz: float
    routing_affinity: float
    overlap: float
    usable_cache: float
    empty_wave: float
    tile_rows: int
    attention_tile: int
    fewest_queries: int
    crowding_exponent: float
    usual_threads: int
    barrier_exponent: float
    stall_exponent: float
    clock_exponent: float
    thread_error: float
    plain_read: float


class Common(NamedTuple):
    architectures: dict[str, Architecture]
    constants: Constants
    decoding: dict[str, float]
    further_tokens: dict[str, float]
    cpu_decoding: dict[str, float]


@cache
def common() -> Common:
    table = read_toml(FOLDER / "common.toml")
    architectures = {
        name: Architecture(**{"fitted_as": name} | facts) for name, facts in table["architectures"].items()
    }
    by_type = (table[name] for name in ("decoding", "further_tokens", "cpu_decoding"))
    return Common(architectures, Constants(**table["constants"]), *by_type)


def architecture_of(chip: Chip) -> Architecture:
    return common().architectures.get(chip.architecture, Architecture())


def backend_of(device: Device) -> str | None:
    """The name of the backend that it stands for, if any."""
    return device.backend or _OF_DESIGNS.get(device.design.lower())


def backends_of(device: Device) -> list[str]:
    """Those that its chip has, the usual one first."""
    architecture = device.chip and device.chip.architecture
    if architecture:
        return [*common().architectures[choose("architecture", architecture, common().architectures)].backends]
    if device.design.lower() == "roofline":
        return [*FITTED_BACKENDS]
    return list(filter(None, [backend_of(device)]))


# A backend's parameter is a share of one of a chip's peaks, or a time.
DRAM, VECTOR, MATRIX = "dram_bandwidth", "peak_rate", "matrix_rate"
_READ = "copy_bandwidth"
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
    "gather_bandwidth": Parameter(DRAM, 5, 1.2, "streaming an expert, beyond another weight"),
    "vector_rate": Parameter(VECTOR, 2, 1, "matmuls of a few tokens"),  # counted as for Q4_0
    "further_rate": Parameter(VECTOR, 2, 0.7, "the arithmetic of each of a few tokens"),
    "row_rate": Parameter(VECTOR, 0.0002, 1, "summing each row of floats"),  # counted once for each row
    "fallback_rate": Parameter(MATRIX, 0.6, 0.7, "quantised matmuls"),
    "unpack_bandwidth": Parameter(VECTOR, 0.1, 1, "unpacking the weights"),  # taken as 2 B each
    "weight_bandwidth": Parameter(DRAM, 0.95, 0.15, "loading tiles of weights"),
    "reload_bandwidth": Parameter(DRAM, 2, 1, "tiles of weights that the cache lost"),
    "result_rate": Parameter(VECTOR, 0.005, 1, "starting and finishing tiles"),  # counted once for each sum
    "float_rate": Parameter(MATRIX, 0.6, 0.5, "float matmuls"),
    "expert_rate": Parameter(MATRIX, 0.3, 1, "float matmuls of single experts"),
    "scalar_rate": Parameter(VECTOR, 0.5, 0.5, "float matmuls off the matrix units"),
    "convert_bandwidth": Parameter(DRAM, 0.8, 0.5, "converting weights or a cache"),
    "attention_bandwidth": Parameter(DRAM, 0.85, 0.3, "reading the KV cache"),
    "channel_bandwidth": Parameter(DRAM, 8, 1.2, "keys and values that crowd a few channels"),
    "reread_bandwidth": Parameter(DRAM, 6, 1, "reading a cache or an expert again"),
    "decode_attention_rate": Parameter(VECTOR, 0.5, 1, "attention for a few tokens"),
    "wide_decode_rate": Parameter(VECTOR, 0.15, 2, "a few tokens' attention with heads of over 256"),
    "wide_attention_rate": Parameter(VECTOR, 0.5, 1.5, "attention with heads of over 256"),
    "attention_rate": Parameter(MATRIX, 0.35, 0.7, "attention's arithmetic"),
    "tiled_attention_rate": Parameter(VECTOR, 0.4, 0.7, "attention on the vector units"),
    "early_attention_rate": Parameter(VECTOR, 0.15, 1, "the earlier attention kernel"),
    "softmax_rate": Parameter(VECTOR, 0.005, 1, "the softmax"),  # counted once for each score
    "spill_bandwidth": Parameter(DRAM, 3, 1.2, "keys and values that the cache lost"),
    "recurrence_rate": Parameter(VECTOR, 0.1, 1, "a delta net or a state space"),
    "small_op_bandwidth": Parameter(DRAM, 1, 0.5, "norms, sums and copies"),
    "hit_bandwidth": Parameter(DRAM, 3, 0.7, "norms, sums and copies in the cache"),
}
# The peaks are those of a plain read, and of vectors of up to 256 bits.
CPU_PARAMETERS = {
    "launch": Parameter(None, 1.5, 0.7, "the threads' barrier after each op"),
    "fallback_bandwidth": Parameter(DRAM, 0.9, 0.1, "reading the weights"),
    "core_bandwidth": Parameter(VECTOR, 0.2, 0.4, "what each core can read"),
    "stall_bandwidth": Parameter(VECTOR, 0.4, 0.7, "waits for the memory that arithmetic does not hide"),
    "vector_rate": Parameter(VECTOR, 0.4, 0.5, "dot products"),  # counted as for Q4_K
    "llamafile_rate": Parameter(VECTOR, 0.6, 0.4, "quantised matmuls in llamafile"),
    "fallback_rate": Parameter(VECTOR, 0.8, 0.4, "quantised matmuls"),
    "amx_rate": Parameter(VECTOR, 1, 0.7, "matmuls on AMX"),
    "unpack_bandwidth": Parameter(VECTOR, 0.2, 1, "unpacking the weights"),
    "convert_bandwidth": Parameter(VECTOR, 1.5, 1.2, "preparing a weight for several tokens"),
    "float_rate": Parameter(VECTOR, 0.6, 0.5, "float matmuls"),
    "decode_attention_rate": Parameter(VECTOR, 0.15, 0.7, "attention for a few tokens"),
    "softmax_rate": Parameter(VECTOR, 0.002, 1, "the softmax"),
    "attention_rate": Parameter(VECTOR, 0.4, 0.5, "attention's arithmetic"),
    "recurrence_rate": Parameter(VECTOR, 0.1, 1, "a delta net or a state space"),
    "small_op_bandwidth": Parameter(DRAM, 2, 0.7, "norms, sums and copies"),
}


def parameters_of(backend: str | None) -> dict[str, Parameter]:
    return CPU_PARAMETERS if backend == "cpu" else PARAMETERS


def unit_of(name: str) -> str:
    return {"bandwidth": "GB/s", "rate": "TFLOP/s"}.get(name.rpartition("_")[2], "us")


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


def basis(name: str, device: Device) -> str | None:
    """The figure that a parameter is a share of. A CPU's memory goes by a plain read, if its file has one."""
    peak = parameters_of(device.backend)[name].peak
    has_a_read = device.backend == "cpu" and _READ in device.figures and _READ not in (device.extras or ())
    return _READ if peak == DRAM and has_a_read else peak


def whole(name: str, device: Device) -> float:
    """The value that a share of 1 gives a parameter on this device, in its unit."""
    peak = basis(name, device)
    chip = device.chip or Chip()
    constants = common().constants
    if peak is None:
        return constants.usual_clock_mhz / (chip.clock_mhz or constants.usual_clock_mhz)
    value = 1 / device.cost(peak) / UNITS[unit_of(name)].scale
    if peak == DRAM and device.backend == "cpu" and device.figures[DRAM].status != "measured":
        value *= constants.plain_read
    if peak in (VECTOR, MATRIX):
        value *= sustained(chip, 1e-12 / device.cost(VECTOR))
    return value / 2 if peak == VECTOR and architecture_of(chip).dual_issue else value


# How many times as long the work of a parameter takes, or of all those of a resource. One that is left out has 1.
Slower = dict[str, float]
Knowledge = Literal["measured", "datasheet", "unknown", "foreign"]


class BackendFit(NamedTuple):
    """The tables of a file in `data/backends/`. Where several factors apply, they multiply."""

    shares: Mapping[str, float] = {}  # by parameter, in the newest build: a share of its peak, or microseconds
    generations: Mapping[str, Slower] = {}  # by their builds: "-7000" is before that one, and "7000-" from it on
    architectures: Mapping[str, Slower] = {}
    chips: Mapping[str, Slower] = {}
    runs: Mapping[str, Mapping[str, Slower]] = {}  # by chip and builds: what holds only where it was measured
    covers: Mapping[str, list[str]] = {}  # by each chip that has published rates, as `Fit.covers`
    measured_architectures: Sequence[str] = ()
    errors: Mapping[str, dict[str, float]] = {}  # by what is known of a chip, as `Fit.errors`
    builds: Sequence[int] = ()  # that have published rates
    drift: Mapping[str, float] = {}  # by kind of test: the error that a thousand builds add, as in a random walk

    def periods(self, chip: Chip, resources: Mapping[str, str]) -> tuple[Generation, ...]:
        """`resources` has that of each parameter."""
        found = []
        for span, slower in [*self.generations.items(), *self.runs.get(chip.id, {}).items()]:
            since, before = (int(build) if build else None for build in span.split("-"))
            factors = {name: _factor(slower, name, resource) for name, resource in resources.items()}
            found.append(Generation(since=since, before=before, slower={n: f for n, f in factors.items() if f != 1}))
        return tuple(found)

    def slower(self, parameter: str, resource: str, chip: Chip) -> float:
        """Than the backend's other chips."""
        of_its_kind = _factor(self.architectures.get(architecture_of(chip).fitted_as, {}), parameter, resource)
        return of_its_kind * _factor(self.chips.get(chip.id, {}), parameter, resource)

    def knowledge(self, chip: Chip) -> Knowledge:
        """Whether this chip has published rates, or only others of its architecture, or none.

        On Vulkan, a chip of no known maker has a driver that is foreign to the fit too.
        """
        if chip.id in self.covers:
            return "measured"
        if not chip.architecture and "foreign" in self.errors:
            return "foreign"
        return "datasheet" if architecture_of(chip).fitted_as in self.measured_architectures else "unknown"


def _factor(slower: Slower, parameter: str, resource: str) -> float:
    return slower.get(parameter, 1) * slower.get(resource, 1)


def path_of(backend: str) -> Path:
    return FOLDER / f"{backend}.toml"


@cache
def shipped(backend: str) -> BackendFit:
    return BackendFit(**read_toml(path_of(backend)))


def in_build(device: Device, build: int | None = None) -> Device:
    """The device as it runs a model: in this build, or else in that of its calibration, or else in the newest."""
    if build is None:
        return _settled(device, device.build)
    require_count("build", build)
    return _settled(device, int(build))  # NumPy's integers do not go into JSON


@lru_cache(maxsize=256)
def _settled(device: Device, stated: int | None) -> Device:
    """Its errors grow with the distance from the nearest build that they were found in."""
    build = stated or builds.NEWEST
    fit = device.fit
    errors = {kind: one for kind, one in fit.errors.items() if not (stated and kind.startswith(builds.ANY_BUILD))}
    if fit.builds and device.backend:
        thousands = min(abs(build - measured) for measured in fit.builds) / 1000
        for kind, error in errors.items():
            drift = shipped(device.backend).drift.get(kind.split()[-1], 0)
            errors[kind] = hypot(error, drift * thousands**0.5)
        fit = fit.model_copy(update={"builds": (build,)})
    return device.model_copy(update={"build": build, "fit": fit.model_copy(update={"errors": errors})})
