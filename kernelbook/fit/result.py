"""What calibration gives: a device, what became of its parameters, and how well it predicts the log."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict

from kernelbook import files
from kernelbook.device.device import Device
from kernelbook.device.device_files import text_of
from kernelbook.errors import InputError
from kernelbook.text import Document, Note, Table


class FittedParameter(TypedDict):
    name: str
    value: float
    unit: str
    was: float  # its value before the fit
    range: list[float]
    determined: bool  # by the log's rows alone
    at_limit: bool  # of its range


class FittedRow(TypedDict):
    """One test of the log. The numbers are tokens per second, or microseconds for an op."""

    test: str
    unit: str
    measured: float
    uncalibrated: float
    fitted: float
    left_out: float


def _parameter_line(parameter: FittedParameter) -> list[str]:
    verdict = "yes" if parameter["determined"] else "no"
    if parameter["at_limit"]:
        verdict += ", at its limit"
    return [parameter["name"], f"{parameter['was']:.4g}", f"{parameter['value']:.4g}", parameter["unit"], verdict]


def _row_line(row: FittedRow) -> list[str]:
    numbers = row["measured"], row["uncalibrated"], row["fitted"], row["left_out"]
    return [row["test"], row["unit"], *(f"{number:,.2f}" for number in numbers)]


@dataclass(frozen=True, repr=False)
class Calibration(Document):
    """Errors are fractions of the measured rate, each from a fit that left that row out."""

    device: Device
    figures: list[FittedParameter]
    rows: list[FittedRow]
    mean_error: float
    worst_error: float
    notes: list[Note]

    @property
    def undetermined(self) -> list[str]:
        return [figure["name"] for figure in self.figures if not figure["determined"]]

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        path = require_free(path, overwrite)
        files.write_texts({path: text_of(self.device.model_copy(update={"name": path.stem}))})

    def as_json(self) -> dict[str, Any]:
        names = ["figures", "undetermined", "rows", "mean_error", "worst_error", "notes"]
        return {name: getattr(self, name) for name in names}

    def parts(self) -> list[str | Table]:
        figures = [_parameter_line(parameter) for parameter in self.figures]
        rows = [_row_line(row) for row in self.rows]
        return [
            Table(["figure", "was", "fitted", "unit", "determined"], figures),
            Table(["test", "unit", "in the log", "modelled before", "modelled now", "modelled, left out"], rows),
            f"Left out of the fit, a row is off by {self.mean_error:.1%} on average ({self.worst_error:.1%} at worst).",
            *self.notes,
        ]


def require_free(name: str | os.PathLike[str], overwrite: bool) -> Path:
    path = Path(name).expanduser()
    if os.path.lexists(path) and not overwrite:
        raise InputError(f"{path} exists: give another name, or --force to replace it")
    if not path.parent.is_dir():
        raise InputError(f"cannot write {path}: the folder {path.parent} does not exist")
    return path
