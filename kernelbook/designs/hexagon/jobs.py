"""A product as jobs that run one after another: each is one weight matrix, and the tokens that it takes."""

from dataclasses import dataclass, replace
from functools import cache
from itertools import groupby
from typing import Any, Self

import numpy as np
from scipy.special import bdtr

from kernelbook.cost.steps import MOST_STEPS
from kernelbook.designs.hexagon.hardware import SIDE
from kernelbook.designs.hexagon.program import HexagonPlan
from kernelbook.errors import InputError
from kernelbook.shapes import MulMat, MulMatId, ceil_div


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class ProductPlan(HexagonPlan):
    op: MulMat | MulMatId
    group: int = 1  # slices of the activation in each job
    routing: tuple[int, ...] | None = None  # each expert's tokens, once the ids are known

    @property
    def jobs(self) -> tuple[int, ...]:
        """The tokens of each."""
        count = self.op.experts if isinstance(self.op, MulMatId) else self.op.slices // self.group
        if count > MOST_STEPS:
            raise InputError(f"{self.op} has more than {MOST_STEPS:,} matrices; try a smaller op")
        if isinstance(self.op, MulMatId):
            return self.routing or typical_routing(self.op)
        return (self.op.tokens,) * count

    def for_operands(self, *arrays: Any) -> Self:
        if isinstance(self.op, MulMatId):
            counts = np.bincount(np.ravel(arrays[2]).astype(np.int64), minlength=self.op.experts)
            return replace(self, routing=tuple(counts.tolist()))
        return self


@cache
def typical_routing(op: MulMatId) -> tuple[int, ...]:
    """Each expert's tokens under uniformly random routing, most first: evenly spaced quantiles of the binomial.

    Experts that fill the same number of tiles then share their tokens evenly, so that few need simulating.
    """
    pairs, share = op.tokens * op.used, op.used / op.experts
    spread = int(6 * (op.tokens * share) ** 0.5) + 6
    possible = np.arange(max(int(op.tokens * share) - spread, 0), min(int(op.tokens * share) + spread, op.tokens) + 1)
    quantiles = (np.arange(op.touched)[::-1] + 0.5) / op.touched
    idle = 1 - op.touched / op.experts
    places = np.searchsorted(bdtr(possible, op.tokens, share), idle + (1 - idle) * quantiles)
    counts = possible[np.minimum(places, len(possible) - 1)].clip(1)
    while missing := pairs - int(counts.sum()):  # rounding leaves the total a little off
        free = np.flatnonzero(counts < op.tokens if missing > 0 else counts > 1)
        counts[free[: abs(missing)]] += np.sign(missing)
    evened: list[int] = []
    for _, run in groupby(sorted(counts.tolist(), reverse=True), lambda count: ceil_div(count, SIDE)):
        alike = list(run)
        each, extra = divmod(sum(alike), len(alike))
        evened += [each + 1] * extra + [each] * (len(alike) - extra)
    return (*evened, *[0] * (op.experts - op.touched))
