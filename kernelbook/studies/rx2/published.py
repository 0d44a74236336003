"""The pull request's four rates beside the model. Nothing is fitted to them, and they are too few to validate it."""

from functools import cache

import pandas as pd

from kernelbook.designs.hexagon_rx2 import DESIGN
from kernelbook.studies.rx2.case import Case
from kernelbook.studies.validation import Validation, measurements


@cache
def validate() -> Validation:
    """The prompt is taken as llama.cpp's usual 512 tokens, and decode as following it."""
    case, cells, rows = Case(), measurements("hexagon-rx2"), []
    for test, variant, rate in cells[["test", "variant", "tokens_per_s"]].to_numpy():
        tokens, depth = (case.tokens, 0) if test == "pp" else (1, case.tokens)
        roofline = sum(
            count * DESIGN.roofline(case.device).seconds(op) for op, count in case.ops(tokens, depth).items()
        )
        rows.append((tokens / rate, case.workload(tokens, variant, depth).seconds(case.device), roofline))
    cells = cells.join(pd.DataFrame(rows, columns=["published", "left_out", "roofline"]))
    other_side = cells.groupby("test")["published"].transform(lambda pair: pair.to_numpy()[::-1])
    return Validation([], 0, cells.assign(study="hexagon-rx2", naive=other_side, naive_rule="no change"))


def comparison() -> pd.DataFrame:
    """By test: tokens/s before and after and the speedup, as published and with _modelled."""
    cells = validate().cells
    cells = cells.assign(modelled=cells["tokens_per_s"] * cells["published"] / cells["left_out"])
    table = cells.pivot(index="test", columns="variant", values="tokens_per_s")
    table = table.join(cells.pivot(index="test", columns="variant", values="modelled").add_suffix("_modelled"))
    return table.assign(**{f"speedup{end}": table[f"after{end}"] / table[f"before{end}"] for end in ("", "_modelled")})
