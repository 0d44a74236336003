"""The blocks that treat each token apart."""

from collections.abc import Iterator
from dataclasses import dataclass

from kernelbook.design.graph import Node, norm, small
from kernelbook.models.layers.block import Block, MicroBatch


@dataclass(frozen=True)
class FeedForward(Block):
    """Up and down, with a gate or without. `ffn_up` may hold the gate too."""

    gelu: bool = False  # and not SiLU

    def ops(self, batch: MicroBatch) -> Iterator[Node]:
        yield from self._dense(batch, "ffn_gate", "ffn_up", "ffn_down")

    def _activation(self, tokens: int, down: str, *inputs: str) -> Node:
        matrix = self.by_role[down]
        has_a_gate = sum(self.by_role[role].rows for role in inputs if role in self.by_role) > matrix.k
        return small(
            "glu" if has_a_gate else "unary", tokens, matrix.k, heads=matrix.used or 1, gated=True, gelu=self.gelu
        )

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
                yield small("unary", tokens, 1, gated=True)
                yield small("scale", tokens, width)
            yield small("add", tokens, width)
        if "ffn_down" in self.by_role:
            yield from norm(tokens, width) * 2  # after the experts, and before the dense block
            yield from super().ops(batch)
            yield from norm(tokens, width)
            yield small("add", tokens, width)

    def _routed(self, batch: MicroBatch) -> Iterator[Node]:
        tokens = batch.tokens
        down = self.by_role["ffn_down_exps"]
        inputs = ("ffn_gate_exps", "ffn_up_exps", "ffn_gate_up_exps")
        yield from self.products(batch, "ffn_gate_inp")
        yield from (small(name, tokens, down.experts) for name in ("soft_max", "argsort", "div"))
        yield from self.products(batch, "ffn_latent_down")  # some experts work in a narrower space
        yield from self.products(batch, *inputs)
        yield from [small("add_id", tokens, down.k, heads=down.used)] * 2 * self.biases
        yield self._activation(tokens, "ffn_down_exps", *inputs)
        yield from self.products(batch, "ffn_down_exps")
        yield from [small("add_id", tokens, down.rows, heads=down.used)] * self.biases
        yield small("moe_weights", tokens, down.rows, heads=down.used)
        yield from [small("add", tokens, down.rows)] * (down.used - 1)
        yield from self.products(batch, "ffn_latent_up")


@dataclass(frozen=True)
class OwnInput(Block):
    """Gemma's: each layer gates in an embedding of its own. The first has the matrix that makes all of those."""

    def ops(self, batch: MicroBatch) -> Iterator[Node]:
        yield from self.products(batch, "per_layer_model_proj")
        yield from self.products(batch, "inp_gate")
        yield small("glu", batch.tokens, self.by_role["proj"].k, gelu=True)
        yield from self.products(batch, "proj")
