"""The mixers that keep a state of fixed size in place of a cache. Each starts with a short convolution over tokens."""

from collections.abc import Iterator
from dataclasses import dataclass

from kernelbook.design.graph import DELTA_NET, STATE_SPACE, Node, Rows, norm, small
from kernelbook.models.layers.block import Block, MicroBatch, product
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
        yield from _fetched_and_put_back(batch, earlier * self.channels)  # the last inputs
        for name in ("concat", "ssm_conv"):
            with_those = small(name, batch.tokens + batch.sequences * earlier, self.channels)
            yield with_those._replace(rows=Rows(batch.tokens, 1, self.channels))


def _fetched_and_put_back(batch: MicroBatch, values: int) -> list[Node]:
    return [small(name, batch.sequences, values) for name in ("get_rows", "cpy")]


@dataclass(frozen=True)
class ShortConvolution(Recurrent):
    """LFM2's: the convolution between two gates."""

    def ops(self, batch: MicroBatch) -> Iterator[Node]:
        yield from self.products(batch, "in_proj")
        gate = small("scale", batch.tokens, self.channels, inputs=2)
        yield gate
        yield from self._convolved(batch)
        yield gate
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
        yield from [small("unary", tokens, self.heads)] * 4  # the decay and the step size
        yield from self._convolved(batch)
        yield small("unary", tokens, self.channels, gated=True)
        yield from [small("l2_norm", tokens, self.size, heads=self.key_heads)] * 2  # norms of q and of k
        yield from _fetched_and_put_back(batch, self.state_values)
        yield Node(Recurrence(batch.new, batch.sequences * self.heads, self.size, self.size), (DELTA_NET,))
        yield from norm(tokens, self.size, self.heads)
        yield small("glu", tokens, self.size, heads=self.heads)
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
        yield small("unary", tokens, self.channels, gated=True)
        yield from self.products(batch, "ssm_x")
        yield from self.products(batch, "ssm_dt")
        yield from [small("unary", tokens, self.heads)] * 2  # the step size
        yield Node(scan, (STATE_SPACE,))
        yield small("cpy", batch.sequences, self.state_values)  # the scan fetches the state itself, and it is put back
        yield from (small(name, tokens, inner) for name in ("cont", "scale"))  # the input goes around the scan
        yield small("add", tokens, inner)
        yield small("glu", tokens, inner)
        yield from norm(tokens, inner)
        yield from self.products(batch, "ssm_out")
