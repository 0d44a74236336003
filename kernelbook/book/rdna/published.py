"""The pull request's table beside the model's."""

import pandas as pd

from kernelbook.design.plan import VARIANTS
from kernelbook.fit.validation.rdna import validate


def comparison() -> pd.DataFrame:
    """By tokens: flops and bytes; the published seconds before and after, with _percent and _left_out; the speedups."""
    wide = validate().cells.pivot(index="tokens", columns="variant")
    ops = wide["op", "after"]
    table = pd.DataFrame({"flops": [op.flops for op in ops], "bytes": [op.bytes for op in ops]}, wide.index)
    for column, suffix in {"published": "", "left_out": "_left_out", "percent": "_percent"}.items():
        for variant in VARIANTS:
            table[variant + suffix] = wide[column, variant].astype(float)
    table["speedup"] = table["before"] / table["after"]
    table["speedup_left_out"] = table["before_left_out"] / table["after_left_out"]
    return table


def scores() -> pd.DataFrame:
    """The row of `kernelbook validate` for this study."""
    return pd.DataFrame(validate().scores()).set_index("study")
