"""Timing rivals fairly on a noisy machine."""

import time
from collections.abc import Callable, Collection, Mapping
from functools import partial
from statistics import median
from typing import Any

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_info

from kernelbook.device import host_peaks

_NAP_S, _WARM_UP_S, _ROUND_S = 0.01, 0.008, 0.02
_FAR_BEHIND = 3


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


def alternate(
    contenders: Mapping[str, Callable[[], Any]],
    rounds: int,
    calls: Mapping[str, int] | None = None,
    peers: Collection[str] = (),
) -> pd.DataFrame:
    """Time the contenders in turn. Gives what `judged` does, for one of each one's `calls`.

    After two rounds, any of `peers` that is far behind another sits out the rest.
    """
    return judged(partial(_rounds, contenders, rounds, calls, peers))


def _rounds(
    contenders: Mapping[str, Callable[[], Any]], rounds: int, calls: Mapping[str, int] | None, peers: Collection[str]
) -> dict[str, list[float]]:
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for round in range(rounds):
        least = {name: min(seconds[name]) for name in peers if round >= 2}
        for name, call in contenders.items():
            if name not in least or least[name] < _FAR_BEHIND * min(least.values()):
                _wait_for_quiet()
                _mean_seconds(call, _WARM_UP_S)
                seconds[name].append(_mean_seconds(call, _ROUND_S) / (calls[name] if calls else 1))
    return seconds


def judged(time_rounds: Callable[[], dict[str, list[float]]]) -> pd.DataFrame:
    """By contender: the median and quartiles of its rounds, and the `disturbance`, which is empty on a quiet machine.

    Rounds that disagree are timed again, but other processes are not waited for.
    """
    for _ in range(host_peaks.ATTEMPTS):
        before = host_peaks.clocks()
        seconds = time_rounds()
        taken, rounds = before.taken_since(), max(map(len, seconds.values()))
        spread = max(median(own) / min(own) for own in seconds.values() if len(own) == rounds)
        disturbance = host_peaks.disturbance_of(taken, spread)
        if not disturbance or host_peaks.disturbance_of(taken):
            break
    rows = {name: np.quantile(own, [0.5, 0.25, 0.75]) for name, own in seconds.items()}
    table = pd.DataFrame.from_dict(rows, "index", columns=["seconds", "low", "high"])
    return table.assign(disturbance=disturbance or "")


def blas() -> str:
    """What NumPy's is."""
    pools = [pool for pool in threadpool_info() if pool["user_api"] == "blas"]
    pool: dict[str, Any] = next((pool for pool in pools if "numpy" in pool["filepath"]), pools[0] if pools else {})
    library = f"{pool.get('internal_api', 'unknown')} {pool.get('version', '')}"
    return f"{library} with {pool.get('architecture', 'its own')} kernels on {pool.get('num_threads')} threads"
