"""The pull request's table beside the model's."""

import pandas as pd

from kernelbook.designs.base import VARIANTS
from kernelbook.validation.rdna import validate


def comparison() -> pd.DataFrame:
    """By tokens: flops and bytes; the published seconds before and after, with _percent and _left_out; the speedups."""
    wide = validate().cells.pivot(index="tokens", columns="variant")
    table = pd.DataFrame(
        {total: [getattr(op, total) for op in wide["op", "after"]] for total in ("flops", "bytes")}, wide.index
    )
    for column, end in {"published": "", "left_out": "_left_out", "percent": "_percent"}.items():
        table[[variant + end for variant in VARIANTS]] = wide[column][list(VARIANTS)].astype(float)
    return table.assign(**{f"speedup{end}": table[f"before{end}"] / table[f"after{end}"] for end in ("", "_left_out")})


def scores() -> pd.DataFrame:
    """The row of `kernelbook validate` for this study."""
    return pd.DataFrame(validate().scores()).set_index("study")
