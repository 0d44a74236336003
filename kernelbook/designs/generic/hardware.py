"""Such a device needs only its three peaks."""

from kernelbook.design.hardware import Hardware

HARDWARE = Hardware()
