"""What the instruction set fixes, the figures that a device file must give, and where an operand comes from."""

from kernelbook.cost.device import Device
from kernelbook.cost.steps import Work

LDS, REGISTERS = "LDS", "registers"
LANES = 32  # of a wave
WAVES = 8  # in a block of either kernel
MOST_REGISTERS = 256  # for each lane of a wave

FIGURES = {
    **dict.fromkeys(["processors", "simds", "waves_per_simd", "registers"], "count"),
    **dict.fromkeys(["lds_size", "lds_per_block", "l1_size", "l2_size", "infinity_size"], "size"),
    **dict.fromkeys(["lds_bandwidth", "l1_bandwidth", "l2_bandwidth", "infinity_bandwidth", "dram_read"], "bandwidth"),
    **dict.fromkeys(["instruction", "barrier", "l2_latency", "infinity_latency", "dram_latency"], "time"),
    "library_setup": "time",
    "library_rate": "rate",
}

_NOTHING_KEPT = 1.5  # times the Infinity Cache: a working set this large was measured to run at DRAM's speed


def missing(device: Device, hot: bool, working_set: int) -> float:
    """The fraction of an operand that comes from DRAM, and not from the Infinity Cache."""
    excess = (working_set / device.size("infinity_size") - 1) / (_NOTHING_KEPT - 1)
    return min(max(excess, 0), 1) if hot else 1


def first_touch(size: float, missed: float) -> tuple[Work, Work]:
    """The wait for a load, and the traffic of `size` bytes, of which the fraction `missed` comes from DRAM."""
    wait = {"dram_latency": missed, "infinity_latency": 1 - missed}
    return wait, {"dram_read": size * missed, "dram_bandwidth": size * missed, "infinity_bandwidth": size}
