"""A user's ops in the places of a model's own, each at the sizes that it has there."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

from kernelbook.design.dispatch import Overlay
from kernelbook.design.graph import Node, in_order
from kernelbook.design.ops.op import Op
from kernelbook.device.device import Device
from kernelbook.errors import InputError, unknown
from kernelbook.models.passes import Stretch
from kernelbook.shapes import FlashAttn, MulMat, MulMatId, Recurrence

_SIZES: dict[type, tuple[str, ...]] = {
    MulMat: ("rows", "k", "tokens", "weight_type"),
    MulMatId: ("rows", "k", "tokens", "weight_type", "experts", "used"),
    FlashAttn: ("heads", "kv_heads", "tokens", "kv", "dk", "dv", "sequences", "key_type", "value_type"),
    Recurrence: ("tokens", "heads", "size", "key_size"),
}


class UsersOps(NamedTuple):
    design: Overlay
    device: Device
    overrides: Mapping[str, Any]

    def placed(self, nodes: list[Node], is_a_loop: bool) -> list[Node]:
        """An op that does not fit, or that its kernels refuse, leaves the model's own as they are."""
        left = dict(enumerate(nodes))
        own = {}
        for op in self.design.design.ops():
            for places in _places(op, nodes, is_a_loop):
                if not left.keys() >= {*places}:
                    continue
                taken = self._taken(op, [nodes[place] for place in places])
                if isinstance(taken, str):
                    left |= {place: nodes[place]._replace(why_left=taken) for place in places}
                else:
                    left = {place: node for place, node in left.items() if place not in places}
                    own[places[0]] = Node(taken, (op.name,))
        return [node for _, node in sorted((left | own).items())]

    def _taken(self, op: Op, nodes: list[Node]) -> Op | str:
        fitted = _fitted(op, nodes)
        if isinstance(fitted, str):
            return fitted
        return self.design.why_not(fitted, self.device, self.overrides) or fitted


def _places(op: Op, nodes: Sequence[Node], is_a_loop: bool) -> Iterator[list[int]]:
    """Of each run of the ops that it replaces. In a loop, a run may go on into the next layer."""
    wanted = in_order(op.replaces)
    names = [node.names[0] for node in nodes] * (1 + is_a_loop)
    for first in range(len(nodes) if 0 < len(wanted) <= len(nodes) else 0):
        if names[first : first + len(wanted)] == wanted:
            yield [place % len(nodes) for place in range(first, first + len(wanted))]


def require_places(op: Op, stretches: Sequence[Stretch], model: str) -> None:
    known = dict.fromkeys(node.names[0] for stretch in stretches for node in stretch.nodes)
    for name in op.replaces:
        if name not in known:
            raise unknown(f"op of {model} for {op.name} to replace:", name, known)
    if op.replaces and not any(next(_places(op, one.nodes, one.is_a_loop), None) for one in stretches):
        layer = max(stretches, key=lambda one: sum(node.names[0] in op.replaces for node in one.nodes))
        order = ", ".join(node.names[0] for node in layer.nodes)
        rule = f"{op.name} replaces {', '.join(op.replaces)}, which do not follow one another in {model}"
        raise InputError(f"{rule}. A layer runs {order}")


def _sizes_of(node: Node) -> dict[str, Any]:
    if node.rows:
        return {name: size for name, size in node.rows._asdict().items() if size}
    return {name: getattr(node.op, name) for name in _SIZES.get(type(node.op), ())}


def _sizes(op: Op, nodes: Sequence[Node]) -> dict[str, Any]:
    """Each is also there under the name of its op, as in attn_k_rows. A plain name is the first op's that has it."""
    sizes: dict[str, Any] = {}
    for node in sorted(nodes, key=lambda node: node.rows is not None):
        own = _sizes_of(node)
        knows_heads = op.settings.keys() & {"heads", "used", f"{node.names[0]}_heads"}
        if node.rows and not knows_heads:
            own["tokens"] *= node.rows.heads
        sizes = own | {f"{node.names[0]}_{name}": size for name, size in own.items()} | sizes
    return sizes


def _fitted(op: Op, nodes: Sequence[Node]) -> Op | str:
    """The op at the sizes of these nodes, or why it does not do their work."""
    sizes = _sizes(op, nodes)
    changed = {name: sizes[name] for name, own in op.settings.items() if sizes.get(name, own) != own}
    try:
        fitted = op.with_settings(changed)
    except InputError as error:
        return f"it cannot have {_spelt(changed)}: {error}"
    operands = Counter((prod(tensor.shape), tensor.type) for tensor in fitted.tensors.values())
    work = list(map(_work_of, nodes))
    states = (node.op.heads * node.op.size * node.op.key_size for node in nodes if isinstance(node.op, Recurrence))
    is_too_large = fitted.traced.largest > sum(values for _, values in work) + sum(states)
    types = {None, *(tensor.type for tensor in fitted.tensors.values() if tensor.is_result)}
    for node, (stored, values) in zip(nodes, work, strict=True):
        is_another_type = node.rows and node.rows.cache_type not in types
        if is_too_large or is_another_type or not Counter(stored) <= operands or values not in fitted.traced.counts:
            misfit = f"{fitted} is not the size or the type of {node.names[0]}, which has {_spelt(_sizes_of(node))}"
            return f"{misfit}. An op follows the model in the sizes and types that it names"
        operands -= Counter(stored)
    return fitted


def _work_of(node: Node) -> tuple[list[tuple[int, str]], int]:
    """The values and the type of each weight or cache that it reads, and the values of its result."""
    op = node.op
    if node.rows:
        return [], node.rows.values
    if isinstance(op, MulMat):
        return [(op.rows * op.k * prod(op.batch), op.weight_type)], op.tokens * op.rows * op.slices
    if isinstance(op, MulMatId):
        return [(op.experts * op.rows * op.k, op.weight_type)], op.tokens * op.used * op.rows
    if isinstance(op, FlashAttn):
        positions = op.sequences * op.kv_heads * op.kv
        caches = [(positions * op.dk, op.key_type), (positions * op.dv, op.value_type)]
        return caches[: 1 if op.is_latent else 2], op.sequences * op.heads * op.tokens * op.dv
    if isinstance(op, Recurrence):
        return [(op.heads * op.size * op.key_size, "f32")], op.tokens * op.heads * op.size
    raise InputError(f"{node.names[0]} cannot be replaced")


def _spelt(sizes: dict[str, Any]) -> str:
    return ", ".join(f"{name}={size}" for name, size in sizes.items())
