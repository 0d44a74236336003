"""A cost model against published cells, scored only on cells left out of its fit."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from kernelbook import files
from kernelbook.cost.device import Device

KINDS = {"pp": "prefill", "tg": "decode"}


def measurements(name: str) -> pd.DataFrame:
    return pd.read_csv(files.ROOT / "data" / "measurements" / f"{name}.csv")


@dataclass(frozen=True)
class Validation:
    """`cells` has a study, and seconds that are published, left_out, roofline and naive, for each cell.

    In a study whose name ends in "-speedup", they are speedups and not seconds. `inside`, if it is there, says whether
    the left-out 80% interval holds the cell.
    """

    devices: list[Device]  # fitted to every cell
    unknowns: int
    cells: pd.DataFrame

    def errors(self, column: str) -> pd.Series:
        """Relative errors in tokens per second, or differences of speedups. Positive is too optimistic."""
        published, predicted = self.cells["published"], self.cells[column]
        return (published / predicted - 1).mask(self.cells["study"].str.endswith("-speedup"), predicted - published)

    def scores(self) -> list[dict[str, object]]:
        scores: list[dict[str, object]] = []
        for study, cells in self.cells.groupby("study", sort=False):
            model, roofline, naive = (self.errors(c)[cells.index].abs() for c in ("left_out", "roofline", "naive"))
            scores.append(
                {
                    "study": study,
                    "cells": len(cells),
                    "fitted": self.unknowns,
                    "mean_error": float(model.mean()),
                    "worst_error": float(model.max()),
                    "roofline_error": float(roofline.mean()),
                    "naive_error": float(naive.mean()),
                    "naive_rule": cells["naive_rule"].iloc[0],
                    "coverage": float(cells["inside"].mean())
                    if "inside" in cells and cells["inside"].notna().all()
                    else None,
                }
            )
        return scores


def left_out_line(terms: np.ndarray, seconds: np.ndarray) -> np.ndarray:
    """Each row's time as a linear function of its terms, fitted to the other rows' relative errors."""
    scaled, predicted = terms / seconds[:, None], np.empty(len(seconds))
    for row in range(len(seconds)):
        others = np.delete(scaled, row, axis=0)
        predicted[row] = terms[row] @ np.linalg.lstsq(others, np.ones(len(others)))[0]
    return predicted


def scaled_roofline(table: pd.DataFrame, by: list[str], apart: list[str]) -> pd.Series:
    """The roofline times a factor for each value of each column in `by`, fitted without the cells alike in `apart`."""
    terms = pd.get_dummies(table[by], dtype=float).assign(constant=1e3).to_numpy()  # an unseen value gets no factor
    logs, predicted = np.log(table["published"] / table["roofline"]).to_numpy(), np.empty(len(table))
    for out in table.groupby(apart).indices.values():
        factors = np.linalg.lstsq(np.delete(terms, out, axis=0), np.delete(logs, out))[0]
        predicted[out] = terms[out] @ factors
    return table["roofline"] * np.exp(predicted)
