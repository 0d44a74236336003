"""The operands that a kernel's body is given for each kind of op, with the typical ids and mask that it is timed on."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import lru_cache, partial
from itertools import groupby
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from kernelbook.design.generic import lost
from kernelbook.shapes import BLOCKS, FlashAttn, MulMat, MulMatId, Op, ceil_div
from kernelbook.sim.operands import Operand, Steering, Tensor

RESULT = "y"
_TILE = 32  # tokens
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
    call: Callable[..., Any]  # the op on arrays, with these as its arguments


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
    assert isinstance(op, MulMat | MulMatId)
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
        Tensor("w", (*weights, op.rows, op.k), op.weight_type, is_transposed="w" in op.transposed),
        Tensor("x", (*slices, op.tokens, op.k), activation_type, is_transposed="x" in op.transposed),
        Tensor(RESULT, (*slices, op.tokens, op.rows), op.result_type, is_result=True),
    ]


def cold_bytes(op: Op, hot: Collection[str], cache_size: int) -> float:
    """The op's bytes that cross from or to DRAM, if these operands start in the cache. A mask is not among them."""
    tensors = [one for one in tensors_of(op, batched=True) if one.name in hot and not one.steering] if hot else []
    return max(op.bytes - sum(tensor.size for tensor in tensors) * (1 - lost(op.bytes, cache_size)), 0)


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


def keys_seen(op: FlashAttn, token: int) -> int:
    """Under a causal mask, with the tokens at the end of the cache."""
    return min(max(op.kv - op.tokens, 0) + token + 1, op.kv)


def causal_mask(op: FlashAttn) -> np.ndarray:
    """Zeros if the op has none. Each row is the one above it moved on by a key, so all are views of one."""
    row = np.zeros(op.tokens - 1 + op.kv, np.float16)
    if op.mask:
        row[op.tokens - 1 + keys_seen(op, 0) :] = -np.inf
    return np.broadcast_to(sliding_window_view(row, op.kv)[::-1], (op.sequences, op.heads, op.tokens, op.kv))


@lru_cache(maxsize=16)
def typical_ids(op: MulMatId) -> np.ndarray:
    """With `typical_routing`'s counts, in no order. No token takes an expert twice."""
    random = np.random.default_rng(0)
    by_expert = np.repeat(random.permutation(op.experts), typical_routing(op))
    by_token = by_expert.reshape(op.used, op.tokens).T
    ids = random.permuted(random.permutation(by_token), axis=1).astype(np.int32)
    ids.flags.writeable = False
    return ids


@lru_cache(maxsize=256)
def typical_routing(op: MulMatId) -> tuple[int, ...]:
    """Each expert's tokens under uniformly random routing, most first: evenly spaced quantiles of the binomial.

    Experts that fill the same number of tiles then share their tokens evenly, so that few need simulating.
    """
    from scipy.special import bdtr  # slow to import

    pairs, share = op.tokens * op.used, op.used / op.experts
    spread = int(6 * (op.tokens * share) ** 0.5) + 6
    possible = np.arange(max(int(op.tokens * share) - spread, 0), min(int(op.tokens * share) + spread, op.tokens) + 1)
    quantiles = (np.arange(op.touched)[::-1] + 0.5) / op.touched
    idle = 1 - op.touched / op.experts
    places = np.searchsorted(bdtr(possible, op.tokens, share), idle + (1 - idle) * quantiles)
    counts = possible[np.minimum(places, len(possible) - 1)].clip(1)
    while missing := pairs - int(counts.sum()):  # rounding leaves the total a little off
        free = np.flatnonzero(counts < op.tokens if missing > 0 else counts > 1)
        counts[free[: abs(missing)]] += np.sign(missing)
    evened: list[int] = []
    for _, run in groupby(sorted(counts.tolist(), reverse=True), lambda count: ceil_div(count, _TILE)):
        alike = list(run)
        each, extra = divmod(sum(alike), len(alike))
        evened += [each + 1] * extra + [each] * (len(alike) - extra)
    return (*evened, *[0] * (op.experts - op.touched))
