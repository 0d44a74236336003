"""A language model as the shapes of its layers. Each has a mixer of tokens and a feed-forward block."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from kernelbook.design.graph import Node, norm, small
from kernelbook.models.families import Family
from kernelbook.models.layers.attention import Attention
from kernelbook.models.layers.block import Block, MicroBatch
from kernelbook.models.layers.feed_forward import FeedForward, OwnInput
from kernelbook.models.matrix import Matrix
from kernelbook.shapes import F32


class Layer(NamedTuple):
    mixers: tuple[Block, ...]  # nearly always one. Nemotron-H has layers with none, and Falcon-H1 two side by side
    feed_forward: FeedForward | None
    own_input: OwnInput | None = None
    post_norms: bool = False  # of each block's result, before it is added
    biases: bool = False  # of the mixer's result

    @property
    def blocks(self) -> list[Block]:
        return [block for block in (*self.mixers, self.feed_forward, self.own_input) if block]

    @property
    def matrices(self) -> tuple[Matrix, ...]:
        return tuple(matrix for block in self.blocks for matrix in block.matrices)

    @property
    def attention(self) -> Attention | None:
        return next((mixer for mixer in self.mixers if isinstance(mixer, Attention)), None)

    def converted(self, convert: Callable[[Matrix], Matrix]) -> "Layer":
        return self._replace(
            mixers=tuple(mixer.converted(convert) for mixer in self.mixers),
            feed_forward=self.feed_forward and self.feed_forward.converted(convert),
            own_input=self.own_input and self.own_input.converted(convert),
        )

    def mix(self, batch: MicroBatch, width: int) -> Iterator[Node]:
        """The part in which tokens meet."""
        if self.mixers:
            yield from norm(batch.tokens, width)
        for mixer in self.mixers:
            yield from mixer.ops(batch)

    def finish(self, batch: MicroBatch, width: int) -> Iterator[Node]:
        """The rest, which a token can skip in the last layer if its logits are not wanted."""
        for _ in self.mixers:
            yield from [small("add", batch.tokens, width, inputs=1)] * self.biases
            yield from self._added(batch, width)
        if self.feed_forward:
            yield from norm(batch.tokens, width)
            yield from self.feed_forward.ops(batch)
            yield from self._added(batch, width)
        if self.own_input:
            yield from self.own_input.ops(batch)
            yield from self._added(batch, width)

    def _added(self, batch: MicroBatch, width: int) -> Iterator[Node]:
        """A block's result joins the residual."""
        if self.post_norms:
            yield from norm(batch.tokens, width)
        yield small("add", batch.tokens, width)


MOST_LAYERS = 1024


def _alike(layers: Iterable[Layer]) -> Counter[Layer]:
    """With the count of each that differs in more than its number."""
    return Counter(layer.converted(lambda matrix: matrix._replace(name=f"{matrix.role}.weight")) for layer in layers)


@dataclass(frozen=True)
class Model:
    name: str
    family: Family
    layers: tuple[Layer, ...]
    head: Matrix
    tables: tuple[Matrix, ...] = ()  # that are stored and never multiplied, such as an embedding that is not tied
    draft: tuple[Matrix, ...] = ()  # of a multi-token head in the file. Plain decoding does not even load it
    spare_draft: tuple[Matrix, ...] = ()  # of one that the usual files leave out
    vector_bytes: int = 0  # of norms, biases and the like
    context: int | None = None  # the most tokens that it was trained on, if its source says
    quant: str | None = None  # the name of its mix of types, if that is known
    is_file: bool = False  # its shapes and types are those of a GGUF file
    path: Path | None = None  # of that file, if the weights are at hand
    assumptions: tuple[str, ...] = ()

    @property
    def width(self) -> int:
        return self.head.k

    @cached_property
    def matrices(self) -> list[Matrix]:
        """Those that are multiplied, with the head last."""
        return [*(matrix for layer in self.layers for matrix in layer.matrices), self.head]

    @property
    def stored(self) -> list[Matrix]:
        return [*self.matrices, *self.tables, *self.draft]

    @property
    def has_mxfp4_experts(self) -> bool:
        return any(matrix.experts and matrix.type == "mxfp4" for matrix in self.matrices)

    @cached_property
    def bytes(self) -> int:
        """As llama-bench counts them."""
        return sum(matrix.bytes for matrix in self.stored) + self.vector_bytes

    @cached_property
    def parameters(self) -> int:
        return sum(matrix.values for matrix in self.stored) + self.vector_bytes // F32

    @cached_property
    def sharing_layers(self) -> int:
        """How many layers, at the end, read the cache of earlier ones."""
        return sum(bool(layer.attention and layer.attention.shares_cache) for layer in self.layers)

    @cached_property
    def leading(self) -> Counter[Layer]:
        """The layers that keep a cache of their own, but for the model's last."""
        return _alike(self.layers[: -max(self.sharing_layers, 1)])

    @cached_property
    def sharing(self) -> Counter[Layer]:
        """The layers that share a cache, but for the model's last."""
        return _alike(self.layers[-max(self.sharing_layers, 1) : -1])

    def retyped(self, type_of: Callable[[Matrix], str]) -> "Model":
        def convert(matrix: Matrix) -> Matrix:
            return matrix._replace(type=type_of(matrix))

        return replace(
            self,
            layers=tuple(layer.converted(convert) for layer in self.layers),
            head=convert(self.head),
            tables=tuple(map(convert, self.tables)),
            draft=tuple(map(convert, self.draft)),
        )

    def as_type(self, type: str) -> "Model":
        return self.retyped(lambda _: type)

    def assuming(self, *sentences: str) -> "Model":
        return replace(self, assumptions=self.assumptions + sentences)
