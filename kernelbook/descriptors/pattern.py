"""An access pattern, and whether two lists of them visit the same addresses in the same order."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from math import prod
from typing import Any, NamedTuple

from kernelbook.errors import InputError

DIMENSIONS = 4


@dataclass(frozen=True)
class Pattern:
    """Sizes and strides are in elements, outermost first."""

    offset: int
    sizes: tuple[int, ...]
    strides: tuple[int, ...]

    def __post_init__(self) -> None:
        if len(self.sizes) != len(self.strides):
            raise InputError(f"there are {len(self.sizes)} sizes and {len(self.strides)} strides: each size needs one")

    @classmethod
    def of(cls, offset: int, dimensions: Iterable[tuple[int, int]]) -> "Pattern":
        """From (size, stride) pairs."""
        pairs = list(dimensions)
        return cls(offset, tuple(size for size, _ in pairs), tuple(stride for _, stride in pairs))

    @property
    def dimensions(self) -> list[tuple[int, int]]:
        return list(zip(self.sizes, self.strides, strict=True))

    @property
    def count(self) -> int:
        return prod(max(size, 0) for size in self.sizes)

    @property
    def reach(self) -> tuple[int, int]:
        """The lowest and the highest address."""
        moves = [(size - 1) * stride for size, stride in self.dimensions]
        return self.offset + sum(min(move, 0) for move in moves), self.offset + sum(max(move, 0) for move in moves)

    def padded(self) -> "Pattern":
        """With at least four dimensions: the missing outer ones have size 1."""
        return Pattern.of(self.offset, [(1, 0)] * (DIMENSIONS - len(self.sizes)) + self.dimensions)

    def moved(self, by: int) -> "Pattern":
        return replace(self, offset=self.offset + by)

    def address(self, place: Any) -> Any:
        """Of the element that is visited at `place`, which may be an array."""
        address = self.offset + 0 * place
        for size, stride in reversed(self.dimensions):
            place, index = divmod(place, size)
            address = address + index * stride
        return address

    def addresses(self) -> Iterator[int]:
        return map(self.address, range(self.count))

    def simplest(self) -> "Pattern":
        """Without dimensions of size 1, and with each that only continues the one inside it merged into that.

        A sequence of addresses has just one such form: its first step is the inner stride, its first break the inner
        size, and so on outward.
        """
        kept: list[tuple[int, int]] = []
        for size, stride in reversed(self.dimensions):
            if kept and stride == kept[-1][0] * kept[-1][1]:
                kept[-1] = size * kept[-1][0], kept[-1][1]
            elif size != 1:
                kept.append((size, stride))
        return Pattern.of(self.offset, reversed(kept))

    def cut(self, outer: int) -> tuple["Pattern", "Pattern"]:
        """The first `outer` steps of the outermost dimension, and the rest."""
        (size, stride), *inner = self.dimensions
        first, rest = ([(steps, stride), *inner] for steps in (outer, size - outer))
        return Pattern.of(self.offset, first), Pattern.of(self.offset + outer * stride, rest)


class Series(NamedTuple):
    """`times` descriptors, each `step` elements on from the last."""

    first: Pattern
    times: int = 1
    step: int = 0

    def patterns(self) -> Iterator[Pattern]:
        return (self.first.moved(number * self.step) for number in range(self.times))

    def whole(self) -> Pattern:
        """All of them as one pattern, which no descriptor need be able to hold."""
        return Pattern.of(self.first.offset, [(self.times, self.step), *self.first.dimensions])


def equivalent(left: Iterable[Pattern], right: Iterable[Pattern]) -> bool:
    """Exactly, and in a time that does not grow with the addresses: the longer pattern is cut until two are as long."""
    stacks = [[pattern for pattern in side if pattern.count][::-1] for side in (left, right)]
    while all(stacks):
        stacks.sort(key=lambda stack: stack[-1].count)
        short, long = stacks[0][-1].simplest(), stacks[1].pop().simplest()
        if short.count < long.count:
            stacks[1] += reversed(long.cut(max(short.count // prod(long.sizes[1:]), 1)))
        elif short == long:
            stacks[0].pop()
        else:
            return False
    return not any(stacks)
