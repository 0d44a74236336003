"""A fit in which the logarithm of each parameter's cost is a sum of terms.

A term may belong to a backend, an architecture, a chip or a generation of builds. Each is pulled toward 0, so that it
stays there unless rates speak for it. Unlike `fitting`, it has no ranges to keep to, holds a kernel's critical path
still, and softens outliers, and its many unknowns need a sparse solver.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import product
from typing import ClassVar, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.sparse.linalg import splu

from kernelbook.device.backends import Slower
from kernelbook.fit.observations import Observation

_MOST_STEPS = 40
_SETTLED = 2e-4  # of the loss
_SLIGHT = 0.002  # a smaller adjustment is not stored


class Place(NamedTuple):
    """Something that has adjustments of its own."""

    level: str
    backend: str  # or "", for all
    of: str = ""  # an architecture, a chip or a generation


class Term(NamedTuple):
    place: Place
    moves: str  # a parameter, or a group of them
    spread: float  # how far it may stray


class Split(NamedTuple):
    """An observation's seconds by parameter, with each at its guess."""

    summed: np.ndarray
    fixed: float  # that no parameter moves
    rivals: Sequence[np.ndarray] = ()  # each has three rows, of which only the longest counts


class Hierarchy(ABC):
    """Its unknowns are the terms, each in units of its spread."""

    parameters: ClassVar[Collection[str]]
    # By phase, in the logarithm of a rate.
    noise: ClassVar[Mapping[str, float]]  # of one model's rates on one device
    outlying: ClassVar[Mapping[str, float]]  # a miss beyond this counts in proportion, and not squared

    @abstractmethod
    def places(self, observation: Observation) -> tuple[Place, ...]:
        """All that its costs depend on."""

    @abstractmethod
    def terms(self, place: Place, name: str) -> list[Term]:
        """Those that add up to a place's adjustment of a parameter."""

    @abstractmethod
    def split(self, observation: Observation) -> Split: ...

    def __init__(self, observations: Iterable[Observation]) -> None:
        settings: dict[tuple[Place, ...], int] = {}
        rows, splits, setting_of = [], [], []
        for one in observations:  # their plans are too many to keep
            rows.append(one.row())
            splits.append(self.split(one))
            setting_of.append(settings.setdefault(self.places(one), len(settings)))
        self.table = table = pd.DataFrame(rows)
        self._setting_of = np.array(setting_of)
        self._summed = np.array([split.summed for split in splits])
        self._fixed = np.array([split.fixed for split in splits])
        # A row for each rival, and a column for each parameter of each observation.
        rivals = [sparse.coo_array(np.reshape(split.rivals, (-1, len(self.parameters)))) for split in splits]
        self._rivals = sparse.csr_array(sparse.block_diag(rivals))

        self._unknown_of: dict[Term, int] = {}
        costs, unknowns, spreads = [], [], []
        for number, (places, name) in enumerate(product(settings, self.parameters)):
            for term in (term for place in places for term in self.terms(place, name)):
                costs.append(number)
                unknowns.append(self._unknown_of.setdefault(term, len(self._unknown_of)))
                spreads.append(term.spread)
        self._to_costs = sparse.csr_array((spreads, (costs, unknowns)))

        # Most rates are of one chip, and many of one model. A model's count as the square root of their number.
        alike = table.groupby(["device", "backend", "shape", "phase"])["phase"].transform("size").to_numpy()
        self._weights = alike**-0.5 / table["phase"].map(self.noise).to_numpy() ** 2
        self._outlying = table["phase"].map(self.outlying).to_numpy()
        self._published = table["published"].to_numpy()
        self._solved: dict[bytes, np.ndarray] = {}

    def _owed(self, unknowns: np.ndarray) -> np.ndarray:
        factors = np.exp(self._to_costs @ unknowns).reshape(-1, len(self.parameters))[self._setting_of]
        seconds = (self._rivals @ factors.ravel()).reshape(-1, 3)
        is_longest = seconds.argmax(axis=1, keepdims=True) == [0, 1, 2]
        return factors * (self._summed + (is_longest.ravel() @ self._rivals).reshape(factors.shape))

    def seconds(self, unknowns: np.ndarray) -> np.ndarray:
        return self._owed(unknowns).sum(axis=1) + self._fixed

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
        places = rates, self._setting_of[rates] * len(self.parameters) + parameters
        slopes = sparse.csr_array((shares[rates, parameters], places), (len(seconds), self._to_costs.shape[0]))
        curvature = self._to_costs.T @ (slopes.T @ slopes) @ self._to_costs + sparse.eye_array(len(unknowns))
        return curvature.tocsc(), self._to_costs.T @ (slopes.T @ (misses * roots)) + unknowns

    def solve(self, used: np.ndarray) -> np.ndarray:
        """The unknowns that fit the rates marked `used`. It always starts from the guesses."""
        unknowns = np.zeros(len(self._unknown_of))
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

    def without(self, out: np.ndarray) -> np.ndarray:
        """The unknowns that fit all but the rates marked `out`. Each such fit is made once."""
        if out.tobytes() not in self._solved:
            self._solved[out.tobytes()] = self.solve(~out)
        return self._solved[out.tobytes()]

    @property
    def whole(self) -> np.ndarray:
        """The unknowns that fit every rate."""
        return self.without(np.zeros(len(self.table), bool))

    def effective_count(self) -> float:
        """How many parameters the fit is worth: each term counts as far as the rates, and not its pull, decide it."""
        curvature, _ = self._linearised(self.whole, np.ones(len(self.table)))
        return float(len(self.whole) - np.trace(np.linalg.inv(curvature.toarray())))

    def adjustments(self, unknowns: np.ndarray, place: Place) -> dict[str, float]:
        """By parameter, what a place adds to the logarithm of its cost. A term that no rate depends on adds nothing."""

        def value(term: Term) -> float:
            return unknowns[self._unknown_of[term]] * term.spread if term in self._unknown_of else 0

        return {name: sum(map(value, self.terms(place, name))) for name in self.parameters}

    def factors(self, unknowns: np.ndarray, *places: Place) -> Slower:
        """The adjustments of some places together, as they are stored."""
        each = [self.adjustments(unknowns, place) for place in places]
        logs = {name: sum(own[name] for own in each) for name in self.parameters}
        return {name: round(float(np.exp(log)), 3) for name, log in logs.items() if abs(log) > _SLIGHT}
