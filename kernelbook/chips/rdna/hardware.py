"""What the instruction set fixes, and the parameters that a device file must give."""

from kernelbook.device.device import Device
from kernelbook.device.hardware import Equivalents, Hardware

LDS = "LDS"
REGISTERS = "registers"
LANES = 32  # of a wave
WAVES = 8  # in a block of either kernel
MOST_REGISTERS = 256  # for each lane of a wave

_NEEDS = {
    **dict.fromkeys(["processors", "simds", "waves_per_simd", "registers"], "count"),
    **dict.fromkeys(["lds_size", "lds_per_block", "l1_size", "l2_size", "infinity_size", "infinity_overflow"], "size"),
    **dict.fromkeys(["lds_bandwidth", "l1_bandwidth", "l2_bandwidth", "infinity_bandwidth", "dram_read"], "bandwidth"),
    **dict.fromkeys(["instruction", "barrier", "l2_latency", "infinity_latency", "dram_latency"], "time"),
    "library_setup": "time",
    "library_rate": "rate",
}


def _for_generic_engines(device: Device) -> Equivalents:
    """A worker is a work-group processor (WGP). Its LDS stands for its registers too."""
    return {
        "workers": device.size("processors"),
        "blocks_per_worker": device.size("simds") * device.size("waves_per_simd") // WAVES,
        "local_size": device.size("lds_size"),
        "cache_size": device.size("infinity_size"),
        "cache_bandwidth": "l2_bandwidth",
        "worker_bandwidth": "lds_bandwidth",
        "local_bandwidth": "lds_bandwidth",
        "copy_latency": "dram_latency",
    }


HARDWARE = Hardware(_NEEDS, equivalents=_for_generic_engines)
