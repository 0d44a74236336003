"""The published rates and build times beside the model's."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from kernelbook.catalogue import DeviceLike, plan
from kernelbook.chips.aie.gemv import Gemv
from kernelbook.design.plan import VARIANTS, Plan
from kernelbook.errors import InputError
from kernelbook.fit import studies
from kernelbook.fit.scoring import measurements
from kernelbook.shapes import MulMat

BUILT = 448, 64  # the matrix whose builds were timed


def gemv(device: DeviceLike, rows: int, k: int, batches: int, variant: str = "after", **overrides: Any) -> Plan:
    """The plan for `batches` bf16 matrices of `rows` x `k`, each times its own vector."""
    made = plan(MulMat(rows, k, 1, "bf16", "bf16", (batches, 1)), device, "aie", variant, **overrides)
    if not isinstance(made.made_by, Gemv):
        raise InputError(f"this is not an op for the GEMV: {made.reason}")
    return made


def comparison(device: str = "npu2") -> pd.DataFrame:
    """The published shapes and tiles, with flops, bytes, and GB/s: the median, low and high of five, and left_out."""
    cells = studies.aie().cells.query(f"device == '{device}'")
    shown = ["rows", "k", "batches", "columns", "tile_in", "tile_out", "flops", "bytes", "median", "low", "high"]
    return cells[shown].assign(left_out=cells["bytes"] / cells["left_out"] / 1e9)


def scores() -> pd.DataFrame:
    """The rows of `kernelbook validate` for this study, by name."""
    return pd.DataFrame(studies.aie().scores()).set_index("study")


def _descriptors(batches: int, variant: str) -> int:
    return gemv("npu2", *BUILT, batches, variant).descriptor_count


def builds() -> pd.DataFrame:
    """The four published build times: batches, variant, seconds, and the plan's descriptors."""
    table = measurements("aie-builds")[["batches", "variant", "seconds"]]
    counts = [
        _descriptors(batches, variant) for batches, variant in zip(table["batches"], table["variant"], strict=True)
    ]
    return table.assign(descriptors=counts)


def build_law(fixed: float | None = None) -> tuple[float, float, float]:
    """(fixed, factor, power): seconds = fixed + factor x descriptors ** power, through the two unrolled builds.

    Unless it is given, the fixed cost is the mean of the two coalesced builds. No point is left to test this on.
    """
    table = builds()
    unrolled = table[table["variant"] == "before"]
    coalesced = table[table["variant"] == "after"]
    fixed = fixed or coalesced["seconds"].mean()
    power, logarithm = np.polyfit(np.log(unrolled["descriptors"]), np.log(unrolled["seconds"] - fixed), 1)
    return fixed, float(np.exp(logarithm)), float(power)


def build_costs(batches: Iterable[int]) -> pd.DataFrame:
    """By batches, for the matrix that was built: descriptors before and after, and _seconds by `build_law`."""
    fixed, factor, power = build_law()
    index = pd.Index(batches, name="batches")
    counts = pd.DataFrame({variant: [_descriptors(n, variant) for n in index] for variant in VARIANTS}, index)
    return counts.join((fixed + factor * counts**power).add_suffix("_seconds"))
