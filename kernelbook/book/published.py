"""The bundled tables of other people's measurements."""

import pandas as pd

from kernelbook import files
from kernelbook.errors import choose
from kernelbook.fit import scoring


def measurements(name: str) -> pd.DataFrame:
    """A table of data/measurements, by the name of its file."""
    return scoring.measurements(choose("table", name, files.bundled("data/measurements", ".csv")))
