"""The pull request itself: a column's transfers as one descriptor for each batch, or as one for all.

A run is the neighbouring elements that one column takes of one batch. A descriptor has four dimensions, which are
(iteration, D2, D1, D0), outermost first.
"""

from typing import NamedTuple

from kernelbook.descriptors.legality import TILES, WORD
from kernelbook.descriptors.pattern import Pattern, Series

BF16 = 2
_SHIM, _PAIR = TILES["shim"], WORD // BF16


class Rule(NamedTuple):
    """The limits that a descriptor must keep, counted in elements."""

    inner: int  # the longest D0
    stride: int  # the longest batch stride
    joins: bool  # batches with no gap between them become one run, which has no limits


# The pull request applies the limits in words to counts of elements, so it allows half the D0 and half the stride.
RULES = {
    "pr": Rule(_SHIM.wrap, _SHIM.stride - 1, False),
    "hardware": Rule(_PAIR * _SHIM.wrap, _PAIR * _SHIM.stride, True),
}


def split_run(run: int, rule: Rule) -> tuple[int, int] | None:
    """(D1, D0): the longest D0 that is whole words and divides the run, if D1 then fits too."""
    inner = next((size for size in range(rule.inner // _PAIR * _PAIR, 0, -_PAIR) if run % size == 0), None)
    return (run // inner, inner) if inner and run // inner <= _SHIM.wrap else None


def unrolled(run: int, batches: int, stride: int) -> Series:
    return Series(Pattern(0, sizes=(1, 1, 1, run), strides=(0, 0, 0, 1)), batches, stride)


def coalesced(run: int, batches: int, stride: int, rule: Rule) -> Series | str:
    """One descriptor for all batches, or the reason why none fits. The batch goes in D2, whose size has no limit."""
    if rule.joins and run == stride and not run * batches % _PAIR:
        return unrolled(run * batches, 1, 0)
    if stride % _PAIR:
        return f"its batch stride of {stride:,} elements is not whole words"
    if stride > rule.stride:
        return f"its batch stride of {stride:,} elements is over {rule.stride:,}"
    split = split_run(run, rule)
    if not split:
        return f"its run of {run:,} elements is not an even number up to {rule.inner:,} times one up to {_SHIM.wrap:,}"
    d1, d0 = split
    return Series(Pattern(0, sizes=(1, batches, d1, d0), strides=(0, stride, d0, 1)))


class Transfers(NamedTuple):
    """Of the first column. Each further one starts a run later in A and in C, and reads the same B."""

    a: Series
    b: Series
    c: Series


def transfers(rows: int, k: int, batches: int, columns: int, rule: Rule | None) -> tuple[Transfers, str | None]:
    """Coalesced if `rule` lets both A and C be. If not, both are unrolled, and the reason comes too."""
    own_rows = rows // columns
    b = unrolled(run=batches * k, batches=1, stride=0)
    one_by_one = Transfers(unrolled(own_rows * k, batches, rows * k), b, unrolled(own_rows, batches, rows))
    if rule is None:
        return one_by_one, "it does not exist yet"
    if batches == 1:
        return one_by_one, "there is only one batch"
    a = coalesced(own_rows * k, batches, rows * k, rule)
    if isinstance(a, str):
        return one_by_one, f"for A, {a}"
    c = coalesced(own_rows, batches, rows, rule)
    if isinstance(c, str):
        return one_by_one, f"for C, {c}"
    return Transfers(a, b, c), None
