"""A model's ops by name, and what a backend makes of those that follow one another."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

from kernelbook.shapes import F32, AnyOp, MulMat, MulMatId, SmallOp

SMALL_OPS = "small ops"
ATTENTION = "attention"
DELTA_NET, STATE_SPACE = "linear attention", "state space"
# By name, which is mostly ggml's: the arrays of its result's shape that each reads.
SMALL_INPUTS = dict.fromkeys(["add", "glu"], 2) | dict.fromkeys(
    [
        "add_id", "argsort", "concat", "cont", "cpy", "div", "get_rows", "kq_soft_max", "kq_softcap", "l2_norm",
        "moe_weights", "mul", "rms_norm", "rope", "scale", "set_rows", "soft_max", "ssm_conv", "unary",
    ],
    1,
)  # fmt: skip
# The products of one activation, which may come in any order.
SIBLINGS = [
    ("attn_qkv", "attn_q", "attn_k", "attn_v"),
    *((f"ffn_gate{kind}", f"ffn_up{kind}") for kind in ("", "_shexp", "_exps")),
]
_FAMILIES = {name: family for family in SIBLINGS for name in family}


class Rows(NamedTuple):
    """The shape of a small op's result."""

    tokens: int
    heads: int  # or experts: the rows of one token
    width: int
    cache_type: str | None = None  # if it is stored there

    @property
    def values(self) -> int:
        return self.tokens * self.heads * self.width


class Node(NamedTuple):
    """An op in its place in a model."""

    op: AnyOp
    names: tuple[str, ...]  # its own, or one for each part of a joined product
    group: str = ""  # that it is reported in, if any
    rows: Rows | None = None
    takes_in: tuple[str, ...] = ()  # the ops after it that the backend runs within it
    why_left: str = ""  # by a user's op that replaces others of its name

    @property
    def last_name(self) -> str:
        return (*self.names, *self.takes_in)[-1]

    def shares(self) -> dict[str, float]:
        """Of the op, by name. In a joined product, each owns its share of the rows."""
        parts = self.op.parts if isinstance(self.op, MulMat) and self.op.parts else [1] * len(self.names)
        return {name: rows / sum(parts) for name, rows in zip(self.names, parts, strict=True)}


def small(
    name: str, tokens: int, width: int, *, heads: int = 1, inputs: int = 0, gated: bool = False, gelu: bool = False
) -> Node:
    """An f32 result, from the usual number of arrays of its shape, or from so many `inputs`."""
    rows = Rows(tokens, heads, width)
    moved = ((inputs or SMALL_INPUTS[name]) + 1) * rows.values * F32
    through_the_gate = rows.values if gated or name == "glu" else 0
    return Node(SmallOp(moved, tokens * heads, through_the_gate, gelu), (name,), SMALL_OPS, rows)


def norm(tokens: int, width: int, heads: int = 1) -> list[Node]:
    """And the product with its weight."""
    return [small(name, tokens, width, heads=heads) for name in ("rms_norm", "mul")]


def is_the_weight_of_a_norm(first: Node, second: Node) -> bool:
    return (first.last_name, *second.names) == ("rms_norm", "mul")


class Habits(NamedTuple):
    """How a backend changes a model's list of ops."""

    joins: Callable[[MulMat], bool] = lambda op: False  # whether it runs these products of one activation as one
    takes_in: Callable[[Node, Node], bool] = is_the_weight_of_a_norm  # whether it runs the second within the first
    joins_for_a_glu: bool = False  # it joins only the two sides of a glu, and those of experts too
    host_work: bool = False  # the CPU's preparation of a pass is costed apart from the launches
    captures: bool = False  # a pass is one captured graph, so an op pays for its gap, and not for a launch
    skips_masked: bool = False  # attention does no work for the scores that the mask hides
    affinity: float = 0  # of the routing that its costs were fitted with, as in `MulMatId`


def in_order(names: Iterable[str]) -> list[str]:
    """With the products of one activation in the order that a model has them."""
    runs = groupby(names, _FAMILIES.get)
    return [name for family, run in runs for name in (sorted(run, key=family.index) if family else run)]


def fused(nodes: Iterable[Node], habits: Habits) -> list[Node]:
    """As the backend launches them."""
    runs = [list(run) for _, run in groupby(nodes, lambda node: _FAMILIES.get(node.names[0]))]
    launched: list[Node] = []
    for run, following in zip(runs, [*runs[1:], []], strict=False):
        after = next((node for node in following if node.names != ("add_id",)), None)
        feeds_a_glu = after and after.rows and after.names == ("glu",)
        may_join = run[0].names[0] in _FAMILIES and (feeds_a_glu or not habits.joins_for_a_glu)
        for node in _joined(run, habits) if may_join else run:
            is_after_the_backends = launched and isinstance(launched[-1].op, SmallOp | MulMat | MulMatId)
            if is_after_the_backends and node.rows and habits.takes_in(launched[-1], node):
                node = _taken_in(launched.pop(), node)
            launched.append(node)
    return launched


def _joined(siblings: list[Node], habits: Habits) -> list[Node]:
    ops = [node.op for node in siblings if isinstance(node.op, MulMat | MulMatId)]
    if len(ops) < max(len(siblings), 2) or len({(type(op), op.weight_type, op.k) for op in ops}) > 1:
        return siblings
    first, parts = ops[0], tuple(op.rows for op in ops)
    dense = MulMat(sum(parts), first.k, first.tokens, first.weight_type, parts=parts)
    if not habits.joins(dense) or (isinstance(first, MulMatId) and not habits.joins_for_a_glu):
        return siblings
    op = replace(first, rows=dense.rows) if isinstance(first, MulMatId) else dense
    return [siblings[0]._replace(op=op, names=tuple(node.names[0] for node in siblings))]


def _taken_in(first: Node, second: Node) -> Node:
    """What passed between them is neither written nor read. Beside a product, the rest is next to nothing."""
    op = first.op
    if isinstance(op, SmallOp) and second.rows:
        op = replace(op, bytes=op.bytes + second.op.bytes - 2 * second.rows.values * F32)
    return first._replace(op=op, takes_in=(*first.takes_in, *second.names), why_left=first.why_left or second.why_left)
