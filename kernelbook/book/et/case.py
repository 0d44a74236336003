"""What notebook 01 is about: one model on one device, with its shapes and weights."""

import os
from functools import cached_property
from typing import Any

import numpy as np

from kernelbook.book.case import BaseCase
from kernelbook.catalogue import DeviceLike
from kernelbook.chips.et.hardware import LINE
from kernelbook.errors import InputError, choose, require_count
from kernelbook.fit import studies
from kernelbook.models.matrix import Matrix
from kernelbook.ops.weights import Weight
from kernelbook.shapes import MulMat


class Case(BaseCase):
    """The defaults are the pull request's own case. The design is for f32, so every weight becomes f32."""

    DESIGN = "et"

    def __init__(
        self,
        model: str | os.PathLike[str] = "llama-3.2-1b",
        device: DeviceLike = "et-soc-1",
        *,
        tokens: int = 100,
        ubatch: int = studies.UBATCH,
        gemv_max_tokens: int = 2,
        seed: int = 0,
        rounds: int = 9,
    ) -> None:
        require_count("gemv_max_tokens", gemv_max_tokens, 0)
        super().__init__(model, device, tokens=tokens, ubatch=ubatch, seed=seed, rounds=rounds)
        if any(matrix.experts or matrix.role == "ssm_out" for matrix in self.stored.matrices):
            raise InputError(f"{self.stored.name} has experts or linear attention, and this study is of dense models")
        self.model = self.stored.as_type("f32")
        self.gemv_max_tokens = gemv_max_tokens

    @cached_property
    def _matrices(self) -> dict[str, Matrix]:
        """The first matrix of each shape in a layer, under the names of all that have its shape."""
        alike: dict[tuple[int, int], list[Matrix]] = {}
        for matrix in self.model.layers[0].matrices:
            alike.setdefault((matrix.rows, matrix.k), []).append(matrix)
        return {", ".join(matrix.role for matrix in same): same[0] for same in alike.values()}

    @property
    def shapes(self) -> dict[str, tuple[int, int]]:
        """(rows, k) by name, for the first layer. The first is the query's."""
        return {name: (matrix.rows, matrix.k) for name, matrix in self._matrices.items()}

    @property
    def tiled(self) -> list[str]:
        """The shapes that the matrix engine can take."""
        return [name for name, (rows, k) in self.shapes.items() if rows % LINE == k % LINE == 0]

    @property
    def largest(self) -> str:
        return max(self.shapes, key=lambda name: np.prod(self.shapes[name]))

    @property
    def is_published(self) -> bool:
        """Whether the published rates were measured on just this case."""
        pr = Case()
        same_ops = self.ops(2 * pr.ubatch) == pr.ops(2 * pr.ubatch)
        return same_ops and self.device == pr.device and self.gemv_max_tokens == pr.gemv_max_tokens

    @property
    def origin(self) -> str:
        """Where the weights come from, and what was assumed of the model, in sentences."""
        types = ", ".join(sorted({matrix.type.upper() for matrix in self.stored.matrices} - {"F32"}))
        if not types:
            return self._origin()
        return self._origin(f"It stores {types}: every matrix is dequantised to f32, and costed as f32.")

    def weight(self, name: str) -> Weight:
        return self.values(self._matrices[choose("matrix", name, self.shapes)])

    def activation(self, name: str, tokens: int) -> np.ndarray:
        return np.random.default_rng(self.seed).standard_normal((tokens, self.op(name, tokens).k), np.float32)

    def op(self, name: str, tokens: int) -> MulMat:
        return MulMat(*self.shapes[choose("matrix", name, self.shapes)], tokens)

    def _overrides(self, variant: str, overrides: dict[str, Any]) -> dict[str, Any]:
        if variant == "after":
            return {"gemv_max_tokens": self.gemv_max_tokens} | overrides
        return overrides
