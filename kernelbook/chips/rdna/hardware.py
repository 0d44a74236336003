"""What the instruction set fixes, and the parameters that a device file must give."""

from kernelbook.device.device import Device
from kernelbook.device.hardware import Equivalents, Hardware, needs

LDS = "LDS"
REGISTERS = "registers"
LANES = 32  # of a wave
WAVES = 8  # in a block of either kernel
MOST_REGISTERS = 256  # for each lane of a wave

_NEEDS = {
    **needs("count", "processors", "simds", "waves_per_simd", "registers"),
    **needs("size", "lds_size", "lds_per_block", "l1_size", "l2_size", "infinity_size", "infinity_overflow"),
    **needs("bandwidth", lds_bandwidth="LDS", l1_bandwidth="reading L1", l2_bandwidth="reading L2"),
    **needs("bandwidth", infinity_bandwidth="reading the Infinity Cache", dram_read="reading DRAM"),
    **needs("time", instruction="vector instructions", barrier="barriers", l2_latency="waiting for L2"),
    **needs("time", infinity_latency="waiting for the Infinity Cache", dram_latency="waiting for DRAM"),
    **needs("time", library_setup="the library's fixed cost"),
    **needs("rate", library_rate="the library's arithmetic"),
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
