"""The tables that walk through the ET design, and the check of its kernels."""

from typing import Any

import pandas as pd

from kernelbook.book.et.case import Case
from kernelbook.chips.et import chip, chunked, gemm, pipelined, serial, striped
from kernelbook.design.plan import seconds_of
from kernelbook.design.running import run
from kernelbook.errors import InputError
from kernelbook.ops import reference
from kernelbook.ops.cpu import dots
from kernelbook.ops.weights import dequantize
from kernelbook.shapes import MulMat, ceil_div

# The code that the notebook shows, under names that outlive its place in the package.
SOURCES: dict[str, list[Any]] = {
    "dispatch": [chip.EtKernel.takes_gemv],
    "chunked": [chunked.Chunked.body, chunked.row_dot],
    "row dot": [striped.Striped.body, striped.accumulate, striped.sum_lanes],
    "serial": [serial.Serial.body, gemm.multiply],
    "pipelined": [
        pipelined.Pipelined.body,
        pipelined.Pipelined.consume_lone_tile,
        pipelined.Pipelined.consume_with_reuse,
        pipelined.Consumer.multiply_window,
        pipelined.Producer.transpose,
    ],
    "cpu": [dots.row_dots],
}


def products(case: Case, tokens: int) -> pd.DataFrame:
    """The matrix products of a prompt: rows, k, tokens, calls, and the weight bytes and FLOP of all the calls."""
    names = {shape: name for name, shape in case.shapes.items()} | {case.model.head[1:3]: "output"}
    rows = [
        (names.get((op.rows, op.k), "other"), op.rows, op.k, op.tokens, n, n * op.weight_bytes, n * op.flops)
        for op, n in case.ops(tokens).items()
        if isinstance(op, MulMat)
    ]
    return pd.DataFrame(rows, columns=["matrix", "rows", "k", "tokens", "calls", "bytes", "flops"])


def splits(case: Case) -> pd.DataFrame:
    """By shape, for each matrix kernel: its parts of k, and modelled ms at `tokens` and at `ubatch` (_full)."""
    rows = {}
    for name in case.tiled:
        row: dict[str, float] = {}
        for kernel in ("serial", "pipelined"):
            few, full = (case.plan(name, tokens, kernel=kernel) for tokens in (case.tokens, case.ubatch))
            assert isinstance(few.made_by, gemm.Gemm)
            row[f"{kernel}_parts"] = few.k_split
            row["windows"] = ceil_div(few.panels, few.choices().get("window", 1))
            row[kernel], row[f"{kernel}_full"] = (seconds_of(plan) * 1e3 for plan in (few, full))
        rows[name] = row
    return pd.DataFrame.from_dict(rows, "index")


def check(case: Case) -> pd.DataFrame:
    """Each kernel on each shape of the first layer: its error against float64, and the checker's findings."""
    rows = []
    for name in case.shapes:
        w = case.weight(name)
        runs = {1: ["chunked", "striped"]}
        if name in case.tiled:
            runs.setdefault(case.tokens, []).extend(["serial", "pipelined"])
        for tokens, kernels in runs.items():
            x = case.activation(name, tokens)
            expected = reference.mul_mat(dequantize(w), x)
            for kernel in kernels:
                plan = case.plan(name, tokens, kernel=kernel)
                findings = plan.check()
                for rule, message in findings:
                    if rule == "out-of-bounds":
                        raise InputError(f"the {kernel} kernel does not fit {case.device.name}: {message}")
                rows.append((name, kernel, reference.relative_error(run(plan, w, x), expected), len(findings)))
    return pd.DataFrame(rows, columns=["matrix", "kernel", "error", "findings"])
