"""The typical ids that a product with experts is timed on."""

from functools import lru_cache
from itertools import groupby

import numpy as np

from kernelbook.shapes import MulMatId, ceil_div

_TILE = 32  # tokens


@lru_cache(maxsize=16)
def typical_ids(op: MulMatId) -> np.ndarray:
    """With `typical_routing`'s counts, in no order. No token takes an expert twice."""
    random = np.random.default_rng(0)
    by_expert = np.repeat(random.permutation(op.experts), typical_routing(op))
    by_token = by_expert.reshape(op.used, op.tokens).T
    ids = random.permuted(random.permutation(by_token), axis=1).astype(np.int32)
    ids.flags.writeable = False
    return ids


@lru_cache(maxsize=256)
def typical_routing(op: MulMatId) -> tuple[int, ...]:
    """Each expert's tokens under uniformly random routing, most first: evenly spaced quantiles of the binomial.

    Experts that fill the same number of tiles then share their tokens evenly, so that few need simulating.
    """
    from scipy.special import bdtr  # slow to import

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
    for _, run in groupby(sorted(counts.tolist(), reverse=True), lambda count: ceil_div(count, _TILE)):
        alike = list(run)
        each, extra = divmod(sum(alike), len(alike))
        evened += [each + 1] * extra + [each] * (len(alike) - extra)
    return (*evened, *[0] * (op.experts - op.touched))
