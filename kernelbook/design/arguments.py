"""The arguments of `kb.run`, checked as the op checks them and then against the plan."""

import inspect
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from kernelbook.design.operands import Given, Softmax
from kernelbook.errors import InputError, unknown
from kernelbook.ops import flash_attn, mul_mat_id
from kernelbook.ops.arguments import as_array, require_range
from kernelbook.ops.mul_mat import mul_mat
from kernelbook.ops.weights import DTYPES, TYPES, Weight, as_weight, converted, stored_rows
from kernelbook.shapes import FlashAttn, MulMat, MulMatId, Op


class Attention(NamedTuple):
    q: Any
    k: Weight
    v: Weight
    mask: Any
    sinks: Any
    scale: Any
    max_bias: float
    logit_softcap: float


def given(op: Op, arrays: tuple[Any, ...], options: dict[str, Any]) -> Given:
    """The arrays as the device's DRAM would hold them, with the weights in the plan's types."""
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((arrays, options), _is_list)):
        raise InputError("kb.run takes concrete arrays; use kb.mul_mat and the other ops under jit, vmap or grad")
    if isinstance(op, FlashAttn):
        return _for_attention(op, _attention(op, arrays, options))
    if options:
        raise InputError(f"a matrix product takes no options, and was given {', '.join(options)}")
    if isinstance(op, MulMatId):
        w, x, ids = _experts(op, arrays)
        held = {"w": _stored(w), "x": np.asarray(x, np.float32), "ids": np.asarray(ids, np.int32)}
        return Given(held, None, (op.tokens, op.used, op.rows), partial(mul_mat_id.mul_mat_id, w, x, ids))
    if isinstance(op, MulMat):
        w, x = _product(op, arrays)
        leading = (1,) * (len(w.shape) - x.ndim) + x.shape[:-1]
        return Given(
            {"w": _stored(w), "x": np.asarray(x, np.float32)}, None, (*leading, op.rows), partial(mul_mat, w, x)
        )
    raise InputError(f"{op} is costed only, and cannot be run")


def _stored(w: Weight) -> np.ndarray:
    return np.asarray(w.stored) if w.type in DTYPES else stored_rows(w)


def _for_attention(op: FlashAttn, a: Attention) -> Given:
    """With no mask, nothing is hidden. With no sinks, each is minus infinity."""
    mask = np.zeros((1, 1, op.tokens, op.kv), np.float16) if a.mask is None else np.array(a.mask, ndmin=4)
    softmax = Softmax(float(a.scale), a.max_bias, a.logit_softcap, mask_per_head=mask.shape[1] > 1)
    for axis, extent in enumerate((op.sequences, op.heads)):
        if 1 < mask.shape[axis] < extent:
            mask = mask.take(np.arange(extent) % mask.shape[axis], axis)
    held = {
        "q": np.asarray(a.q, np.float32),
        "k": _stored(a.k),
        "v": _stored(a.v),
        "mask": np.broadcast_to(mask[:, :, : op.tokens], (op.sequences, op.heads, op.tokens, op.kv)),
        "sinks": np.full(op.heads, -np.inf, np.float32) if a.sinks is None else np.asarray(a.sinks, np.float32),
    }
    shape = (op.sequences, op.tokens, op.heads, op.dv)
    return Given(held, softmax, shape[4 - a.q.ndim :], partial(flash_attn.flash_attn_ext, **a._asdict()))


def _is_list(value: Any) -> bool:
    return isinstance(value, list)


def _weight(value: Any, type: str, name: str = "the weight") -> Weight:
    """A plain array is converted. One that is already quantised is never quantised again to another format."""
    if type not in TYPES:
        raise InputError(f"a plan for {type} can be costed but not run: kb.run takes {', '.join(TYPES)}")
    if isinstance(value, Weight) and value.type != type and not {value.type, type} & set(DTYPES):
        raise InputError(f"the plan is for {type}, and {name} is {value.type}")
    return converted(as_weight(value, name), type, name)


