"""The AIE cost model against the rates in IRON's CI."""

from functools import cache
from typing import Any

import numpy as np
import pandas as pd

from kernelbook.cost import fitting
from kernelbook.cost.roofline import Roofline
from kernelbook.designs import DeviceLike, load_device, plan
from kernelbook.designs.aie.gemv import Gemv
from kernelbook.designs.aie.transfers import BF16
from kernelbook.errors import InputError
from kernelbook.models.pricing import work_of
from kernelbook.shapes import MulMat
from kernelbook.validation.scoring import Validation, left_out_line, measurements

STUDIES = {"npu2": "aie", "npu1": "aie-npu1"}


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
