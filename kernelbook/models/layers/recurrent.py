"""The mixers that keep a state of fixed size in place of a cache. Each starts with a short convolution over tokens."""

from collections.abc import Iterator
from dataclasses import dataclass

from kernelbook.models.layers.block import Block, MicroBatch, Node, product, small
from kernelbook.models.options import Options
from kernelbook.shapes import F32, Recurrence


@dataclass(frozen=True)
class Recurrent(Block):
    taps: int  # of the convolution
    channels: int  # that go through it

    @property
    def state_values(self) -> int:
        """Of one sequence, beside the last inputs of the convolution."""
        return 0

    def cache_bytes(self, context: int, options: Options) -> int:
        return options.parallel * ((self.taps - 1) * self.channels + self.state_values) * F32

    def _convolved(self, batch: MicroBatch) -> Iterator[Node]:
        earlier = self.taps - 1
        yield from [small(batch.sequences, earlier * self.channels)] * 2  # the last inputs are fetched, and put back
        yield from [small(batch.tokens + batch.sequences * earlier, self.channels)] * 2  # joined on, and the taps

    def _state_moved(self, batch: MicroBatch) -> list[Node]:
        """It is fetched, and put back."""
        return [small(batch.sequences, self.state_values)] * 2


@dataclass(frozen=True)
class ShortConvolution(Recurrent):
    """LFM2's: the convolution between two gates."""

    def ops(self, batch: MicroBatch) -> Iterator[Node]:
        yield from self.products(batch, "in_proj")
        yield from [small(batch.tokens, self.channels, 2)] * 2
        yield from self._convolved(batch)
        yield from self.products(batch, "out_proj")


@dataclass(frozen=True)
class DeltaNet(Recurrent):
    """Qwen3-Next's linear attention: each head keeps a square map from keys to values, which every token corrects."""

    heads: int
    key_heads: int
    size: int  # of a head

    @property
    def state_values(self) -> int:
        return self.heads * self.size**2

    def ops(self, batch: MicroBatch) -> Iterator[Node]:
        tokens = batch.tokens
        *inputs, output = self.matrices
        yield from (product(matrix, tokens) for matrix in inputs)
        yield from [small(tokens, self.heads)] * 4  # the decay and the step size
        yield from self._convolved(batch)
        yield small(tokens, self.channels, gated=True)
        yield from [small(tokens * self.key_heads, self.size)] * 2  # norms of q and of k
        yield from self._state_moved(batch)
        yield Node(Recurrence(batch.new, batch.sequences * self.heads, self.size, self.size), ("linear attention",))
        yield small(tokens * self.heads, self.size)
        yield small(tokens * self.heads, self.size, 2, gated=True)
        yield product(output, tokens)


@dataclass(frozen=True)
class Mamba(Recurrent):
    """Mamba-2's state space. The first Mamba has a head for each channel, and two more small matrices."""

    heads: int
    size: int  # of a head
    state_size: int  # for each of a head's channels

    @property
    def state_values(self) -> int:
        return self.heads * self.size * self.state_size

    def ops(self, batch: MicroBatch) -> Iterator[Node]:
        tokens = batch.tokens
        inner = self.heads * self.size
        scan = Recurrence(batch.new, batch.sequences * self.heads, self.size, self.state_size, corrects=False)
        yield from self.products(batch, "ssm_in")
        yield from self._convolved(batch)
        yield small(tokens, self.channels, gated=True)
        yield from self.products(batch, "ssm_x")
        yield from self.products(batch, "ssm_dt")
        yield from [small(tokens, self.heads)] * 2  # the step size
        yield Node(scan, ("state space",))
        yield small(batch.sequences, self.state_values)  # the scan fetches the state itself, and it is put back
        yield from [small(tokens, inner)] * 2  # a scaled copy of the input, to go around the scan
        yield small(tokens, inner, 2)
        yield small(tokens, inner, 2, gated=True)
        yield small(tokens, inner)
        yield from self.products(batch, "ssm_out")
