"""`kb.calibrate`: fitting a device's uncertain parameters to a user's own log."""

from collections.abc import Mapping
from math import hypot
from pathlib import Path
from typing import Any

import numpy as np

from kernelbook.catalogue import DesignLike, DeviceLike, is_bundled
from kernelbook.design.plan import VARIANTS
from kernelbook.device import builds
from kernelbook.device.backends import CPU_PARAMETERS, GPU_BACKENDS
from kernelbook.device.device import UNITS, Device, Figure, Fit
from kernelbook.device.hardware import FALLBACK, FALLBACK_RATES
from kernelbook.errors import InputError, choose
from kernelbook.fit import fitting
from kernelbook.fit.log import agreement, device_of_the_log, observations_of, one_run
from kernelbook.fit.observations import Observation
from kernelbook.fit.result import Calibration, FittedParameter, FittedRow
from kernelbook.logs.costing import ignored_parameters, setup_of_the_log
from kernelbook.logs.pasted.words import polarity
from kernelbook.logs.reading import read
from kernelbook.logs.rows import Log, Row
from kernelbook.logs.settings import ignored_settings, with_its_threads
from kernelbook.logs.source import Source
from kernelbook.models.notes import idle_choices
from kernelbook.models.sources import ModelLike
from kernelbook.text import Kind, noted, of_kind

_MOST_CAVEATS = 3  # notes on ignored settings that each fitted parameter carries into the device file
_FELT = 0.002  # the least share of some row's time that gets a parameter fitted
_DETERMINED = 0.2  # the most uncertainty left in a parameter's logarithm, and it must have halved too
_WIDEST = 1000  # how far below its peak a rate that was a mere guess may go
_AMONG_CPUS = 20  # how far past its range a parameter may go: a CPU's build may lack its instructions, or use a BLAS
_NEAR_LIMIT = 1.01  # a value within this factor of an end of its range is at its limit
_MISFIT = 0.05  # when a log is this much slower than its fit, the ranges give way
_SLOWER = 4  # and this is the factor by which they do
_OVERCLOCKED = 1.25  # how far boost and overclocking may take a card past its datasheet
_FEW = 3  # a phase with fewer rows cannot judge its own error
_USUAL_ERROR = 0.1  # so it gets that of an unseen model
_USUAL_ON_A_GPU = 0.013  # or, with two, that of the published runs after calibrating
_ALONE = 0.1  # the share of its left-out miss below which a row has had a parameter to itself
_MOST_UNCERTAINTY = 0.4  # in the logarithm of any combination of parameters


def _freed(figure: Figure, name: str, device: Device) -> Figure:
    """The range of a guess says what is usual. What is possible reaches much further down."""
    low, high = figure.range or (figure.value, figure.value)
    if device.backend == "cpu" and not device.calibrated and name in CPU_PARAMETERS:
        low /= _AMONG_CPUS
        high *= _AMONG_CPUS * device.headroom()
    elif device.design.lower() == FALLBACK and figure.status == "assumed":
        if name in FALLBACK_RATES and figure.follows:
            peak = device.figures[figure.follows].base / UNITS[figure.unit].scale
            low = min(low, peak / _WIDEST)
            high = max(high, peak)
            if name == "unpack_bandwidth":
                high *= _WIDEST**0.5
        elif name == "launch":
            low, high = low / 10, high * 10
    return figure.model_copy(update={"status": "fitted", "range": (float(f"{low:.4g}"), float(f"{high:.4g}"))})


def _to_fit(device: Device, seen: list[Observation]) -> dict[str, Figure]:
    """The parameters that have a range, and that some row spends its time on."""
    felt = {name for one in seen for name, share in one.workload.shares(device).items() if share >= _FELT}
    if "fallback_bandwidth" in felt:
        felt.add("vector_rate")  # it may be hidden behind the bandwidth now, and not in the end
    ranged = [name for name, figure in device.figures.items() if figure.range and figure.range[0] < figure.range[1]]
    free = {name: _freed(device.figures[name], name, device) for name in ranged if name in felt}
    if not free:
        raise InputError(f"{device.name} has nothing to fit: the figures that these rows depend on have no range")
    return free


def _widened(free: Mapping[str, Figure], fitted: Device) -> dict[str, Figure]:
    """The parameters that ended at the slow end of their ranges, with that end moved out."""
    wider = {}
    for name, figure in free.items():
        low, high = figure.range or (1, 1)
        value = fitted.figures[name].value
        power = UNITS[figure.unit].power  # positive if a larger value is slower
        if power > 0 and value > high / _NEAR_LIMIT:
            wider[name] = figure.model_copy(update={"range": (low, high * _SLOWER)})
        elif power < 0 and value < low * _NEAR_LIMIT:
            wider[name] = figure.model_copy(update={"range": (low / _SLOWER, high)})
    return wider


