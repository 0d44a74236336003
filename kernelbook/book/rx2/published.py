"""The pull request's four rates beside the model's."""

import pandas as pd

from kernelbook.validation.rx2 import validate


def comparison() -> pd.DataFrame:
    """By test: tokens/s before and after and the speedup, as published and with _modelled."""
    cells = validate().cells
    cells = cells.assign(modelled=cells["tokens_per_s"] * cells["published"] / cells["left_out"])
    table = cells.pivot(index="test", columns="variant", values="tokens_per_s")
    table = table.join(cells.pivot(index="test", columns="variant", values="modelled").add_suffix("_modelled"))
    return table.assign(**{f"speedup{end}": table[f"after{end}"] / table[f"before{end}"] for end in ("", "_modelled")})
