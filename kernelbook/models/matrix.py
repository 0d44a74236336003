"""One weight of a model, as its shape and type."""

from functools import lru_cache
from typing import NamedTuple

from kernelbook.shapes import MulMat, MulMatId, row_bytes


@lru_cache(maxsize=1 << 14)  # every test asks for the role of every matrix
def _role(tensor_name: str) -> str:
    role = tensor_name.split(".")[-2]
    return "output" if role == "token_embd" else role


class Matrix(NamedTuple):
    name: str  # of its tensor, as in a GGUF file
    rows: int
    k: int
    type: str
    experts: int = 0  # if it is one matrix for each of these
    used: int = 0  # of the experts, by each token
    heads: int = 1  # if it is one matrix for each head

    @property
    def role(self) -> str:
        """Its name without the layer. The embedding is the output, if it is multiplied at all."""
        return _role(self.name)

    @property
    def values(self) -> int:
        return self.rows * self.k * max(self.experts, 1) * self.heads

    @property
    def bytes(self) -> int:
        return self.values // self.k * row_bytes(self.type, self.k)

    def product(self, tokens: int, affinity: float = 0) -> MulMat | MulMatId:
        if self.experts:
            shared = "down" not in self.role  # each expert's down matrix gets that expert's own activation
            return MulMatId(self.rows, self.k, tokens, self.experts, self.used, shared, self.type, affinity=affinity)
        return MulMat(self.rows, self.k, tokens, self.type, batch=(self.heads, 1))
