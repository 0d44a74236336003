"""`kb.calibrate`: fitting a device's uncertain figures to a user's own log."""

from collections.abc import Mapping
from math import hypot
from pathlib import Path
from typing import Any

import numpy as np

from kernelbook.calibration.cells import Cell, agreement, cells_of, one_run
from kernelbook.calibration.result import Calibration
from kernelbook.cost import fitting
from kernelbook.cost.device import UNITS, Device, Figure, Fit
from kernelbook.designs import DeviceLike, fallback, load_device
from kernelbook.designs.base import VARIANTS
from kernelbook.errors import InputError, choose
from kernelbook.logs.costing import beyond_context, ignored_parameters, model_for
from kernelbook.logs.labels import polarity
from kernelbook.logs.reading import read
from kernelbook.logs.rows import Log, Row
from kernelbook.logs.settings import ignored_settings
from kernelbook.logs.source import Source
from kernelbook.models import ModelLike
from kernelbook.models.notes import idle_choices
from kernelbook.models.pricing import workload
from kernelbook.models.setup import Setup

_MOST_FOLDS = 16
_MOST_CAVEATS = 3  # notes on ignored settings that each fitted figure carries into the device file
_FELT = 0.002  # the least share of some row's time that gets a figure fitted
_DETERMINED = 0.2  # the most doubt left in a figure's logarithm, and it must have halved too
_WIDEST = 1000  # how far below its peak a rate that was a mere guess may go
_MISFIT, _SLOWER = 0.05, 4  # when the ranges leave a log this much slower than its fit, they give way by this factor
_FEW, _USUAL_ERROR = 3, 0.1  # a phase with fewer rows cannot judge itself, so it gets an unseen model's usual error
_ALONE = 0.1  # the share of its left-out miss below which a row has had a figure to itself
_MOST_DOUBT = 0.5  # in the logarithm of any combination of figures
_CALIBRATED = ", calibrated"


def _freed(figure: Figure, name: str, device: Device) -> Figure:
    """The range of a guess says what is usual. What is possible reaches much further down."""
    low, high = figure.range or (figure.value, figure.value)
    if device.design.lower() == fallback.KERNEL and figure.status == "assumed":
        if name in fallback.RATES and figure.follows:
            peak = device.figures[figure.follows].base / UNITS[figure.unit].scale
            low, high = min(low, peak / _WIDEST), max(high, peak) * (_WIDEST**0.5 if name == "unpack_bandwidth" else 1)
        elif name == "launch":
            low, high = low / 10, high * 10
    return figure.model_copy(update={"status": "fitted", "range": (float(f"{low:.4g}"), float(f"{high:.4g}"))})


def _observations(cells: list[Cell]) -> list[fitting.Observation]:
    return [
        fitting.Observation(workload(cell.ops), cell.seconds, number % _MOST_FOLDS, cell.kind, covers=cell.covers)
        for number, cell in enumerate(cells)
    ]


def _to_fit(device: Device, seen: list[fitting.Observation]) -> dict[str, Figure]:
    felt = {name for one in seen for name, share in one.workload.shares(device).items() if share >= _FELT}
    if "fallback_bandwidth" in felt:
        felt.add("vector_rate")  # it may be hidden behind the bandwidth now, and not in the end
    ranged = [name for name, figure in device.figures.items() if figure.range and figure.range[0] < figure.range[1]]
    if not (free := {name: _freed(device.figures[name], name, device) for name in ranged if name in felt}):
        raise InputError(f"{device.name} has nothing to fit: the figures that these rows depend on have no range")
    return free


