"""A layer: a mixer of tokens and a feed-forward block, each between a norm and a sum."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from kernelbook.models.layers.attention import Attention
from kernelbook.models.layers.block import Block, MicroBatch, Node, small
from kernelbook.models.layers.feed_forward import Experts, FeedForward, OwnInput
from kernelbook.models.matrix import Matrix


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
            yield small(batch.tokens, width)
        for mixer in self.mixers:
            yield from mixer.ops(batch)

    def finish(self, batch: MicroBatch, width: int) -> Iterator[Node]:
        """The rest, which a token can skip in the last layer if its logits are not wanted."""
        for _ in self.mixers:
            yield from self._added(batch, width, ends_in_a_product=not self.biases)
        if self.feed_forward:
            yield small(batch.tokens, width)
            yield from self.feed_forward.ops(batch)
            yield from self._added(batch, width, ends_in_a_product=not isinstance(self.feed_forward, Experts))
        if self.own_input:
            yield from self.own_input.ops(batch)
            yield from self._added(batch, width, ends_in_a_product=True)

    def _added(self, batch: MicroBatch, width: int, ends_in_a_product: bool) -> Iterator[Node]:
        """A block's result joins the residual."""
        if self.post_norms:
            yield small(batch.tokens, width)
        elif ends_in_a_product and batch.options.habits.adds:
            return
        yield small(batch.tokens, width, 2)
