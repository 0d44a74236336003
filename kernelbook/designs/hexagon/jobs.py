"""A product as jobs that run one after another: each is one weight matrix, and the tokens that it takes."""

from collections.abc import Iterator
from functools import cache
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from scipy.special import bdtr

from kernelbook.cost.steps import MOST_STEPS
from kernelbook.design import MulMat, MulMatId, Operand, ceil_div
from kernelbook.designs.hexagon.hardware import SIDE
from kernelbook.designs.hexagon.npu import Caller
from kernelbook.errors import InputError


class Job(NamedTuple):
    """Its `x` is (slices, all tokens, k), and its `y` is (slices, all tokens, rows)."""

    tokens: int
    w: Operand  # (rows, k)
    x: Operand
    y: Operand
    inputs: np.ndarray | None = None  # for an expert: the rows of x that it takes
    outputs: np.ndarray | None = None  # and those of y that it gives

    def activations(self, tokens: slice) -> Operand:
        return self.x[:, tokens if self.inputs is None else self.inputs[None, tokens]]

    def results(self, tokens: slice) -> Operand:
        return self.y[:, tokens if self.outputs is None else self.outputs[None, tokens]]


def tokens_of_jobs(op: MulMat | MulMatId, group: int) -> tuple[int, ...]:
    """`group` slices of the activation make one job. Experts get their tokens by typical routing."""
    count = op.experts if isinstance(op, MulMatId) else op.slices // group
    if count > MOST_STEPS:
        raise InputError(f"{op} has more than {MOST_STEPS:,} matrices; try a smaller op")
    return typical_routing(op) if isinstance(op, MulMatId) else (op.tokens,) * count


def jobs(caller: Caller, op: MulMat | MulMatId, group: int, operands: Any) -> Iterator[Job]:
    """Those that have tokens, in turn."""
    return _experts(caller, op, *operands) if isinstance(op, MulMatId) else _slices(caller, op, group, *operands)


def _slices(caller: Caller, op: MulMat, group: int, w: Operand, x: Operand, y: Operand) -> Iterator[Job]:
    for job in caller.in_turn(tokens_of_jobs(op, group)):
        slices = slice(job * group, (job + 1) * group)
        yield Job(op.tokens, w[op.weight_of(slices.start)], x[slices], y[slices])


def _experts(caller: Caller, op: MulMatId, w: Operand, x: Operand, ids: Operand, y: Operand) -> Iterator[Job]:
    """A pair is a token with one of its experts. Until the ids are known, each expert takes a run of neighbours."""
    if ids.known is None:
        counts = tokens_of_jobs(op, 1)
        pairs = np.arange(op.tokens * op.used)
    else:
        counts = tuple(np.bincount(ids.known.ravel(), minlength=op.experts).tolist())
        pairs = np.argsort(ids.known.ravel(), kind="stable")
    ends = np.cumsum(counts)
    x = x.reshape(1, op.inputs, op.k)
    y = y.reshape(1, len(pairs), op.rows)
    for expert in caller.in_turn(counts):
        if counts[expert]:
            own = pairs[ends[expert] - counts[expert] : ends[expert]]
            yield Job(counts[expert], w[expert], x, y, own // op.used if op.shared else own, own)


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
