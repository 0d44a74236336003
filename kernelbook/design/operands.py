"""The operands that a kernel's body is given for each kind of op."""

from collections.abc import Mapping, Sequence
from functools import partial
from math import prod
from typing import Any, NamedTuple

import numpy as np

from kernelbook.design.typical import causal_mask, keys_seen, typical_ids
from kernelbook.shapes import BLOCKS, FlashAttn, MulMat, MulMatId, Op, ceil_div
from kernelbook.sim.operands import Operand, Steering, Tensor

RESULT = "y"
_BANDS = 64  # of tokens, in the staircase that stands for a mask's triangle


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
            Tensor(
                "mask",
                (op.sequences, op.heads, op.tokens, op.kv),
                "f16",
                steering=Steering(partial(causal_mask, op)),
                in_use=op.mask / op.heads,
                shared_axis=1,
            ),
            Tensor("sinks", (op.heads,), "f32", in_use=op.sinks),
            Tensor(RESULT, (op.sequences, op.tokens, op.heads, op.dv), "f32", is_result=True),
        ]
    if not isinstance(op, MulMat | MulMatId):
        return []
    activation_type = op.activation_type if BLOCKS[op.activation_type][0] == 1 else "f32"
    if isinstance(op, MulMatId):
        return [
            Tensor("w", (op.experts, op.rows, op.k), op.weight_type, in_use=op.touched / op.experts),
            Tensor("x", (op.tokens, op.inputs // op.tokens, op.k), activation_type),
            Tensor("ids", (op.tokens, op.used), "i32", steering=Steering(partial(typical_ids, op))),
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
    operands = []
    for tensor in tensors_of(op, batched):
        if given and tensor.steering:
            tensor = tensor._replace(steering=Steering(partial(given.arrays.__getitem__, tensor.name)))
        operands.append(Operand(tensor))
    return operands


def needed(op: Op, operands: Sequence[Operand]) -> list[Operand]:
    """Windows of all that a kernel must read, given the typical ids and mask. Ask once its body has been called."""
    inputs = {operand.name: operand for operand in operands if operand.tensor.in_use and not operand.tensor.is_result}
    if isinstance(op, MulMatId):
        experts = np.unique(typical_ids(op))
        return [inputs["w"].seen_by(experts, True)[experts], inputs["x"]]
    mask = inputs.pop("mask", None)
    windows = list(inputs.values())
    if isinstance(op, FlashAttn) and mask and mask.tensor.steering and not mask.tensor.steering.was_asked:
        band = ceil_div(op.tokens, _BANDS)
        for first in range(0, op.tokens, band):
            windows.append(mask[:, :, first : first + band, : keys_seen(op, first)].masked())
    return windows
