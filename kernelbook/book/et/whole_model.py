"""Whole-model rates on the ET-SoC-1, modelled and published."""

from collections.abc import Iterable
from typing import Any

import pandas as pd

from kernelbook.book.case import totals
from kernelbook.book.et.case import Case
from kernelbook.design.plan import VARIANTS
from kernelbook.fit import studies
from kernelbook.fit.scoring import measurements
from kernelbook.sim.workload import Interval, speedup

# Whatever is not listed is the work of the tensor and vector units, with the loads that feed them.
_CAUSES = {
    "hart 1 preparing weights": ["panel_transpose"],
    "weights from DRAM": ["tile_bandwidth", "reread_bandwidth", "row_bandwidth", "dram_bandwidth"],
    "attention and small ops": ["attention_rate", "attention_bandwidth", "small_op_bandwidth"],
    "launches": ["launch"],
}
_REST = "products and their loads"


def rate(case: Case, tokens: int, variant: str = "after", **overrides: Any) -> float:
    """Modelled tokens/s for one prompt, with the design's `overrides` on every op."""
    return tokens / case.workload(tokens, variant, **overrides).seconds(case.device)


def gain(case: Case, tokens: int, **overrides: Any) -> Interval:
    """The modelled speedup of one prompt from `overrides`, with the wide interval of an untested change."""
    return speedup(case.workload(tokens, "after"), case.workload(tokens, "after", **overrides), case.device)


def comparison() -> pd.DataFrame:
    """By prompt length (1 is decode): published before, after and speedup, and the same with _left_out."""
    cells = studies.et().cells
    case = Case()
    seconds = cells.pivot(index="tokens", columns="variant", values=["published", "left_out"])
    table = pd.DataFrame([totals(case, tokens) for tokens in seconds.index], seconds.index)
    for column, suffix in (("published", ""), ("left_out", "_left_out")):
        for variant in VARIANTS:
            table[variant + suffix] = table.index / seconds[column, variant]
        table[f"speedup{suffix}"] = table[f"after{suffix}"] / table[f"before{suffix}"]
    return table


def scores() -> pd.DataFrame:
    """The rows of `kernelbook validate` for this study, by name."""
    return pd.DataFrame(studies.et().scores()).set_index("study")


def causes(case: Case, prompts: Iterable[int]) -> pd.DataFrame:
    """By (tokens, variant): the modelled seconds on the critical path that are spent on each cause."""
    rows = {}
    for tokens in prompts:
        for variant in VARIANTS:
            by_parameter = case.workload(tokens, variant).seconds_by_figure(case.device)
            spent = pd.Series(by_parameter, case.device.timed)
            row = {cause: spent.filter(parameters).sum() for cause, parameters in _CAUSES.items()}
            row[_REST] = spent.sum() - sum(row.values())
            rows[tokens, variant] = row
    return pd.DataFrame.from_dict(rows, "index").rename_axis(["tokens", "variant"])


def sisters() -> pd.DataFrame:
    """By prompt length: published seconds of the new kernel and of its sisters for other weight types."""
    rows = measurements("et-soc-1").query("test == 'pp' and variant == 'after' and use != 'repeat'")
    seconds = rows.assign(seconds=rows["tokens"] / rows["tokens_per_s"])
    return seconds.pivot(index="tokens", columns="weight_type", values="seconds")[["f32", "f16", "q8_0", "q4_0"]]
