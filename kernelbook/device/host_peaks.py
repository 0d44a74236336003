"""Measuring this machine's peaks, and judging whether it was quiet meanwhile."""

import os
import time
from collections.abc import Callable
from functools import partial
from os import times
from statistics import median
from typing import Any, NamedTuple

from kernelbook.errors import InputError

ROUNDS = 9
ATTEMPTS = 3  # a passing disturbance is over by the next one
_READ_BYTES = 1 << 30  # far more than any cache holds
_MOST_SPREAD = 1.3  # of a peak's best round over its median one
_MOST_TAKEN = 0.15  # of the time of this process's cores, by anything else
_LEAST_DOUBT, _MOST_DOUBT = 2, 20  # the factor by which a true peak may exceed a disturbed one
_WAITING = 1.5  # a call may lose this much more than others take, because it waits for its slowest thread


class Peak(NamedTuple):
    """A parameter of the device, and how it is measured."""

    name: str
    unit: str
    method: str


BANDWIDTH = Peak("dram_bandwidth", "GB/s", "A plain read")
FLOAT_RATE = Peak("peak_rate", "GFLOP/s", "f32 multiply-adds")
INTEGER_RATE = Peak("matrix_rate", "GFLOP/s", "int8 dots")
_NARROW_RATE = Peak("", "GFLOP/s", "f32 multiply-adds in vectors of half the width")
_WIDE_GAIN = 1.4  # wide vectors that gain less over those run at half the pace


class Measurement(NamedTuple):
    rates: dict[Peak, list[float]]  # of each round, in the peak's unit
    taken: float  # the share of the cores' time that went to other processes
    architecture: str = ""  # as in `data/backends/common.toml`, if it is one of those

    @property
    def spread(self) -> float:
        return max(max(rates) / median(rates) for rates in self.rates.values())

    @property
    def disturbance(self) -> str | None:
        return disturbance_of(self.taken, self.spread)

    @property
    def doubt(self) -> float:
        """How many times higher the true peaks may be, if there was a disturbance."""
        left = max(1 - self.taken, 1 / _MOST_DOUBT)
        return min(max(_LEAST_DOUBT, self.spread, _WAITING / left), _MOST_DOUBT)


class _Probe(NamedTuple):
    call: Callable[[], Any]
    work: int  # bytes or operations


class Clocks(NamedTuple):
    """In seconds, summed over the cores that this process may use."""

    passed: float
    busy: float
    own: float

    def taken_since(self) -> float:
        """The share of the cores' time that has gone to other processes."""
        now = clocks()
        others = (now.busy - self.busy) - (now.own - self.own)
        return min(max(others / (now.passed - self.passed), 0), 1)


def disturbance_of(taken: float, spread: float = 1) -> str | None:
    """Why timings cannot be trusted, if they cannot. Under a steady load the rounds agree, and are all slow."""
    if taken > _MOST_TAKEN:
        return f"other processes took {taken:.0%} of its cores' time"
    if spread > _MOST_SPREAD:
        return f"its best round was {spread:.1f} times as fast as its median one"
    return None


def measure() -> Measurement:
    """The first attempt that is quiet, or else the least disturbed."""
    probes = _probes()
    attempts = []
    for _ in range(ATTEMPTS):
        attempt = _attempt(probes)
        if not attempt.disturbance:
            return attempt
        attempts.append(attempt)
    return min(attempts, key=lambda attempt: attempt.doubt)


def _probes() -> dict[Peak, _Probe]:
    """They are compiled already, so that no round includes that."""
    import jax
    import numpy as np
    import psutil

    from kernelbook.ops.cpu import bridge, peaks

    if reason := bridge.refusal():
        raise InputError(f"this machine cannot be measured, since {reason}: write a device file for it")
    size = min(_READ_BYTES, psutil.virtual_memory().available // 4)
    data = jax.device_put(np.ones(size // 256 * 64, np.float32))
    probes = {
        BANDWIDTH: _Probe(partial(jax.jit(peaks.read), data, data[:1]), data.nbytes),
        FLOAT_RATE: _Probe(jax.jit(partial(peaks.multiply, False)), peaks.operations(False)),
        INTEGER_RATE: _Probe(jax.jit(partial(peaks.multiply, True)), peaks.operations(True)),
    }
    if peaks.LANES == 16:
        probes[_NARROW_RATE] = _Probe(jax.jit(partial(peaks.multiply, False, 8)), peaks.operations(False, 8))
    for probe in probes.values():
        probe.call().block_until_ready()
    return probes


def _attempt(probes: dict[Peak, _Probe]) -> Measurement:
    """The probes take turns, so that a short disturbance cannot slow every round of one of them."""
    rates: dict[Peak, list[float]] = {peak: [] for peak in probes}
    before = clocks()
    for _ in range(ROUNDS):
        for peak, probe in probes.items():
            rates[peak].append(probe.work / _seconds(probe) / 1e9)
    taken = before.taken_since()
    narrow = rates.pop(_NARROW_RATE, None)
    return Measurement(rates, taken, _architecture(max(rates[FLOAT_RATE]) / max(narrow) if narrow else 1))


def _architecture(gain_of_wide_vectors: float) -> str:
    from kernelbook.ops.cpu.vector import target

    if target.ARM:
        return "i8mm" if target.I8MM else "neon"
    if target.LANES == 16:
        is_whole = gain_of_wide_vectors > _WIDE_GAIN
        return "amx" if "amx-int8" in target.FEATURES else "avx512" if is_whole else "avx512-half"
    return "" if target.LANES < 8 else "avx-vnni" if target.VNNI else "avx2"


def _seconds(probe: _Probe) -> float:
    start = time.perf_counter()
    probe.call().block_until_ready()
    return time.perf_counter() - start


def clocks() -> Clocks:
    import psutil

    cores = psutil.cpu_times(percpu=True)
    if hasattr(os, "sched_getaffinity"):
        # A container may number the cores that it shows otherwise than the system does.
        allowed = os.sched_getaffinity(0)
        cores = [cores[number] for number in allowed] if max(allowed) < len(cores) else cores
    # "steal" is what a hypervisor gave to other machines. Each system has only some of these.
    kinds = ("user", "nice", "system", "irq", "softirq", "steal")
    busy = sum(getattr(core, kind, 0) for core in cores for kind in kinds)
    children = times().children_user + times().children_system  # such as a peer that the benchmark has run
    return Clocks(time.perf_counter() * len(cores), busy, time.process_time() + children)
