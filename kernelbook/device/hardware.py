"""What a family of chips asks of its device files. Checking a device needs only this, and so needs no JAX."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from kernelbook.device import assumed
from kernelbook.device.device import UNITS, Device, Figure
from kernelbook.device.device_files import base_figure
from kernelbook.device.parameters import PARAMETERS, unit_of
from kernelbook.device.roofline import Roofline

# Every device file has these parameters.
PEAKS = {"peak_rate": "rate", "dram_bandwidth": "bandwidth", "dram_size": "size"}
# One that shares its memory with its system may say how much of it the system keeps.
RESERVE = "system_reserve"
# A chip with kernels of its own needs these too.
TIMING = {"clock": "frequency", "launch": "time"}

# For a parameter of the generic engines: the name of the device's own, or a size, or a figure that stands for it.
Equivalents = Mapping[str, str | int | Figure]


@dataclass(frozen=True, eq=False)
class Hardware:
    """`needs` and `optional` give what each parameter measures."""

    needs: Mapping[str, str] = field(default_factory=dict)
    optional: Mapping[str, str] = field(default_factory=dict)  # an older device file may lack these
    defaults_from: str = ""  # the bundled file whose values stand in for those of `defaulted` that a device lacks
    defaulted: tuple[str, ...] = ()
    falls_back: bool = True  # on a roofline, for the ops that its kernels do not take
    roofline: Callable[[Device], Roofline] = Roofline.of
    equivalents: Callable[[Device], Equivalents] = lambda device: {}

    def require(self, device: Device) -> None:
        needs = {**PEAKS, **(TIMING if self.needs else {}), **self.needs}
        optional = {**assumed.GENERIC_FIGURES, **TIMING, RESERVE: "size", **self.optional}
        if self.falls_back:
            optional |= assumed.FALLBACK_FIGURES
            optional |= {name: UNITS[unit_of(name)].measures for name in PARAMETERS}
        device.require(needs, {name: measures for name, measures in optional.items() if name not in needs})

    def completed(self, device: Device) -> Device:
        """The device, with a value for each parameter that it may leave out and that the kernels read."""
        lacking = [name for name in self.defaulted if name not in device.figures]
        if lacking:
            device = device.with_figures({name: base_figure(self.defaults_from, name, device) for name in lacking})
        return assumed.for_fallback(device) if self.falls_back else device
