"""What all blocks share: their matrices, the micro-batch that they see, and the nodes that they give."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

from kernelbook.models.matrix import Matrix
from kernelbook.models.options import Options
from kernelbook.shapes import F32, MulMat, Op, SmallOp

SMALL_OPS = "small ops"


class Node(NamedTuple):
    """An op in its place in the model. Ops of one shape may have different roles."""

    op: Op
    roles: tuple[str, ...]  # one, or one for each part of a fused product

    def shares(self) -> dict[str, float]:
        """Of the op, by role. In a fused product, each owns its share of the rows."""
        if isinstance(self.op, MulMat) and self.op.parts:
            return {role: rows / self.op.rows for role, rows in zip(self.roles, self.op.parts, strict=True)}
        return {self.roles[0]: 1}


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


def row_wise(rows: int, width: int, inputs: int = 1, gated: bool = False, gelu: bool = False) -> SmallOp:
    """An f32 result from `inputs` arrays of its shape: a norm or a rotation from one, a sum or a gate from two."""
    through_the_gate = rows * width if gated else 0
    return SmallOp((inputs + 1) * rows * width * F32, rows, through_the_gate, gelu)


def small(rows: int, width: int, inputs: int = 1, gated: bool = False, gelu: bool = False) -> Node:
    return Node(row_wise(rows, width, inputs, gated, gelu), (SMALL_OPS,))


def product(matrix: Matrix, tokens: int) -> Node:
    return Node(matrix.product(tokens), (matrix.role,))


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
        """Of one activation, with those of `roles` that the block has. A backend may run them as one."""
        matrices = [self.by_role[role] for role in roles if role in self.by_role]
        can_join = len(matrices) > 1 and len({matrix.type for matrix in matrices}) == 1 and not matrices[0].experts
        if can_join:
            parts = tuple(matrix.rows for matrix in matrices)
            joined = MulMat(sum(parts), matrices[0].k, batch.tokens, matrices[0].type, parts=parts)
            if batch.options.habits.joins(joined):
                yield Node(joined, tuple(matrix.role for matrix in matrices))
                return
        for matrix in matrices:
            yield product(matrix, batch.tokens)
