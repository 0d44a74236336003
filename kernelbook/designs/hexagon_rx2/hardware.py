"""These are the same chips as in `hexagon`, without their matrix unit."""

from dataclasses import replace

from kernelbook.cost.device import Device
from kernelbook.cost.roofline import Roofline
from kernelbook.designs.hexagon import hardware


def roofline(device: Device) -> Roofline:
    """The peak is one vector of int8 multiply-adds in each thread's cycle."""
    peak = 2 * hardware.VECTOR * device.size("threads") / device.cost("clock")
    return Roofline(peak, 1 / device.cost("dram_bandwidth"))


HARDWARE = replace(hardware.HARDWARE, roofline=roofline)
