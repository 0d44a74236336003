"""The ops of a model that an op replaces, as far as its own function shows them. No model is needed for that."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any

from kernelbook.design.graph import ATTENTION, DELTA_NET, SMALL_INPUTS, STATE_SPACE, Node, small
from kernelbook.design.ops.function import Product, Traced
from kernelbook.errors import InputError, unknown
from kernelbook.shapes import FlashAttn, MulMat, MulMatId, Recurrence
from kernelbook.sim.operands import Tensor


def replaced_by(traced: Traced, names: Sequence[str], settings: Mapping[str, Any]) -> list[Node]:
    """A matmul's name takes the function's next product, and attention takes two.

    A small op is as large as what the op before it gives, or else as what the first takes.
    """
    if names[:2] == ("mul", "rms_norm"):
        raise InputError("replaces names ops in the model's order, in which mul comes after its rms_norm")
    tensors = {tensor.name: tensor for tensor in traced.tensors}
    results = [tensors[name] for name in traced.results]
    products = [one for one in traced.products if one.weight]
    is_all_small = SMALL_INPUTS.keys() >= {*names}
    rows = (
        _taken_by(products[0], tensors)
        if products and not is_all_small
        else _rows_of(max(traced.tensors, key=_values_of))
    )
    nodes = []
    for number, name in enumerate(names):
        if name in SMALL_INPUTS:
            if len(results) > 1 and names.count(name) == len(results):  # one for each, as for queries and keys
                rows = _rows_of(results[names[:number].count(name)])
            nodes.append(small(name, *rows))
            rows = _rows_of(results[0]) if is_all_small else rows
            continue
        op = (
            _recurrence(name, settings)
            if name in (DELTA_NET, STATE_SPACE)
            else _multiplying(name, products, tensors, settings)
        )
        nodes.append(Node(op, (name,)))
        rows = _given_by(op)
    return nodes


def _values_of(tensor: Tensor) -> float:
    return prod(tensor.shape) * tensor.in_use


def _rows_of(tensor: Tensor) -> tuple[int, int]:
    """Their count and their width."""
    return max(round(_values_of(tensor) / tensor.shape[-1]), 1), tensor.shape[-1]


def _taken_by(product: Product, tensors: Mapping[str, Tensor]) -> tuple[int, int]:
    weight = tensors[str(product.weight)]
    matrices = weight.shape[0] if product.ids else 1
    return max(product.values * product.depth * matrices // prod(weight.shape), 1), product.depth


def _given_by(op: MulMat | MulMatId | FlashAttn | Recurrence) -> tuple[int, int]:
    if isinstance(op, FlashAttn):
        return op.sequences * op.tokens, op.heads * op.dv
    if isinstance(op, Recurrence):
        return op.tokens * op.heads, op.size
    return op.tokens * (op.used if isinstance(op, MulMatId) else 1), op.rows


def _recurrence(name: str, settings: Mapping[str, Any]) -> Recurrence:
    if not settings.keys() >= {"tokens", "heads", "size"}:
        raise InputError(f"to replace {name}, an op needs the settings tokens, heads and size")
    size = settings["size"]
    return Recurrence(settings["tokens"], settings["heads"], size, settings.get("key_size", size), name == DELTA_NET)


def _multiplying(
    name: str, products: list[Product], tensors: Mapping[str, Tensor], settings: Mapping[str, Any]
) -> MulMat | MulMatId | FlashAttn:
    """It takes its products from the list."""
    if len(products) < 1 + (name == ATTENTION):
        hint = "Any other name needs a matmul of its own in the function, with an operand as one side."
        raise unknown("small op to replace:", name, sorted(SMALL_INPUTS), hint)
    if name == ATTENTION:
        return _attention(products.pop(0), products.pop(0), tensors, settings)
    return _product(products.pop(0), tensors)


def _product(product: Product, tensors: Mapping[str, Tensor]) -> MulMat | MulMatId:
    weight = tensors[str(product.weight)]
    activation_type = tensors[product.other].type if product.other else "f32"
    rows = prod(weight.shape) // product.depth
    if product.ids:
        experts, used = weight.shape[0], tensors[product.ids].shape[-1]
        tokens = prod(tensors[product.ids].shape) // used
        is_shared = product.other is not None and prod(tensors[product.other].shape) == tokens * product.depth
        return MulMatId(rows // experts, product.depth, tokens, experts, used, is_shared, weight.type, activation_type)
    return MulMat(rows, product.depth, max(product.values // rows, 1), weight.type, activation_type)


def _attention(scores: Product, sums: Product, tensors: Mapping[str, Tensor], settings: Mapping[str, Any]) -> FlashAttn:
    keys, values = tensors[str(scores.weight)], tensors[str(sums.weight)]
    kv, dk = sums.depth, scores.depth
    queries = scores.values // kv
    has_one_token = scores.other and sum(extent > 1 for extent in tensors[scores.other].shape) <= 2
    if not (has_one_token or "tokens" in settings):
        raise InputError(
            "the shapes do not tell attention's heads from its tokens: give the op a setting, as in tokens=1"
        )
    tokens, sequences = settings.get("tokens", 1), settings.get("sequences", 1)
    kv_heads = prod(keys.shape) // (kv * dk * sequences)
    heads, dv = queries // (tokens * sequences), sums.values // queries
    return FlashAttn(heads, kv_heads, tokens, kv, dk, dv, sequences, key_type=keys.type, value_type=values.type)
