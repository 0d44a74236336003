"""Other people's measurements: the bundled tables and logs, and how well the cost model predicts them."""

from pathlib import Path
from typing import NamedTuple

import pandas as pd

from kernelbook import files
from kernelbook.design.plan import VARIANTS
from kernelbook.errors import choose
from kernelbook.fit import scoring
from kernelbook.fit.scorecard import VALIDATIONS


def measurements(name: str) -> pd.DataFrame:
    """A table of data/measurements, by the name of its file."""
    return scoring.measurements(choose("table", name, files.bundled("data/measurements", ".csv")))


def sample(name: str) -> Path:
    """The path of a file of data/logs."""
    known = {path.name: path for path in (files.ROOT / "data" / "logs").iterdir()}
    return known[choose("sample", name, known)]


class Study(NamedTuple):
    cells: pd.DataFrame  # a row for each measurement, with its seconds as `published`, and as modelled when `left_out`
    scores: pd.DataFrame  # its rows of `kernelbook validate`

    def before_and_after(self, *by: str) -> pd.DataFrame:
        """The published `before`, `after` and `speedup` by these columns, and the same with `_left_out`.

        A whole model's are in tokens per second, and an op's in seconds, as in `kb.speedup`'s tables.
        """
        of_models = "tokens_per_s" in self.cells
        cells = self.cells.dropna(subset="tokens_per_s") if of_models else self.cells
        wide = cells.pivot(index=list(by), columns="variant")
        table = pd.DataFrame()
        for column, suffix in {"published": "", "left_out": "_left_out"}.items():
            seconds = wide[column]
            sides = wide["tokens_per_s"] * (wide["published"] / seconds) if of_models else seconds
            table[[variant + suffix for variant in VARIANTS]] = sides[list(VARIANTS)]
            table["speedup" + suffix] = seconds["before"] / seconds["after"]
        return table.astype(float).assign(unit="t/s" if of_models else "s")


def study(name: str) -> Study:
    """Published measurements, each beside the prediction of a fit that had not seen it."""
    found = VALIDATIONS[choose("study", name, VALIDATIONS)]()
    of_times = found.cells[~found.cells["study"].str.endswith("-speedup")]
    cells = pd.concat([of_times, found.unscored], ignore_index=True)
    return Study(cells, pd.DataFrame(found.scores()).set_index("study"))
