"""What notebook 03 is about: one model on one GPU, and its f32 products."""

import os
from functools import cached_property

import numpy as np

from kernelbook.book.case import BaseCase
from kernelbook.catalogue import DeviceLike
from kernelbook.chips.rdna.tall_skinny import ROWS, K
from kernelbook.errors import choose
from kernelbook.models.matrix import Matrix
from kernelbook.ops.weights import Weight, quantize
from kernelbook.shapes import MulMat

TALL = "the pull request's shape"


class Case(BaseCase):
    """The defaults are the pull request's own case. Its shape is always among the ops, as `TALL`."""

    DESIGN = "rdna"

    def __init__(
        self,
        model: str | os.PathLike[str] = "qwen3.6-35b-a3b",
        device: DeviceLike = "gfx1151",
        *,
        tokens: int = 128,
        ubatch: int = 512,
        seed: int = 0,
        rounds: int = 7,
    ) -> None:
        super().__init__(model, device, tokens=tokens, ubatch=ubatch, seed=seed, rounds=rounds)

    @cached_property
    def matrices(self) -> dict[str, list[Matrix]]:
        """The layers' f32 matrices of each shape, under their roles."""
        alike: dict[MulMat, list[Matrix]] = {}
        for matrix in self.model.matrices[:-1]:
            op = matrix.product(1)
            if matrix.type == "f32" and isinstance(op, MulMat):
                alike.setdefault(op, []).append(matrix)
        named = {}
        for op, same in alike.items():
            roles = ", ".join(dict.fromkeys(matrix.role for matrix in same))
            named[f"{roles} ({op.rows:,} × {op.k:,})"] = same
        return named

    def op(self, name: str, tokens: int) -> MulMat:
        name = choose("op", name, [TALL, *self.matrices])
        if name == TALL:
            return MulMat(ROWS, K, tokens)
        first = self.matrices[name][0]
        return MulMat(first.rows, first.k, tokens)

    def weight(self, name: str) -> Weight:
        op = self.op(name, 1)
        return quantize(np.random.default_rng([self.seed, 1]).standard_normal((op.rows, op.k), np.float32), "f32")

    def activation(self, name: str, tokens: int) -> np.ndarray:
        return np.random.default_rng(self.seed).standard_normal((tokens, self.op(name, tokens).k), np.float32)

    @property
    def origin(self) -> str:
        """What was assumed of the model, in sentences."""
        return " ".join(["The weights are random numbers.", *self.stored.assumptions])
