"""A product as jobs that run one after another: each is one weight matrix, and the tokens that it takes."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from kernelbook.chips.hexagon.npu import Npu
from kernelbook.design.ops.routing import typical_routing
from kernelbook.errors import InputError
from kernelbook.shapes import MulMat, MulMatId
from kernelbook.sim.operands import Operand
from kernelbook.sim.steps import MOST_STEPS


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


def jobs(npu: Npu, op: MulMat | MulMatId, group: int, operands: Any) -> Iterator[Job]:
    """Those that have tokens, in turn."""
    return _experts(npu, op, *operands) if isinstance(op, MulMatId) else _slices(npu, op, group, *operands)


def _slices(npu: Npu, op: MulMat, group: int, w: Operand, x: Operand, y: Operand) -> Iterator[Job]:
    for job in npu.in_turn(tokens_of_jobs(op, group)):
        slices = slice(job * group, (job + 1) * group)
        yield Job(op.tokens, w[op.weight_of(slices.start)], x[slices], y[slices])


def _experts(npu: Npu, op: MulMatId, w: Operand, x: Operand, ids: Operand, y: Operand) -> Iterator[Job]:
    """A pair is a token with one of its experts. Experts with like loads are neighbours, for timing to skip."""
    routing = np.ravel(np.asarray(ids.known))
    counts = np.bincount(routing, minlength=op.experts)
    busiest_first = np.argsort(-counts, kind="stable")
    pairs = np.argsort(routing, kind="stable")
    ends = np.cumsum(counts)
    x = x.reshape(1, op.inputs, op.k)
    y = y.reshape(1, len(pairs), op.rows)
    for turn in npu.in_turn(counts[busiest_first].tolist()):
        expert = busiest_first[turn]
        if counts[expert]:
            own = pairs[ends[expert] - counts[expert] : ends[expert]]
            yield Job(int(counts[expert]), w[expert], x, y, own // op.used if op.shared else own, own)
