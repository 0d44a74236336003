"""A GPU's parameters for kernels: its architecture's figures, and the constants that are fitted for all GPUs."""

from collections.abc import Mapping, Sequence
from functools import cache, lru_cache
from typing import NamedTuple

from kernelbook import files
from kernelbook.device.backends import GPU_BACKENDS, backend_of, sustained
from kernelbook.device.datasheets import datasheets
from kernelbook.device.device import Chip, Device, Figure
from kernelbook.device.hardware import GENERIC, Assumption, Hardware
from kernelbook.structured import read_toml

FOLDER = files.ROOT / "data" / "gpus"
_USUAL_CLOCK = 2e9
_REACH = 1.25  # to each side: how far the constants of one chip may be from those of all
_SLIGHT = 1.1  # the same, below a rate that a datasheet or a microbenchmark gives
_OF_THE_FIT = "From the fit to published timings of kernels, in gpus/fit.toml."


class Facts(NamedTuple):
    """Of one SM. `data/gpus/architectures.toml` says what each means."""

    warp_size: int
    schedulers: int
    threads_per_worker: int
    blocks_per_worker: int
    register_kib: int
    thread_registers: int
    local_kib: int
    block_local_kib: int
    l1_kib: int
    access_size: int
    lanes: int
    instruction_cycles: float
    local_bytes_per_cycle: float
    l1_bytes_per_cycle: float
    l2_bytes_per_cycle: float
    l2_latency_cycles: float
    dram_latency_cycles: float
    dram_share: float
    graph_launch_us: float
    units: Sequence[str]
    features: Sequence[str]
    like: str
    half_rate_sums: bool


class Constants(NamedTuple):
    """Those in slots are multiples of the time in which a scheduler issues one instruction."""

    address_slots: float
    convert_slots: float
    loop_slots: float
    spill_cycles: float
    spill_factor: float  # what a spilled byte costs L2, beside one that a microbenchmark reads
    operand_cycles: float
    barrier_cycles: float
    start_cycles: float
    l2_factor: float  # over what a microbenchmark gets, since blocks that ask for one line at once share the answer
    port_bytes_per_cycle: float
    older_mma_share: float  # of a newer unit's rate, on a chip that has one
    pipes_power: float
    blocks_power: float
    memory_power: float
    library_share: float


class GpuFit(NamedTuple):
    constants: Constants
    errors: Mapping[str, float]  # on timings that were left out: as `Doubt`, and a factor `with_spills`
    measured: Sequence[str]  # each an architecture and a unit, as in "hopper wgmma"


@cache
def shipped_fit() -> GpuFit:
    table = read_toml(FOLDER / "fit.toml")
    return GpuFit(Constants(**table["constants"]), table["errors"], table["measured"])


@cache
def _table() -> dict[str, dict]:
    return read_toml(FOLDER / "architectures.toml")


def is_gpu(device: Device) -> bool:
    return backend_of(device) in GPU_BACKENDS


def architecture_of(device: Device, hardware: Hardware) -> str:
    return (device.chip and device.chip.architecture.lower()) or hardware.architecture


def facts_of(device: Device, hardware: Hardware) -> Facts:
    table = _table()
    of_its_kind = table["architectures"].get(architecture_of(device, hardware), {})
    return Facts(**table["usual"] | of_its_kind | table["chips"].get((device.chip or Chip()).id, {}))


def like(architecture: str) -> str:
    return _table()["architectures"].get(architecture, {}).get("like", "")


@lru_cache(maxsize=64)
def in_a_graph(device: Device, hardware: Hardware) -> Device:
    """For an op that is launched from a captured graph."""
    seconds = facts_of(device, hardware).graph_launch_us * 1e-6
    launch = device.figures["launch"].scaled(min(seconds / device.cost("launch"), 1))
    source = "From a graph. From gpus/architectures.toml."
    return device.with_figures({"launch": launch.model_copy(update={"source": source})})


