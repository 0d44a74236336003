"""From an op to its form. Nothing else in the frame asks what kind an op is."""

from collections.abc import Collection
from functools import lru_cache
from typing import Any

from kernelbook.design.generic import lost
from kernelbook.design.ops.form import Form
from kernelbook.errors import InputError
from kernelbook.shapes import BigOp, FlashAttn, MulMat, MulMatId


@lru_cache(maxsize=1024)
def form_of(op: Any, batched: bool = True) -> Form:
    """If `batched`, the operands of a MUL_MAT have their slices as a first axis."""
    from kernelbook.design.ops import attention, products, stated  # they need JAX, which a formula does not

    match op:
        case MulMat():
            return products.Product(op, batched)
        case MulMatId():
            return products.Experts(op)
        case FlashAttn():
            return attention.Attention(op)
        case BigOp():
            return stated.Stated(op)
    raise InputError(f"{op} is costed only, and cannot be run")


def cold_bytes(op: Any, hot: Collection[str], cache_size: int) -> float:
    """The op's bytes that cross from or to DRAM, if these operands start in the cache. A mask is not among them."""
    tensors = [one for one in form_of(op).tensors if one.name in hot and not one.steering] if hot else []
    return max(op.bytes - sum(tensor.size for tensor in tensors) * (1 - lost(op.bytes, cache_size)), 0)