def _require_shapes(wanted: dict[str, tuple[int, ...]], *given: tuple[int, ...]) -> None:
    """Leading axes of one may be left out."""
    for shape, own in zip(wanted.values(), given, strict=True):
        if len(own) < 2 or (1,) * (4 - len(own)) + own != (1,) * (4 - len(shape)) + shape:
            shapes = " and ".join(f"a {shape} {name}" for name, shape in wanted.items())
            raise InputError(f"the plan is for {shapes}, not {' and '.join(map(str, given))}")


def _require_activation_range(op: MulMat | MulMatId, x: Any) -> None:
    if op.activation_type in DTYPES:
        require_range("the activation", x, DTYPES[op.activation_type])


def _product(op: MulMat, arrays: tuple[Any, ...]) -> tuple[Weight, Any]:
    if len(arrays) != 2:
        raise InputError(f"MUL_MAT takes a weight and an activation, not {len(arrays)} arrays")
    w, x = as_weight(arrays[0]), as_array("the activation", arrays[1])
    shared, slices = op.batch[::-1], tuple(b * r for b, r in zip(op.batch, op.repeat, strict=True))[::-1]
    if op.slices == 1:
        shared = slices = ()
    _require_shapes({"weight": (*shared, op.rows, op.k), "activation": (*slices, op.tokens, op.k)}, w.shape, x.shape)
    _require_activation_range(op, x)
    return _weight(w, op.weight_type), x


def _experts(op: MulMatId, arrays: tuple[Any, ...]) -> tuple[Weight, Any, np.ndarray]:
    if len(arrays) != 3:
        raise InputError(f"MUL_MAT_ID takes the experts, an activation and ids, not {len(arrays)} arrays")
    w, x, ids = mul_mat_id.checked(*arrays)
    wanted = {"weight": (op.experts, op.rows, op.k), "activation": (op.tokens, op.inputs // op.tokens, op.k)}
    _require_shapes(wanted | {"array of ids": (op.tokens, op.used)}, w.shape, x.shape, ids.shape)
    _require_activation_range(op, x)
    return _weight(w, op.weight_type), x, ids


def _attention(op: FlashAttn, arrays: tuple[Any, ...], options: dict[str, Any]) -> Attention:
    for name in options.keys() - Attention._fields[3:]:
        raise unknown("option", name, Attention._fields[3:])
    defaults = {"sinks": None, "scale": None, "max_bias": op.max_bias, "logit_softcap": op.logit_softcap}
    try:
        inspect.signature(flash_attn.flash_attn_ext).bind(*arrays, **options)
    except TypeError:
        raise InputError(f"FLASH_ATTN_EXT takes q, k, v and perhaps a mask, not {len(arrays)} arrays") from None
    given: dict[str, Any] = {"mask": None} | defaults | dict(zip(Attention._fields, arrays, strict=False)) | options
    a = Attention(*flash_attn.checked(**given))
    leading = (op.sequences,) * (op.sequences > 1)
    wanted = {"q": (op.heads, op.tokens, op.dk), "k": (op.kv_heads, op.kv, op.dk), "v": (op.kv_heads, op.kv, op.dv)}
    _require_shapes({name: leading + shape for name, shape in wanted.items()}, a.q.shape, a.k.shape, a.v.shape)
    if a.mask is not None and not op.mask:
        raise InputError("the plan is for mask=0, and has no room for a mask")
    # Every device's attention narrows these. An infinite score could hide a key, and leave no trace in the result.
    require_range("q", a.q, np.float16)
    require_range("scale", np.asarray(a.scale), np.float16)
    if a.mask is not None:
        require_range("mask", a.mask, np.float16, logits=True)
    return a._replace(k=_weight(a.k, op.key_type, "k"), v=_weight(a.v, op.value_type, "v"))
