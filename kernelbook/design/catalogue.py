"""Finding a device and a design from what a user gives."""

import os
import sys
from collections.abc import Iterable
from functools import lru_cache
from importlib import import_module, metadata
from pathlib import Path
from typing import Any

from kernelbook import files
from kernelbook.design.dispatch import Backend, Design, Overlay
from kernelbook.design.kernel import Kernel
from kernelbook.design.origin import blaming_the_author
from kernelbook.design.plan import FALLBACK
from kernelbook.device import assumed
from kernelbook.device.common import BACKENDS, GPU_BACKENDS
from kernelbook.device.datasheets import is_datasheet
from kernelbook.device.device import Device, Figure, Fit
from kernelbook.device.device_files import bundled_devices, device_file, read_device, told_apart
from kernelbook.device.fits import BackendFit
from kernelbook.device.hardware import PEAKS, RESERVE, Hardware
from kernelbook.device.host import HOST
from kernelbook.device.joining import backend_of, backends_of, chosen_backend, with_backend
from kernelbook.device.parameters import PARAMETERS
from kernelbook.errors import InputError, choose, unknown

# Each package has a module `hardware`, which needs no JAX, and a module `design`.
PACKAGES = {
    "et": "chips.et",
    "hexagon-vtcm": "chips.hexagon",
    "hexagon-rx2": "chips.hexagon_rx2",
    "rdna": "chips.rdna",
    "aie": "chips.aie",
    "roofline": "formulas.generic",
}
_OF_A_DATASHEET = {*PEAKS, RESERVE, "matrix_rate", "clock", "workers", "cache_size"}
ENTRY_POINTS = "kernelbook.designs"

DeviceLike = Device | str | os.PathLike[str]
DesignLike = Any  # a name, "module:NAME", a subclass of Kernel, a Design, or None for the device's own


def _hardware(name: str) -> Hardware:
    return import_module(f"kernelbook.{PACKAGES[name]}.hardware").HARDWARE


def backend(name: str) -> Backend:
    return import_module(f"kernelbook.{PACKAGES[name]}.design").DESIGN


def bundled(design: str, kernel: str) -> type[Kernel]:
    """The class of a bundled kernel, to read or to subclass: `bundled("hexagon-vtcm", "hmx-pipe")`."""
    found = backend(choose("design", design, PACKAGES))
    name = choose("kernel", kernel, found.kernel_names)
    return next(one for one in found.kernels if one.name == name)


def load_device(device: DeviceLike, design: DesignLike = None, backend: str | None = None) -> Device:
    """A bundled device by name, or a TOML file, checked against what its own design needs.

    With a `design`, it also gets defaults for the parameters that this reads.
    """
    backend = None if backend is None else choose("backend", backend, BACKENDS)
    if not isinstance(device, Device):
        path = device_file(device)
        device = _loaded(path, "" if is_datasheet(path) else files.read_text(path), backend)
    elif backend not in (None, backend_of(device)):
        raise InputError(f"{device.name} is loaded already, and not for {backend}: give its name or its file")
    return device if design is None else _equipped(device, design_of(device, design))


def load_devices(
    given: DeviceLike | Iterable[DeviceLike], design: DesignLike = None, backend: str | None = None
) -> list[Device]:
    """One device, a list, names with commas between them, or "all" the bundled ones that have the backend."""
    names: list[DeviceLike]
    if isinstance(given, str) and not os.path.exists(os.path.expanduser(given)):
        names = [name.strip() for name in given.split(",") if name.strip()] if "," in given else [given]
        if given.strip().lower() == "all":
            names = [*_with_the_backend(backend)]
    else:
        names = list(given) if isinstance(given, Iterable) and not isinstance(given, Device | str) else [given]
    if not names:
        raise InputError(f"{given!r} names no device")
    keys = [name if isinstance(name, Device) else device_file(name) for name in names]
    return told_apart({key: load_device(name, design, backend) for key, name in zip(keys, names, strict=True)})


def _with_the_backend(backend: str | None) -> list[str]:
    """Those that have any, if none is named."""
    wanted = set(BACKENDS) if backend is None else {choose("backend", backend, BACKENDS)}
    return [name for name, path in bundled_devices().items() if wanted & {*backends_of(read_device(path))}]


@lru_cache(maxsize=128)
def _loaded(path: Path, text: str, backend: str | None) -> Device:
    """`text` is here so that an edit is seen."""
    device = read_device(path)
    try:
        return completed(device, "cpu" if backend is None and device.name == HOST else backend)
    except InputError as error:
        raise InputError(str(error) if path in bundled_devices().values() else f"{path}: {error}") from None


