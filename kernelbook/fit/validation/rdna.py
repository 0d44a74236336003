"""The RDNA cost model against the pull request's table."""

from functools import cache

import numpy as np
import pandas as pd

from kernelbook.catalogue import load_device, plan
from kernelbook.chips.rdna.tall_skinny import ROWS, K
from kernelbook.design.plan import work_of
from kernelbook.device.roofline import Roofline
from kernelbook.fit import fitting
from kernelbook.fit.validation.scoring import Validation, left_out_line, measurements
from kernelbook.shapes import MulMat

DEVICE = "gfx1151"
KERNELS = {"before": "hipblas", "after": "tall-skinny"}  # the table forces each, even at 8 tokens
_FITTED = ("l1_bandwidth", "l2_bandwidth", "dram_latency", "launch", "library_setup", "library_rate")
_FULL_RATE = 238 * 2**30  # bytes per second that the table calls 100%


def cells() -> pd.DataFrame:
    """The table gives percentages only. We take its bytes to be both operands and the result, once."""
    table = measurements(f"{DEVICE}-ops")
    table["op"] = [MulMat(ROWS, K, tokens) for tokens in table["tokens"].tolist()]
    at_full_rate = [op.bytes / _FULL_RATE for op in table["op"]]
    return table.assign(published=at_full_rate / (table["percent"] / 100))


def _straight_lines(table: pd.DataFrame) -> pd.Series:
    """The naive rule: each kernel's time is a straight line in tokens."""
    predicted = pd.Series(np.nan, table.index)
    for _, side in table.groupby("variant"):
        terms = np.column_stack([np.ones(len(side)), side["tokens"]])
        predicted[side.index] = left_out_line(terms, side["published"].to_numpy())
    return predicted


@cache
def validate() -> Validation:
    """The two kernels' measurements at one count of tokens are left out together."""
    device = load_device(DEVICE)
    table = cells()
    observations = []
    for op, variant, seconds in table[["op", "variant", "published"]].to_numpy():
        work = work_of(plan(op, device, kernel=KERNELS[variant]))
        observations.append(fitting.Observation(work, seconds, configuration=op.tokens, kind="op", side=variant))
    fitted = fitting.fit([device], observations, only=_FITTED)
    table = table.assign(
        naive=_straight_lines(table),
        study="rdna",
        left_out=fitted.left_out,
        inside=fitted.inside,
        naive_rule="a straight line in tokens",
        roofline=table["op"].map(Roofline.of(device).seconds),
    )
    return Validation(fitted.devices, fitted.unknowns, table)
