"""The pull request's four rates beside the model's."""

import pandas as pd

from kernelbook.fit.validation.rx2 import validate


def comparison() -> pd.DataFrame:
    """By test: tokens/s before and after and the speedup, as published and with _modelled."""
    cells = validate().cells
    cells = cells.assign(modelled=cells["tokens_per_s"] * cells["published"] / cells["left_out"])
    published = cells.pivot(index="test", columns="variant", values="tokens_per_s")
    modelled = cells.pivot(index="test", columns="variant", values="modelled")
    table = published.join(modelled.add_suffix("_modelled"))
    table["speedup"] = published["after"] / published["before"]
    table["speedup_modelled"] = modelled["after"] / modelled["before"]
    return table
