"""Every cost model against its published measurements: the pull requests' studies, and those of the corpus."""

from functools import cache, partial

import numpy as np
import pandas as pd

from kernelbook.device.device import Device
from kernelbook.fit import corpus, intervals, studies
from kernelbook.fit.observations import left_out
from kernelbook.fit.scoring import Score, Validation, study
from kernelbook.text import Table

_OF_PULL_REQUESTS = {
    "et": studies.et,
    "hexagon-vtcm": studies.hexagon,
    "hexagon-rx2": studies.hexagon_rx2,
    "rdna": studies.rdna,
    "aie": studies.aie,
    "hexagon-models": studies.hexagon_models,
    "hexagon-lfm2": studies.hexagon_lfm2,
    "et-fallback": studies.et_fallback,
}
# The 12 GB of this model are prompted at 7 tokens a second whatever the length, a ninetieth of another chip's rate.
_STALLED = "device == 'ventuno-q' and model == 'gpt-oss-20b'"
# By heading: the field of a score, and its format.
_COLUMNS = {
    "Study": ("study", ""),
    "Cells": ("cells", ""),
    "Fitted figures": ("fitted", ""),
    "Mean error": ("mean_error", ".1%"),
    "Worst error": ("worst_error", ".1%"),
    "Plain roofline": ("roofline_error", ".0%"),
    "Best naive rule": ("naive_error", ".1%"),
    "Inside the 80% interval": ("coverage", ".0%"),
}


def _scaled_roofline(table: pd.DataFrame, by: str, average: str, _: str, out: np.ndarray) -> pd.Series:
    """With a factor for each phase and value of `by`. A value with no other rates takes the factor of all."""
    known, rates = table[~out], table[out]
    logs = known.assign(log=np.log(known["published"] / known["roofline"]))
    by_model = logs.groupby(["phase", "backend", "device", "shape"], as_index=False)["log"].mean()
    keys = list(dict.fromkeys(["phase", "backend", by]))
    own = rates[keys].join(by_model.groupby(keys)["log"].agg(average), on=keys)["log"]
    overall = rates["phase"].map(by_model.groupby("phase")["log"].agg(average))
    return rates["roofline"] * np.exp(own.fillna(overall))


def _by_phase(name: str, cells: pd.DataFrame, rule: str, columns: list[str]) -> pd.DataFrame:
    """Decode and prefill are scored apart. Each takes the best of the `columns`, which are forms of one naive rule."""
    phases = []
    for phase, own in cells.assign(weight=intervals.weights(cells)).groupby("phase"):
        phases.append(study(f"{name}-{phase}", own, {column: own[column] for column in columns}))
    return pd.concat(phases).assign(naive_rule=f"the roofline times a factor for each {rule}")


def _unseen(name: str, table: pd.DataFrame, level: str, apart: str, factor_for: str) -> pd.DataFrame:
    """The rates at a level of `intervals`, whose predictions left out one value of the column `apart` at a time."""
    table = table.assign(left_out=table[intervals.LEVELS[level].column])
    is_scored = table["left_out"].notna()
    each = partial(left_out, table[apart], never=set(table[apart]) - set(table[apart][is_scored]))
    inside = each(lambda _, out: intervals.inside(table[~out], table[out], level))
    naive = {average: each(partial(_scaled_roofline, table, factor_for, average)) for average in ("mean", "median")}
    cells = table.assign(inside=inside, **naive)[is_scored].sort_values(apart, kind="stable")
    return _by_phase(name, cells, f"{factor_for} and phase", list(naive))


@cache
def on_gpus() -> Validation:
    table = corpus.stored().query("backend != 'hexagon'")
    calibrated = table.assign(left_out=table["calibrated"], inside=table["calibrated_inside"]).dropna(subset="left_out")
    cells = [
        _unseen("gpu-model", table, "measured", apart="shape", factor_for="device"),
        _unseen("gpu-chip", table, "datasheet", apart="device", factor_for="backend"),
        _by_phase("calibrated", calibrated, "phase of the given rates", ["calibrated_naive"]),
    ]
    return Validation([], int(table["parameters"].iloc[0]), pd.concat(cells, ignore_index=True))


@cache
def on_hexagon_builds() -> Validation:
    """Four rates that look like a failed run have a row of their own, since they would swamp the mean."""
    table = corpus.stored().query("backend == 'hexagon'")
    stalled = table.query(_STALLED).index
    scored = partial(_unseen, "hexagon-builds", level="measured", apart="shape", factor_for="device")
    cells = [scored(table.drop(stalled)), scored(table).loc[stalled].assign(study="hexagon-stalled")]
    return Validation([], int(table["parameters"].iloc[0]), pd.concat(cells, ignore_index=True))


VALIDATIONS = _OF_PULL_REQUESTS | {"gpus": on_gpus, "hexagon-builds": on_hexagon_builds}


def scorecard() -> list[Score]:
    return [score for validate in VALIDATIONS.values() for score in validate().scores()]


def fitted_devices() -> list[Device]:
    """A later study builds on an earlier one's fit of the same device."""
    latest = {device.name: device for validate in _OF_PULL_REQUESTS.values() for device in validate().devices}
    return list(latest.values())


def markdown() -> str:
    """The table of docs/accuracy.md."""
    rows = []
    for score in scorecard():
        fields = dict(score)
        rows.append(["" if fields[name] is None else format(fields[name], spec) for name, spec in _COLUMNS.values()])
    return Table(list(_COLUMNS), rows).compact_markdown() + "\n"
