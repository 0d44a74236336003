"""What notebook 01 is about: one model on one device, with its shapes and weights."""

import os
from collections import Counter
from functools import cached_property
from typing import Any

import numpy as np

from kernelbook.cost.workload import Workload
from kernelbook.designs import DeviceLike, load_device, plan
from kernelbook.designs.base import Plan
from kernelbook.designs.et.hardware import LINE
from kernelbook.errors import InputError, choose, require_count
from kernelbook.models import load_model
from kernelbook.models.gguf_file import load_weight
from kernelbook.models.passes import BATCH, prompt_ops, workload
from kernelbook.models.shapes import Matrix
from kernelbook.ops.weights import Weight, dequantize, quantize
from kernelbook.shapes import F32, MulMat, Op
from kernelbook.studies.et import published


class Case:
    """The defaults are the pull request's own case. The design is for f32, so every weight becomes f32."""

    def __init__(
        self,
        model: str | os.PathLike[str] = published.MODEL,
        device: DeviceLike = published.DEVICE,
        *,
        tokens: int = 100,
        ubatch: int = published.UBATCH,
        gemv_max_tokens: int = 2,
        seed: int = 0,
        rounds: int = 9,
    ) -> None:
        for name, value, least in [
            ("tokens", tokens, 1),
            ("ubatch", ubatch, 1),
            ("gemv_max_tokens", gemv_max_tokens, 0),
            ("seed", seed, 0),
            ("rounds", rounds, 1),
        ]:
            require_count(name, value, least)
        self.device, self._stored = load_device(device), load_model(model)
        if self.device.design.lower() != "et":
            raise InputError(f"{self.device.name} has the design {self.device.design}, and this study is of et")
        if any(matrix.experts or matrix.role == "ssm_out" for matrix in self._stored.matrices):
            raise InputError(f"{self._stored.name} has experts or linear attention, and this study is of dense models")
        self.model = self._stored.as_type("f32")
        ubatch = min(ubatch, BATCH)
        self.name, self.rounds = self.model.name, rounds
        self.tokens, self.ubatch, self.gemv_max_tokens, self.seed = (min(tokens, ubatch), ubatch, gemv_max_tokens, seed)

    @cached_property
    def _matrices(self) -> dict[str, Matrix]:
        """The first matrix of each shape in a layer, under the names of all that have its shape."""
        alike: dict[tuple[int, int], list[Matrix]] = {}
        for matrix in self._stored.layers[0].matrices:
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
        return same_ops and (self.device, self.gemv_max_tokens) == (pr.device, pr.gemv_max_tokens)

    @property
    def origin(self) -> str:
        """Where the weights come from, and what was assumed of the model, in sentences."""
        sentences = ["The weights are the file's own." if self._stored.path else "The weights are random numbers."]
        if types := sorted({matrix.type.upper() for matrix in self._stored.matrices} - {"F32"}):
            sentences.append(f"It stores {', '.join(types)}: every matrix is dequantised to f32, and costed as f32.")
        size, room = sum(F32 * m.rows * m.k for m in self.model.matrices), self.device.size("dram_size")
        if size > room:
            excess = f"{size / 1e9:.3g} GB in f32, and the device has {room / 1e9:.3g} GB"
            sentences.append(f"They do not fit: they take {excess}. The rates are as if they did.")
        return " ".join([*sentences, *self._stored.assumptions])

    def weight(self, name: str) -> Weight:
        matrix = self._matrices[choose("matrix", name, self.shapes)]
        if self._stored.path:
            return quantize(np.asarray(dequantize(load_weight(self._stored.path, matrix.name))), "f32")
        random = np.random.default_rng([self.seed, matrix.rows, matrix.k])
        return quantize(random.standard_normal((matrix.rows, matrix.k), np.float32), "f32")

    def activation(self, name: str, tokens: int) -> np.ndarray:
        return np.random.default_rng(self.seed).standard_normal((tokens, self.op(name, tokens).k), np.float32)

    def op(self, name: str, tokens: int) -> MulMat:
        return MulMat(*self.shapes[choose("matrix", name, self.shapes)], tokens)

    def _overrides(self, variant: str, overrides: dict[str, Any]) -> dict[str, Any]:
        return ({"gemv_max_tokens": self.gemv_max_tokens} if variant == "after" else {}) | overrides

    def plan(self, name: str, tokens: int, variant: str = "after", **overrides: Any) -> Plan:
        return plan(self.op(name, tokens), self.device, None, variant, **self._overrides(variant, overrides))

    def ops(self, tokens: int) -> Counter[Op]:
        """Call counts for a prompt. One token is a step of decode."""
        return prompt_ops(self.model, tokens, ubatch=self.ubatch)

    def workload(self, tokens: int, variant: str, **overrides: Any) -> Workload:
        return workload(self.ops(tokens), self.device, variant, **self._overrides(variant, overrides))
