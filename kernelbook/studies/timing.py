"""Timing rivals fairly on a noisy machine."""

import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from kernelbook.ops.reference import relative_error

TOLERANCE = 1e-5
_NAP_S, _WARM_UP_S, _ROUND_S = 0.01, 0.008, 0.02


def _wait_for_quiet() -> None:
    """Thread pools spin after a call (OpenBLAS's for 0.1 s), and would take a core from the next contender."""
    for _ in range(50):
        used = time.process_time()
        time.sleep(_NAP_S)
        if time.process_time() - used < _NAP_S / 10:
            return


def _mean_seconds(call: Callable[[], Any], duration: float) -> float:
    start, calls = time.perf_counter(), 0
    while not calls or time.perf_counter() - start < duration:
        call()
        calls += 1
    return (time.perf_counter() - start) / calls


def race(contenders: Mapping[str, Callable[[], Any]], expected: np.ndarray, rounds: int) -> pd.DataFrame:
    """Check each contender's result, then time them in turn. Gives the median and quartiles over rounds."""
    for name, call in contenders.items():
        if (error := relative_error(call(), expected)) > TOLERANCE:
            raise ArithmeticError(f"{name} is wrong, by a relative error of {error:.1e}, so it was not timed")
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, call in contenders.items():
            _wait_for_quiet()
            _mean_seconds(call, _WARM_UP_S)
            seconds[name].append(_mean_seconds(call, _ROUND_S))
    table = pd.DataFrame(seconds).quantile([0.5, 0.25, 0.75]).T
    return table.set_axis(["seconds", "low", "high"], axis="columns")
