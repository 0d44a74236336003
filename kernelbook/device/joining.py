"""A chip's device file and a backend's name make a device with all its parameters."""

from math import exp

import numpy as np

from kernelbook.device.common import BACKENDS, GPU_BACKENDS, common
from kernelbook.device.datasheets import datasheets
from kernelbook.device.device import Chip, Device, Figure, Fit, Generation
from kernelbook.device.fits import BackendFit, shipped
from kernelbook.device.parameters import PARAMETERS, unit_of, whole
from kernelbook.device.plausibility import require_compute_units, require_plausible
from kernelbook.errors import InputError, choose

# The backends of the pull requests' chips, by their designs. A device file from 074e93e names none.
_OF_DESIGNS = {"rdna": "rocm", "hexagon-vtcm": "hexagon", "hexagon-rx2": "hexagon"}
_NEEDED_PEAK = (
    'matrix_rate, the dense peak of its matrix units in f16, as in matrix_rate = "165 TFLOP/s". '
    "If it has none, give the greater of its vector peaks in f16 and f32"
)
_LAUNCH = Figure(
    value=3, unit="us", status="assumed", range=(1.5, 6), source="Starting one op alone. In a model it pays `enqueue`."
)
_LEAST_RANGE = 0.3  # in the logarithm, to each side: how far a calibration may move a parameter


def backend_of(device: Device) -> str | None:
    """The name of the backend that it stands for, if any."""
    return device.backend or _OF_DESIGNS.get(device.design.lower())


def backends_of(device: Device) -> list[str]:
    """Those that its chip has, the usual one first."""
    architecture = device.chip and device.chip.architecture
    if architecture:
        return common().architectures[choose("architecture", architecture, common().architectures)].backends
    if device.design.lower() == "roofline":
        return [*GPU_BACKENDS, "cpu"]
    return list(filter(None, [backend_of(device)]))


def chosen_backend(device: Device, name: str | None) -> str | None:
    """The one of this name, or that of its file, or the usual one of its architecture."""
    possible = backends_of(device)
    name = name if name is not None else device.backend
    if name is None:
        return possible[0] if device.chip and device.chip.architecture else None
    name = choose("backend", name, BACKENDS)
    if name not in possible:
        has = f"it has {' and '.join(possible)}" if possible else "its design is not one of llama.cpp's usual backends"
        raise InputError(f"{device.name} has no {name} backend: {has}")
    return name


def _figure(name: str, device: Device, fit: BackendFit) -> Figure:
    parameter = PARAMETERS[name]
    slower = fit.slower(name, device.chip or Chip())
    value = fit.shares[name] * whole(name, device) * (1 / slower if parameter.peak else slower)
    reach = exp(max(parameter.doubt, _LEAST_RANGE))
    value, low, high = (float(f"{one:.8g}") for one in (value, value / reach, value * reach))
    source = f"{parameter.what}. From the {device.backend} backend's fit to measurements/corpus.csv."
    return Figure(
        value=value, unit=unit_of(name), status="fitted", range=(low, high), follows=parameter.peak, source=source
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
        figures=(*own.figures, *added),
        covariance=covariance.round(9).tolist(),
    )


def _with_other_builds(device: Device, fit: BackendFit) -> Device:
    """A Hexagon device's figures are those of the pull request's build, so its chip's factors are for the others."""
    chip = device.chip or Chip()
    own = fit.chips.get(chip.id, {})
    generations = []
    for period in fit.periods():
        slower = {name: round(period.slower.get(name, 1) * own.get(name, 1), 3) for name in period.slower | own}
        generations.append(Generation(since=period.since, before=period.before, slower=slower))
    errors = device.fit.errors | fit.errors.get("measured", {})
    covers = tuple(sorted({*device.fit.covers, *fit.covers.get(chip.id, ())}))
    new_fit = device.fit.model_copy(update={"errors": errors, "covers": covers})
    return device.model_copy(update={"generations": tuple(generations), "fit": new_fit})


def _require_a_gpu(device: Device) -> None:
    """Workers that come from a bundled chip are not the file's own. Vulkan's other makers count narrower units."""
    values, chip = device.stated(), device.chip or Chip()
    require_plausible(values, "gpu")
    is_bundled = chip.id in datasheets() and values.get("workers") == int(datasheets()[chip.id]["compute_units"])
    if not is_bundled and (chip.architecture or device.backend != "vulkan"):
        require_compute_units(values)


def with_backend(device: Device, backend: str, fit: BackendFit | None = None) -> Device:
    """Its file's own figures stay. `fit` stands in for the shipped one."""
    device = device.model_copy(update={"backend": backend})
    if backend == "hexagon" and device.generations is None:
        return _with_other_builds(device, fit or shipped(backend))
    if backend not in GPU_BACKENDS:
        return device
    if "matrix_rate" not in device.figures:
        raise InputError(f"for the {backend} backend, {device.name} needs the figure {_NEEDED_PEAK}")
    _require_a_gpu(device)
    fit = fit or shipped(backend)
    lacking = {name: _figure(name, device, fit) for name in PARAMETERS if name not in device.figures}
    if "launch" not in device.figures:
        device = device.with_figures({"launch": _LAUNCH})
    if device.generations is not None:  # it was calibrated, and has its own
        return device.with_figures(lacking)
    return device.with_figures(
        lacking,
        generations=fit.periods(),
        fit=_with_its_errors(device.fit, fit, device.chip or Chip(), list(lacking)),
    )
