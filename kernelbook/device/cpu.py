"""A CPU's peaks, from its cores, clock and instruction set, and the threads that run on it."""

from math import hypot, log2

from kernelbook.device.backends import architecture_of, backends_of, common
from kernelbook.device.device import Chip, Device, Figure
from kernelbook.errors import InputError, require_count

_THREADS_A_CORE = 2


def with_peaks(device: Device) -> Device:
    """Those that its file leaves out."""
    chip = device.chip or Chip()
    if "peak_rate" in device.figures or (device.backend or next(iter(backends_of(device)), "")) != "cpu":
        return device
    facts = architecture_of(chip)
    if "workers" not in device.figures or not (chip.clock_mhz and facts.f32_a_cycle):
        raise InputError(
            'a CPU needs its cores, as in workers = "8 count", and under [chip] architecture and clock_mhz'
        )
    cycles = device.size("workers") * chip.clock_mhz / 1e3

    def peak(each_cycle: int, type: str) -> Figure:
        source = f"Its cores and clock, at {each_cycle} operations a cycle in {type}, the most for {chip.architecture}."
        return Figure(value=round(each_cycle * cycles, 1), unit="GFLOP/s", status="derived", source=source)

    peaks = {"peak_rate": peak(facts.f32_a_cycle, "f32"), "matrix_rate": peak(facts.int8_a_cycle, "int8")}
    return device.with_figures(peaks | device.figures)


def with_followers(device: Device) -> Device:
    """So that in a what-if, more cores raise its peaks, and a faster memory its plain read."""
    leaders = {"peak_rate": "workers", "matrix_rate": "workers", "copy_bandwidth": "dram_bandwidth"}
    own = {name: figure for name, figure in device.figures.items() if name not in (device.extras or ())}
    loose = [name for name, leader in leaders.items() if {name, leader} <= own.keys() and not own[name].follows]
    return device.with_figures({name: own[name].model_copy(update={"follows": leaders[name]}) for name in loose})


def has_cores(device: Device) -> bool:
    return "workers" in device.figures and "workers" not in (device.extras or ())


def cores_of(device: Device) -> int:
    """A file that gives only its peaks is taken to have a usual number."""
    return device.size("workers") if has_cores(device) else common().constants.usual_threads


def with_threads(device: Device, threads: int | None) -> Device:
    """Without a number, it keeps those of its calibration, or else has one on each core.

    No measurement vouches for any other number.
    """
    if threads is None:
        return device
    require_count("threads", threads)
    if device.backend != "cpu":
        raise InputError(f"threads count only on the cpu backend, which {device.name} is not on")
    if not has_cores(device):
        raise InputError(f'{device.name} does not say how many cores it has: add a figure such as workers = "8 count"')
    if threads > _THREADS_A_CORE * cores_of(device):
        raise InputError(f"{device.name} has {cores_of(device)} cores, and {threads:,} threads would wait for them")
    usual = device.threads or cores_of(device)
    if threads == usual:
        return device
    doubt = common().constants.thread_error * log2(threads / usual)
    errors = {kind: hypot(error, doubt) for kind, error in device.fit.errors.items()}
    fit = device.fit.model_copy(update={"errors": errors, "covers": ()})
    return device.model_copy(update={"threads": int(threads), "fit": fit})
