"""A transformer as the shapes of its layers."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from math import inf
from pathlib import Path
from typing import NamedTuple

from kernelbook.shapes import row_bytes

MOST_LAYERS = 1024


@lru_cache(maxsize=1 << 14)  # every test asks for the role of every matrix
def _role(tensor_name: str) -> str:
    return tensor_name.split(".")[-2].replace("token_embd", "output")


class Matrix(NamedTuple):
    name: str  # of its tensor
    rows: int
    k: int
    type: str
    experts: int = 0  # if it is one matrix for each of these
    used: int = 0  # by each token

    @property
    def role(self) -> str:
        return _role(self.name)

    @property
    def values(self) -> int:
        return self.rows * self.k * max(self.experts, 1)

    @property
    def bytes(self) -> int:
        return self.rows * row_bytes(self.type, self.k) * max(self.experts, 1)


class Layer(NamedTuple):
    """Its matrices say the rest: no attn_k means a shared cache, ssm_out linear attention, in_proj a convolution."""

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

    @property
    def roles(self) -> set[str]:
        return {matrix.role for matrix in self.matrices}

    @property
    def caches(self) -> bool:
        roles = self.roles
        return "attn_output" in roles and bool({"attn_k", "attn_qkv"} & roles)


def context_length(stated: object) -> int | None:
    """No shape depends on it, so a model whose source states nonsense is still read."""
    return int(stated) if isinstance(stated, int | float) and 1 <= stated < inf else None


@dataclass(frozen=True)
class Model:
    name: str
    layers: tuple[Layer, ...]
    head: Matrix
    path: Path | None = None  # of the GGUF file; the others have shapes and no weights
    assumptions: tuple[str, ...] = ()
    tables: tuple[Matrix, ...] = ()  # that are stored and never multiplied, such as an embedding that is not tied
    vector_bytes: int = 0  # of norms and biases
    context: int | None = None  # the most tokens that it was trained on, if its source says

    @property
    def matrices(self) -> list[Matrix]:
        return [*(matrix for layer in self.layers for matrix in layer.matrices), self.head]

    @cached_property
    def bytes(self) -> int:
        """As llama-bench counts them."""
        return sum(matrix.bytes for matrix in (*self.matrices, *self.tables)) + self.vector_bytes

    @cached_property
    def parameters(self) -> int:
        return sum(matrix.values for matrix in (*self.matrices, *self.tables))

    @cached_property
    def alike(self) -> Counter[Layer]:
        """All the layers but the last, with the count of each that differs in more than its number."""
        return Counter(
            layer._replace(matrices=tuple(matrix._replace(name=f"{matrix.role}.weight") for matrix in layer.matrices))
            for layer in self.layers[:-1]
        )

    def retyped(self, type_of: Callable[[Matrix], str]) -> "Model":
        def convert(matrix: Matrix) -> Matrix:
            return matrix._replace(type=type_of(matrix))

        layers = tuple(layer._replace(matrices=tuple(map(convert, layer.matrices))) for layer in self.layers)
        return replace(self, layers=layers, head=convert(self.head), tables=tuple(map(convert, self.tables)))

    def as_type(self, type: str) -> "Model":
        return self.retyped(lambda _: type)