def _fit(device: Device, seen: list[Observation]) -> tuple[fitting.Fitted, list[str]]:
    """With notes. A bundled range is that of one good build, and nothing stops a user's build from being slower."""
    free = _to_fit(device, seen)
    result = fitting.fit([device.with_figures(free)], seen, only=free, from_present=True)
    (fitted,) = result.devices
    wider = _widened(free, fitted)
    if not wider or max(one.seconds / one.workload.seconds(fitted) for one in seen) < 1 + _MISFIT:
        return result, []
    result = fitting.fit([device.with_figures(free | wider)], seen, only=free, from_present=True)
    note = f"The log is slower than the device's ranges allow, so {', '.join(wider)} may go {_SLOWER}x past them."
    return result, [note]


def _error(fitted: np.ndarray, left_out: np.ndarray, usual: float) -> float:
    """One phase's error, from its rows' misses. A row that alone settles a parameter says nothing of that error."""
    alone = (abs(fitted) < _ALONE * abs(left_out)) & (abs(left_out) > _USUAL_ERROR)
    if np.sum(~alone) >= _FEW:
        return round(float(np.sqrt(np.mean(left_out[~alone] ** 2))), 4)
    return max(usual, round(float(np.sqrt(np.mean(fitted**2))), 4))


def _bounded(fit: Fit) -> Fit:
    """The covariance is local. It cannot see that a parameter which hides behind another would soon spoil the fit."""
    variances, directions = np.linalg.eigh(fit.covariance)
    covariance = (directions * np.minimum(variances, _MOST_UNCERTAINTY**2)) @ directions.T
    return fit.model_copy(update={"covariance": covariance.round(9).tolist()})


def _merged(old: Device, result: fitting.Fitted, scatter: Mapping[str, float]) -> Fit:
    """What the log does not speak of stays as it was. `scatter` is that of the log's runs, by kind."""
    (new,) = result.devices
    seen = result.observations
    fitted = np.array([one.workload.seconds(new) for one in seen])
    misses = np.log(np.stack([fitted, result.left_out]) / [one.seconds for one in seen])
    errors = {}
    for kind in dict.fromkeys(one.kind for one in seen):
        own_fitted, own_left_out = misses[:, [one.kind == kind for one in seen]]
        usual = _USUAL_ON_A_GPU if old.backend in GPU_BACKENDS and len(own_fitted) > 1 else _USUAL_ERROR
        of_the_mean = _error(own_fitted, own_left_out, usual)
        errors[kind] = round(hypot(of_the_mean, scatter[kind]), 4)  # a run misses the mean as well
        if old.calibrated:  # it may have seen these very rows
            errors[kind] = max(errors[kind], old.fit.errors.get(kind, 0))
    # Timings of ops, or of a prompt and its generation together, move the rates of both phases.
    of_both = round(max(scatter.get("op", 0), scatter.get("mixed", 0)), 4)
    kept = {kind: max(error, of_both) for kind, error in old.fit.errors.items() if kind.split()[-1] not in errors}
    both = fitting.joined(old.fit.without(new.fit.figures), _bounded(new.fit))
    return both.model_copy(update={"errors": {"all": max(errors.values())} | kept | errors})


def _parameters(old: Device, new: Device) -> list[FittedParameter]:
    parameters = []
    for number, name in enumerate(new.fit.figures):
        figure = new.figures[name]
        low, high = figure.range or (1, 1)
        # Standard deviations of its logarithm: if it were spread evenly over its range, and after the fit.
        prior = np.log(high / low) / 12**0.5
        uncertainty = new.fit.covariance[number][number] ** 0.5
        parameter = FittedParameter(
            name=name,
            value=figure.value,
            unit=figure.unit,
            was=old.figures[name].value,
            range=[low, high],
            determined=bool(uncertainty < min(_DETERMINED, prior / 2)),
            at_limit=not low * _NEAR_LIMIT < figure.value < high / _NEAR_LIMIT,
        )
        parameters.append(parameter)
    return parameters


def _with_sources(device: Device, parameters: list[FittedParameter], source: str) -> dict[str, Figure]:
    sourced = {}
    for parameter in parameters:
        name = parameter["name"]
        text = source if parameter["determined"] else f"{source} They do not determine it alone."
        sourced[name] = device.figures[name].model_copy(update={"source": text})
    return sourced


def _row(one: Observation, uncalibrated: Device, fitted: Device, left_out: float) -> FittedRow:
    def in_its_unit(seconds: float) -> float:
        return one.tokens / seconds if one.tokens else seconds * 1e6

    return FittedRow(
        test=one.about["test"],
        unit=one.repeats[0].unit,
        measured=in_its_unit(one.seconds),
        uncalibrated=in_its_unit(one.workload.seconds(uncalibrated)),
        fitted=in_its_unit(one.workload.seconds(fitted)),
        left_out=in_its_unit(left_out),
    )


