"""The ET cost model against the published prefill and decode rates of Llama-3.2-1B in f32."""

from collections.abc import Callable
from functools import cache

import numpy as np
import pandas as pd

from kernelbook.catalogue import load_device
from kernelbook.device.builds import OF_THE_PULL_REQUESTS, in_build
from kernelbook.device.device import Device
from kernelbook.device.roofline import Roofline
from kernelbook.fit import fitting
from kernelbook.fit.validation.scoring import KINDS, Validation, best_rule, left_out_line, measurements
from kernelbook.models.model import Model
from kernelbook.models.options import Options
from kernelbook.models.passes import micro_batches, ops_of
from kernelbook.models.pricing import workload
from kernelbook.models.setup import Setup, covers
from kernelbook.models.sources import load_model

DEVICE = "et-soc-1"
MODEL = "llama-3.2-1b"
UBATCH = 512  # llama-bench's default; the pull request mentions no other
DECODE_DEPTH = 32
FITTED = (
    "panel_transpose",
    "tile_bandwidth",
    "reread_bandwidth",
    "row_bandwidth",
    "small_op_bandwidth",
    "attention_rate",
)


def cells() -> pd.DataFrame:
    """Ten measurements of prefill and two of decode. Decode's runs differ only in length, so a median is taken."""
    rows = measurements(DEVICE).query("use == 'fit'")
    rows = rows.assign(tokens=rows["tokens"].where(rows["test"] == "pp", 1))
    table = rows.groupby(["test", "tokens", "variant"], sort=False, as_index=False)["tokens_per_s"].median()
    return table.assign(published=table["tokens"] / table["tokens_per_s"])


def setup_of(model: Model, device: Device, variant: str = "after") -> Setup:
    return Setup(model, in_build(device, OF_THE_PULL_REQUESTS), variant=variant, options=Options(UBATCH))


def _counts(test: str, tokens: int) -> tuple[int, int, int]:
    """A step of decode is a prompt of one token."""
    return tokens, 0, DECODE_DEPTH if test == "tg" else 0


def observations(device: Device) -> list[fitting.Observation]:
    """Before and after are left out together, so that a left-out speedup has seen neither of its ends."""
    model = load_model(MODEL)
    found = []
    for test, tokens, variant, seconds in cells()[["test", "tokens", "variant", "published"]].to_numpy():
        work = workload(setup_of(model, device, variant).ops(*_counts(test, tokens)))
        kind = KINDS[test]
        found.append(
            fitting.Observation(
                work, seconds, configuration=(test, tokens), kind=kind, covers=covers(model, kind), side=variant
            )
        )
    return found


def _straight_lines(prefill: pd.DataFrame, fixed_costs: Callable[[int], int]) -> pd.Series:
    """A line in tokens for each variant. `fixed_costs` says how often a prompt pays the line's constant."""
    lines = []
    for _, side in prefill.groupby("variant"):
        terms = np.array([[fixed_costs(tokens), tokens] for tokens in side["tokens"]])
        lines.append(pd.Series(left_out_line(terms, side["published"].to_numpy()), side.index))
    return pd.concat(lines)


def _with_naive(table: pd.DataFrame) -> pd.DataFrame:
    """Prefill gets the better of two straight lines. Decode has one measurement a side, so its rule is no change."""
    is_prefill = table["test"] == "pp"
    prefill = table[is_prefill]
    lines = {
        "a straight line in tokens": _straight_lines(prefill, lambda tokens: 1),
        "a straight line in tokens and micro-batches": _straight_lines(
            prefill, lambda tokens: len(micro_batches(tokens, UBATCH))
        ),
    }
    best = best_rule(prefill["published"], lines)
    decode = table[~is_prefill]
    other_side = pd.Series(decode["published"].to_numpy()[::-1], decode.index)
    return table.assign(naive=pd.concat([lines[best], other_side]), naive_rule=np.where(is_prefill, best, "no change"))


@cache
def validate() -> Validation:
    device = load_device(DEVICE)
    model = load_model(MODEL)
    fitted = fitting.fit([device], observations(device), only=FITTED)
    table = _with_naive(cells())
    setup = setup_of(model, device)
    passes = [
        ops_of(setup.nodes(*_counts(test, tokens))) for test, tokens in zip(table["test"], table["tokens"], strict=True)
    ]
    table = table.assign(
        study=np.where(table["test"] == "pp", "et", "et-decode"),
        left_out=fitted.left_out,
        inside=fitted.inside,
        roofline=[Roofline.of(device).total_seconds(calls) for calls in passes],
    )
    return Validation(fitted.devices, fitted.unknowns, table)
