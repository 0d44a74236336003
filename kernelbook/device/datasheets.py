"""The tables of GPUs' and CPUs' datasheets, in which each row stands for a device file.

TechPowerUp, the first source of most GPUs, is wrong about these values, which come from the row's last sources:
the L2 of mi210 (AMD's table), the L2 and power of l40s (its driver, and a reseller's copy of its datasheet), and the
L2 of dgx-spark and the power of v100-32 (press reports of NVIDIA's statements; 250 W is the PCIe card's).
"""

import csv
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from kernelbook import files

GPUS, CPUS = (files.ROOT / "data" / name for name in ("chips.csv", "cpus.csv"))
_DOUBT = 2  # a figure that no source gives may be off by this factor


class _Column(NamedTuple):
    name: str
    unit: str
    what: str
    status: str = "documented"


_MEMORY = {
    "dram_size": _Column("memory_gib", "GiB", "The memory"),
    "system_reserve": _Column("reserve_gib", "GiB", "What the system keeps of the memory that it shares", "assumed"),
}
_OF_A_CPU = {
    "dram_bandwidth": _Column("dram_gb_s", "GB/s", "The memory's peak", "derived"),
    "copy_bandwidth": _Column("read_gb_s", "GB/s", "A plain read of 512 MB, as Spare Cores timed it", "measured"),
    **_MEMORY,
    "workers": _Column("cores", "count", "Cores"),
}
_OF_A_GPU = {
    "dram_bandwidth": _Column("dram_gb_s", "GB/s", "The memory's peak"),
    "peak_rate": _Column("f32_tflops", "TFLOP/s", "The vector peak in f32"),
    "matrix_rate": _Column("matrix_tflops", "TFLOP/s", "The dense matrix peak in f16, with sums in f16"),
    **_MEMORY,
    "workers": _Column("compute_units", "count", "Compute units"),
    "cache_size": _Column("cache_mib", "MiB", "The last cache before the memory"),
}


@cache
def datasheets(table: Path = GPUS) -> dict[str, dict[str, str]]:
    """The rows, by the chip's id."""
    return {row["id"]: row for row in csv.DictReader(files.read_text(table).splitlines())}


def paths() -> dict[str, Path]:
    """A row has the place that it would have if its table were a folder."""
    return {name: table / name for table in (GPUS, CPUS) for name in datasheets(table)}


def is_datasheet(path: Path) -> bool:
    return path.parent in (GPUS, CPUS)


def _figure(row: dict[str, str], column: _Column) -> dict[str, Any]:
    """A row's note is on a GPU's matrix peak, or on a CPU's memory."""
    value = float(row[column.name])
    note = row["note"] if column.name == "matrix_tflops" or column.status == "derived" else ""
    figure: dict[str, Any] = {"value": value, "unit": column.unit}
    if column.status == "assumed" or column.name in row["assumed"].split():
        source = f"{column.what}. {note}".strip()
        return figure | {"status": "assumed", "range": [value / _DOUBT, value * _DOUBT], "source": source}
    source = f"{column.what} [datasheet]. {note}".strip()
    if column.status == "measured":  # so that a file with this base can have another memory
        figure["follows"] = "dram_bandwidth"
    return figure | {"status": "derived" if note else column.status, "source": source}


def table_of(path: Path) -> dict[str, Any]:
    """The keys that its device file would have."""
    row = datasheets(path.parent)[path.name]
    columns = _OF_A_CPU if path.parent == CPUS else _OF_A_GPU
    chip: dict[str, Any] = {"id": path.name, "architecture": row["architecture"]}
    chip |= {key: float(row[key]) for key in ("clock_mhz", "power_w") if row.get(key)}
    return {
        "title": row["title"],
        "chip": chip,
        "sources": {"datasheet": f"Second-hand, from {row['sources'].replace(' ', ' and ')}"},
        "figures": {figure: _figure(row, column) for figure, column in columns.items() if row[column.name]},
    }