def sustained_matrix_share(device: Device) -> float:
    """Matrix units draw the most power, so a card that is allowed less than its kind holds less of its peak."""
    return min(sustained(device.chip or Chip(), 1e-12 / device.cost("peak_rate")), 1)


def f32_sums_share(device: Device, hardware: Hardware) -> float:
    """Of the matrix peak, which is for sums in f16."""
    title = datasheets().get((device.chip or Chip()).id, {}).get("title", device.title)
    is_geforce = "geforce" in title.lower()
    return 0.5 if is_geforce and facts_of(device, hardware).half_rate_sums else 1


def _size(name: str, device: Device, hardware: Hardware) -> int | None:
    """If the device has it, under any name."""
    known = device.size(name) if name in device.figures else hardware.equivalents(device).get(name)
    return known if isinstance(known, int) else None


def _clock(device: Device, facts: Facts, workers: int | None) -> float:
    if "clock" in device.figures:
        return device.figures["clock"].base
    if device.chip and device.chip.clock_mhz:
        return device.chip.clock_mhz * 1e6
    return min(max(1 / device.cost("peak_rate") / (2 * facts.lanes * workers), 3e8), 4e9) if workers else _USUAL_CLOCK


def _rounded(value: float) -> float:
    return float(f"{value:.6g}")


def _around(value: float) -> tuple[float, float]:
    return _rounded(value / _REACH), _rounded(value * _REACH)


