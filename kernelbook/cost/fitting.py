"""Fitting devices' `fitted` figures to measurements, and judging the fit on the ones left out."""

from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass
from functools import cache, partial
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
_SETTLED = 2e-4  # the relative change in every time below which another pass is not worth it


class Observation(NamedTuple):
    workload: Workload
    seconds: float
    configuration: Hashable  # observations that share one, such as a before and an after, are left out together
    kind: str  # such as prefill or decode: the model may be better at one than at another
    device: int = 0  # its place among the devices


@dataclass(frozen=True)
class Fitted:
    devices: list[Device]  # fitted to every observation
    unknowns: int
    left_out: np.ndarray  # each observation's seconds, from a fit that never saw its configuration


class _Problem:
    """Unknowns are the logarithms of the fitted figures. Their present values are never read."""

    def __init__(self, devices: Sequence[Device], observations: Sequence[Observation], shared: Collection[str]) -> None:
        keys: dict[tuple[int | None, str], int] = {}
        self.unknown_of = [
            {
                name: keys.setdefault((None if name in shared else number, name), len(keys))
                for name, figure in device.figures.items()
                if figure.status == "fitted" and name in device.timed
            }
            for number, device in enumerate(devices)
        ]
        figures = [devices[number or 0].figures[name] for number, name in keys]
        self.scales = np.array([UNITS[figure.unit].scale for figure in figures])
        self.low, self.high = np.log(np.array([figure.range for figure in figures]).T * self.scales)
        self.middle, self.spread = (self.low + self.high) / 2, (self.high - self.low) / np.sqrt(12)
        # For each observation, the logarithms of its device's costs are `fixed + slopes @ unknowns`.
        fixed, slopes = [], []
        for device, unknown_of in zip(devices, self.unknown_of, strict=True):
            picks = np.array([np.arange(len(keys)) == unknown_of.get(name) for name in device.timed])
            fixed.append(device.exponents() @ np.where(picks.any(axis=1), 0, device.log_values()))
            slopes.append(device.exponents() @ picks)
        self.fixed, self.slopes = (np.array(terms)[[seen.device for seen in observations]] for terms in (fixed, slopes))
        self.observations = observations
        self.measured = np.array([seen.seconds for seen in observations])

    def costs(self, unknowns: np.ndarray) -> np.ndarray:
        return np.exp(self.fixed + self.slopes @ unknowns)

    def paths(self, fits: np.ndarray) -> np.ndarray:
        """(fits, observations, figures): the work on each critical path."""
        all_costs = np.stack([self.costs(unknowns) for unknowns in fits], axis=1)
        costs = {seen.device: own for seen, own in zip(self.observations, all_costs, strict=True)}
        path = cache(lambda packed, device: simulator.seconds_by_figure(packed, costs[device]) / costs[device])
        sums = [sum(n * path(packed, seen.device) for packed, n in seen.workload.calls) for seen in self.observations]
        return np.stack(sums, axis=1)

    def seconds(self, unknowns: np.ndarray, paths: np.ndarray) -> np.ndarray:
        return (paths * self.costs(unknowns)).sum(axis=1)

    def sensitivity(self, unknowns: np.ndarray, paths: np.ndarray) -> np.ndarray:
        """(observations, unknowns): the slope of the logarithm of each time."""
        owed = paths * self.costs(unknowns)
        return np.einsum("of,ofu->ou", owed / owed.sum(axis=1, keepdims=True), self.slopes)

    def residuals(self, paths: np.ndarray, used: np.ndarray, unknowns: np.ndarray) -> np.ndarray:
        errors = np.log(self.seconds(unknowns, paths) / self.measured)[used]
        return np.concatenate([errors / _NOISE, (unknowns - self.middle) / self.spread])

    def jacobian(self, paths: np.ndarray, used: np.ndarray, unknowns: np.ndarray) -> np.ndarray:
        return np.concatenate([self.sensitivity(unknowns, paths)[used] / _NOISE, np.diag(1 / self.spread)])

    def solve(self, folds: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each row of `folds`, which marks the observations to use: the unknowns, and their paths.

        Time is linear in the costs while the critical paths hold, so fit to those and find them again.
        The folds share each call of the simulator, and nothing else.
        """
        fits = np.tile(self.middle, (len(folds), 1))
        paths, unsettled = self.paths(fits), set(range(len(folds)))
        tried: list[list[tuple[float, np.ndarray, np.ndarray]]] = [[] for _ in folds]
        for _ in range(_MOST_PASSES):
            for n in unsettled:
                residuals, jacobian = (partial(f, paths[n], folds[n]) for f in (self.residuals, self.jacobian))
                fits[n] = least_squares(residuals, fits[n], jacobian, (self.low, self.high)).x
            assumed, paths = paths, self.paths(fits)
            for n in sorted(unsettled):
                tried[n].append((np.sum(self.residuals(paths[n], folds[n], fits[n]) ** 2), fits[n].copy(), paths[n]))
                change = self.seconds(fits[n], assumed[n]) / self.seconds(fits[n], paths[n]) - 1
                if np.abs(change[folds[n]]).max() < _SETTLED:
                    unsettled.remove(n)
            if not unsettled:
                break
        return [min(attempts, key=lambda attempt: attempt[0])[1:] for attempts in tried]


def fit(devices: Sequence[Device], observations: Sequence[Observation], shared: Collection[str] = ()) -> Fitted:
    """The devices have the same figures, and those named `shared` take one value on all."""
    problem = _Problem(devices, observations, shared)
    configurations = dict.fromkeys(seen.configuration for seen in observations)
    outs = np.array([[seen.configuration == one for seen in observations] for one in configurations])
    *partial_fits, (unknowns, paths) = problem.solve(np.array([*~outs, np.ones(len(observations), bool)]))
    left_out = (outs * [problem.seconds(*one) for one in partial_fits]).sum(axis=0)
    misses = np.log(left_out / problem.measured)
    of_times = [(seen.kind, miss) for seen, miss in zip(observations, misses, strict=True)]
    of_speedups = [
        (a.kind, misses[i] - misses[j])
        for (i, a), (j, b) in combinations(enumerate(observations), 2)
        if (a.configuration, a.kind) == (b.configuration, b.kind)
    ]
    errors = {"errors": _by_kind(of_times), "speedup_errors": _by_kind(of_speedups)}

    slopes, spare = problem.sensitivity(unknowns, paths), max(len(observations) - len(unknowns), 1)
    scatter = np.sum(np.log(problem.seconds(unknowns, paths) / problem.measured) ** 2) / spare
    covariance = np.linalg.inv(slopes.T @ slopes / max(scatter, _NOISE**2) + np.diag(problem.spread**-2))

    values, fitted = np.exp(unknowns) / problem.scales, []
    for device, own in zip(devices, problem.unknown_of, strict=True):
        figures = dict(device.figures)
        for name, unknown in own.items():
            figures[name] = figures[name].model_copy(update={"value": _rounded(values[unknown])})
        rows = tuple(tuple(_rounded(covariance[a, b]) for b in own.values()) for a in own.values())
        summary = Fit(figures=tuple(own), covariance=rows, **errors)
        fitted.append(device.model_copy(update={"figures": figures, "fit": summary}))
    return Fitted(fitted, len(unknowns), left_out)


def _by_kind(misses: list[tuple[str, float]]) -> dict[str, float]:
    groups: dict[str, list[float]] = {}
    for kind, miss in misses:
        for name in ("all", kind):
            groups.setdefault(name, []).append(miss)
    return {name: _rounded(np.sqrt(np.mean(np.square(group)))) for name, group in groups.items()}


def _rounded(value: float) -> float:
    return float(f"{value:.4g}")
