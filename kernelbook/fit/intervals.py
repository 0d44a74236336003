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
from kernelbook.models.rates import PHASES

HELD = 0.8
EDGE = NormalDist().inv_cdf(0.5 + HELD / 2)  # of such an interval, in standard deviations
_ENOUGH = 8  # pairs of a device and a model, for a backend to have an error of its own
_RECENT = 6900  # builds from this one on, about a year's, count as those that people run


class _Level(NamedTuple):
    """Of knowledge about a chip."""

    column: str  # of the predictions that stand for it
    lacks: float  # the least that it adds to the level before: the spread of the adjustment that it goes without


LEVELS = {
    "measured": _Level("unseen_model", 0),
    "datasheet": _Level("unseen_chip", 0.05),
    "unknown": _Level("unseen_architecture", 0.1),
}


def weights(table: pd.DataFrame) -> pd.Series:
    """Each pair of a device and a model counts once in each phase, however many rates it has."""
    return 1 / table.groupby(["device", "shape", "phase"])["phase"].transform("size")


def _misses(table: pd.DataFrame, column: str) -> pd.Series:
    return (table[column] / table["published"]).map(log).abs()


def error(table: pd.DataFrame, column: str, backend: str, phase: str) -> float:
    """The standard deviation of a normal law with the same 80% interval as these misses, whose tails are longer."""
    rates = table[table[column].notna() & (table["phase"] == phase)]
    own = rates[rates["backend"] == backend]
    if own.groupby(["device", "shape"]).ngroups >= _ENOUGH:
        rates = own
    return float(np.quantile(_misses(rates, column), HELD, weights=weights(rates), method="inverted_cdf")) / EDGE


def _errors_by_level(table: pd.DataFrame, backend: str, phase: str) -> Iterator[float]:
    widest = 0.0
    for level in LEVELS.values():
        widest = max(hypot(widest, level.lacks), error(table, level.column, backend, phase))
        yield widest


@cache
def between_builds(phase: str) -> float:
    """As `error`, for the GPUs' published rates in recent builds, each against the newest build of its test."""
    tests: dict[tuple[object, ...], dict[int, float]] = {}
    for rate in corpus():
        is_recent = rate.has_a_build and rate.build >= _RECENT
        if is_recent and rate.backend in GPU_BACKENDS and PHASES[rate.kind] == phase:
            test = rate.device, rate.backend, rate.model, rate.quant, rate.test, rate.options
            tests.setdefault(test, {})[rate.build] = rate.tokens_per_s
    changes = [log(own[build] / own[max(own)]) for own in tests.values() for build in own if build < max(own)]
    return float(np.quantile(np.abs(changes), HELD)) / EDGE


def inside(known: pd.DataFrame, rates: pd.DataFrame, level: str) -> pd.Series:
    """Whether each rate lies in its interval at a level, with the widths that the `known` rates give."""
    held = pd.Series(False, rates.index)
    for (backend, phase, has_a_build), own in rates.groupby(["backend", "phase", "has_a_build"]):
        errors = zip(LEVELS, _errors_by_level(known, str(backend), str(phase)), strict=True)
        width = next(error for name, error in errors if name == level)
        if not has_a_build:
            width = hypot(width, between_builds(str(phase)))
        held[own.index] = _misses(own, LEVELS[level].column) <= EDGE * width
    return held


def of_a_gpu_backend(table: pd.DataFrame, backend: str) -> dict[str, dict[str, float]]:
    """As `BackendFit.errors`."""
    errors: dict[str, dict[str, float]] = {level: {} for level in LEVELS}
    for phase in PHASES.values():
        for level, own in zip(LEVELS, _errors_by_level(table, backend, phase), strict=True):
            errors[level][f"unseen {phase}"] = round(own, 4)
            errors[level][f"{ANY_BUILD} {phase}"] = round(hypot(own, between_builds(phase)), 4)
    return errors


def of_hexagon(table: pd.DataFrame) -> dict[str, dict[str, float]]:
    errors = {f"other-build {phase}": error(table, "unseen_model", "hexagon", phase) for phase in PHASES.values()}
    return {"measured": {kind: round(value, 4) for kind, value in errors.items()}}
