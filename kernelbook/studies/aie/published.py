"""The AIE cost model against the rates in IRON's CI, and the pull request's build times."""

from collections.abc import Iterable
from functools import cache
from typing import Any

import numpy as np
import pandas as pd

from kernelbook.cost import fitting
from kernelbook.cost.roofline import Roofline
from kernelbook.designs import DeviceLike, load_device, plan
from kernelbook.designs.aie.gemv import Gemv
from kernelbook.designs.aie.transfers import BF16
from kernelbook.designs.base import VARIANTS
from kernelbook.errors import InputError
from kernelbook.shapes import MulMat
from kernelbook.studies.case import work_of
from kernelbook.studies.validation import Validation, left_out_line, measurements

STUDIES = {"npu2": "aie", "npu1": "aie-npu1"}
BUILT = 448, 64  # the matrix whose builds were timed


def gemv(device: DeviceLike, rows: int, k: int, batches: int, variant: str = "after", **overrides: Any) -> Gemv:
    made = plan(MulMat(rows, k, 1, "bf16", "bf16", (batches, 1)), device, "aie", variant, **overrides)
    if not isinstance(made, Gemv):
        raise InputError(f"this is not an op for the GEMV: {made.reason}")
    return made


@cache
def validate() -> Validation:
    """Each device is fitted to its own medians, leaving out one at a time."""
    devices, tables = [], []
    for name, study in STUDIES.items():
        device, table = load_device(name), measurements("aie").query(f"device == '{name}'").reset_index(drop=True)
        tiles = table[["columns", "tile_in", "tile_out"]].to_dict("records")
        plans = [
            gemv(device, *shape, **own)
            for shape, own in zip(table[["rows", "k", "batches"]].to_numpy().tolist(), tiles, strict=True)
        ]
        table["bytes"] = BF16 * table["batches"] * (table["rows"] * table["k"] + table["k"] + table["rows"])
        seconds = (table["bytes"] / table["median"] / 1e9).to_numpy()
        fitted = fitting.fit(
            [device], [fitting.Observation(work_of(p), s, p, "op") for p, s in zip(plans, seconds, strict=True)]
        )
        terms = np.column_stack([np.ones(len(table)), table["bytes"] / table["columns"]])
        table = table.assign(
            study=study,
            published=seconds,
            left_out=fitted.left_out,
            inside=fitted.inside,
            flops=[p.op.flops for p in plans],
        )
        table["roofline"] = [Roofline.of(device).seconds(made.op) for made in plans]
        tables.append(
            table.assign(naive=left_out_line(terms, seconds), naive_rule="a straight line in a column's bytes")
        )
        devices += fitted.devices
    return Validation(devices, fitted.unknowns, pd.concat(tables, ignore_index=True))


def comparison(device: str = "npu2") -> pd.DataFrame:
    """The published shapes and tiles, with flops, bytes, and GB/s: the median, low and high of five, and left_out."""
    cells = validate().cells.query(f"device == '{device}'")
    shown = ["rows", "k", "batches", "columns", "tile_in", "tile_out", "flops", "bytes", "median", "low", "high"]
    return cells[shown].assign(left_out=cells["bytes"] / cells["left_out"] / 1e9)


def scores() -> pd.DataFrame:
    """The rows of `kernelbook validate` for this study, by name."""
    return pd.DataFrame(validate().scores()).set_index("study")


def builds() -> pd.DataFrame:
    """The four published build times: batches, variant, seconds, and the plan's descriptors."""
    table = measurements("aie-builds")[["batches", "variant", "seconds"]]
    return table.assign(
        descriptors=[gemv("npu2", *BUILT, n, variant).descriptor_count for n, variant, _ in table.to_numpy()]
    )


def build_law(fixed: float | None = None) -> tuple[float, float, float]:
    """(fixed, factor, power): seconds = fixed + factor x descriptors ** power, through the two unrolled builds.

    Unless it is given, the fixed cost is the mean of the two coalesced builds. No point is left to test this on.
    """
    table = builds()
    unrolled, fixed = table[table["variant"] == "before"], fixed or table["seconds"][table["variant"] == "after"].mean()
    power, logarithm = np.polyfit(np.log(unrolled["descriptors"]), np.log(unrolled["seconds"] - fixed), 1)
    return fixed, float(np.exp(logarithm)), float(power)


def build_costs(batches: Iterable[int]) -> pd.DataFrame:
    """By batches, for the matrix that was built: descriptors before and after, and _seconds by `build_law`."""
    (fixed, factor, power), index = build_law(), pd.Index(batches, name="batches")
    counts = pd.DataFrame({v: [gemv("npu2", *BUILT, n, v).descriptor_count for n in index] for v in VARIANTS}, index)
    return counts.join((fixed + factor * counts**power).add_suffix("_seconds"))
