"""The scores of the stored predictions, each beside the best naive rule."""

from functools import cache
from math import hypot
from typing import NamedTuple

import numpy as np
import pandas as pd

from kernelbook.fit.validation.corpus import intervals
from kernelbook.fit.validation.corpus.left_out import STORED
from kernelbook.fit.validation.corpus.work import about
from kernelbook.fit.validation.scoring import Validation
from kernelbook.models.published import corpus


class Study(NamedTuple):
    column: str  # of its predictions
    apart: str  # the column whose values are left out, one at a time
    factor_for: str  # the naive rule is the roofline times a factor for each phase and each of these


_UNSEEN_MODEL = Study("unseen_model", "shape", "device")
_GPU_STUDIES = {"gpu-model": _UNSEEN_MODEL, "gpu-chip": Study("unseen_chip", "device", "backend")}
# The 12 GB of this model are prompted at 7 tokens a second whatever the length, a ninetieth of another chip's rate.
_STALLED = "device == 'ventuno-q' and model == 'gpt-oss-20b'"


@cache
def stored() -> pd.DataFrame:
    """A row for each rate of the corpus."""
    return pd.DataFrame(map(about, corpus())).join(pd.read_csv(STORED), validate="one_to_one")


def _naive(known: pd.DataFrame, rates: pd.DataFrame, study: Study) -> dict[str, pd.Series]:
    """By how the factor is found. A device or backend with no other rates takes the factor of all."""
    logs = known.assign(log=np.log(known["published"] / known["roofline"]))
    by_model = logs.groupby(["phase", "backend", "device", "shape"], as_index=False)["log"].mean()
    keys = list(dict.fromkeys(["phase", "backend", study.factor_for]))
    rules = {}
    for average in ("mean", "median"):
        own = rates[keys].join(by_model.groupby(keys)["log"].agg(average), on=keys)["log"]
        overall = rates["phase"].map(by_model.groupby("phase")["log"].agg(average))
        rules[average] = rates["roofline"] * np.exp(own.fillna(overall))
    return rules


def _inside(known: pd.DataFrame, rates: pd.DataFrame, column: str) -> pd.Series:
    """With the widths that the other rates give."""
    inside = pd.Series(False, rates.index)
    for (backend, phase, has_a_build), own in rates.groupby(["backend", "phase", "has_a_build"]):
        columns = (level.column for level in intervals.LEVELS.values())
        errors = zip(columns, intervals.errors_by_level(known, str(backend), str(phase)), strict=True)
        width = next(error for name, error in errors if name == column)
        if not has_a_build:
            width = hypot(width, intervals.between_builds(str(phase)))
        inside[own.index] = intervals.misses(own, column) <= intervals.EDGE * width
    return inside


def _named(name: str, cells: pd.DataFrame) -> pd.DataFrame:
    """Decode and prefill are scored apart."""
    return cells.assign(study=name + "-" + cells["phase"], weight=intervals.weights(cells)).sort_values(
        "phase", kind="stable"
    )


def _cells(name: str, table: pd.DataFrame, study: Study) -> pd.DataFrame:
    parts = []
    for value, rates in table[table[study.column].notna()].groupby(study.apart):
        known = table[table[study.apart] != value]
        parts.append(rates.assign(inside=_inside(known, rates, study.column), **_naive(known, rates, study)))
    cells = _named(name, pd.concat(parts))
    phases = []
    for _, own in cells.groupby("phase"):
        errors = {rule: ((own["published"] / own[rule] - 1).abs() * own["weight"]).sum() for rule in ("mean", "median")}
        phases.append(own.assign(naive=own[min(errors, key=errors.__getitem__)]))
    rule = f"the roofline times a factor for each {study.factor_for} and phase"
    return pd.concat(phases).assign(left_out=cells[study.column], naive_rule=rule)


def _calibrated(table: pd.DataFrame) -> pd.DataFrame:
    cells = _named("calibrated", table[table["calibrated"].notna()])
    return cells.assign(
        left_out=cells["calibrated"],
        inside=cells["calibrated_inside"] == 1,
        naive=cells["calibrated_naive"],
        naive_rule="the roofline times a factor for each phase of the given rates",
    )


@cache
def on_gpus() -> Validation:
    table = stored().query("backend != 'hexagon'")
    cells = [*(_cells(name, table, study) for name, study in _GPU_STUDIES.items()), _calibrated(table)]
    return Validation([], int(table["parameters"].iloc[0]), pd.concat(cells, ignore_index=True))


@cache
def on_hexagon() -> Validation:
    """Four rates that look like a failed run have a row of their own, since they would swamp the mean."""
    table = stored().query("backend == 'hexagon'")
    stalled = table.query(_STALLED).index
    usual = _cells("hexagon-builds", table.drop(stalled), _UNSEEN_MODEL)
    apart = _cells("", table, _UNSEEN_MODEL).loc[stalled].assign(study="hexagon-stalled")
    return Validation([], int(table["parameters"].iloc[0]), pd.concat([usual, apart], ignore_index=True))
