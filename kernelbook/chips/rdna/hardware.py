"""What the instruction set fixes, and the parameters that a device file must give."""

from kernelbook.device.device import Device
from kernelbook.device.hardware import Equivalents, Hardware, needs
from kernelbook.shapes import F32

LDS = "LDS"
LANES = 32  # of a wave
WAVES = 8  # in a block of either kernel

_NEEDS = {
    **needs("count", "processors", "simds", "waves_per_simd", "registers"),
    **needs("size", "lds_per_block", "l1_size", lds_size="a WGP's LDS", infinity_size="the Infinity Cache"),
    **needs("bandwidth", lds_bandwidth="LDS", load_bandwidth="L0", l2_bandwidth="reading L2", dram_read="reading DRAM"),
    **needs("time", instruction="vector instructions", barrier="barriers"),
    **needs("time", l2_latency="waiting for L2", dram_latency="waiting for DRAM"),
    **needs("time", library_setup="the library's fixed cost"),
    **needs("rate", library_rate="the library's arithmetic"),
}


def _for_generic_engines(device: Device) -> Equivalents:
    """A worker is a work-group processor (WGP)."""
    simds = device.size("simds")
    return {
        "workers": device.size("processors"),
        "schedulers": simds,
        "threads_per_worker": simds * device.size("waves_per_simd") * LANES,
        "register_size": simds * device.size("registers") * LANES * F32,
        "local_size": device.size("lds_size"),
        "cache_size": device.size("infinity_size"),
        "local_bandwidth": "lds_bandwidth",
        "cache_bandwidth": "l2_bandwidth",
        "copy_bandwidth": "dram_read",
        "cache_latency": "l2_latency",
        "copy_latency": "dram_latency",
    }


HARDWARE = Hardware(_NEEDS, equivalents=_for_generic_engines, architecture="rdna3.5")
