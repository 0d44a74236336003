"""The AIE cost model against the rates in IRON's CI."""

from functools import cache
from typing import Any

import numpy as np
import pandas as pd

from kernelbook.catalogue import DeviceLike, load_device, plan
from kernelbook.chips.aie.gemv import Gemv
from kernelbook.chips.aie.transfers import BF16
from kernelbook.design.plan import Plan, work_of
from kernelbook.device.roofline import Roofline
from kernelbook.errors import InputError
from kernelbook.fit import fitting
from kernelbook.fit.validation.scoring import Validation, left_out_line, measurements
from kernelbook.shapes import MulMat

STUDIES = {"npu2": "aie", "npu1": "aie-npu1"}


def gemv(device: DeviceLike, rows: int, k: int, batches: int, variant: str = "after", **overrides: Any) -> Plan:
    """The plan for `batches` bf16 matrices of `rows` x `k`, each times its own vector."""
    made = plan(MulMat(rows, k, 1, "bf16", "bf16", (batches, 1)), device, "aie", variant, **overrides)
    if not isinstance(made.made_by, Gemv):
        raise InputError(f"this is not an op for the GEMV: {made.reason}")
    return made


def _validate_on(name: str) -> Validation:
    device = load_device(name)
    table = measurements("aie").query(f"device == '{name}'").reset_index(drop=True)
    plans = []
    for row in table.to_dict("records"):
        tiles = {choice: row[choice] for choice in ("columns", "tile_in", "tile_out")}
        plans.append(gemv(device, row["rows"], row["k"], row["batches"], **tiles))
    # The published rates are in GB/s, of the matrix, the vector and the result.
    table["bytes"] = BF16 * table["batches"] * (table["rows"] * table["k"] + table["k"] + table["rows"])
    published = (table["bytes"] / table["median"] / 1e9).to_numpy()
    observations = [
        fitting.Observation(work_of(made), seconds, configuration=made, kind="op")
        for made, seconds in zip(plans, published, strict=True)
    ]
    fitted = fitting.fit([device], observations)
    terms = np.column_stack([np.ones(len(table)), table["bytes"] / table["columns"]])
    table = table.assign(
        study=STUDIES[name],
        published=published,
        left_out=fitted.left_out,
        inside=fitted.inside,
        flops=[made.op.flops for made in plans],
        roofline=[Roofline.of(device).seconds(made.op) for made in plans],
        naive=left_out_line(terms, published),
        naive_rule="a straight line in a column's bytes",
    )
    return Validation(fitted.devices, fitted.unknowns, table)


@cache
def validate() -> Validation:
    """Each device is fitted to its own medians, leaving out one at a time."""
    each = [_validate_on(name) for name in STUDIES]
    devices = [device for one in each for device in one.devices]
    cells = pd.concat([one.cells for one in each], ignore_index=True)
    return Validation(devices, each[-1].unknowns, cells)
