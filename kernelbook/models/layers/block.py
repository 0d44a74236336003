"""What all blocks share: their matrices, the micro-batch that they see, and the nodes that they give."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

from kernelbook.design.graph import Node
from kernelbook.models.matrix import Matrix
from kernelbook.models.options import Options


class MicroBatch(NamedTuple):
    """One pass through the model. The counts are those of each sequence."""

    new: int  # tokens in this pass
    cached: int  # tokens in the cache once it is over
    depth: int  # tokens that were there before the test began
    options: Options

    @property
    def sequences(self) -> int:
        return self.options.parallel

    @property
    def tokens(self) -> int:
        """Of all the sequences."""
        return self.new * self.sequences


def product(matrix: Matrix, tokens: int, affinity: float = 0) -> Node:
    return Node(matrix.product(tokens, affinity), (matrix.role,))


@dataclass(frozen=True)
class Block(ABC):
    matrices: tuple[Matrix, ...]

    @abstractmethod
    def ops(self, batch: MicroBatch) -> Iterator[Node]:
        """From its normalised input to its result, before that is added to the residual."""

    def cache_bytes(self, context: int, options: Options) -> int:
        """What it keeps for sequences of `context` tokens."""
        return 0

    @cached_property
    def by_role(self) -> dict[str, Matrix]:
        return {matrix.role: matrix for matrix in self.matrices}

    def converted(self, convert: Callable[[Matrix], Matrix]) -> Self:
        return replace(self, matrices=tuple(map(convert, self.matrices)))

    def products(self, batch: MicroBatch, *roles: str) -> Iterator[Node]:
        """Of one activation, with those of `roles` that the block has."""
        affinity = batch.options.habits.affinity
        return (product(self.by_role[role], batch.tokens, affinity) for role in roles if role in self.by_role)
