"""From what a file states to a device with all its parameters.

Each comes from the first of these that has it, and its `source` says which that was:

1. The file, and then its base (`device_files`).
2. The fit of its backend, as a share of the chip's peaks.
3. What is assumed for an op that no design models.
4. For the generic engines: a GPU's architecture (`gpu`), the `defaults` of a design that is laid over the device's,
   and then what is assumed.
"""

from collections.abc import Mapping
from math import exp

import numpy as np

from kernelbook.device import cpu, gpu
from kernelbook.device.backends import (
    BACKENDS,
    FITTED_BACKENDS,
    GPU_BACKENDS,
    PARAMETERS,
    BackendFit,
    backend_of,
    backends_of,
    basis,
    parameters_of,
    shipped,
    unit_of,
    whole,
)
from kernelbook.device.datasheets import datasheets
from kernelbook.device.device import UNITS, Chip, Device, Figure, Fit
from kernelbook.device.hardware import (
    FALLBACK,
    GENERIC,
    OF_A_GPU,
    OF_THE_FALLBACK,
    PEAKS,
    RESERVE,
    Assumption,
    Hardware,
)
from kernelbook.device.plausibility import require_compute_units, require_plausible
from kernelbook.errors import InputError, choose

_OF_A_DATASHEET = {*PEAKS, RESERVE, "matrix_rate", "clock", "workers", "cache_size", "barrier", *OF_A_GPU}
_NEEDED_PEAK = (
    'matrix_rate, the dense peak of its matrix units in f16, as in matrix_rate = "165 TFLOP/s". '
    "If it has none, give the greater of its vector peaks in f16 and f32"
)
_LAUNCH = Figure(
    value=3, unit="us", status="assumed", range=(1.5, 6), source="Starting one op alone. In a model it pays `enqueue`."
)
_LEAST_RANGE = 0.3  # in the logarithm, to each side: how far a calibration may move a parameter


def resolve(
    stated: Device, families: Mapping[str, Hardware], backend: str | None = None, fit: BackendFit | None = None
) -> Device:
    """`families` has the hardware of each design. `fit` stands in for the backend's shipped one."""
    device = cpu.with_peaks(stated)
    hardware = families[choose("design", device.design, families)]
    hardware.require(device)
    backend = _chosen_backend(device, backend)
    if backend not in (None, backend_of(device)):
        device = _as_a_datasheet(device, hardware, str(backend))
        hardware = families[device.design.lower()]
    if backend:
        device = _with_backend(device, backend, fit)
    stray = device.figures.keys() & OF_A_GPU.keys() - {*hardware.needs, *(device.extras or ())}
    if stray and not gpu.is_gpu(device):
        raise InputError(f"only a GPU has {min(stray)}: give the file a backend, or an architecture under [chip]")
    if hardware.falls_back:
        device = device.with_figures(_lacking(device, OF_THE_FALLBACK))
    return with_defaults(device, hardware, {}) if hardware.architecture else device


def with_defaults(device: Device, hardware: Hardware, defaults: Mapping[str, Figure]) -> Device:
    """For a design that is laid over the device's. A chip's own equivalent of a parameter comes first."""
    if gpu.is_gpu(device):
        known, assumed = hardware.equivalents(device), gpu.figures_of(device, hardware, gpu.shipped_fit().constants)
    else:
        known, assumed = hardware.generic_equivalents(device), GENERIC
    wanted = {name: one for name, one in assumed.items() if name not in known}
    wanted |= {name: one for name, one in known.items() if isinstance(one, Figure)}
    # A default yields to what is known of this very chip, and not to what is fitted or assumed for all.
    own = {*hardware.equivalents(device), *(name for name, one in wanted.items() if _is_of_the_chip(one))}
    given = {name: one for name, one in defaults.items() if name not in own}
    wanted |= given
    if hardware.architecture and not device.calibrated:  # it has the generic engines' parameters already
        device = device.without(given.keys() & {*(device.extras or ())})
    for name in defaults.keys() & OF_A_GPU.keys() if gpu.is_gpu(device) else ():
        if UNITS[defaults[name].unit].measures != OF_A_GPU[name].measures:
            raise InputError(f"a GPU has its own {name}, which is not in {defaults[name].unit}: rename your default")
    lacking = _lacking(device, wanted)
    if not lacking:
        return device
    if "clock" in lacking:  # so that another clock moves the stock kernels too
        peaks = {name: device.figures[name] for name in ("peak_rate", "matrix_rate") if name in device.figures}
        device = device.with_figures({name: one.model_copy(update={"follows": "clock"}) for name, one in peaks.items()})
    equipped = device.with_figures(lacking, extras=(*(device.extras or ()), *lacking))
    hardware.require(equipped)
    return equipped


def _is_of_the_chip(assumption: Assumption) -> bool:
    return isinstance(assumption, Figure) and assumption.status in ("documented", "derived")


def _lacking(device: Device, assumptions: Mapping[str, Assumption]) -> dict[str, Figure]:
    lacking = {name: one for name, one in assumptions.items() if name not in device.figures}
    return {name: one if isinstance(one, Figure) else one.of(device) for name, one in lacking.items()}


