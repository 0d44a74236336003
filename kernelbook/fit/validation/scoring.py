"""Scoring a cost model against published measurements, each predicted by a fit that left it out."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypedDict

import numpy as np
import pandas as pd

from kernelbook import files
from kernelbook.device.device import Device

KINDS = {"pp": "prefill", "tg": "decode"}


def measurements(name: str) -> pd.DataFrame:
    """A table of data/measurements."""
    return pd.read_csv(files.ROOT / "data" / "measurements" / f"{name}.csv")


class Score(TypedDict):
    """One row of `kernelbook validate`. Each error is of the size that `Validation.errors` gives, without its sign."""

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

    def errors(self, column: str) -> pd.Series:
        """Relative errors in tokens per second, or differences of speedups. Positive is too optimistic."""
        published = self.cells["published"]
        predicted = self.cells[column]
        is_speedup = self.cells["study"].str.endswith("-speedup")
        return (published / predicted - 1).mask(is_speedup, predicted - published)

    def scores(self) -> list[Score]:
        return [self._score(str(study), cells) for study, cells in self.cells.groupby("study", sort=False)]

    def _score(self, study: str, cells: pd.DataFrame) -> Score:
        def misses(column: str) -> pd.Series:
            return self.errors(column)[cells.index].abs()

        def mean(values: pd.Series) -> float:
            return float(np.average(values.astype(float), weights=cells.get("weight")))

        has_intervals = "inside" in cells and cells["inside"].notna().all()
        return Score(
            study=study,
            cells=len(cells),
            fitted=self.unknowns,
            mean_error=mean(misses("left_out")),
            worst_error=float(misses("left_out").max()),
            roofline_error=mean(misses("roofline")),
            naive_error=mean(misses("naive")),
            naive_rule=cells["naive_rule"].iloc[0],
            coverage=mean(cells["inside"]) if has_intervals else None,
        )


def best_rule(published: pd.Series, predictions: Mapping[str, pd.Series]) -> str:
    """The name of the naive rule whose predicted seconds have the least mean error."""
    return min(predictions, key=lambda rule: (published / predictions[rule] - 1).abs().mean())


def left_out_line(terms: np.ndarray, seconds: np.ndarray) -> np.ndarray:
    """Predict each row's time as a linear function of its terms, fitted to the other rows' relative errors."""
    scaled = terms / seconds[:, None]
    predicted = np.empty(len(seconds))
    for row in range(len(seconds)):
        others = np.delete(scaled, row, axis=0)
        coefficients = np.linalg.lstsq(others, np.ones(len(others)))[0]
        predicted[row] = terms[row] @ coefficients
    return predicted


def scaled_roofline(table: pd.DataFrame, by: list[str], apart: list[str]) -> pd.Series:
    """Predict each row as the roofline times a factor for its value of each column in `by`.

    The rows that agree in the columns of `apart` are left out of the factors' fit together.
    """
    # The constant is large so that it takes the common factor, and a value that the fit never saw gets none.
    terms = pd.get_dummies(table[by], dtype=float).assign(constant=1e3).to_numpy()
    log_ratios = np.log(table["published"] / table["roofline"]).to_numpy()
    predicted = np.empty(len(table))
    for left_out in table.groupby(apart).indices.values():
        log_factors = np.linalg.lstsq(np.delete(terms, left_out, axis=0), np.delete(log_ratios, left_out))[0]
        predicted[left_out] = terms[left_out] @ log_factors
    return table["roofline"] * np.exp(predicted)
