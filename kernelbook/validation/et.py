"""The ET cost model against the published prefill and decode rates of Llama-3.2-1B in f32."""

from collections import Counter
from functools import cache

import numpy as np
import pandas as pd

from kernelbook.cost import fitting
from kernelbook.cost.device import Device
from kernelbook.cost.roofline import Roofline
from kernelbook.designs import load_device
from kernelbook.models import load_model
from kernelbook.models.passes import micro_batches, prompt_ops
from kernelbook.models.pricing import price, workload
from kernelbook.models.setup import covers
from kernelbook.models.shapes import Model
from kernelbook.shapes import Op
from kernelbook.validation.scoring import KINDS, Validation, left_out_line, measurements

DEVICE, MODEL = "et-soc-1", "llama-3.2-1b"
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
    """Ten prefill cells and two of decode. The decode rows differ only in length, so each five make one cell."""
    rows = measurements(DEVICE).query("use == 'fit'")
    rows = rows.assign(tokens=rows["tokens"].where(rows["test"] == "pp", 1))
    table = rows.groupby(["test", "tokens", "variant"], sort=False, as_index=False)["tokens_per_s"].median()
    return table.assign(published=table["tokens"] / table["tokens_per_s"])


def ops_of(model: Model, test: str, tokens: int, ubatch: int = UBATCH) -> Counter[Op]:
    return prompt_ops(model, tokens, ubatch=ubatch, depth=DECODE_DEPTH if test == "tg" else 0)


def observations(device: Device) -> list[fitting.Observation]:
    """Before and after are left out together, so that a left-out speedup has seen neither of its ends."""
    model = load_model(MODEL)
    return [
        fitting.Observation(
            workload(price(ops_of(model, test, tokens), device, variant)),
            seconds,
            (test, tokens),
            KINDS[test],
            0,
            covers(model, KINDS[test]),
            variant,
        )
        for test, tokens, variant, seconds in cells()[["test", "tokens", "variant", "published"]].to_numpy()
    ]


def _naive(table: pd.DataFrame) -> pd.DataFrame:
    """For prefill, the better of two straight lines. For decode, with one cell a side, no change."""
    prefill, decode = table[table["test"] == "pp"], table[table["test"] == "tg"]
    lines = {}
    for rule, fixed in {
        "a straight line in tokens": lambda tokens: 1,
        "a straight line in tokens and micro-batches": lambda tokens: len(micro_batches(tokens, UBATCH)),
    }.items():
        lines[rule] = pd.concat(
            pd.Series(
                left_out_line(np.array([[fixed(n), n] for n in side["tokens"]]), side["published"].to_numpy()),
                side.index,
            )
            for _, side in prefill.groupby("variant")
        )
    best = min(lines, key=lambda rule: (prefill["published"] / lines[rule] - 1).abs().mean())
    unchanged = pd.Series(decode["published"].to_numpy()[::-1], decode.index)
    rules = np.where(table["test"] == "pp", best, "no change")
    return table.assign(naive=pd.concat([lines[best], unchanged]), naive_rule=rules)


@cache
def validate() -> Validation:
    device, model, table = load_device(DEVICE), load_model(MODEL), _naive(cells())
    fitted, roofline = fitting.fit([device], observations(device), only=FITTED), Roofline.of(device)
    table["study"] = np.where(table["test"] == "pp", "et", "et-decode")
    table["left_out"], table["inside"] = fitted.left_out, fitted.inside
    table["roofline"] = [
        roofline.total_seconds(ops_of(model, test, tokens))
        for test, tokens in zip(table["test"], table["tokens"], strict=True)
    ]
    return Validation(fitted.devices, fitted.unknowns, table)
