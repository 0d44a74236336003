"""Each published rate, as fits that never saw it predict it. That takes minutes, so `make refit` stores the result."""

from collections.abc import Iterable
from functools import cache

import numpy as np
import pandas as pd

from kernelbook.catalogue import load_device
from kernelbook.device.backends import FOLDER, GPU_BACKENDS, BackendFit
from kernelbook.device.device import Device
from kernelbook.fit.validation import whole_models
from kernelbook.fit.validation.corpus import calibrating, gpus, hexagon, intervals
from kernelbook.fit.validation.corpus.hierarchy import Hierarchy
from kernelbook.fit.validation.corpus.work import about, shape_of
from kernelbook.models.published import Published, corpus

STORED = FOLDER / "left-out.csv"
# A fit without these would know next to nothing of ROCm, Vulkan or Metal.
_NEVER_LEFT_OUT = ("gfx1151", "rdna3", "apple")


def _without_each(fitted: Hierarchy, column: str) -> dict[str, np.ndarray]:
    """The unknowns of the fit that leaves out each value of a column."""
    values = fitted.work.table[column]
    return {one: fitted.solve((values != one).to_numpy()) for one in values.unique() if one not in _NEVER_LEFT_OUT}


def _predicted(fitted: Hierarchy, column: str, fits: dict[str, np.ndarray]) -> np.ndarray:
    seconds = np.full(len(fitted.work.table), np.nan)
    for value, unknowns in fits.items():
        is_own = (fitted.work.table[column] == value).to_numpy()
        seconds[is_own] = fitted.seconds(unknowns)[is_own]
    return seconds


def _by_rate(rates: Iterable[Published], table: pd.DataFrame) -> pd.DataFrame:
    """Indexed by each rate's place in the corpus."""
    places = {id(rate): place for place, rate in enumerate(corpus())}
    return table.set_axis([places[id(rate)] for rate in rates])


@cache
def _without_each_model() -> dict[str, np.ndarray]:
    return _without_each(gpus.hierarchy(), "shape")


@cache
def _on_all_gpus() -> np.ndarray:
    return gpus.hierarchy().solve(np.ones(len(gpus.rates()), bool))


@cache
def of_gpus() -> pd.DataFrame:
    fitted = gpus.hierarchy()
    table = fitted.work.table.assign(
        fitted=fitted.seconds(_on_all_gpus()),
        unseen_model=_predicted(fitted, "shape", _without_each_model()),
        unseen_chip=_predicted(fitted, "device", _without_each(fitted, "device")),
        unseen_architecture=_predicted(fitted, "architecture", _without_each(fitted, "architecture")),
        parameters=round(fitted.effective_count(_on_all_gpus())),
    )
    # Without its only model, a chip is not a measured one.
    table.loc[table.groupby(["device", "backend"])["shape"].transform("nunique") < 2, "unseen_model"] = np.nan
    return _by_rate(gpus.rates(), table)


def _after_calibrating() -> pd.DataFrame:
    shapes = gpus.hierarchy().work.table["shape"]

    @cache
    def fit_without(shape: str, backend: str) -> BackendFit:
        fit = gpus.fit_of(backend, _without_each_model()[shape], (shapes != shape).to_numpy())
        return fit._replace(errors=_gpu_errors(backend))

    def device_for(rate: Published) -> Device:
        return gpus.device_for(rate.device, rate.backend, fit_without(shape_of(rate.model), rate.backend))

    rates, *columns = zip(*calibrating.predictions(gpus.rates(), device_for), strict=True)
    names = ["calibrated", "calibrated_inside", "calibrated_naive"]
    return _by_rate(rates, pd.DataFrame(dict(zip(names, columns, strict=True)), dtype=float))


@cache
def _on_all_hexagons() -> tuple[Hierarchy, np.ndarray]:
    fitted = hexagon.hierarchy({rate.device: load_device(rate.device) for rate in hexagon.rates()})
    return fitted, fitted.solve(np.ones(len(hexagon.rates()), bool))


def _hexagons_without(shape: str) -> Hierarchy:
    """A model of the pull request's own table is left out of the fit of the devices' figures too."""
    blind = whole_models.hexagons_without_each_model().get(shape)
    if blind is None:
        return _on_all_hexagons()[0]
    names = {rate.device for rate in hexagon.rates()}
    return hexagon.hierarchy({name: hexagon.with_the_fit_of(blind, load_device(name)) for name in names})


@cache
def of_hexagon() -> pd.DataFrame:
    whole, unknowns = _on_all_hexagons()
    table = whole.work.table
    unseen = np.empty(len(table))
    for shape in table["shape"].unique():
        is_own = (table["shape"] == shape).to_numpy()
        fitted = _hexagons_without(shape)
        unseen[is_own] = fitted.seconds(fitted.solve(~is_own))[is_own]
    parameters = whole_models.on_hexagon().unknowns + round(whole.effective_count(unknowns))
    table = table.assign(fitted=whole.seconds(unknowns), unseen_model=unseen, parameters=parameters)
    return _by_rate(hexagon.rates(), table)


@cache
def _gpu_errors(backend: str) -> dict[str, dict[str, float]]:
    return intervals.of_a_gpu_backend(of_gpus(), backend)


def fits() -> dict[str, BackendFit]:
    """By backend, fitted to every rate."""
    every_rate = np.ones(len(gpus.rates()), bool)
    found = {
        name: gpus.fit_of(name, _on_all_gpus(), every_rate)._replace(errors=_gpu_errors(name)) for name in GPU_BACKENDS
    }
    return found | {"hexagon": hexagon.fit_of(*_on_all_hexagons())._replace(errors=intervals.of_hexagon(of_hexagon()))}


def predictions() -> pd.DataFrame:
    """What is stored: a row for each rate of the corpus, in its order. The times are seconds."""
    table = pd.concat([of_gpus().join(_after_calibrating()), of_hexagon()]).sort_index()
    return table.drop(columns=[*about(corpus()[0]), "architecture", "covers"])
