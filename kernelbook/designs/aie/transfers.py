"""The pull request itself: a column's transfers as one descriptor for each batch, or as one for all."""

from typing import NamedTuple

from kernelbook.descriptors.legality import TILES, WORD
from kernelbook.descriptors.pattern import Pattern, Series

BF16 = 2
_SHIM, _PAIR = TILES["shim"], WORD // BF16


class Rule(NamedTuple):
    """In elements."""

    inner: int  # the longest D0
    stride: int  # the longest batch stride
    joins: bool  # batches with no gap between them become one run, which has no limits


# The pull request applies the limits in words to counts of elements, so it allows half of what the hardware does.
RULES = {
    "pr": Rule(_SHIM.wrap, _SHIM.stride - 1, False),
    "hardware": Rule(_PAIR * _SHIM.wrap, _PAIR * _SHIM.stride, True),
}


def split_run(run: int, rule: Rule) -> tuple[int, int] | None:
    """(D1, D0): the longest D0 that is whole words and divides the run, if D1 then fits too."""
    inner = next((size for size in range(rule.inner // _PAIR * _PAIR, 0, -_PAIR) if run % size == 0), None)
    return (run // inner, inner) if inner and run // inner <= _SHIM.wrap else None


def unrolled(run: int, batches: int, stride: int) -> Series:
    return Series(Pattern(0, (1, 1, 1, run), (0, 0, 0, 1)), batches, stride)


def coalesced(run: int, batches: int, stride: int, rule: Rule) -> Series | str:
    """Or why it cannot be. The batch goes in D2, the one dimension with no limit on its size."""
    if rule.joins and run == stride and not run * batches % _PAIR:
        return unrolled(run * batches, 1, 0)
    if stride % _PAIR:
        return f"its batch stride of {stride:,} elements is not whole words"
    if stride > rule.stride:
        return f"its batch stride of {stride:,} elements is over {rule.stride:,}"
    if not (split := split_run(run, rule)):
        return f"its run of {run:,} elements is not an even number up to {rule.inner:,} times one up to {_SHIM.wrap:,}"
    return Series(Pattern(0, (1, batches, *split), (0, stride, split[1], 1)))


class Transfers(NamedTuple):
    """Of the first column. Each further one starts a run later in A and in C, and reads the same B."""

    a: Series
    b: Series
    c: Series


def transfers(rows: int, k: int, batches: int, columns: int, rule: Rule | None) -> tuple[Transfers, str | None]:
    """Coalesced if `rule` lets both A and C be. If not, both are unrolled, and the reason comes too."""
    shapes = {"A": (rows // columns * k, batches, rows * k), "C": (rows // columns, batches, rows)}
    b, (a, c) = unrolled(batches * k, 1, 0), (unrolled(*shape) for shape in shapes.values())
    if rule is None or batches == 1:
        return Transfers(a, b, c), "it does not exist yet" if rule is None else "there is only one batch"
    found = []
    for name, shape in shapes.items():
        if isinstance(series := coalesced(*shape, rule), str):
            return Transfers(a, b, c), f"for {name}, {series}"
        found.append(series)
    return Transfers(found[0], b, found[1]), None
