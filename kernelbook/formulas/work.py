"""Amounts of work by parameter, which every backend's formulas add up."""

from collections.abc import Callable, Iterator

import numpy as np

from kernelbook.design.ops.routing import chances
from kernelbook.shapes import MulMat, MulMatId

Costs = dict[str, float]  # amounts of work, by parameter
# Each starts a range of tokens that a backend treats alike.
_ALIKE = (1, 2, 4, 9, 17, 33, 64, 129, 257, 513, 1025)


def added(*costs: Costs) -> Costs:
    total: Costs = {}
    for one in costs:
        for name, amount in one.items():
            total[name] = total.get(name, 0) + amount
    return total


def _plain_products(op: MulMatId) -> Iterator[tuple[MulMat, float]]:
    """For each range of tokens: the product of a typical expert, and how many experts are like it."""
    by_tokens = op.experts * chances(op)
    starts = [start for start in _ALIKE if start <= op.tokens]
    experts = np.add.reduceat(by_tokens, starts).tolist()
    tokens = np.add.reduceat(by_tokens * np.arange(op.tokens + 1), starts).tolist()
    for count, total in zip(experts, tokens, strict=True):
        if count > 1e-6:
            yield MulMat(op.rows, op.k, round(total / count), op.weight_type, op.activation_type), count


def expert_by_expert(op: MulMatId, work_of: Callable[[MulMat], Costs]) -> Costs:
    """Each expert that is touched runs as a plain product of its own tokens."""
    return added(*({name: n * amount for name, amount in work_of(one).items()} for one, n in _plain_products(op)))
