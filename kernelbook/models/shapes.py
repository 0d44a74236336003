"""A transformer as the shapes of its layers."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from kernelbook.shapes import row_bytes


class Matrix(NamedTuple):
    name: str  # of its tensor
    rows: int
    k: int
    type: str
    experts: int = 0  # if it is one matrix for each of these
    used: int = 0  # by each token

    @property
    def role(self) -> str:
        return self.name.split(".")[-2] if self.name.startswith("blk.") else "output"

    @property
    def bytes(self) -> int:
        return self.rows * row_bytes(self.type, self.k) * max(self.experts, 1)


class Layer(NamedTuple):
    """Its matrices say the rest: one without attn_k reuses an earlier cache, and one with ssm_out is linear."""

    matrices: tuple[Matrix, ...]
    heads: int
    kv_heads: int
    dk: int
    dv: int
    window: int = 0
    sinks: bool = False
    head_norms: bool = False  # of q and of k
    post_norms: bool = False  # of each block's result, before it is added
    biases: bool = False
    gelu: bool = False  # and not SiLU


@dataclass(frozen=True)
class Model:
    name: str
    layers: tuple[Layer, ...]
    head: Matrix
    path: Path | None = None  # of the GGUF file; a preset has shapes and no weights
    assumptions: tuple[str, ...] = ()

    @property
    def matrices(self) -> list[Matrix]:
        return [*(matrix for layer in self.layers for matrix in layer.matrices), self.head]

    def retyped(self, type_of: Callable[[Matrix], str]) -> "Model":
        def convert(matrix: Matrix) -> Matrix:
            return matrix._replace(type=type_of(matrix))

        layers = tuple(layer._replace(matrices=tuple(map(convert, layer.matrices))) for layer in self.layers)
        return replace(self, layers=layers, head=convert(self.head))

    def as_type(self, type: str) -> "Model":
        return self.retyped(lambda _: type)
