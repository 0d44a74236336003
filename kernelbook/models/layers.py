"""The ops of one layer, as llama.cpp builds them, each with its role."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from kernelbook.design.dispatch import Habits
from kernelbook.models.shapes import Layer, Matrix
from kernelbook.shapes import F32, FlashAttn, MulMat, MulMatId, Op, Recurrence, SmallOp, row_bytes

_CONVOLUTION = 4  # taps, before a gated delta-net
_DENSE = [("ffn_gate", "ffn_up", "ffn_down"), ("ffn_gate_shexp", "ffn_up_shexp", "ffn_down_shexp")]
SMALL_OPS = "small ops"


class CacheTypes(NamedTuple):
    key: str = "f16"
    value: str = "f16"


class Node(NamedTuple):
    """An op in its place in the model. Ops of one shape may have different roles."""

    op: Op
    roles: tuple[str, ...]  # one, or one for each part of a fused product

    def shares(self) -> dict[str, float]:
        """Of the op, by role. In a fused product, each owns its share of the rows."""
        if isinstance(self.op, MulMat) and self.op.parts:
            return {role: rows / self.op.rows for role, rows in zip(self.roles, self.op.parts, strict=True)}
        return {self.roles[0]: 1}


def product(matrix: Matrix, tokens: int) -> MulMat | MulMatId:
    if matrix.experts:
        shared = "down" not in matrix.role
        return MulMatId(matrix.rows, matrix.k, tokens, matrix.experts, matrix.used, shared, matrix.type)
    return MulMat(matrix.rows, matrix.k, tokens, matrix.type)


def row_wise(rows: int, width: int, inputs: int = 1, gated: bool = False, gelu: bool = False) -> SmallOp:
    """An f32 result from `inputs` arrays of its shape: a norm or a rotation from one, a sum or a gate from two."""
    return SmallOp((inputs + 1) * rows * width * F32, rows, gated * rows * width, gelu)


def product_node(matrix: Matrix, tokens: int) -> Node:
    return Node(product(matrix, tokens), (matrix.role,))


def small(rows: int, width: int, inputs: int = 1, gated: bool = False, gelu: bool = False) -> Node:
    return Node(row_wise(rows, width, inputs, gated, gelu), (SMALL_OPS,))


class LayerOps:
    def __init__(self, layer: Layer, width: int, habits: Habits, cache: CacheTypes) -> None:
        self.layer = layer
        self.width = width
        self.habits = habits
        self.cache = cache
        self.matrices = {matrix.role: matrix for matrix in layer.matrices}

    def _products(self, roles: Iterable[str], tokens: int) -> Iterator[Node]:
        """Of one activation, with those of `roles` that the layer has."""
        matrices = [self.matrices[role] for role in roles if role in self.matrices]
        if len(matrices) > 1 and len({m.type for m in matrices}) == 1 and not matrices[0].experts:
            parts = tuple(matrix.rows for matrix in matrices)
            joined = MulMat(sum(parts), matrices[0].k, tokens, matrices[0].type, parts=parts)
            if self.habits.joins(joined):
                yield Node(joined, tuple(matrix.role for matrix in matrices))
                return
        yield from (product_node(matrix, tokens) for matrix in matrices)

    def _residual(self, tokens: int, after_product: bool = True) -> Iterator[Node]:
        if self.layer.post_norms:
            yield small(tokens, self.width)
        if self.layer.post_norms or not (after_product and self.habits.adds):
            yield small(tokens, self.width, 2)

    def mix(self, tokens: int, kv: int) -> Iterator[Node]:
        """Attention over `kv` positions, or what stands in for it."""
        yield small(tokens, self.width)
        if "in_proj" in self.matrices:
            yield from self._convolution(tokens)
        else:
            yield from self._linear(tokens) if "ssm_out" in self.matrices else self._attention(tokens, kv)

    def _convolution(self, tokens: int) -> Iterator[Node]:
        yield from self._products(["in_proj"], tokens)
        yield from [small(tokens, self.width, 2)] * 2  # a gate on each side
        yield from [small(tokens + _CONVOLUTION - 1, self.width)] * 2  # joining the old inputs on, and the taps
        yield from [small(1, (_CONVOLUTION - 1) * self.width)] * 2  # the state
        yield from self._products(["out_proj"], tokens)

    def _store(self, tokens: int, head_size: int, cache_type: str) -> Node:
        """The copy of new keys or values into the cache."""
        moved = tokens * self.layer.kv_heads * (head_size * F32 + row_bytes(cache_type, head_size))
        return Node(SmallOp(moved, tokens), (SMALL_OPS,))

    def _attention(self, tokens: int, kv: int) -> Iterator[Node]:
        layer, caches = self.layer, self.layer.caches
        yield from self._products(["attn_qkv", "attn_q", "attn_k", "attn_v"], tokens)
        for heads in [layer.heads] + [layer.kv_heads] * caches:
            yield from [small(tokens * heads, layer.dk)] * (1 + layer.head_norms)  # rotation, and perhaps a norm
        if caches:
            yield self._store(tokens, layer.dk, self.cache.key)
            yield self._store(tokens, layer.dv, self.cache.value)
        sizes = layer.heads, layer.kv_heads, tokens, kv, layer.dk, layer.dv
        attention = FlashAttn(*sizes, sinks=layer.sinks, key_type=self.cache.key, value_type=self.cache.value)
        yield Node(attention, ("attention",))
        if "attn_q" in self.matrices and self.matrices["attn_q"].rows == 2 * layer.heads * layer.dk:
            yield small(tokens, layer.heads * layer.dv, 2, gated=True)  # the query's other half gates the result
        yield from self._products(["attn_output"], tokens)

    def _linear(self, tokens: int) -> Iterator[Node]:
        layer, mixed = self.layer, self.matrices["attn_qkv"].rows
        for role in ("attn_qkv", "attn_gate", "ssm_alpha", "ssm_beta", "ssm_ba"):
            yield from self._products([role], tokens)
        yield from [small(tokens, layer.heads)] * 4  # the decay and the step size
        yield from [
            small(1, (_CONVOLUTION - 1) * mixed),
            small(1, layer.heads * layer.dk * layer.dv),
        ] * 2  # states
        yield from [small(tokens + _CONVOLUTION - 1, mixed)] * 2  # joining the old inputs on, and the convolution
        yield small(tokens, mixed, gated=True)
        yield from [small(tokens * layer.kv_heads, layer.dk)] * 2  # norms of q and of k
        yield Node(Recurrence(tokens, layer.heads, layer.dv), ("linear attention",))
        yield small(tokens * layer.heads, layer.dv)
        yield small(tokens * layer.heads, layer.dv, 2, gated=True)
        yield from self._products(["ssm_out"], tokens)

    def feed_forward(self, tokens: int) -> Iterator[Node]:
        """From the sum that ends attention to the end of the layer."""
        matrices = self.matrices
        yield from self._residual(tokens, after_product=not self.layer.biases)
        for gate, up, down in _DENSE:
            if down in matrices:
                inputs = sum(matrices[role].rows for role in (gate, up) if role in matrices)
                yield small(tokens, self.width)
                yield from self._products([gate, up], tokens)
                yield small(tokens, matrices[down].k, inputs // matrices[down].k, True, self.layer.gelu)
                yield from self._products([down], tokens)
        if "ffn_down_exps" in matrices:
            yield from self._experts(tokens)
        yield from self._residual(tokens, after_product="ffn_down_exps" not in matrices)
        if "inp_gate" in matrices:  # the layer's own input
            yield from self._products(["inp_gate"], tokens)
            yield small(tokens, matrices["proj"].k, 2, True, self.layer.gelu)
            yield from self._products(["proj"], tokens)
            yield from self._residual(tokens)
        yield from self._products(["per_layer_model_proj"], tokens)

    def _experts(self, tokens: int) -> Iterator[Node]:
        down = self.matrices["ffn_down_exps"]
        pairs = tokens * down.used
        yield small(tokens, self.width)
        yield from self._products(["ffn_gate_inp", "ffn_gate_inp_shexp"], tokens)
        yield from [small(tokens, down.experts)] * 3  # sorting, picking and normalising the router's weights
        yield from self._products(["ffn_gate_exps", "ffn_up_exps", "ffn_gate_up_exps"], tokens)
        yield small(pairs, down.k, 2, True, self.layer.gelu)
        yield product_node(down, tokens)
        if self.layer.biases:
            yield from (small(pairs, width) for width in (down.k, down.k, down.rows))
        yield small(pairs, self.width)  # weighting
        yield from [small(tokens, self.width, 2)] * (down.used - 1)
        if {"ffn_down", "ffn_down_shexp"} & self.matrices.keys():  # each branch has a norm, and then they are added
            yield from [small(tokens, self.width)] * 2 + [small(tokens, self.width, 2)]
