"""The tables that walk through the Hexagon design, and the check of its kernels."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from kernelbook.book.hexagon.case import BigOp, Case
from kernelbook.catalogue import load_device, plan
from kernelbook.chips.hexagon import hmx_attention, hmx_product, layouts, solvers
from kernelbook.design.plan import VARIANTS
from kernelbook.design.running import run
from kernelbook.errors import InputError
from kernelbook.fit import studies
from kernelbook.models.matrix import Matrix
from kernelbook.ops import reference
from kernelbook.ops.weights import dequantize, from_bytes, stored_rows
from kernelbook.shapes import FlashAttn, MulMatId

# The code that the notebook shows, under names that outlive its place in the package.
SOURCES: dict[str, list[Any]] = {
    "layout": [layouts.product_before, layouts.product_after],
    "solver": [solvers.chunk_cost, solvers.solve_chunk],
    "product": [hmx_product.pipelined_before, hmx_product.pipelined_after],
    "attention": [hmx_attention.pipelined_before, hmx_attention.pipelined_after],
}
_CHECKED_ROWS, _CHECKED_EXPERTS = 1024, 8


def devices() -> pd.DataFrame:
    """The bundled Hexagon devices by name: their title, and the value of each figure."""
    loaded = [load_device(name) for name in studies.HEXAGONS]
    rows = {d.name: {"title": d.title} | {name: figure.value for name, figure in d.figures.items()} for d in loaded}
    return pd.DataFrame.from_dict(rows, "index").sort_values(["arch", "peak_rate"])


def kernels(case: Case, names: Iterable[str], prompts: Iterable[int]) -> pd.DataFrame:
    """By name, with a column for each number of tokens: the kernel that runs."""
    prompts = list(prompts)
    return pd.DataFrame.from_dict({name: {n: case.plan(name, n).kernel for n in prompts} for name in names}, "index")


def sizes(case: Case) -> pd.DataFrame:
    """By name, for the ops that run on HMX: the solver's choice as text, and its bytes, before and after."""
    rows: dict[str, dict[str, Any]] = {}
    for name in case.parts:
        for variant in VARIANTS:
            made = case.plan(name, case.tokens, variant)
            if made.kernel.startswith("hmx") and not isinstance(made.op, MulMatId):
                choice = " × ".join(str(size) for size in list(made.choices().values())[:2])
                rows.setdefault(name, {}).update({variant: choice, f"{variant}_bytes": made.local_bytes})
    columns = [*VARIANTS, *(f"{variant}_bytes" for variant in VARIANTS)]
    return pd.DataFrame.from_dict(rows, "index", columns=columns).dropna()


def example(
    case: Case, name: str, tokens: int, rows: int = _CHECKED_ROWS, kv: int = 0
) -> tuple[BigOp, tuple[Any, ...], dict[str, Any], np.ndarray]:
    """The op, cut to `rows` or `kv`; its arguments and options; and its result in float64."""
    op, matrix, random = case.op(name, tokens, case.tokens - tokens), case.parts[name], np.random.default_rng(case.seed)
    if isinstance(op, FlashAttn):
        op = replace(op, kv=kv or op.kv)
        q = random.standard_normal((op.heads, tokens, op.dk), np.float32)
        k, v = (random.standard_normal((op.kv_heads, op.kv, size)).astype(np.float16) for size in (op.dk, op.dv))
        mask = np.where(np.tri(tokens, op.kv, (kv or case.tokens) - tokens), 0, -np.inf).astype(np.float16)
        options: dict[str, Any] = {"sinks": random.standard_normal(op.heads, np.float32)} if op.sinks else {}
        return op, (q, k, v, mask), options, reference.flash_attn_ext(q, k, v, mask, **options)
    assert isinstance(matrix, Matrix)
    op = replace(op, rows=min(op.rows, rows))
    if isinstance(op, MulMatId):
        op = replace(op, rows=op.rows // 4, experts=min(op.experts, max(_CHECKED_EXPERTS, op.used)))
        w = case.values(matrix._replace(rows=op.rows, experts=op.experts))
        x = random.standard_normal((tokens, op.inputs // tokens, op.k), np.float32)
        ids = random.random((tokens, op.experts)).argsort()[:, : op.used]
        return op, (w, x, ids), {}, reference.mul_mat_id(dequantize(w), x, ids)
    w = from_bytes(stored_rows(case.values(matrix._replace(rows=op.rows)))[: op.rows], matrix.type, (op.rows, op.k))
    x = random.standard_normal((tokens, op.k), np.float32)
    return op, (w, x), {}, reference.mul_mat(dequantize(w), x)


def check(case: Case, names: Iterable[str]) -> pd.DataFrame:
    """Each op on HMX with the case's tokens, and on HVX with one: its NMSE against float64, and the findings."""
    rows = []
    for name in names:
        for tokens in dict.fromkeys([case.tokens, 1]):
            op, arrays, options, expected = example(case, name, tokens)
            plans = [plan(op, case.device, variant=variant) for variant in VARIANTS]
            if tokens == 1:  # the pull request leaves the HVX kernels' arithmetic alone
                plans = plans[1:]
                if isinstance(op, FlashAttn) and plans[0].kernel.startswith("hmx"):
                    plans.append(plan(op, case.device, kernel="hvx"))
            for made in plans:
                if made.kernel == "cpu":
                    raise InputError(f"no kernel of {case.device.name} takes {op}: {made.refused[-1][1]}")
                error = reference.nmse(run(made, *arrays, **options), expected)
                rows.append((name, tokens, made.variant, made.kernel, error, len(made.check())))
    return pd.DataFrame(rows, columns=["op", "tokens", "variant", "kernel", "nmse", "findings"])