def figures_of(device: Device, hardware: Hardware, constants: Constants) -> dict[str, Assumption]:
    """All that the engines read on a GPU, whether or not the device states it."""
    facts = facts_of(device, hardware)
    is_known = architecture_of(device, hardware) in _table()["architectures"]
    stated_workers = _size("workers", device, hardware)
    clock = _clock(device, facts, stated_workers)
    joined = (_size("schedulers", device, hardware) or facts.schedulers) / facts.schedulers  # as in a WGP
    vector_peak = 1 / device.cost("peak_rate")
    workers = stated_workers or max(round(vector_peak / clock / (2 * facts.lanes)), 1)

    def fact(value: float, unit: str, what: str) -> Figure:
        if is_known:
            return Figure(value=value, unit=unit, source=f"{what} From gpus/architectures.toml.")
        source = f"{what} As is usual, since the architecture is unknown."
        return Figure(value=value, unit=unit, status="assumed", range=_around(value), source=source)

    def derived(value: float, unit: str, what: str, follows: str | None = None) -> Figure:
        return Figure(value=_rounded(value), unit=unit, status="derived", follows=follows, source=what)

    def share(value: float, unit: str, what: str, peak: str) -> Figure:
        """With a range, so that a calibration may lower it."""
        figure = derived(value, unit, what, peak)
        return figure.model_copy(update={"range": (_rounded(value / _SLIGHT), figure.value)})

    def timed(value: float, unit: str, what: str) -> Figure:
        source = f"{what} A microbenchmark's, on this chip or one like it, from gpus/architectures.toml."
        return Figure(value=_rounded(value), unit=unit, status="derived", range=_around(value), source=source)

    def fitted(value: float, unit: str, what: str, follows: str | None = None) -> Figure:
        figure = Figure(value=_rounded(value), unit=unit, status="fitted", range=_around(value), follows=follows)
        return figure.model_copy(update={"source": f"{what} {_OF_THE_FIT}"})

    def slots(count: float, what: str) -> Figure:
        return fitted(count * facts.instruction_cycles, "cycles", what)

    from_l2 = facts.l2_bytes_per_cycle * workers
    from_dram = facts.dram_share / device.cost("dram_bandwidth")
    if "fallback_bandwidth" in device.figures:  # the stock kernel shows that so much can be had
        from_dram = max(from_dram, 1 / device.cost("fallback_bandwidth"))
    figures: dict[str, Assumption] = {
        "clock": derived(clock / 1e9, "GHz", "The boost clock."),
        "workers": derived(workers, "count", "SMs or compute units, from the f32 peak."),
        "cache_size": GENERIC["cache_size"],
        "unpack_ops": GENERIC["unpack_ops"],
        "load_size": derived(128, "KiB", "What a block can have on its way into registers: half of them."),
        "warp_size": fact(facts.warp_size, "count", "The threads of a warp."),
        "schedulers": fact(facts.schedulers, "count", "Of an SM. Each has its own warps and arithmetic."),
        "threads_per_worker": fact(facts.threads_per_worker, "count", "The most that an SM holds."),
        "blocks_per_worker": fact(facts.blocks_per_worker, "count", "The most that an SM holds."),
        "register_size": fact(facts.register_kib, "KiB", "An SM's registers."),
        "thread_registers": fact(facts.thread_registers, "count", "The most that a thread may have."),
        "local_size": fact(facts.local_kib, "KiB", "An SM's shared memory."),
        "l1_size": fact(facts.l1_kib, "KiB", "An SM's L1."),
        "line_size": fact(32, "B", "A sector: the least that L2 sends."),
        "access_size": fact(facts.access_size, "B", "The least that a load or a store of a warp pays for."),
        "instruction": fact(facts.instruction_cycles, "cycles", "A scheduler issues one instruction of a warp."),
        "address_issue": slots(constants.address_slots, "It issues a copy's load, with its address and its mask."),
        "convert_issue": slots(constants.convert_slots, "It issues the conversion of an integer to a float."),
        "step_time": slots(constants.loop_slots, "It issues one warp's counters and branches for a `compute`."),
        "compute_rate": share(vector_peak / 1e12, "TFLOP/s", "The f32 peak.", "peak_rate"),
        "local_bandwidth": fact(facts.local_bytes_per_cycle, "B/cycle", "An SM's shared memory."),
        "load_bandwidth": fact(facts.l1_bytes_per_cycle, "B/cycle", "An SM's L1."),
        "spill_time": fitted(constants.spill_cycles, "cycles", "A spilled register of a warp that misses L1."),
        "spilling_bandwidth": fitted(from_l2 / constants.spill_factor, "B/cycle", "All spills that miss L1."),
        "worker_bandwidth": fitted(constants.port_bytes_per_cycle * joined, "B/cycle", "Between an SM and L2."),
        "cache_bandwidth": fitted(from_l2 * constants.l2_factor, "B/cycle", "All of L2."),
        "copy_bandwidth": share(from_dram / 1e9, "GB/s", "What a plain read gets from DRAM.", "dram_bandwidth"),
        "cache_latency": timed(facts.l2_latency_cycles, "cycles", "Of a load from L2."),
        "copy_latency": timed(facts.dram_latency_cycles / clock * 1e9, "ns", "Of a load from DRAM."),
        "operand_latency": fitted(constants.operand_cycles, "cycles", "What each step along k waits for its values."),
        "barrier": fitted(constants.barrier_cycles, "cycles", "Of a block, with the wait for its slowest warp."),
        "block_start": fitted(constants.start_cycles, "cycles", "From the end of a block to the next one's start."),
    }
    for unit in facts.units if "matrix_rate" in device.figures else ():
        peak = sustained_matrix_share(device) / device.cost("matrix_rate") / 1e12
        for name, sums, rate in ((unit, "f32", peak * f32_sums_share(device, hardware)), (f"{unit}_f16", "f16", peak)):
            what = f"All SMs' {unit} on 16-bit values, with sums in {sums}."
            if unit == facts.units[-1]:
                figures[f"{name}_rate"] = share(rate, "TFLOP/s", what, "matrix_rate")
            else:
                figures[f"{name}_rate"] = fitted(rate * constants.older_mma_share, "TFLOP/s", what, "matrix_rate")
    return figures
