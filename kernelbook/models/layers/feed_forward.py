"""The blocks that treat each token apart."""

from collections.abc import Iterator
from dataclasses import dataclass

from kernelbook.models.layers.block import Block, MicroBatch, Node, small


@dataclass(frozen=True)
class FeedForward(Block):
    """Up and down, with a gate or without. `ffn_up` may hold the gate too."""

    gelu: bool = False  # and not SiLU

    def ops(self, batch: MicroBatch) -> Iterator[Node]:
        yield from self._dense(batch, "ffn_gate", "ffn_up", "ffn_down")

    def _activation(self, rows: int, down: str, *inputs: str) -> Node:
        hidden = self.by_role[down].k
        width = sum(self.by_role[role].rows for role in inputs if role in self.by_role)
        return small(rows, hidden, width // hidden, True, self.gelu)

    def _dense(self, batch: MicroBatch, gate: str, up: str, down: str) -> Iterator[Node]:
        yield from self.products(batch, gate, up)
        yield self._activation(batch.tokens, down, gate, up)
        yield from self.products(batch, down)


@dataclass(frozen=True)
class Experts(FeedForward):
    """A router picks a few for each token. There may be a shared one too, or a dense block with norms of its own."""

    biases: bool = False

    def ops(self, batch: MicroBatch) -> Iterator[Node]:
        tokens = batch.tokens
        width = self.by_role["ffn_gate_inp"].k
        yield from self._routed(batch)
        if "ffn_down_shexp" in self.by_role:
            yield from self._dense(batch, "ffn_gate_shexp", "ffn_up_shexp", "ffn_down_shexp")
            if "ffn_gate_inp_shexp" in self.by_role:
                yield from self.products(batch, "ffn_gate_inp_shexp")
                yield small(tokens, 1, gated=True)
                yield small(tokens, width)
            yield small(tokens, width, 2)
        if "ffn_down" in self.by_role:
            yield from [small(tokens, width)] * 3  # a norm before it, and one after each branch
            yield from super().ops(batch)
            yield small(tokens, width, 2)

    def _routed(self, batch: MicroBatch) -> Iterator[Node]:
        tokens = batch.tokens
        down = self.by_role["ffn_down_exps"]
        pairs = tokens * down.used
        inputs = ("ffn_gate_exps", "ffn_up_exps", "ffn_gate_up_exps")
        yield from self.products(batch, "ffn_gate_inp")
        yield from [small(tokens, down.experts)] * 3  # sorting, picking and normalising the router's weights
        yield from self.products(batch, "ffn_latent_down")  # some experts work in a narrower space
        yield from self.products(batch, *inputs)
        yield self._activation(pairs, "ffn_down_exps", *inputs)
        yield from self.products(batch, "ffn_down_exps")
        if self.biases:
            yield from (small(pairs, width) for width in (down.k, down.k, down.rows))
        yield small(pairs, down.rows)  # weighting
        yield from [small(tokens, down.rows, 2)] * (down.used - 1)
        yield from self.products(batch, "ffn_latent_up")


@dataclass(frozen=True)
class OwnInput(Block):
    """Gemma's: each layer gates in an embedding of its own. The first has the matrix that makes all of those."""

    def ops(self, batch: MicroBatch) -> Iterator[Node]:
        yield from self.products(batch, "per_layer_model_proj")
        yield from self.products(batch, "inp_gate")
        yield small(batch.tokens, self.by_role["proj"].k, 2, gated=True, gelu=True)
        yield from self.products(batch, "proj")
