"""Every cost model against its published measurements: the pull requests' studies, and those of the corpus."""

from functools import cache, partial

import numpy as np
import pandas as pd

from kernelbook.device.backends import GPU_BACKENDS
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


def _unseen(name: str, table: pd.DataFrame, level: str, is_scored: pd.Series) -> pd.DataFrame:
    """Some rates, as they are predicted at a level of `intervals`."""
    column, apart, _ = intervals.LEVELS[level]
    factor_for = "device" if level == "measured" else "backend"
    each = partial(left_out, table[apart], never=set(table[apart]) - set(table[apart][is_scored]))
    inside = each(lambda _, out: intervals.inside(table, level, out))
    naive = {average: each(partial(_scaled_roofline, table, factor_for, average)) for average in ("mean", "median")}
    cells = table.assign(left_out=table[column], inside=inside, **naive)[is_scored].sort_values(apart, kind="stable")
    return _by_phase(name, cells, f"{factor_for} and phase", list(naive))


def _both_ways(name: str, table: pd.DataFrame, group: str) -> list[pd.DataFrame]:
    levels = {"model": "measured", "chip": "datasheet"}
    return [_unseen(f"{name}-{way}", table, level, table["group"] == group) for way, level in levels.items()]


def _validation(cells: list[pd.DataFrame]) -> Validation:
    return Validation([], int(cells[0]["parameters"].iloc[0]), pd.concat(cells, ignore_index=True))


@cache
def on_gpus() -> Validation:
    """Without its only model, a chip is not a measured one. Without gfx1151, little is known of ROCm and Vulkan."""
    table = corpus.stored()[corpus.stored()["backend"].isin(GPU_BACKENDS)]
    is_usual = table["group"] == ""
    has_other_models = intervals.knowledge(table[is_usual], "shape").reindex(table.index) == "measured"
    calibrated = table.assign(left_out=table["calibrated"], inside=table["calibrated_inside"]).dropna(subset="left_out")
    return _validation(
        [
            _unseen("gpu-model", table, "measured", has_other_models),
            _unseen("gpu-chip", table, "datasheet", is_usual & (table["device"] != "gfx1151")),
            _by_phase("calibrated", calibrated, "phase of the given rates", ["calibrated_naive"]),
            *_both_ways("small-batch", table, "small-batch"),
            *_both_ways("recent", table, "chip"),
        ]
    )


@cache
def on_cpus() -> Validation:
    return _validation(_both_ways("cpu", corpus.stored().query("backend == 'cpu'"), "cpu"))


@cache
def on_hexagon_builds() -> Validation:
    """Four rates that look like a failed run have a row of their own, since they would swamp the mean.

    So have the four of September 2026, which are the only ones of their build, and are scored as they were fitted.
    """
    table = corpus.stored().query("backend == 'hexagon'")
    is_fitted = table["group"] == "fitted"
    is_stalled = table.eval(_STALLED)
    usual = table[~is_stalled & ~is_fitted]
    stalled = _unseen("", table, "measured", is_stalled)
    fitted = _unseen("", table, "measured", is_fitted).assign(left_out=table["fitted"], inside=np.nan)
    return _validation(
        [
            _unseen("hexagon-builds", usual, "measured", usual["group"] == ""),
            stalled.assign(study="hexagon-stalled"),
            fitted.assign(study="hexagon-fitted"),
        ]
    )


VALIDATIONS = _OF_PULL_REQUESTS | {"gpus": on_gpus, "cpus": on_cpus, "hexagon-builds": on_hexagon_builds}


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
