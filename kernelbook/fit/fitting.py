"""Fitting devices' `fitted` figures to measurements, and judging the fit on the ones left out.

It is least squares on the logarithm of time, within each figure's range. Before and after share every figure.
"""

from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import combinations
from statistics import fmean
from typing import Any

import numpy as np
from scipy.linalg import block_diag
from scipy.optimize import least_squares

from kernelbook.device.device import UNITS, Device, Fit
from kernelbook.fit.observations import Observation, folds
from kernelbook.sim.workload import along, owed_seconds

# How far a measurement may be from a good model. It weighs the data against the pull toward the
# middle of each range, which holds a figure that no measurement determines.
_NOISE = 0.05
_OWN_NOISE = 0.01  # one model on one build of one machine
_MOST_PASSES = 12
_SETTLED = 2e-4  # the relative change in every time below which another pass is not worth it


@dataclass(frozen=True)
class Fitted:
    observations: Sequence[Observation]
    devices: list[Device]  # fitted to every observation
    unknowns: int
    left_out: np.ndarray  # each observation's seconds, from a fit that never saw its configuration
    inside: np.ndarray  # whether that fit's 80% interval holds it
    blind: dict[Hashable, list[Device]]  # those fits' devices, by the configuration that each never saw


class _Problem:
    """Unknowns are the logarithms of the fitted figures."""

    def __init__(
        self,
        devices: Sequence[Device],
        observations: Sequence[Observation],
        shared: Collection[str],
        only: Collection[str] | None,
        from_present: bool,
    ) -> None:
        keys: dict[tuple[int | None, str], int] = {}
        self.unknown_of = [
            {
                name: keys.setdefault((None if name in shared else number, name), len(keys))
                for name, figure in device.figures.items()
                if figure.status == "fitted" and name in device.timed and (only is None or name in only)
            }
            for number, device in enumerate(devices)
        ]
        figures = [devices[number or 0].figures[name] for number, name in keys]
        self.scales = np.array([UNITS[figure.unit].scale for figure in figures])
        self.low, self.high = np.log(np.array([figure.range for figure in figures]).T * self.scales)
        self.middle, self.spread = (self.low + self.high) / 2, (self.high - self.low) / np.sqrt(12)
        self.noise = _OWN_NOISE if from_present else _NOISE
        if from_present:
            self.middle = np.clip(np.log([figure.base for figure in figures]), self.low, self.high)
        # For each observation, the logarithms of its device's costs are `fixed + slopes @ unknowns`.
        fixed, slopes = [], []
        for device, unknown_of in zip(devices, self.unknown_of, strict=True):
            picks = np.array([np.arange(len(keys)) == unknown_of.get(name) for name in device.timed])
            fixed.append(device.exponents() @ np.where(picks.any(axis=1), 0, device.log_values()))
            slopes.append(device.exponents() @ picks)
        names = [device.name for device in devices]
        self.device_of = [names.index(seen.device.name) for seen in observations]
        self.fixed, self.slopes = (np.array(terms)[self.device_of] for terms in (fixed, slopes))
        self.observations = observations
        self.measured = np.array([seen.seconds for seen in observations])

    def costs(self, unknowns: np.ndarray) -> np.ndarray:
        return np.exp(self.fixed + self.slopes @ unknowns)

    def paths(self, fits: np.ndarray) -> np.ndarray:
        """(fits, observations, figures): the work on each critical path."""
        all_costs = np.stack([self.costs(unknowns) for unknowns in fits], axis=1)
        costs = dict(zip(self.device_of, all_costs, strict=True))
        path = cache(lambda packed, device: owed_seconds(packed, costs[device]) / costs[device])
        sums = [
            sum(n * path(packed, device) for packed, n in seen.workload.calls)
            for seen, device in zip(self.observations, self.device_of, strict=True)
        ]
        return np.stack(sums, axis=1)

    def seconds(self, unknowns: np.ndarray, paths: np.ndarray) -> np.ndarray:
        return (paths * self.costs(unknowns)).sum(axis=1)

    def sensitivity(self, unknowns: np.ndarray, paths: np.ndarray) -> np.ndarray:
        """(observations, unknowns): the slope of the logarithm of each time."""
        owed = paths * self.costs(unknowns)
        return np.einsum("of,ofu->ou", owed / owed.sum(axis=1, keepdims=True), self.slopes)

    def residuals(self, paths: np.ndarray, used: np.ndarray, unknowns: np.ndarray) -> np.ndarray:
        errors = np.log(self.seconds(unknowns, paths) / self.measured)[used]
        return np.concatenate([errors / self.noise, (unknowns - self.middle) / self.spread])

    def jacobian(self, paths: np.ndarray, used: np.ndarray, unknowns: np.ndarray) -> np.ndarray:
        return np.concatenate([self.sensitivity(unknowns, paths)[used] / self.noise, np.diag(1 / self.spread)])

    def solve(self, uses: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each row of `uses`, which marks the observations to use: the unknowns, and their paths.

        Time is linear in the costs while the critical paths hold, so fit to those and find them again.
        The folds share each call of the simulator, and nothing else.
        """
        fits = np.tile(self.middle, (len(uses), 1))
        paths, unsettled = self.paths(fits), set(range(len(uses)))
        tried: list[list[tuple[float, np.ndarray, np.ndarray]]] = [[] for _ in uses]
        for _ in range(_MOST_PASSES):
            for n in unsettled:
                residuals, jacobian = (partial(f, paths[n], uses[n]) for f in (self.residuals, self.jacobian))
                fits[n] = least_squares(residuals, fits[n], jacobian, (self.low, self.high)).x
            assumed, paths = paths, self.paths(fits)
            for n in sorted(unsettled):
                tried[n].append((np.sum(self.residuals(paths[n], uses[n], fits[n]) ** 2), fits[n].copy(), paths[n]))
                change = self.seconds(fits[n], assumed[n]) / self.seconds(fits[n], paths[n]) - 1
                if np.abs(change[uses[n]]).max(initial=0) < _SETTLED:
                    unsettled.remove(n)
            if not unsettled:
                break
        return [min(attempts, key=lambda attempt: attempt[0])[1:] for attempts in tried]


def fit(
    devices: Sequence[Device],
    observations: Sequence[Observation],
    shared: Collection[str] = (),
    *,
    only: Collection[str] | None = None,
    from_present: bool = False,
) -> Fitted:
    """The devices have the same figures, and those named `shared` take one value on all.

    `only` holds every other figure still. The figures' present values are never read, unless `from_present`
    makes them the start, and what a figure is pulled toward.
    """
    problem = _Problem(devices, observations, shared, only, from_present)
    outs = folds(seen.configuration for seen in observations)
    every = np.ones(len(observations), bool)
    *solved, of_all = problem.solve(np.array([*(~out for out in outs.values()), every]))
    left_out = np.sum([out * problem.seconds(*one) for out, one in zip(outs.values(), solved, strict=True)], axis=0)
    misses = np.log(left_out / problem.measured)

    blind, inside = {}, np.empty(len(observations), bool)
    for (configuration, out), (unknowns, paths) in zip(outs.items(), solved, strict=True):
        blind[configuration] = _devices(problem, devices, ~out, unknowns, paths, misses)
        for n in np.flatnonzero(out).tolist():
            time = along(paths[n], blind[configuration][problem.device_of[n]], observations[n].kind)
            inside[n] = time.low <= problem.measured[n] <= time.high
    whole = _devices(problem, devices, every, *of_all, misses)
    return Fitted(observations, whole, len(problem.middle), left_out, inside, blind)


def _devices(
    problem: _Problem,
    devices: Sequence[Device],
    used: np.ndarray,
    unknowns: np.ndarray,
    paths: np.ndarray,
    misses: np.ndarray,
) -> list[Device]:
    """With the figures and the errors that the observations marked `used` give."""
    seen = [(one, miss) for one, miss, counts in zip(problem.observations, misses, used, strict=True) if counts]
    of_speedups = [
        (a, first - second)
        for (a, first), (b, second) in combinations(seen, 2)
        if a.side != b.side and (a.configuration, a.kind) == (b.configuration, b.kind)
    ]
    errors: dict[str, Any] = {"errors": _by_kind(seen), "speedup_errors": _by_kind(of_speedups)}

    slopes, spare = problem.sensitivity(unknowns, paths)[used], max(len(seen) - len(unknowns), 1)
    scatter = np.sum(np.log(problem.seconds(unknowns, paths) / problem.measured)[used] ** 2) / spare
    covariance = np.linalg.inv(slopes.T @ slopes / max(scatter, problem.noise**2) + np.diag(problem.spread**-2))

    values, fitted = np.exp(unknowns) / problem.scales, []
    for device, own in zip(devices, problem.unknown_of, strict=True):
        figures = {}
        for name, unknown in own.items():
            value = float(np.clip(_rounded(values[unknown]), *device.figures[name].range or ()))
            figures[name] = device.figures[name].model_copy(update={"value": value})
        rows = tuple(tuple(float(f"{covariance[a, b]:.6g}") for b in own.values()) for a in own.values())
        covers = tuple(sorted({kind for one, _ in seen if one.device.name == device.name for kind in one.covers}))
        fitted.append(
            device.with_figures(figures, fit=Fit(covers=covers, figures=tuple(own), covariance=rows, **errors))
        )
    return fitted


def joined(first: Fit, second: Fit) -> Fit:
    """Of two fits of different figures, the second with the first's held still."""
    return Fit(
        errors=second.errors | first.errors,
        speedup_errors=first.speedup_errors,
        covers=tuple(sorted({*first.covers, *second.covers})),
        builds=first.builds,
        figures=first.figures + second.figures,
        covariance=block_diag(*(fit.covariance for fit in (first, second) if fit.figures)).tolist(),
    )


def _by_kind(misses: list[tuple[Observation, float]]) -> dict[str, float]:
    """Root mean squares, in which a configuration counts once however many cells it has."""
    groups: dict[str, dict[Hashable, list[float]]] = {}
    for seen, miss in misses:
        for name in ("all", seen.kind):
            groups.setdefault(name, {}).setdefault(seen.configuration, []).append(miss**2)
    return {name: _rounded(fmean(map(fmean, group.values())) ** 0.5) for name, group in groups.items()}


def _rounded(value: float) -> float:
    return float(f"{value:.4g}")
