"""How many tokens each expert gets, and the typical ids that a product with experts is timed on."""

from functools import lru_cache
from itertools import groupby

import numpy as np

from kernelbook.shapes import MulMatId, ceil_div

_TILE = 32  # tokens


def chances(op: MulMatId) -> np.ndarray:
    """That an expert gets 0, 1, 2... of the tokens. The law is a beta-binomial, and without affinity a binomial."""
    return _chances(op.tokens, min(op.used / op.experts, 1 - 1e-12), op.affinity)


@lru_cache(maxsize=256)
def _chances(tokens: int, share: float, affinity: float) -> np.ndarray:
    """Each token that takes an expert makes it likelier for the next, and each that spares it less likely."""
    before = np.arange(tokens)
    pull = before * affinity / (1 - affinity)
    takes, spares = np.log(share + pull), np.log(1 - share + pull)
    of_none = np.sum(spares - np.log1p(pull))
    each_more = np.log((tokens - before) / (before + 1)) + takes - spares[::-1]
    return np.exp(of_none + np.cumsum([0, *each_more]))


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
    """Each expert's tokens, most first: evenly spaced quantiles of `chances`.

    Experts that fill the same number of tiles then share their tokens evenly, so that few need simulating.
    """
    pairs = op.tokens * op.used
    quantiles = (np.arange(op.touched)[::-1] + 0.5) / op.touched
    idle = 1 - op.touched / op.experts
    counts = np.searchsorted(chances(op).cumsum(), idle + (1 - idle) * quantiles).clip(1, op.tokens)
    while missing := pairs - int(counts.sum()):  # rounding leaves the total a little off
        free = np.flatnonzero(counts < op.tokens if missing > 0 else counts > 1)
        counts[free[: abs(missing)]] += np.sign(missing)
    evened: list[int] = []
    for _, run in groupby(sorted(counts.tolist(), reverse=True), lambda count: ceil_div(count, _TILE)):
        alike = list(run)
        each, extra = divmod(sum(alike), len(alike))
        evened += [each + 1] * extra + [each] * (len(alike) - extra)
    return (*evened, *[0] * (op.experts - op.touched))
