"""The table of GPUs' datasheets, in which each row stands for a device file.

TechPowerUp, the first source of most rows, is wrong about these values, which come from the row's last sources:
the L2 of mi210 (AMD's table), the L2 and power of l40s (its driver, and a reseller's copy of its datasheet), and the
L2 of dgx-spark and the power of v100-32 (press reports of NVIDIA's statements; 250 W is the PCIe card's).
"""

import csv
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from kernelbook import files

TABLE = files.ROOT / "data" / "chips.csv"
_DOUBT = 2  # a figure that no source gives may be off by this factor


class _Column(NamedTuple):
    name: str
    unit: str
    what: str


_FIGURES = {
    "dram_bandwidth": _Column("dram_gb_s", "GB/s", "The memory's peak"),
    "peak_rate": _Column("f32_tflops", "TFLOP/s", "The vector peak in f32"),
    "matrix_rate": _Column("matrix_tflops", "TFLOP/s", "The dense matrix peak in f16, with sums in f16"),
    "dram_size": _Column("memory_gib", "GiB", "The memory"),
    "system_reserve": _Column("reserve_gib", "GiB", "What the system keeps of the memory that the GPU shares with it"),
    "workers": _Column("compute_units", "count", "Compute units"),
    "cache_size": _Column("cache_mib", "MiB", "The last cache before the memory"),
}


@cache
def datasheets() -> dict[str, dict[str, str]]:
    """The rows, by the chip's id."""
    return {row["id"]: row for row in csv.DictReader(files.read_text(TABLE).splitlines())}


def paths() -> dict[str, Path]:
    """A row has the place that it would have if the table were a folder."""
    return {name: TABLE / name for name in datasheets()}


def is_datasheet(path: Path) -> bool:
    return path.parent == TABLE


def _figure(row: dict[str, str], column: _Column) -> dict[str, Any]:
    value = float(row[column.name])
    figure: dict[str, Any] = {"value": value, "unit": column.unit}
    if column.name == "reserve_gib" or column.name in row["assumed"].split():
        return figure | {"status": "assumed", "range": [value / _DOUBT, value * _DOUBT], "source": f"{column.what}."}
    if column.name == "matrix_tflops" and row["note"]:
        return figure | {"status": "derived", "source": f"{column.what} [datasheet]. {row['note']}"}
    return figure | {"status": "documented", "source": f"{column.what} [datasheet]."}


def table_of(name: str) -> dict[str, Any]:
    """The keys that its device file would have."""
    row = datasheets()[name]
    chip: dict[str, Any] = {"id": name, "architecture": row["architecture"]}
    chip |= {key: float(row[key]) for key in ("clock_mhz", "power_w") if row[key]}
    return {
        "title": row["title"],
        "chip": chip,
        "sources": {"datasheet": f"Second-hand, from {row['sources'].replace(' ', ' and ')}"},
        "figures": {figure: _figure(row, column) for figure, column in _FIGURES.items() if row[column.name]},
    }