def _fit(device: Device, seen: list[fitting.Observation]) -> tuple[fitting.Fitted, list[str]]:
    """A bundled range is that of one good build. Nothing physical stops a user's build from being slower."""
    free = _to_fit(device, seen)
    result = fitting.fit([device.with_figures(free)], seen, only=free, from_present=True)
    (fitted,), wider = result.devices, {}
    for name, figure in free.items():
        (low, high), value = figure.range or (1, 1), fitted.figures[name].value
        if UNITS[figure.unit].power > 0 and value > high / 1.01:
            wider[name] = figure.model_copy(update={"range": (low, high * _SLOWER)})
        elif UNITS[figure.unit].power < 0 and value < low * 1.01:
            wider[name] = figure.model_copy(update={"range": (low / _SLOWER, high)})
    if not wider or max(one.seconds / one.workload.seconds(fitted) for one in seen) < 1 + _MISFIT:
        return result, []
    result = fitting.fit([device.with_figures(free | wider)], seen, only=free, from_present=True)
    return result, [
        f"The log is slower than the device's ranges allow, so {', '.join(wider)} may go {_SLOWER}x past them."
    ]


def _error(fitted: np.ndarray, left_out: np.ndarray) -> float:
    """Of one phase, from its rows' misses. A row that alone settles a figure says nothing of the model's error."""
    alone = (abs(fitted) < _ALONE * abs(left_out)) & (abs(left_out) > _USUAL_ERROR)
    if np.sum(~alone) >= _FEW:
        return round(float(np.sqrt(np.mean(left_out[~alone] ** 2))), 4)
    return max(_USUAL_ERROR, round(float(np.sqrt(np.mean(fitted**2))), 4))


def _bounded(fit: Fit) -> Fit:
    """The covariance is local. It cannot see that a figure which hides behind another would soon spoil the fit."""
    variances, directions = np.linalg.eigh(fit.covariance)
    covariance = (directions * np.minimum(variances, _MOST_DOUBT**2)) @ directions.T
    return fit.model_copy(update={"covariance": covariance.round(9).tolist()})


def _merged(
    old: Device, new: Device, seen: list[fitting.Observation], left_out: np.ndarray, scatter: Mapping[str, float]
) -> Fit:
    """What the log does not speak of stays as it was. `scatter` is that of the log's runs, by kind."""
    fitted = np.array([one.workload.seconds(new) for one in seen])
    misses = np.log(np.stack([fitted, left_out]) / [one.seconds for one in seen])
    errors = {}
    for kind in dict.fromkeys(one.kind for one in seen):
        of_the_mean = _error(*misses[:, [one.kind == kind for one in seen]])
        errors[kind] = round(hypot(of_the_mean, scatter[kind]), 4)  # a run misses the mean as well
        if old.title.endswith(_CALIBRATED):  # it may have seen these very rows
            errors[kind] = max(errors[kind], old.fit.errors.get(kind, 0))
    # Timings of ops, or of a prompt and its generation together, move the rates of both phases.
    of_both = round(max(scatter.get("op", 0), scatter.get("mixed", 0)), 4)
    kept = {kind: max(error, of_both) for kind, error in old.fit.errors.items() if kind.split()[-1] not in errors}
    both = fitting.joined(fitting.without(old.fit, new.fit.figures), _bounded(new.fit))
    return both.model_copy(update={"errors": {"all": max(errors.values())} | kept | errors})


def _figures(old: Device, new: Device) -> list[dict[str, Any]]:
    rows = []
    for number, name in enumerate(new.fit.figures):
        figure, doubt = new.figures[name], new.fit.covariance[number][number] ** 0.5
        low, high = figure.range or (1, 1)
        row = {
            "name": name,
            "value": figure.value,
            "unit": figure.unit,
            "was": old.figures[name].value,
            "range": [low, high],
        }
        row["determined"] = bool(doubt < min(_DETERMINED, np.log(high / low) / 12**0.5 / 2))
        rows.append(row | {"at_limit": not low * 1.01 < figure.value < high / 1.01})
    return rows


def _row(cell: Cell, seconds: Mapping[str, float]) -> dict[str, Any]:
    row = cell.rows[0]
    tokens = (row.n_prompt or 0) + (row.n_gen or 0)
    return {"test": cell.name, "unit": row.unit} | {
        key: tokens / s if tokens else s * 1e6 for key, s in seconds.items()
    }


