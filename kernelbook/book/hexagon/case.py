"""What notebook 02 is about: one model on one Hexagon device, with a name for each of its big ops."""

import os
from functools import cached_property

from kernelbook.book.case import BaseCase
from kernelbook.catalogue import DeviceLike
from kernelbook.chips.hexagon.hardware import SIDE
from kernelbook.errors import choose
from kernelbook.fit import studies
from kernelbook.fit.scoring import measurements
from kernelbook.models.layers.attention import Attention
from kernelbook.models.layers.block import MicroBatch
from kernelbook.models.matrix import Matrix
from kernelbook.shapes import FlashAttn, MulMat, MulMatId

_SUPER_BLOCK = 256
BigOp = MulMat | MulMatId | FlashAttn


class Case(BaseCase):
    """The defaults are one of the pull request's cases. With `quant="auto"`, other types than its four become Q4_0."""

    DESIGN = "hexagon-vtcm"
    TYPES: tuple[str, ...] = (
        "q4_0",
        "q4_1",
        "q8_0",
        "mxfp4",
    )  # those that `quant` takes. With "auto", any other becomes the first

    def __init__(
        self,
        model: str | os.PathLike[str] = "gemma-4-e2b",
        device: DeviceLike = "s26+",
        *,
        quant: str = "auto",
        tokens: int = 741,
        ubatch: int = studies.HEXAGON_UBATCH,
        seed: int = 0,
        rounds: int = 5,
    ) -> None:
        quant = choose("quant", quant, ["auto", *self.TYPES])
        super().__init__(model, device, tokens=tokens, ubatch=ubatch, seed=seed, rounds=rounds)

        self.model = self.stored.retyped(lambda matrix: self._type_of(matrix, quant))

    def _type_of(self, matrix: Matrix, quant: str) -> str:
        """The type that a matrix would have in a file of this quant."""
        stays_float = matrix.k % SIDE != 0 or matrix.role.startswith("ffn_gate_inp")
        is_head = matrix.role == "output"
        if stays_float or (is_head and matrix.type != "f32"):
            return matrix.type
        if is_head and matrix.k % _SUPER_BLOCK == 0:
            return "q6_k"  # as llama-quantize makes it
        if quant != "auto":
            return quant
        return matrix.type if matrix.type in self.TYPES else "q4_0"

    @cached_property
    def parts(self) -> dict[str, Matrix | Attention]:
        """By name: the first matrix of each shape and type, and the first attention of each kind."""
        alike: dict[BigOp, list[Matrix]] = {}
        for matrix in self.model.matrices[:-1]:
            alike.setdefault(matrix.product(1), []).append(matrix)
        found: dict[str, Matrix | Attention] = {}
        for first, *others in alike.values():
            roles = ", ".join(dict.fromkeys(matrix.role for matrix in (first, *others)))
            name = f"{roles} ({first.rows:,} × {first.k:,})"
            if name in found:
                name += f" in {first.type.upper()}"
            found[name] = first
        for attention in (layer.attention for layer in self.model.layers if layer.attention):
            window = "window, " if attention.window else ""
            found.setdefault(f"attention ({window}heads of {attention.dk})", attention)
        return found

    def op(self, name: str, tokens: int, depth: int = 0) -> BigOp:
        part = self.parts[choose("op", name, self.parts)]
        if isinstance(part, Matrix):
            return part.product(tokens)
        return part.fused(MicroBatch(tokens, depth + tokens, depth, self.options))

    def heaviest(self, kind: str, count: int = 1) -> list[str]:
        """The names of the "product", "experts" or "attention" ops that have the most arithmetic in a prompt."""
        kinds = {"product": MulMat, "experts": MulMatId, "attention": FlashAttn}
        wanted = kinds[choose("kind", kind, kinds)]
        calls = self.ops(self.tokens)
        flops: dict[str, int] = {}
        for name in self.parts:
            op = self.op(name, self.tokens)
            if isinstance(op, wanted):
                flops[name] = calls[op] * op.flops
        return sorted(flops, key=lambda name: -flops[name])[:count]

    @property
    def is_published(self) -> bool:
        """Whether the pull request has rates for just this model and device."""
        pairs = measurements("hexagon").query("use == 'fit'")[["device", "model"]].to_numpy().tolist()
        if [self.device.name, self.name] not in pairs:
            return False
        pr = Case(self.name, self.device.name)
        return (self.model, self.device, self.ubatch) == (pr.model, pr.device, pr.ubatch)

    @property
    def origin(self) -> str:
        """Where the weights come from, and what was assumed of the model, in sentences."""
        *layers, (old_head, head) = zip(self.stored.matrices, self.model.matrices, strict=True)
        changes = sorted({(old.type.upper(), new.type.upper()) for old, new in layers if old != new})
        sentences = [f"Its {old} matrices are taken as {new}." for old, new in changes]
        if head != old_head:
            sentences.append(f"Its output head is taken as {head.type.upper()}.")
        return self._origin(*sentences)