def completed(device: Device, backend: str | None = None, fit: BackendFit | None = None) -> Device:
    """From what its file says, the device with all the parameters of its design and its backend."""
    hardware = _hardware(choose("design", device.design, PACKAGES))
    hardware.require(device)
    chosen = chosen_backend(device, backend)
    if chosen is None or (chosen == backend_of(device) and not device.backend):
        return hardware.completed(device)
    if chosen != backend_of(device):
        device = _as_a_datasheet(device, hardware, chosen)
        hardware = _hardware(device.design)
    return hardware.completed(with_backend(device, chosen, fit))


def _as_a_datasheet(device: Device, hardware: Hardware, backend: str) -> Device:
    """Without what belongs to its own design and backend, so that it can take another."""
    stated = [name for name in device.figures if name in PARAMETERS]
    if stated and (device.backend or backend in GPU_BACKENDS):
        raise InputError(f"its {stated[0]} was not found for the {backend} backend: start from the chip's datasheet")
    if not hardware.needs:
        return device
    figures = {name: figure for name, figure in device.figures.items() if name in _OF_A_DATASHEET}
    sizes = hardware.equivalents(device)
    for name, unit in (("workers", "count"), ("cache_size", "B")):
        figures.setdefault(name, Figure.model_validate(f"{sizes[name]} {unit}"))
    return device.model_copy(update={"design": FALLBACK, "figures": figures, "fit": Fit(), "extras": None})


@lru_cache(maxsize=64)
def _equipped(device: Device, design: Backend) -> Device:
    return design.equipped(device)


def is_bundled(design: DesignLike) -> bool:
    return design is None or (isinstance(design, str) and design.strip().lower() in PACKAGES)


def _on(device: Device, name: str) -> Backend:
    """A bundled design, as the device's build has it, and over the kernels of the device's backend if that has any."""
    if (device.backend, name) == ("hexagon", "hexagon-vtcm"):
        return import_module("kernelbook.chips.hexagon.builds").in_the_build_of(device)
    design = backend(name)
    if device.backend not in GPU_BACKENDS or not design.hardware.falls_back:
        return design
    return import_module("kernelbook.formulas.stock.design").under(design, device)


def design_of(device: Device, design: DesignLike = None) -> Backend:
    """The device's own design, or the bundled one of this name, or a user's design over the device's."""
    if isinstance(design, Backend):
        return design
    own = _on(device, choose("design", device.design, PACKAGES))
    if not design:
        return own
    if not is_bundled(design):
        users = _as_design(_imported(design) if isinstance(design, str) else design)
        for name in _chips_of(users):
            _require_parameters(device, _hardware(name), f"{users.name}, which builds on {name}")
        return Overlay(users, own)
    chosen = _on(device, str(design).strip().lower())
    _require_parameters(device, chosen.hardware, design)
    return chosen


def _require_parameters(device: Device, hardware: Hardware, design: str) -> None:
    needs = [*hardware.needs, *(assumed.FALLBACK_RATES if hardware.falls_back else ())]
    missing = [name for name in needs if name not in device.figures]
    if missing:
        raise InputError(f"{device.name} cannot take the design {design}: it lacks figures such as {missing[0]!r}")


def _chips_of(design: Design) -> list[str]:
    """The bundled designs whose kernels a user's design subclasses."""
    packages = {base.__module__.rpartition(".")[0] for kernel in design.kernels for base in kernel.__mro__}
    return [name for name, package in PACKAGES.items() if f"kernelbook.{package}" in packages]


def _is_kernel(value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, Kernel) and value is not Kernel


def _as_design(given: Any) -> Design:
    if _is_kernel(given):
        return Design([given])
    if not isinstance(given, Design):
        raise InputError(f"a design is a name, a subclass of Kernel or a Design, not {given!r:.80}")
    return given


@lru_cache(maxsize=1)
def _entry_points() -> dict[str, str]:
    return {point.name: point.value for point in metadata.entry_points(group=ENTRY_POINTS)}


def _imported(name: str) -> Any:
    """From "module:NAME", or from the name of an entry point. A module may be in the working directory."""
    if ":" not in name:
        hint = 'Your own is "module:NAME".'
        name = _entry_points()[choose("design", name, [*PACKAGES, *_entry_points()], hint)]
    module_name, _, attribute = (part.strip() for part in name.rpartition(":"))
    if not all(part.isidentifier() for part in module_name.split(".")) or module_name.endswith(".py"):
        raise InputError(f'{name!r} is not "module:NAME". For the class Mine in mine.py, that is "mine:Mine"')
    sys.path.append(os.getcwd())
    try:
        with blaming_the_author():
            module = import_module(module_name)
    except (ImportError, SyntaxError) as error:
        raise InputError(f"cannot import the design {name}: {error}") from None
    finally:
        sys.path.pop()
    if not hasattr(module, attribute):
        designs = [key for key, value in vars(module).items() if isinstance(value, Design) or _is_kernel(value)]
        raise unknown(f"name in {module_name},", attribute, designs)
    return getattr(module, attribute)
