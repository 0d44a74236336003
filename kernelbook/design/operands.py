"""The operands that a kernel's body is given for each kind of op."""

from collections.abc import Mapping
from math import prod
from typing import Any, NamedTuple

from kernelbook.cost.operands import Operand, Tensor
from kernelbook.shapes import BLOCKS, FlashAttn, MulMat, MulMatId, Op

RESULT = "y"
STEERING = ("ids", "mask")  # a kernel may take other steps for other values of these


class Softmax(NamedTuple):
    """The numbers that attention takes beside its arrays."""

    scale: float
    max_bias: float
    logit_softcap: float
    mask_per_head: bool = False


class Given(NamedTuple):
    """What a kernel is run on. Each array is as DRAM holds it, so a quantised one is rows of bytes."""

    arrays: Mapping[str, Any]
    softmax: Softmax | None
    result_shape: tuple[int, ...]  # as the caller expects it


def softmax_of(op: Op) -> Softmax | None:
    return Softmax(op.dk**-0.5, op.max_bias, op.logit_softcap) if isinstance(op, FlashAttn) else None


def tensors_of(op: Op, batched: bool) -> list[Tensor]:
    """In the order of the body's arguments. If `batched`, those of a MUL_MAT have their slices as a first axis."""
    if isinstance(op, FlashAttn):
        return [
            Tensor("q", (op.sequences, op.heads, op.tokens, op.dk), "f32"),
            Tensor("k", (op.sequences, op.kv_heads, op.kv, op.dk), op.key_type),
            Tensor("v", (op.sequences, op.kv_heads, op.kv, op.dv), op.value_type),
            Tensor("mask", (op.sequences, op.heads, op.tokens, op.kv), "f16"),
            Tensor("sinks", (op.heads,), "f32"),
            Tensor(RESULT, (op.sequences, op.tokens, op.heads, op.dv), "f32", is_result=True),
        ]
    if not isinstance(op, MulMat | MulMatId):
        return []
    activation_type = op.activation_type if BLOCKS[op.activation_type][0] == 1 else "f32"
    if isinstance(op, MulMatId):
        return [
            Tensor("w", (op.experts, op.rows, op.k), op.weight_type),
            Tensor("x", (op.tokens, op.inputs // op.tokens, op.k), activation_type),
            Tensor("ids", (op.tokens, op.used), "i32"),
            Tensor(RESULT, (op.tokens, op.used, op.rows), "f32", is_result=True),
        ]
    weights = (prod(op.batch),) if batched else ()
    slices = (op.slices,) if batched else ()
    return [
        Tensor("w", (*weights, op.rows, op.k), op.weight_type),
        Tensor("x", (*slices, op.tokens, op.k), activation_type),
        Tensor(RESULT, (*slices, op.tokens, op.rows), "f32", is_result=True),
    ]


def operands_of(op: Op, batched: bool, given: Given | None = None) -> list[Operand]:
    tensors = tensors_of(op, batched)
    if given:
        tensors = [one._replace(known=given.arrays[one.name]) if one.name in STEERING else one for one in tensors]
    return [Operand(tensor) for tensor in tensors]