def _remarks(figures: list[dict[str, Any]], rows: list[dict[str, Any]]) -> list[str]:
    notes, misfit = [], max(abs(row["fitted"] / row["measured"] - 1) for row in rows)
    if loose := ", ".join(figure["name"] for figure in figures if not figure["determined"]):
        notes.append(f"These rows cannot determine {loose}. Add other prompt lengths, depths and micro-batches.")
    if misfit > 0.1 and (pinned := ", ".join(figure["name"] for figure in figures if figure["at_limit"])):
        notes.append(f"A row is still {misfit:.0%} off, with {pinned} at a physical limit. Is it the right device?")
    return notes


def _about_unfitted(rows: list[Row], cells: list[Cell]) -> list[str]:
    fitted = {cell.rows[0].test for cell in cells}
    others = list(dict.fromkeys(str(row.test) for row in rows if row.test not in fitted))
    return [f"{len(others):,} test(s) are not fitted, such as {others[0]}."] if others else []


def calibrate(
    log: Source | Log,
    model: ModelLike | None,
    device: DeviceLike,
    quant: str | None = None,
    *,
    design: str | None = None,
    variant: str = "after",
    where: Mapping[str, Any] | None = None,
) -> Calibration:
    """Fit the figures that have a range, from their present values. `model` may be None for a log of ops."""
    log, variant = read(log), choose("variant", variant, VARIANTS)
    rows = one_run(log, where or {})
    if model is None and all(row.level == "model" for row in rows):
        raise InputError(f"{log.name} has a whole model's rates, so --model must say which model")
    device = load_device(device)
    notes = list(log.notes)
    ignored = ignored_parameters(rows)
    setup = None
    if model is not None:
        loaded, said = model_for(rows, model, quant)
        setup = Setup(loaded, device, design, variant)
        notes += said + beyond_context(rows, loaded)
        ignored += ignored_settings(rows, loaded)
    cells = cells_of(rows, setup, device, design, variant)
    if not cells:
        needs = "a rate needs its counts of tokens, and an op must be a product or attention"
        raise InputError(f"{log.name} has no row that can be modelled: {needs}")
    agreed = agreement(cells, log.name)
    notes += agreed.notes + ignored + _about_unfitted(rows, cells)
    if ignored:
        notes.append("The fit puts the effect of what is ignored down to the device, so it holds only for such runs.")
    if (model is not None or quant) and all(cell.kind == "op" for cell in cells):
        notes.append("Only ops are fitted, and each has its own shape and type: the model and its quant are ignored.")
    notes += idle_choices([one for cell in cells for one in cell.ops], design, variant)

    seen = _observations(cells)
    result, said = _fit(device, seen)
    if device.title.endswith(_CALIBRATED):
        said.append(f"{device.name} is calibrated already. If it was to these rows, the left-out errors flatter it.")
    if variant == "after" and device.design.lower() != fallback.KERNEL and polarity(rows[0].side or "") < 0:
        said.append("The rows are labelled as a baseline. If they predate the design's change, give --variant before.")
    (fitted,) = result.devices
    source = " ".join([f"Calibrated to {len(cells)} test(s) of {Path(log.name).name}.", *ignored[:_MOST_CAVEATS]])
    figures = _figures(device, fitted)
    sources = {f["name"]: source + " They do not determine it alone." * (not f["determined"]) for f in figures}
    fitted = fitted.with_figures(
        {name: fitted.figures[name].model_copy(update={"source": text}) for name, text in sources.items()},
        title=(device.title or device.name).removesuffix(_CALIBRATED) + _CALIBRATED,
        fit=_merged(device, fitted, seen, result.left_out, agreed.scatter),
        design=design or device.design,
    )
    table = []
    for cell, one, left_out in zip(cells, seen, result.left_out.tolist(), strict=True):
        modelled = {"uncalibrated": one.workload.seconds(device), "fitted": one.workload.seconds(fitted)}
        table.append(_row(cell, {"measured": one.seconds, **modelled, "left_out": left_out}))
    errors = np.abs([one.seconds for one in seen] / result.left_out - 1)
    return Calibration(
        fitted, figures, table, float(errors.mean()), float(errors.max()), notes + said + _remarks(figures, table)
    )
