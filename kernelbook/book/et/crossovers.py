"""The pull request's open question: which kernel should take how many tokens?"""

from collections import Counter
from typing import Any

import numpy as np
import pandas as pd

from kernelbook.book.et.case import Case
from kernelbook.models.pricing import price, workload
from kernelbook.shapes import AnyOp, MulMat
from kernelbook.sim.workload import Workload, interval, model_error

TOKENS = (*range(1, 9), 12, *range(16, 192, 16), *range(192, 256, 32), *range(256, 513, 64))
_ALWAYS = 1 << 30
# By way of the dispatch rule, so that a shape which the matrix engine cannot take still goes to the GEMV.
_KERNELS: dict[str, dict[str, Any]] = {
    "striped": {"gemv_max_tokens": _ALWAYS},
    "serial": {"gemv_max_tokens": 0, "serial_max_tokens": _ALWAYS},
    "pipelined": {"gemv_max_tokens": 0},
}


def _workloads(case: Case, shapes: Counter[tuple[int, int]]) -> dict[str, list[Workload]]:
    batches: list[dict[AnyOp, int]] = [{MulMat(*shape, tokens): n for shape, n in shapes.items()} for tokens in TOKENS]
    return {
        kernel: [workload(price(calls, case.device, overrides=tuple(overrides.items()))) for calls in batches]
        for kernel, overrides in _KERNELS.items()
    }


def _all_layers(case: Case) -> Counter[tuple[int, int]]:
    return Counter((matrix.rows, matrix.k) for layer in case.model.layers for matrix in layer.matrices)


def kernel_times(case: Case) -> pd.DataFrame:
    """By tokens: each kernel's modelled seconds for the matrix products of all the layers."""
    workloads = _workloads(case, _all_layers(case))
    seconds = {kernel: [work.seconds(case.device) for work in works] for kernel, works in workloads.items()}
    return pd.DataFrame(seconds, pd.Index(TOKENS, name="tokens"))


def _best_limit(ratios: np.ndarray) -> np.ndarray:
    """The limit that loses least over the sweep, from (tokens, ...) ratios of a kernel's time to its rival's."""
    losses = np.cumsum(np.log(np.concatenate([np.ones_like(ratios[:1]), ratios])), axis=0)
    return np.array([0, *TOKENS])[losses.argmin(axis=0)]


def _words(limit: int) -> str:
    return f"{limit} or more" if limit == TOKENS[-1] else str(limit)


def _up_to(tokens: int) -> str:
    return f"up to {tokens} tokens" if tokens > 1 else f"up to {tokens} token"


def rule(limit: pd.Series) -> str:
    """A row of `thresholds` as a dispatch rule in words."""
    parts = []
    if limit.gemv:
        parts.append(f"{_up_to(limit.gemv)} to the GEMV")
    if limit.serial > limit.gemv:
        parts.append(f"{_up_to(limit.serial)} to the old GEMM")
    if max(limit.gemv, limit.serial) == TOKENS[-1]:
        return ", ".join([*parts, "and finds no size up to there at which the new GEMM wins"])
    return ", ".join([*parts, "and the rest to the new GEMM"]) if parts else "everything to the new GEMM"


def _limit_columns(name: str, ratios: np.ndarray, errors: np.ndarray) -> dict[str, int | str]:
    """From a kernel's time over its rival's. Column 0 is for the device as fitted, and the rest are for its samples."""
    as_fitted = float(_best_limit(ratios[:, 0]))
    sampled = _best_limit(ratios[:, 1:] * errors)
    best, low, high = map(int, interval(as_fitted, sampled))
    text = f"{_words(best)} ({low} to {_words(high)})" if low < high else _words(best)
    return {name: best, f"{name}_low": low, f"{name}_high": high, f"{name}_text": text}


def thresholds(case: Case) -> pd.DataFrame:
    """For all layers and for each shape, the most tokens that a kernel should take, with _low, _high and _text.

    `gemv_alone` is the GEMV's limit with only the pipelined kernel above it, `gemv` its limit with the serial
    kernel kept, and `serial` the serial kernel's. The sweep ends at 512 tokens.
    """
    device = case.device
    errors = model_error(device.fit.speedup_errors, "all")
    prefill_errors = model_error(device.fit.speedup_errors, "prefill")
    groups = {"all layers": _all_layers(case)} | {name: Counter([shape]) for name, shape in case.shapes.items()}
    rows = {}
    for name, shapes in groups.items():
        times = {
            kernel: np.array([[work.seconds(device), *work.samples(device)] for work in works])
            for kernel, works in _workloads(case, shapes).items()
        }
        better_gemm = np.minimum(times["serial"], times["pipelined"])
        rows[name] = {
            **_limit_columns("gemv_alone", times["striped"] / times["pipelined"], errors),
            **_limit_columns("gemv", times["striped"] / better_gemm, errors),
            **_limit_columns("serial", times["serial"] / times["pipelined"], prefill_errors),
        }
    return pd.DataFrame.from_dict(rows, "index")
