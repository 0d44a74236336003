"""Such a device needs only its three peaks."""

from kernelbook.device.hardware import Hardware

HARDWARE = Hardware()
