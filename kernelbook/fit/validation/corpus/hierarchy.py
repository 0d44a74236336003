"""A fit in which the logarithm of each parameter's cost is a sum of terms.

A term may belong to a backend, an architecture, a chip or a generation of builds. Each is pulled toward 0, so that it
stays there unless rates speak for it.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu

from kernelbook.fit.validation.corpus.work import Work

_MOST_STEPS = 40
_SETTLED = 2e-4  # of the loss
_SLIGHT = 0.002  # a smaller adjustment is not stored


class Term(NamedTuple):
    level: str
    backend: str  # or "", for all
    of: str  # an architecture, a chip or a generation
    moves: str  # a parameter, or a group of them
    spread: float  # how far it may stray


class Noise(NamedTuple):
    """By phase, in the logarithm of a rate."""

    usual: dict[str, float]  # of one model's rates on one device
    outlying: dict[str, float]  # a miss beyond this counts in proportion, and not squared


class Hierarchy:
    """Its unknowns are the terms, each in units of its spread.

    `settings` has, for each rate, all that its costs depend on. `terms` gives those of a setting and a parameter.
    """

    def __init__(
        self, work: Work, settings: Sequence[Hashable], terms: Callable[[Any, str], Iterable[Term]], noise: Noise
    ) -> None:
        self.work = work
        table = work.table
        numbers: dict[Hashable, int] = {}
        self._setting_of = np.array([numbers.setdefault(setting, len(numbers)) for setting in settings])

        self.terms: dict[Term, int] = {}
        costs, unknowns, spreads = [], [], []
        for number, (setting, name) in enumerate((setting, name) for setting in numbers for name in work.parameters):
            for term in terms(setting, name):
                costs.append(number)
                unknowns.append(self.terms.setdefault(term, len(self.terms)))
                spreads.append(term.spread)
        self._to_costs = sparse.csr_array((spreads, (costs, unknowns)))

        # Most rates are of one chip, and many of one model. A model's count as the square root of their number.
        alike = table.groupby(["device", "backend", "shape", "phase"])["phase"].transform("size").to_numpy()
        self._weights = alike**-0.5 / table["phase"].map(noise.usual).to_numpy() ** 2
        self._outlying = table["phase"].map(noise.outlying).to_numpy()
        self._published = table["published"].to_numpy()

    def _owed(self, unknowns: np.ndarray) -> np.ndarray:
        factors = np.exp(self._to_costs @ unknowns).reshape(-1, len(self.work.parameters))
        return self.work.guessed * factors[self._setting_of]

    def seconds(self, unknowns: np.ndarray) -> np.ndarray:
        return self._owed(unknowns).sum(axis=1) + self.work.fixed

    def _loss(self, unknowns: np.ndarray, used: np.ndarray) -> float:
        misses = np.log(self.seconds(unknowns) / self._published)
        softened = 2 * self._outlying**2 * (np.hypot(1, misses / self._outlying) - 1)
        return float((used * self._weights) @ softened + unknowns @ unknowns)

    def _linearised(self, unknowns: np.ndarray, used: np.ndarray) -> tuple[sparse.csc_array, np.ndarray]:
        """Half of the loss's curvature and of its slope, as Gauss and Newton take them."""
        seconds = self.seconds(unknowns)
        misses = np.log(seconds / self._published)
        roots = np.sqrt(used * self._weights / np.hypot(1, misses / self._outlying))
        shares = self._owed(unknowns) * (roots / seconds)[:, None]
        rates, parameters = np.nonzero(shares)
        places = rates, self._setting_of[rates] * len(self.work.parameters) + parameters
        slopes = sparse.csr_array((shares[rates, parameters], places), (len(seconds), self._to_costs.shape[0]))
        curvature = self._to_costs.T @ (slopes.T @ slopes) @ self._to_costs + sparse.eye_array(len(unknowns))
        return curvature.tocsc(), self._to_costs.T @ (slopes.T @ (misses * roots)) + unknowns

    def solve(self, used: np.ndarray) -> np.ndarray:
        """The unknowns that fit the rates marked `used`. It always starts from the guesses."""
        unknowns = np.zeros(len(self.terms))
        loss = self._loss(unknowns, used)
        for _ in range(_MOST_STEPS):
            curvature, slope = self._linearised(unknowns, used)
            symmetric = {"permc_spec": "MMD_AT_PLUS_A", "diag_pivot_thresh": 0, "options": {"SymmetricMode": True}}
            step = -splu(curvature, **symmetric).solve(slope)
            while (new_loss := self._loss(unknowns + step, used)) > loss * (1 + _SETTLED):
                step /= 2
            unknowns += step
            if loss - new_loss < _SETTLED * loss:
                break
            loss = new_loss
        return unknowns

    def effective_count(self, unknowns: np.ndarray) -> float:
        """How many parameters the fit is worth: each term counts as far as the rates, and not its pull, decide it."""
        curvature, _ = self._linearised(unknowns, np.ones(len(self._published)))
        return float(len(unknowns) - np.trace(np.linalg.inv(curvature.toarray())))

    def values(self, unknowns: np.ndarray) -> dict[Term, float]:
        """A term that no rate depends on is 0."""
        return defaultdict(float, {term: unknowns[number] * term.spread for term, number in self.terms.items()})


def as_factors(logarithms: dict[str, float]) -> dict[str, float]:
    return {name: round(float(np.exp(log)), 3) for name, log in logarithms.items() if abs(log) > _SLIGHT}
