"""Pipelines run one after another: their time, what it is owed to, and its interval."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cache, lru_cache
from statistics import NormalDist
from typing import NamedTuple
from zlib import crc32

import numpy as np

from kernelbook.device.device import UNITS, Device
from kernelbook.sim.packing import Packed, one_step_seconds

SAMPLES = 256
_QUANTILES = (np.arange(SAMPLES) + 0.5) / SAMPLES
_NORMAL = np.array([NormalDist().inv_cdf(quantile) for quantile in _QUANTILES])
_FEW_SEEDS = 4096
_EDGES = 0.1, 0.9  # of an 80% interval


class Interval(NamedTuple):
    value: float
    low: float
    high: float


@dataclass(frozen=True)
class Workload:
    calls: list[tuple[Packed, float]]  # each with its count

    def seconds(self, device: Device) -> float:
        return float(self.seconds_by_figure(device).sum())

    def seconds_by_figure(self, device: Device) -> np.ndarray:
        return np.sum([count * _seconds_by_figure(packed, device) for packed, count in self.calls], axis=0)

    def without_own_errors(self, device: Device) -> np.ndarray:
        """As `seconds_by_figure`, of the calls that have only the device's errors."""
        calls = (count * _seconds_by_figure(packed, device) for packed, count in self.calls if packed.pipes is None)
        return np.sum([np.zeros(len(device.timed)), *calls], axis=0)

    def shares(self, device: Device) -> dict[str, float]:
        """The fraction of the time owed to each figure, largest first."""
        owed = self.seconds_by_figure(device)
        shares = zip(device.timed, (owed / owed.sum()).tolist(), strict=True)
        return dict(sorted(((name, share) for name, share in shares if share > 1e-9), key=lambda s: -s[1]))

    def samples(self, device: Device) -> np.ndarray:
        """The time on each of the devices that the uncertain figures allow."""
        return np.sum([count * _samples(packed, device) for packed, count in self.calls], axis=0)


def owed_seconds(packed: Packed, costs: np.ndarray) -> np.ndarray:
    """The time owed to each figure, for one row of costs or several."""
    if packed.is_one_step:
        return one_step_seconds(packed, costs)
    from kernelbook.sim import simulator  # JAX takes a second to import

    return simulator.seconds_by_figure(packed, costs)


def _sampled_seconds(packed: Packed, costs: np.ndarray) -> np.ndarray:
    if packed.is_one_step:
        return one_step_seconds(packed, costs).sum(axis=1)
    from kernelbook.sim import simulator

    return simulator.sampled_seconds(packed, costs)


# The prompts of a sweep share most of their ops.
@lru_cache(maxsize=1024)
def _seconds_by_figure(packed: Packed, device: Device) -> np.ndarray:
    return owed_seconds(packed, device.costs())


@lru_cache(maxsize=1024)
def _samples(packed: Packed, device: Device) -> np.ndarray:
    samples = _sampled_seconds(packed, _sampled_costs(device))
    if packed.pipes is None:
        return samples
    # Its errors were found on kernels, and already contain the doubt about the figures.
    shared, own = packed.pipes.doubt
    rest = np.sqrt(max(shared**2 - np.var(np.log(samples)), 0))
    return samples * np.exp(
        rest * _draws(b"kernels") + own * _draws(packed.pipes.use.tobytes() + packed.after.tobytes())
    )


def _draws(key: bytes) -> np.ndarray:
    return _NORMAL[_order(_FEW_SEEDS + crc32(key) % _FEW_SEEDS)]


@cache
def _order(seed: int) -> np.ndarray:
    """Of `_QUANTILES`. That is repeatable, and steadier than as many random draws."""
    return np.random.RandomState(seed).permutation(SAMPLES)


def _own_figures(device: Device) -> list[str]:
    return [name for name in device.timed if name not in (device.extras or ())]


@lru_cache(maxsize=32)
def _sampled_costs(device: Device) -> np.ndarray:
    # A figure keeps its draws whatever extras are added, so that plans with and without them can be paired.
    draws = {name: _order(number) for number, name in enumerate(_own_figures(device), 1)}
    draws |= {name: _order(crc32(name.encode())) for name in device.extras or ()}
    fitted = {}
    if device.fit.figures:
        normal = _NORMAL[[draws[name] for name in device.fit.figures]]
        fitted = dict(zip(device.fit.figures, np.linalg.cholesky(device.fit.covariance) @ normal, strict=True))
    logs = np.tile(device.log_values(), (SAMPLES, 1))
    for column, name in zip(logs.T, device.timed, strict=True):
        figure = device.figures[name]
        if figure.range:
            low, high = np.log(np.multiply(figure.range, UNITS[figure.unit].scale))
            if name in fitted and figure.status == "fitted":
                # Time is linear in the costs, so figures that trade off in the fit do so in their costs.
                power = UNITS[figure.unit].power
                shift = power * np.log(np.maximum(1 + power * fitted[name], 1e-9))
                column[:] = np.clip(column + shift, low, high)
            else:  # log-uniform, with half on each side of the stated value
                column[:] = np.interp(_QUANTILES[draws[name]], [0, 0.5, 1], [low, column[0], high])
    return np.exp(logs @ device.exponents().T)


