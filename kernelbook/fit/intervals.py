"""How wide an estimate's interval must be, from how far the left-out predictions miss."""

from collections.abc import Iterator
from functools import cache
from math import hypot, log
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
import pandas as pd

from kernelbook.device.backends import GPU_BACKENDS
from kernelbook.device.builds import ANY_BUILD
from kernelbook.models.published import corpus
from kernelbook.models.rates import PHASES, SEVERAL

HELD = 0.8
EDGE = NormalDist().inv_cdf(0.5 + HELD / 2)  # of such an interval, in standard deviations
_ENOUGH = 8  # pairs of a device and a model, for a backend to have an error of its own
REGIMES = {"prefill": "prefill", "decode": "decode", SEVERAL: "decode"}  # each with its phase
_APART = 500  # builds
_RECENT = 6900  # builds from this one on, about a year's, count as those that people run


class _Level(NamedTuple):
    """Of knowledge about a chip."""

    column: str  # of the predictions that stand for it
    apart: str  # the column whose values those leave out in turn
    lacks: float  # the least that it adds to the level before: the spread of the adjustment that it goes without


LEVELS = {
    "measured": _Level("unseen_model", "shape", 0),
    "datasheet": _Level("unseen_chip", "device", 0.05),
    "unknown": _Level("unseen_architecture", "architecture", 0.1),
    "foreign": _Level("unseen_driver", "maker", 0),
}


def weights(table: pd.DataFrame) -> pd.Series:
    """Each pair of a device and a model counts once in each phase, however many rates it has."""
    return 1 / table.groupby(["device", "shape", "phase"])["phase"].transform("size")


def _misses(table: pd.DataFrame, column: str) -> pd.Series:
    return (table[column] / table["published"]).map(log).abs()


def knowledge(table: pd.DataFrame, apart: str) -> pd.Series:
    """The level of each rate's chip, once all that share its value of the column `apart` are left out."""

    def is_still_measured(kind: str) -> pd.Series:
        return table.groupby(["backend", kind])[apart].transform("nunique") > 1

    is_foreign = (table["backend"] == "vulkan") & ~is_still_measured("maker")
    conditions = [is_still_measured("device"), is_still_measured("architecture"), ~is_foreign, is_foreign]
    return pd.Series(np.select(conditions, list(LEVELS), ""), table.index)


def error(table: pd.DataFrame, level: str, backend: str, regime: str) -> float:
    """The standard deviation of a normal law with the same 80% interval as the misses, whose tails are longer."""
    column, apart, _ = LEVELS[level]
    if column not in table:
        return 0
    rates = table[table[column].notna() & (table["regime"] == regime) & (knowledge(table, apart) == level)]
    own = rates[rates["backend"] == backend]
    if own.groupby(["device", "shape"]).ngroups >= _ENOUGH:
        rates = own
    if rates.empty:
        return 0
    return float(np.quantile(_misses(rates, column), HELD, weights=weights(rates), method="inverted_cdf")) / EDGE


def _errors_by_level(table: pd.DataFrame, backend: str, regime: str) -> dict[str, float]:
    errors = {}
    widest = 0.0
    for name, level in LEVELS.items():
        errors[name] = widest = max(hypot(widest, level.lacks), error(table, name, backend, regime))
    return errors


def _changes(phase: str) -> Iterator[tuple[int, float]]:
    """Of the GPUs' published rates in recent builds, each against the newest of its test: the builds between, and
    the logarithm of the change.
    """
    tests: dict[tuple[object, ...], dict[int, float]] = {}
    for rate in corpus():
        is_recent = rate.has_a_build and rate.build >= _RECENT
        if is_recent and rate.backend in GPU_BACKENDS and PHASES[rate.kind] == phase:
            test = rate.device, rate.backend, rate.model, rate.quant, rate.test, rate.options
            tests.setdefault(test, {})[rate.build] = rate.tokens_per_s
    for own in tests.values():
        newest = max(own)
        yield from ((newest - build, abs(log(own[build] / own[newest]))) for build in own if build < newest)


@cache
def between_builds(phase: str) -> float:
    """As `error`, for not knowing which of the recent builds runs."""
    return float(np.quantile([change for _, change in _changes(phase)], HELD)) / EDGE


def drift(phase: str) -> float:
    """As `BackendFit.drift`. Between builds that are near, a change is mostly the noise of two runs."""
    changes = [change / (builds / 1000) ** 0.5 for builds, change in _changes(phase) if builds >= _APART]
    return float(np.quantile(changes, HELD)) / EDGE


def inside(table: pd.DataFrame, level: str, out: np.ndarray) -> pd.Series:
    """Whether each rate marked `out` lies in the interval of its prediction at a level, as the others set that."""
    column, apart, _ = LEVELS[level]
    rates = table.assign(known=knowledge(table, apart))[out]
    widths = pd.Series(0.0, rates.index)
    for (backend, regime), own in rates.groupby(["backend", "regime"]):
        errors = own["known"].map(_errors_by_level(table[~out], str(backend), str(regime)))
        widths[own.index] = np.hypot(errors, between_builds(REGIMES[str(regime)]) * ~own["has_a_build"])
    return _misses(rates, column) <= EDGE * widths


def of_a_backend(table: pd.DataFrame, backend: str) -> dict[str, dict[str, float]]:
    """As `BackendFit.errors`."""
    errors: dict[str, dict[str, float]] = {level: {} for level in LEVELS}
    for regime in table["regime"].unique():
        for level, own in _errors_by_level(table, backend, regime).items():
            errors[level][f"unseen {regime}"] = round(own, 4)
            errors[level][f"{ANY_BUILD} {regime}"] = round(hypot(own, between_builds(REGIMES[regime])), 4)
    return {level: own for level, own in errors.items() if level != "foreign" or backend == "vulkan"}


def of_hexagon(table: pd.DataFrame) -> dict[str, dict[str, float]]:
    errors = {f"other-build {phase}": error(table, "measured", "hexagon", phase) for phase in PHASES.values()}
    return {"measured": {kind: round(value, 4) for kind, value in errors.items()}}
