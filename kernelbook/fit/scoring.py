"""Scoring a cost model against published measurements, each predicted by a fit that left it out."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import TypedDict

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from kernelbook import files
from kernelbook.device.device import Device
from kernelbook.fit.fitting import Fitted
from kernelbook.fit.observations import left_out


def measurements(name: str) -> pd.DataFrame:
    """A table of data/measurements."""
    return pd.read_csv(files.ROOT / "data" / "measurements" / f"{name}.csv")


class Score(TypedDict):
    """One row of `kernelbook validate`. Each error is of the size that `_errors` gives, without its sign."""

    study: str
    cells: int  # how many measurements were scored
    fitted: int  # how many parameters were fitted
    mean_error: float
    worst_error: float
    roofline_error: float
    naive_error: float
    naive_rule: str
    coverage: float | None  # the share of the measurements that lie inside their 80% intervals


@dataclass(frozen=True)
class Validation:
    """A fit, and a table with a row for each published measurement.

    `cells` has the measurement's `study`, and its seconds as `published`, as predicted when it is `left_out`, by the
    plain `roofline`, and by a `naive` rule. In a study whose name ends in "-speedup", these are speedups instead.
    `inside`, if it is there, says whether the left-out 80% interval holds the measurement.
    A `weight`, if it is there, is the measurement's in each mean.
    """

    devices: list[Device]  # fitted to every measurement
    unknowns: int
    cells: pd.DataFrame
    unscored: pd.DataFrame = field(default_factory=pd.DataFrame)  # cells that count only as one side of a speedup

    def scores(self) -> list[Score]:
        return [_score(str(name), cells, self.unknowns) for name, cells in self.cells.groupby("study", sort=False)]


def _errors(cells: pd.DataFrame, column: str) -> pd.Series:
    """Relative errors in tokens per second, or differences of speedups."""
    if cells["study"].iloc[0].endswith("-speedup"):
        return (cells[column] - cells["published"]).abs()
    return (cells["published"] / cells[column] - 1).abs()


def _mean(cells: pd.DataFrame, values: pd.Series) -> float:
    return float(np.average(values.astype(float), weights=cells.get("weight")))


def _score(name: str, cells: pd.DataFrame, unknowns: int) -> Score:
    has_intervals = "inside" in cells and cells["inside"].notna().all()
    return Score(
        study=name,
        cells=len(cells),
        fitted=unknowns,
        mean_error=_mean(cells, _errors(cells, "left_out")),
        worst_error=float(_errors(cells, "left_out").max()),
        roofline_error=_mean(cells, _errors(cells, "roofline")),
        naive_error=_mean(cells, _errors(cells, "naive")),
        naive_rule=cells["naive_rule"].iloc[0],
        coverage=_mean(cells, cells["inside"]) if has_intervals else None,
    )


def cells_of(fitted: Fitted) -> pd.DataFrame:
    """A row for each observation, with what the fit that left it out predicts."""
    return pd.DataFrame(one.row() for one in fitted.observations).assign(left_out=fitted.left_out, inside=fitted.inside)


def study(name: str, cells: pd.DataFrame, rules: Mapping[str, pd.Series | float]) -> pd.DataFrame:
    """The cells under a study's name, beside the best of some naive rules. `rules` has the predictions of each."""
    candidates = [cells.assign(study=name, naive=naive, naive_rule=rule) for rule, naive in rules.items()]
    return min(candidates, key=lambda own: _mean(own, _errors(own, "naive")))


def other_side(cells: pd.DataFrame) -> pd.Series:
    """The naive rule of no change: a before is predicted by its after, and an after by its before."""
    return cells.groupby("configuration")["published"].transform(lambda pair: pair.to_numpy()[::-1])


def straight_line(cells: pd.DataFrame, size: pd.Series, fixed_costs: ArrayLike = 1) -> pd.Series:
    """The naive rule that each side's time is linear in a size. `fixed_costs` says how often a cell pays the constant.

    The line is fitted to relative errors.
    """
    terms = np.column_stack(np.broadcast_arrays(fixed_costs, size))
    scaled = terms / cells[["published"]].to_numpy()
    sides = cells["side"].to_numpy()

    def line(group: tuple[str, Hashable], out: np.ndarray) -> np.ndarray:
        others = scaled[~out & (sides == group[0])]
        return terms[out] @ np.linalg.lstsq(others, np.ones(len(others)))[0]

    return pd.Series(left_out(list(zip(sides, cells["configuration"], strict=True)), line), cells.index)


def scaled_roofline(cells: pd.DataFrame, by: list[str]) -> pd.Series:
    """The naive rule of the roofline times a factor for the cell's value of each column in `by`, a phase at a time."""

    def of_a_phase(own: pd.DataFrame) -> pd.Series:
        # The constant is large so that it takes the common factor, and a value that the fit never saw gets none.
        terms = pd.get_dummies(own[by], dtype=float).assign(constant=1e3).to_numpy()
        logs = np.log(own["published"] / own["roofline"]).to_numpy()
        fitted = left_out(own["configuration"], lambda _, out: terms[out] @ np.linalg.lstsq(terms[~out], logs[~out])[0])
        return own["roofline"] * np.exp(fitted)

    return pd.concat(of_a_phase(own) for _, own in cells.groupby("test"))