def swept_seconds(workload: Workload, device: Device, figure: str, values: np.ndarray) -> np.ndarray:
    """The time for each value of a figure that leaves the plans alone."""
    moved = np.isin(device.timed, [figure, *device.followers(figure)])
    padded = np.resize(values, -(-len(values) // SAMPLES) * SAMPLES)  # to a size that is already compiled
    logs = device.log_values() + np.log(padded / device.figures[figure].value)[:, None] * moved
    batches = np.exp(logs @ device.exponents().T).reshape(-1, SAMPLES, len(moved))
    times = [sum(n * _sampled_seconds(packed, costs) for packed, n in workload.calls) for costs in batches]
    return np.concatenate(times)[: len(values)]


def model_error(errors: dict[str, float], kind: str) -> np.ndarray:
    """A factor for each sample, spread as the model's `errors` on left-out cells of this kind are."""
    return np.exp(errors.get(kind, errors.get("all", 0)) * _NORMAL[_order(0)])


def interval(value: float, samples: np.ndarray) -> Interval:
    low, high = np.quantile(samples, _EDGES, method="nearest")
    return Interval(value, min(float(low), value), max(float(high), value))


def _spread(samples: np.ndarray, device: Device, kind: str, share: float = 1) -> np.ndarray:
    """The left-out errors already contain the doubt about the figures, so only the rest of them is added.

    They hold for this `share` of the time.
    """
    whole = share * device.fit.errors.get(kind, device.fit.errors.get("all", 0))
    rest = np.sqrt(max(whole**2 - np.var(np.log(samples)), 0))
    return samples * model_error({"all": rest}, "all")


def _with_errors(workload: Workload, device: Device, kind: str) -> np.ndarray:
    share = workload.without_own_errors(device).sum() / workload.seconds(device)
    return _spread(workload.samples(device), device, kind, share)


def time_of(workload: Workload, device: Device, kind: str = "all") -> Interval:
    time = interval(workload.seconds(device), _with_errors(workload, device, kind))
    # A load slows every peak at once, which independent draws of the parameters do not show.
    return time._replace(low=time.low / device.headroom())


def along(path: np.ndarray, device: Device, kind: str) -> Interval:
    """As `time_of`, for the work on a critical path that is taken to stay the same."""
    return interval(float(device.costs() @ path), _spread(_sampled_costs(device) @ path, device, kind))


def speedup(
    before: Workload, after: Workload, device: Device, kind: str = "all", changed: Device | None = None
) -> Interval:
    """How many times faster `after` is. `changed` is its device, if that differs.

    Both sides see the same draws of the figures. The model's error on left-out speedups comes from rewrites
    of whole kernels, so it counts for less when most of the time is owed alike on both sides.
    """
    changed = changed or device
    if _own_figures(device) != _own_figures(changed):
        return _between_devices(before, device, after, changed, kind)
    error = model_error(device.fit.speedup_errors, kind) ** _unlikeness(before, device, after, changed)
    ratios = before.samples(device) / after.samples(changed)
    gain = interval(before.seconds(device) / after.seconds(changed), ratios * error)
    # That error cannot turn round a change to the chip alone, or one that only takes work away.
    is_another_chip = any(changed.figures.get(name, own) != own for name, own in device.figures.items())
    if gain.low < 1 and ((is_another_chip and ratios.min() >= 1) or _only_spares(before, device, after, changed)):
        return gain._replace(low=min(gain.value, 1.0))
    if gain.high > 1 and ((is_another_chip and ratios.max() <= 1) or _only_spares(after, changed, before, device)):
        return gain._replace(high=max(gain.value, 1.0))
    return gain


def _unlikeness(before: Workload, device: Device, after: Workload, changed: Device) -> float:
    """From 0 to 1: how much of the device's error on speedups counts."""
    old, new = before.without_own_errors(device), after.without_own_errors(changed)
    owed = dict(zip(device.timed, old, strict=True))
    common = np.minimum([owed.get(name, 0) for name in changed.timed], new).sum()
    unshared = (old.sum() - common) / before.seconds(device) + (new.sum() - common) / after.seconds(changed)
    return float(np.sqrt(np.clip(unshared, 0, 1)))


def as_a_rival(rival: Workload, changed: Device, best: Workload, device: Device, error: float) -> np.ndarray:
    """Its samples, with an `error` on its speedup over the best that is drawn apart from any other rival's."""
    draws = _draws(b"".join(packed.fingerprint for packed, _ in rival.calls))
    is_another_design = [one.fingerprint for one, _ in rival.calls] != [one.fingerprint for one, _ in best.calls]
    return rival.samples(changed) * np.exp(
        is_another_design * error * _unlikeness(best, device, rival, changed) * draws
    )


def _only_spares(before: Workload, device: Device, after: Workload, changed: Device) -> bool:
    """Whether `after` takes the same steps, none of them more often and none at a higher cost."""
    if device.timed != changed.timed or (changed.costs() > device.costs()).any():
        return False
    spared: defaultdict[bytes, float] = defaultdict(float)
    for sign, workload in ((1, before), (-1, after)):
        for packed, count in workload.calls:
            spared[packed.fingerprint] += sign * count
    return min(spared.values()) > -1e-9


def _between_devices(before: Workload, device: Device, after: Workload, other: Device, kind: str) -> Interval:
    """Unlike devices share no figure and no error, so their draws are paired at random."""
    old = _with_errors(before, device, kind)
    new = np.random.RandomState(0).permutation(_with_errors(after, other, kind))
    return interval(before.seconds(device) / after.seconds(other), old / new)