def _chosen_backend(device: Device, name: str | None) -> str | None:
    """The one of this name, or that of its file, or the usual one of its architecture.

    A file of a pull request's chip that names none stays without: its own parameters were fitted that way.
    """
    possible = backends_of(device)
    name = name or device.backend
    if name is None and not (device.chip and device.chip.architecture):
        return None
    name = choose("backend", name or possible[0], BACKENDS)
    if name not in possible:
        has = f"it has {' and '.join(possible)}" if possible else "its design is not one of llama.cpp's usual backends"
        raise InputError(f"{device.name} has no {name} backend: {has}")
    return None if name == backend_of(device) and not device.backend else name


def _as_a_datasheet(device: Device, hardware: Hardware, backend: str) -> Device:
    """Without what belongs to its own design and backend, so that it can take another."""
    stated = [name for name in device.figures if name in PARAMETERS]
    if stated:
        raise InputError(f"its {stated[0]} was not found for the {backend} backend: start from the chip's datasheet")
    if not hardware.needs:
        return device
    figures = {name: figure for name, figure in device.figures.items() if name in _OF_A_DATASHEET}
    for name, own in hardware.equivalents(device).items():
        if isinstance(own, int):
            own = Figure(value=own, unit="count" if hardware.parameters[name].measures == "count" else "B")
        figures.setdefault(name, device.figures[own] if isinstance(own, str) else own)
    return device.model_copy(update={"design": FALLBACK, "figures": figures, "fit": Fit(), "extras": None})


def _figure(name: str, device: Device, fit: BackendFit) -> Figure:
    parameter = parameters_of(device.backend)[name]
    slower = fit.slower(name, parameter.resource, device.chip or Chip())
    value = fit.shares.get(name, parameter.guess) * whole(name, device) * (1 / slower if parameter.peak else slower)
    reach = exp(max(parameter.doubt, _LEAST_RANGE))
    value, low, high = (float(f"{one:.8g}") for one in (value, value / reach, value * reach))
    source = f"For {parameter.words}. From the {device.backend} backend's fit to measurements/corpus.csv."
    return Figure(
        value=value, unit=unit_of(name), status="fitted", range=(low, high), follows=basis(name, device), source=source
    )


def _with_its_errors(own: Fit, fit: BackendFit, chip: Chip, added: list[str]) -> Fit:
    """Only whole rates were left out of the fit, so each parameter is given the least of their errors."""
    if not fit.errors:  # it is still being judged
        return own
    errors = fit.errors[fit.knowledge(chip)]
    covariance = min(errors.values()) ** 2 * np.eye(len(own.figures) + len(added))
    covariance[: len(own.figures), : len(own.figures)] = own.covariance
    return Fit(
        errors={"all": max(errors.values())} | errors | own.errors,
        speedup_errors=own.speedup_errors or {"all": errors["unseen prefill"]},
        covers=tuple(sorted({*own.covers, *fit.covers.get(chip.id, ())})),
        builds=tuple(fit.builds),
        figures=(*own.figures, *added),
        covariance=covariance.round(9).tolist(),
    )


def _with_other_builds(device: Device, fit: BackendFit) -> Device:
    """A Hexagon device's figures are those of the pull request's build, so the fit's factors are for the others."""
    chip = device.chip or Chip()
    generations = fit.periods(chip, dict.fromkeys(device.figures, ""))
    errors = device.fit.errors | fit.errors.get("measured", {})
    covers = tuple(sorted({*device.fit.covers, *fit.covers.get(chip.id, ())}))
    new_fit = device.fit.model_copy(update={"errors": errors, "covers": covers, "builds": tuple(fit.builds)})
    return device.model_copy(update={"generations": generations, "fit": new_fit})


def _require_a_gpu(device: Device) -> None:
    """Workers that come from a bundled chip are not the file's own. Vulkan's other makers count narrower units."""
    if "matrix_rate" not in device.figures:
        raise InputError(f"for the {device.backend} backend, {device.name} needs the figure {_NEEDED_PEAK}")
    values, chip = device.stated(), device.chip or Chip()
    require_plausible(values, "gpu")
    is_bundled = chip.id in datasheets() and values.get("workers") == int(datasheets()[chip.id]["compute_units"])
    if not is_bundled and (chip.architecture or device.backend != "vulkan"):
        require_compute_units(values)


def _with_backend(device: Device, backend: str, fit: BackendFit | None) -> Device:
    """Its file's own figures stay."""
    device = device.model_copy(update={"backend": backend})
    if backend == "hexagon" and device.generations is None:
        return _with_other_builds(device, fit or shipped(backend))
    if backend not in FITTED_BACKENDS:
        return device
    if backend in GPU_BACKENDS:
        _require_a_gpu(device)
        device = device.with_figures(_lacking(device, {"launch": _LAUNCH}))
    else:
        device = cpu.with_followers(device)
    fit = fit or shipped(backend)
    parameters = parameters_of(backend)
    lacking = {name: _figure(name, device, fit) for name in parameters if name not in device.figures}
    if device.generations is not None:  # it was calibrated, and has its own
        return device.with_figures(lacking)
    chip = device.chip or Chip()
    return device.with_figures(
        lacking,
        generations=fit.periods(chip, {name: parameter.resource for name, parameter in parameters.items()}),
        fit=_with_its_errors(device.fit, fit, chip, list(lacking)),
    )