def _remarks(parameters: list[FittedParameter], rows: list[FittedRow]) -> list[str]:
    notes = []
    loose = ", ".join(parameter["name"] for parameter in parameters if not parameter["determined"])
    if loose:
        notes.append(f"These rows cannot determine {loose}. Add other prompt lengths, depths and micro-batches.")
    misfit = max(abs(row["fitted"] / row["measured"] - 1) for row in rows)
    pinned = ", ".join(parameter["name"] for parameter in parameters if parameter["at_limit"])
    if misfit > 0.1 and pinned:
        notes.append(f"A row is still {misfit:.0%} off, with {pinned} at a physical limit. Is it the right device?")
    return notes


def _require_possible(seen: list[Observation], fitted: Device) -> None:
    """An op's weight may come from a cache, but a whole model's cannot. The fit may have raised an uncertain peak."""
    for one in seen:
        least = min(one.roofline, one.workload.seconds(fitted))
        if one.tokens and least > _OVERCLOCKED * one.seconds:
            rate = f"the log's line {one.repeats[0].line} has {one.tokens / one.seconds:,.1f} t/s"
            limit = f"the roofline of {fitted.name} is {one.tokens / least:,.1f}"
            raise InputError(f"{rate}, and {limit}: check the device's peaks, the model and its quant")


def _about_unfitted(rows: list[Row], seen: list[Observation]) -> list[str]:
    fitted = {one.repeats[0].test for one in seen}
    others = list(dict.fromkeys(str(row.test) for row in rows if row.test not in fitted))
    return [f"{len(others):,} test(s) are not fitted, such as {others[0]}."] if others else []


def _about_the_start(device: Device, variant: str, rows: list[Row]) -> list[str]:
    notes = []
    if device.calibrated:
        notes.append(f"{device.name} is calibrated already. If it was to these rows, the left-out errors flatter it.")
    if variant == "after" and device.design.lower() != FALLBACK and polarity(rows[0].side or "") < 0:
        notes.append("The rows are labelled as a baseline. If they predate the design's change, give --variant before.")
    return notes


def calibrate(
    log: Source | Log,
    model: ModelLike | None,
    device: DeviceLike,
    quant: str | None = None,
    *,
    design: DesignLike = None,
    variant: str = "after",
    where: Mapping[str, Any] | None = None,
    backend: str | None = None,
) -> Calibration:
    """Fit the parameters that have a range, from their present values. `model` may be None for a log of ops."""
    log = read(log)
    variant = choose("variant", variant, VARIANTS)
    rows = one_run(log, where or {})
    if model is None and all(row.level == "model" for row in rows):
        raise InputError(f"{log.name} has a whole model's rates, so --model must say which model")
    device, about_its_backend = device_of_the_log(rows, device, design, backend)
    notes = log.notes + noted(Kind.REMARK, about_its_backend)
    setup = None
    if model is not None:
        setup, assumed = setup_of_the_log(rows, model, quant, device, design, variant)
        notes += assumed
    seen = observations_of(rows, setup, device, design, variant)
    if not seen:
        needs = "a rate needs its counts of tokens, and an op must be a product or attention"
        raise InputError(f"{log.name} has no row that can be modelled: {needs}")
    agreed = agreement(seen, log.name)
    notes += noted(Kind.CAVEAT, agreed.notes) + ignored_parameters(rows)
    if setup:
        notes += ignored_settings(rows)
    ignored = of_kind(notes, Kind.IGNORED)
    caveats = _about_unfitted(rows, seen)
    if ignored:
        caveats.append("The fit puts the effect of what is ignored down to the device, so it holds only for such runs.")
    if (model is not None or quant) and all(one.kind == "op" for one in seen):
        caveats.append("Only ops are fitted, and each has its own shape and type: the model and its quant are ignored.")
    caveats += idle_choices([op for one in seen for op in one.ops], design, variant)
    if not is_bundled(design):
        caveats.append("A device file holds parameters and no code, so give the design again when you use it.")

    result, about_ranges = _fit(device, seen)
    (solved,) = result.devices
    _require_possible(seen, solved)
    notes += noted(Kind.CAVEAT, caveats + about_ranges + _about_the_start(device, variant, rows))
    source = " ".join([f"Calibrated to {len(seen)} test(s) of {Path(log.name).name}.", *ignored[:_MOST_CAVEATS]])
    parameters = _parameters(device, solved)
    build = (rows[0].build_number if setup else None) or builds.build_of(device)
    fitted = solved.with_figures(
        _with_sources(solved, parameters, source),
        title=(device.title or device.name).removesuffix(", calibrated") + ", calibrated",
        calibrated=True,
        fit=_merged(device, result, agreed.scatter).model_copy(update={"counts_fusions": True, "builds": (build,)}),
        build=build,
        threads=with_its_threads(rows[0], device).threads,
        design=design if design and is_bundled(design) else device.design,
    )
    table = [_row(one, device, fitted, left_out) for one, left_out in zip(seen, result.left_out.tolist(), strict=True)]
    notes += noted(Kind.REMARK, _remarks(parameters, table))
    errors = np.abs([one.seconds for one in seen] / result.left_out - 1)
    return Calibration(fitted, parameters, table, float(errors.mean()), float(errors.max()), notes)
