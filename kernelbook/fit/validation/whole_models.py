"""Whole-model rates on the pull requests' own builds, each predicted by a fit that has not seen its model."""

from collections.abc import Hashable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from kernelbook.catalogue import load_device
from kernelbook.device.device import Device
from kernelbook.device.device_files import base_figures
from kernelbook.fit import fitting
from kernelbook.fit.validation import et, hexagon
from kernelbook.fit.validation.scoring import KINDS, Validation, measurements, scaled_roofline
from kernelbook.models.pricing import roofline_seconds, workload
from kernelbook.models.setup import Setup, covers
from kernelbook.models.sources import load_model
from kernelbook.sim.workload import time_of

_OF_ET = ["fallback_rate", "float_rate", "unpack_bandwidth"]


class _Observed(NamedTuple):
    observations: list[fitting.Observation]
    table: pd.DataFrame  # with the `published` and `roofline` seconds of each


def _observed(table: pd.DataFrame, setups: Sequence[Setup], apart: list[str], prefix: str) -> _Observed:
    """Rows that agree in the columns of `apart` are left out together. `prefix` goes before each one's phase."""
    observations = []
    rooflines = []
    for row, setup in zip(table.to_dict("records"), setups, strict=True):
        tokens = row["tokens"]
        phase = KINDS[row["test"]]
        n_prompt, n_gen = (tokens, 0) if phase == "prefill" else (0, tokens)
        ops = setup.ops(n_prompt, n_gen, row["depth"])
        observation = fitting.Observation(
            workload(ops),
            seconds=tokens / row["tokens_per_s"],
            configuration=tuple(row[name] for name in apart),
            kind=prefix + phase,
            covers=covers(setup.model, phase),
        )
        observations.append(observation)
        rooflines.append(roofline_seconds(ops))
    published = [observation.seconds for observation in observations]
    return _Observed(observations, table.assign(published=published, roofline=rooflines))


def _scored(study: str, table: pd.DataFrame, apart: list[str], **columns: Any) -> pd.DataFrame:
    naive = pd.concat(scaled_roofline(phase, ["test"], apart) for _, phase in table.groupby("test"))
    return table.assign(study=study, naive=naive, naive_rule="the roofline times a factor for each phase", **columns)


def _fit_fallback(
    study: str, device: Device, table: pd.DataFrame, setups: list[Setup], apart: list[str], only: list[str]
) -> Validation:
    """Fit the parameters in `only`. The device keeps the fit of its own kernels beside this one."""
    observed = _observed(table, setups, apart, "fallback ")
    fitted = fitting.fit([device], observed.observations, only=only)
    (refitted,) = fitted.devices
    with_both_fits = refitted.model_copy(update={"fit": fitting.joined(device.fit, refitted.fit)})
    cells = _scored(study, observed.table, apart, left_out=fitted.left_out, inside=fitted.inside)
    return Validation([with_both_fits], fitted.unknowns, cells)


@cache
def on_et() -> Validation:
    """There is one model, so a weight type and length is left out at a time."""
    (device,) = et.validate().devices
    table = measurements(et.DEVICE).query("use == 'fallback'").reset_index(drop=True)
    setups = [et.setup_of(load_model(et.MODEL, weight_type), device) for weight_type in table["weight_type"]]
    return _fit_fallback("et-fallback", device, table, setups, ["weight_type", "tokens"], _OF_ET)


def _with_unseen_errors(device: Device, unseen: pd.Series) -> Device:
    """A user's model is unseen too, so these errors, by phase, set its intervals wherever they are the larger."""
    errors = dict(device.fit.errors)
    for phase, error in unseen.items():
        larger = max(error, errors[phase])
        errors[f"unseen {phase}"] = float(f"{larger:.4g}")
    return device.model_copy(update={"fit": device.fit.model_copy(update={"errors": errors})})


@cache
def _hexagons_by_model() -> fitting.Fitted:
    devices = [load_device(name) for name in hexagon.DEVICES]
    table = hexagon.cells()
    by_model = [
        observation._replace(configuration="ops" if observation.kind == "op" else model)
        for observation, model in zip(hexagon.observations(devices), table["model"], strict=True)
    ]
    return fitting.fit(devices, by_model, shared=base_figures(hexagon.FAMILY))


def hexagons_without_each_model() -> dict[Hashable, list[Device]]:
    return _hexagons_by_model().blind


@cache
def on_hexagon() -> Validation:
    """The pull request's rates after the change, with a model left out on every device at once."""
    fitted = _hexagons_by_model()
    table = hexagon.cells().assign(left_out=fitted.left_out, inside=fitted.inside, roofline=hexagon.rooflines())
    table = table.query("test != 'op' and variant == 'after'")
    squares = np.log(table["left_out"] / table["published"]) ** 2
    unseen = squares.groupby(table["test"].map(KINDS)).mean() ** 0.5
    shipped = [_with_unseen_errors(device, unseen) for device in hexagon.validate().devices]
    return Validation(shipped, fitted.unknowns, _scored("hexagon-models", table, ["model"]))


@cache
def lfm2() -> Validation:
    """No fit uses these rates, though the Hexagon fit does use timings of this model's ops."""
    table = measurements("hexagon-lfm2")
    device = on_hexagon().devices[hexagon.DEVICES.index(table["device"][0])]
    setups = [
        hexagon.setup_of(load_model(name, quant), device)
        for name, quant in zip(table["model"], table["quant"], strict=True)
    ]
    observed = _observed(table, setups, ["quant"], "unseen ")
    predicted = []
    inside = []
    for observation in observed.observations:
        time = time_of(observation.workload, device, observation.kind)
        predicted.append(time.value)
        inside.append(time.low <= observation.seconds <= time.high)
    cells = _scored("hexagon-lfm2", observed.table, ["quant"], left_out=predicted, inside=inside)
    return Validation([], hexagon.validate().unknowns, cells)
