"""The ops of a model that an op replaces, as far as its own function shows them. No model is needed for that."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any

from kernelbook.design.graph import ATTENTION, SMALL_INPUTS, Node, small
from kernelbook.design.ops.function import Product, Traced
from kernelbook.errors import InputError, unknown
from kernelbook.shapes import FlashAttn, MulMat, MulMatId
from kernelbook.sim.operands import Tensor


def replaced_by(traced: Traced, names: Sequence[str], settings: Mapping[str, Any]) -> list[Node]:
    """A name that is no small op's takes the function's next product, and attention takes two.

    A small op is as large as what the product before it gives, or else as what the first product takes.
    """
    if names[:2] == ("mul", "rms_norm"):
        raise InputError("replaces names ops in the model's order, in which mul comes after its rms_norm")
    tensors = {tensor.name: tensor for tensor in traced.tensors}
    products = [one for one in traced.products if one.weight]
    rows = _first_rows(traced, tensors, products if {*names} - SMALL_INPUTS.keys() else [])
    nodes = []
    for name in names:
        if name in SMALL_INPUTS:
            nodes.append(small(name, *rows))
            continue
        if len(products) < 1 + (name == ATTENTION):
            hint = "Any other name needs a matmul of its own in the function, with an operand as one side."
            raise unknown("small op to replace:", name, sorted(SMALL_INPUTS), hint)
        op: MulMat | MulMatId | FlashAttn
        if name == ATTENTION:
            op = _attention(products.pop(0), products.pop(0), tensors, settings)
            rows = op.sequences * op.tokens, op.heads * op.dv
        else:
            op = _product(products[0], tensors)
            rows = products.pop(0).values // op.rows, op.rows
        nodes.append(Node(op, (name,)))
    return nodes


def _first_rows(traced: Traced, tensors: Mapping[str, Tensor], products: Sequence[Product]) -> tuple[int, int]:
    """Their count and their width."""
    if products:
        first = products[0]
        weight = tensors[str(first.weight)]
        matrices = weight.shape[0] if first.ids else 1
        return max(first.values * first.depth * matrices // prod(weight.shape), 1), first.depth
    largest = max(tensors.values(), key=lambda tensor: prod(tensor.shape) * tensor.in_use)
    width = largest.shape[-1]
    return max(round(prod(largest.shape) * largest.in_use / width), 1), width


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
