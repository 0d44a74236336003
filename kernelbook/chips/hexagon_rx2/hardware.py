"""These are the same chips as in `hexagon`, without their matrix unit."""

from dataclasses import replace

from kernelbook.chips.hexagon import hardware
from kernelbook.device.device import Device
from kernelbook.device.roofline import Roofline


def roofline(device: Device) -> Roofline:
    """The peak is one vector of int8 multiply-adds in each thread's cycle."""
    peak = 2 * hardware.VECTOR * device.size("threads") / device.cost("clock")
    return Roofline(peak, 1 / device.cost("dram_bandwidth"))


HARDWARE = replace(hardware.HARDWARE, roofline=roofline)
