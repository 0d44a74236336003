"""Fitting a device's `fitted` figures to measurements, and judging the fit on the ones left out."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import combinations
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares

from kernelbook.cost import simulator
from kernelbook.cost.device import UNITS, Device, Fit
from kernelbook.cost.workload import Workload

# How far a measurement may be from a good model. It weighs the data against the pull toward the
# middle of each range, which holds a figure that no measurement determines.
_NOISE = 0.05
_MOST_PASSES = 12


class Observation(NamedTuple):
    workload: Workload
    seconds: float
    configuration: Hashable  # observations that share one, such as a before and an after, are left out together
    kind: str  # such as prefill or decode: the model may be better at one than at another


@dataclass(frozen=True)
class Fitted:
    device: Device  # fitted to every observation
    left_out: np.ndarray  # each observation's seconds, from a fit that never saw its configuration


class _Problem:
    """Unknowns are the logarithms of the fitted figures. Their present values are never read."""

    def __init__(self, device: Device, observations: Sequence[Observation]) -> None:
        self.names = [name for name in device.timed if device.figures[name].status == "fitted"]
        self.columns = [device.timed.index(name) for name in self.names]
        self.scales = np.array([UNITS[device.figures[name].unit].scale for name in self.names])
        self.low, self.high = np.log(np.array([device.figures[name].range for name in self.names]).T * self.scales)
        self.middle, self.spread = (self.low + self.high) / 2, (self.high - self.low) / np.sqrt(12)
        self.logs, self.exponents = device.log_values(), device.exponents()
        self.observations = observations
        self.measured = np.array([observation.seconds for observation in observations])
        self.first_paths = self.paths(self.middle)

    def costs(self, unknowns: np.ndarray) -> np.ndarray:
        logs = self.logs.copy()
        logs[self.columns] = unknowns
        return np.exp(self.exponents @ logs)

    def paths(self, unknowns: np.ndarray) -> np.ndarray:
        """(observations, figures): the work on each one's critical path."""
        costs = self.costs(unknowns)
        path = cache(lambda packed: simulator.seconds_by_figure(packed, costs) / costs)
        return np.array([sum(n * path(packed) for packed, n in seen.workload.calls) for seen in self.observations])

    def residuals(self, unknowns: np.ndarray, paths: np.ndarray, used: np.ndarray) -> np.ndarray:
        errors = np.log(paths @ self.costs(unknowns) / self.measured)[used]
        return np.concatenate([errors / _NOISE, (unknowns - self.middle) / self.spread])

    def solve(self, used: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Time is linear in the costs while the critical paths hold, so fit to those and find them again."""
        unknowns, paths, tried = self.middle, self.first_paths, []
        for _ in range(_MOST_PASSES):
            bounds = self.low, self.high
            unknowns = least_squares(self.residuals, unknowns, bounds=bounds, args=(paths, used)).x
            assumed, paths = paths, self.paths(unknowns)
            tried.append((np.sum(self.residuals(unknowns, paths, used) ** 2), unknowns, paths))
            costs = self.costs(unknowns)
            if np.allclose((assumed @ costs)[used], (paths @ costs)[used], rtol=1e-5, atol=0):
                break
        return min(tried, key=lambda attempt: attempt[0])[1:]


def fit(device: Device, observations: Sequence[Observation]) -> Fitted:
    problem = _Problem(device, observations)
    left_out = np.empty(len(observations))
    for configuration in dict.fromkeys(observation.configuration for observation in observations):
        out = np.array([observation.configuration == configuration for observation in observations])
        unknowns, paths = problem.solve(~out)
        left_out[out] = (paths @ problem.costs(unknowns))[out]
    misses = np.log(left_out / problem.measured)
    of_times = [(seen.kind, miss) for seen, miss in zip(observations, misses, strict=True)]
    of_speedups = [
        (a.kind, misses[i] - misses[j])
        for (i, a), (j, b) in combinations(enumerate(observations), 2)
        if a.configuration == b.configuration
    ]

    unknowns, paths = problem.solve(np.ones(len(observations), bool))
    owed = paths * problem.costs(unknowns)
    slopes = (owed / owed.sum(axis=1, keepdims=True) @ problem.exponents)[:, problem.columns]
    scatter = np.sum(np.log(owed.sum(axis=1) / problem.measured) ** 2) / max(len(observations) - len(unknowns), 1)
    covariance = np.linalg.inv(slopes.T @ slopes / max(scatter, _NOISE**2) + np.diag(problem.spread**-2))

    figures = dict(device.figures)
    for name, value in zip(problem.names, np.exp(unknowns) / problem.scales, strict=True):
        figures[name] = figures[name].model_copy(update={"value": _rounded(value)})
    rows = tuple(tuple(map(_rounded, row)) for row in covariance)
    errors = {"errors": _by_kind(of_times), "speedup_errors": _by_kind(of_speedups)}
    summary = Fit(figures=tuple(problem.names), covariance=rows, **errors)
    return Fitted(device.model_copy(update={"figures": figures, "fit": summary}), left_out)


def _by_kind(misses: list[tuple[str, float]]) -> dict[str, float]:
    groups: dict[str, list[float]] = {}
    for kind, miss in misses:
        for name in ("all", kind):
            groups.setdefault(name, []).append(miss)
    return {name: _rounded(np.sqrt(np.mean(np.square(group)))) for name, group in groups.items()}


def _rounded(value: float) -> float:
    return float(f"{value:.4g}")
