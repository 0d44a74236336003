"""The RDNA cost model against the pull request's table."""

from functools import cache

import numpy as np
import pandas as pd

from kernelbook.cost import fitting
from kernelbook.cost.roofline import Roofline
from kernelbook.designs import load_device, plan
from kernelbook.designs.rdna.dispatch import ROWS, K
from kernelbook.models.pricing import work_of
from kernelbook.shapes import MulMat
from kernelbook.validation.scoring import Validation, left_out_line, measurements

DEVICE = "gfx1151"
KERNELS = {"before": "hipblas", "after": "tall-skinny"}  # the table forces each, even at 8 tokens
_FITTED = ("l1_bandwidth", "l2_bandwidth", "dram_latency", "launch", "library_setup", "library_rate")
_FULL_RATE = 238 * 2**30  # bytes per second that the table calls 100%


def cells() -> pd.DataFrame:
    """The table gives percentages only. We take its bytes to be both operands and the result, once."""
    table = measurements(f"{DEVICE}-ops")
    table["op"] = [MulMat(ROWS, K, tokens) for tokens in table["tokens"].tolist()]
    return table.assign(published=[op.bytes / _FULL_RATE for op in table["op"]] / (table["percent"] / 100))


@cache
def validate() -> Validation:
    """Both cells of a row are left out together."""
    device, table = load_device(DEVICE), cells()
    observations = [
        fitting.Observation(work_of(plan(op, device, kernel=KERNELS[variant])), seconds, op.tokens, "op", side=variant)
        for op, variant, seconds in table[["op", "variant", "published"]].to_numpy()
    ]
    fitted = fitting.fit([device], observations, only=_FITTED)
    for _, side in table.groupby("variant"):
        terms = np.column_stack([np.ones(len(side)), side["tokens"]])
        table.loc[side.index, "naive"] = left_out_line(terms, side["published"].to_numpy())
    table = table.assign(
        study="rdna", left_out=fitted.left_out, inside=fitted.inside, naive_rule="a straight line in tokens"
    )
    return Validation(
        fitted.devices, fitted.unknowns, table.assign(roofline=table["op"].map(Roofline.of(device).seconds))
    )
