"""Legal descriptors with the addresses of an illegal pattern, in the same order: one if possible, or else a few."""

from collections.abc import Iterator
from math import prod
from typing import NamedTuple

from kernelbook.descriptors.legality import MOST_ITERATIONS, TILES, WORD, Limits, of_its_pattern, violations
from kernelbook.descriptors.pattern import Pattern
from kernelbook.descriptors.written import Place, Written

_Dimensions = list[tuple[int, int]]


class Unrepairable(Exception):
    """No list of descriptors has these addresses. The message says why."""


class Repair(NamedTuple):
    total: int  # of descriptors
    patterns: Iterator[Pattern]


class _Target(NamedTuple):
    """Where the repair must be legal."""

    tile: str
    elem_bytes: int
    is_static: bool

    @property
    def each(self) -> int:
        """Elements in a word."""
        return WORD // self.elem_bytes

    @property
    def limits(self) -> Limits:
        limits = TILES[self.tile]
        return limits._replace(stride=limits.stride // self.each) if self.is_static else limits

    def accepts(self, words: Pattern) -> bool:
        if not self.is_static:
            return not violations(words, self.tile, WORD)
        pattern = _in_elements(words, self.each)
        listed = as_static(pattern)
        written = Written(
            listed or Pattern(pattern.offset, (pattern.count,), (1,)),
            lists_dimensions=listed is not None,
            place=Place(self.tile, is_static=True),
        )
        return not of_its_pattern(written, self.tile, self.elem_bytes)


def as_static(pattern: Pattern) -> Pattern | None:
    """The dimensions that a static descriptor would list, or None if it needs none.

    It cannot list an unused one, since every stride must be positive.
    """
    used = Pattern.of(pattern.offset, [(size, stride) for size, stride in pattern.dimensions if size != 1])
    return None if used.strides in ((), (1,)) else used


def _divisors(number: int, most: int) -> list[int]:
    return [divisor for divisor in range(min(number, most), 0, -1) if number % divisor == 0]


def _inner_parts(dimensions: _Dimensions, most: int) -> Iterator[tuple[tuple[int, int], _Dimensions]]:
    """Each way to take up to `most` steps of the innermost dimension, longest first, with what is then left."""
    *outer, (size, stride) = dimensions or [(1, 0)]
    for part in _divisors(size, most):
        yield (part, stride * (part > 1)), outer + [(size // part, stride * part)] * (part < size)


def _inner_three(dimensions: _Dimensions, target: _Target) -> Iterator[_Dimensions]:
    """Ways to fill D2, D1 and D0. D2 has no limit on its size, so it takes whatever is left.

    With narrow elements D0 cannot skip, because it would step whole words where elements were meant.
    """
    if len(dimensions) == 1 and dimensions[0][1] == 1:
        yield [(1, 0), (1, 0), *dimensions]
    limits = target.limits
    if len(dimensions) <= 3 and all(0 < stride <= limits.stride for _, stride in dimensions):
        skips = bool(dimensions) and dimensions[-1][1] != 1
        for (d0, t0), rest in _inner_parts(dimensions, 1 if target.each > 1 and skips else limits.wrap):
            for d1, last in _inner_parts(rest, limits.wrap) if len(rest) <= 2 else ():
                if len(last) <= 1 and all(stride <= limits.stride for _, stride in (d1, *last)):
                    yield [*(last or [(1, 0)]), d1, (d0, t0 or 1)]


def _single(words: Pattern, target: _Target) -> Pattern | None:
    """`words` is in its simplest form. The iteration is the last resort, since it needs a repeat count too."""
    (size, stride), *inner = words.dimensions or [(1, 1)]
    for iterations in reversed(_divisors(size, MOST_ITERATIONS)):
        steps = size // iterations
        iteration = iterations, stride * steps * (iterations > 1)
        if words.count // iterations <= target.limits.length and 0 <= iteration[1] <= target.limits.stride:
            for three in _inner_three([(steps, stride)] * (steps > 1) + inner, target):
                if target.accepts(made := Pattern.of(words.offset, [iteration, *three])):
                    return made
    return None


def _several(words: Pattern, target: _Target) -> Repair:
    """The outermost dimension is cut into the longest pieces that one descriptor is found for."""
    words = words.simplest()
    if one := _single(words, target):
        return Repair(1, iter([one]))
    (size, stride), limits = words.dimensions[0], target.limits
    room = min(limits.length // prod(words.sizes[1:]), size)
    bounds = {1, limits.wrap, room, limits.stride // max(stride, 1)}
    units = {min(bound, room) for bound in bounds} | {room // limits.wrap * limits.wrap, 1}
    lengths = {min(size // unit, times) * unit for unit in units - {0} for times in (1, MOST_ITERATIONS)}
    fitting = (n for n in sorted(lengths - {0, size}, reverse=True) if _single(words.cut(n)[0].simplest(), target))
    length = next(fitting, 1)
    times, left = divmod(size, length)
    piece, rest = words.cut(length)[0], words.cut(size - left)[1]
    last = _several(rest, target) if left else Repair(0, iter(()))

    def patterns() -> Iterator[Pattern]:
        for number in range(times):
            yield from _several(piece.moved(number * length * stride), target).patterns
        yield from last.patterns

    return Repair(times * _several(piece, target).total + last.total, patterns())


def _in_words(pattern: Pattern, each: int) -> Pattern:
    if each == 1:
        return pattern
    *outer, (size, stride) = pattern.dimensions or [(1, 1)]
    if stride != 1 or any(number % each for number in (size, pattern.offset, *(stride for _, stride in outer))):
        raise Unrepairable(f"a DMA moves whole words, and these addresses are not aligned runs of {each} elements")
    return Pattern.of(pattern.offset // each, [*((n, stride // each) for n, stride in outer), (size // each, 1)])


def _in_elements(words: Pattern, each: int) -> Pattern:
    *outer, (size, stride) = words.dimensions
    return Pattern.of(words.offset * each, [*((n, step * each) for n, step in outer), (size * each, stride)])


def repair(pattern: Pattern, tile: str = "shim", elem_bytes: int = 2, is_static: bool = False) -> Repair:
    if not pattern.count:
        raise Unrepairable("it visits no address")
    target = _Target(tile, elem_bytes, is_static)
    total, patterns = _several(_in_words(pattern.simplest(), target.each), target)
    return Repair(total, (_in_elements(words, target.each) for words in patterns))
