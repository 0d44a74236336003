"""Whole-model rates on Hexagon, modelled and published."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import pandas as pd

from kernelbook.book.case import rates
from kernelbook.book.hexagon.case import Case
from kernelbook.design.plan import VARIANTS, Plan
from kernelbook.errors import InputError
from kernelbook.fit import studies
from kernelbook.fit.scoring import measurements
from kernelbook.models.model import Model
from kernelbook.models.passes import prompt_ops
from kernelbook.models.pricing import price, workload
from kernelbook.shapes import FlashAttn, HostWork, MulMat, MulMatId, Recurrence

_MATMULS = "matrix products"
_ATTENTION = "attention"
_LINEAR_ATTENTION = "linear attention"
_SMALL_OPS = "small ops"
_CPU = "the CPU: output head and queueing"
_CAUSES = (_MATMULS, _ATTENTION, _LINEAR_ATTENTION, _SMALL_OPS, _CPU)
_CAUSE_OF_OP = {
    MulMat: _MATMULS,
    MulMatId: _MATMULS,
    FlashAttn: _ATTENTION,
    Recurrence: _LINEAR_ATTENTION,
    HostWork: _CPU,
}
_CELL = ["device", "model", "test"]


def scores() -> pd.DataFrame:
    """The rows of `kernelbook validate` for this study, by name."""
    return pd.DataFrame(studies.hexagon().scores()).set_index("study")


def comparison() -> pd.DataFrame:
    """By (device, model, test): published before, after and speedup, and after_left_out and speedup_left_out.

    `rerun` is false where the baseline repeats an earlier pull request's result.
    """
    cells = studies.hexagon().cells.set_index(_CELL)
    after = cells[cells["study"] == "hexagon-vtcm"]
    speedups = cells[cells["study"] == "hexagon-vtcm-speedup"]
    before = measurements("hexagon").query("use == 'fit' and variant == 'before'").set_index(_CELL)
    columns = {
        "tokens": after["tokens"],
        "before": before["tokens_per_s"],
        "after": after["tokens_per_s"],
        "after_left_out": after["tokens"] / after["left_out"],
        "speedup": speedups["published"],
        "speedup_left_out": speedups["left_out"],
        "rerun": ~before["note"].str.contains("repeats"),
    }
    return pd.DataFrame(columns, after.index)


def _cause(made: Plan) -> str:
    if made.kernel == "cpu":
        return _CPU
    return _CAUSE_OF_OP.get(type(made.op), _SMALL_OPS)


def causes(case: Case, tokens: int, depth: int = 0) -> pd.DataFrame:
    """By variant: the modelled seconds of a prompt that each kind of op takes."""
    rows: dict[str, dict[str, float]] = defaultdict(lambda: dict.fromkeys(_CAUSES, 0.0))
    calls = case.ops(tokens, depth)
    for variant in VARIANTS:
        for one in price(calls, case.device, case.DESIGN, variant):
            rows[variant][_cause(one.plan)] += workload([one]).seconds(case.device)
    return pd.DataFrame.from_dict(rows, "index").rename_axis("variant")


def contexts(case: Case, depths: Iterable[int]) -> pd.DataFrame:
    """By (depth, tokens), for a full micro-batch and for decode: the columns of `rates`, and attention's `share`."""
    tables = {}
    for depth in depths:
        table = rates(case, dict.fromkeys([case.ubatch, 1]), depth)
        spent = [causes(case, tokens, depth).loc["after"] for tokens in table.index]
        tables[depth] = table.assign(share=[seconds[_ATTENTION] / seconds.sum() for seconds in spent])
    return pd.concat(tables, names=["depth"])


def _rate_at(case: Case, test: str, context: int) -> float:
    table = rates(case, [context]) if test == "pp" else rates(case, [1], depth=context)
    return table["after"].item()


def slowdowns() -> pd.DataFrame:
    """By (device, model, test): the rate at a context of 4,096 over that at 512, published and modelled.

    The published rates are Qualcomm AI Hub's, of other builds, and were never fitted. We take a prompt to fill
    the context, and decode to follow it.
    """
    rows = {}
    for (device, model, test), pair in measurements("hexagon").query("use == 'context'").groupby(_CELL):
        case = Case(str(model), str(device))
        measured_short, measured_long = pair["tokens_per_s"]
        modelled_short, modelled_long = (_rate_at(case, test, context) for context in pair["depth"].astype(int))
        rows[device, model, test] = measured_long / measured_short, modelled_long / modelled_short
    return pd.DataFrame(rows.values(), pd.MultiIndex.from_tuples(rows, names=_CELL), ["published", "modelled"])


def speculation(case: Case, acceptance: float, drafts: Iterable[int]) -> pd.DataFrame:
    """By (variant, drafted tokens): seconds to `draft` and to `verify` them, and the tokens that are `kept` on average.

    The drafter is a multi-token head: the model's last layer and its output matrix. Each drafted token is
    accepted with probability `acceptance`, if all before it were.
    """

    def seconds(model: Model, tokens: int, variant: str) -> float:
        calls = prompt_ops(model, tokens, case.options, depth=case.tokens, all_logits=True)
        return workload(price(calls, case.device, variant=variant)).seconds(case.device)

    if isinstance(acceptance, bool) or not isinstance(acceptance, int | float) or not 0 <= acceptance <= 1:
        raise InputError(f"acceptance must be a number from 0 to 1, not {acceptance!r}")
    drafter = replace(case.model, layers=case.model.layers[-1:])
    rows = {}
    for count in drafts:
        kept = np.sum(acceptance ** np.arange(count + 1))
        for variant in VARIANTS:
            draft = count * seconds(drafter, 1, variant)
            verify = seconds(case.model, count + 1, variant)
            rows[variant, count] = draft, verify, kept
    index = pd.MultiIndex.from_tuples(rows, names=["variant", "drafted"])
    return pd.DataFrame(rows.values(), index, ["draft", "verify", "kept"]).sort_index()
