"""The form of ggml's FLASH_ATTN_EXT. It is timed on a causal mask."""

import inspect
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from kernelbook.design.ops.arrays import held, in_its_type, require_shapes
from kernelbook.design.ops.form import (
    WRONG_VALUE,
    Example,
    Expected,
    Form,
    Given,
    Precision,
    Side,
    Softmax,
    value_by_value,
)
from kernelbook.errors import InputError, unknown
from kernelbook.ops import flash_attn, reference
from kernelbook.ops.arguments import require_range
from kernelbook.ops.weights import Weight, dequantize, quantize
from kernelbook.shapes import FlashAttn, ceil_div
from kernelbook.sim.operands import Operand, Steering, Tensor

_BANDS = 64  # of tokens, in the staircase that stands for a mask's triangle


class _Arguments(NamedTuple):
    q: Any
    k: Weight
    v: Weight
    mask: Any
    sinks: Any
    scale: Any
    max_bias: float
    logit_softcap: float


class Attention(Form):
    activations = ("q", "y")

    def __init__(self, op: FlashAttn) -> None:
        self.op = op
        self.softmax = Softmax(op.dk**-0.5, op.max_bias, op.logit_softcap)
        of_a_cache = ("", "heads", "kv", "")
        scores = (op.sequences, op.heads, op.tokens, op.kv)
        mask = Steering(partial(causal_mask, op))
        self.tensors = [
            Tensor("q", (op.sequences, op.heads, op.tokens, op.dk), "f32", sizes=("sequences", "", "tokens", "")),
            Tensor("k", (op.sequences, op.kv_heads, op.kv, op.dk), op.key_type, sizes=of_a_cache),
            Tensor("v", (op.sequences, op.kv_heads, op.kv, op.dv), op.value_type, sizes=of_a_cache),
            Tensor("mask", scores, "f16", steering=mask, in_use=op.mask / op.heads, shared_axis=1),
            Tensor("sinks", (op.heads,), "f32", in_use=op.sinks),
            Tensor(
                "y", (op.sequences, op.tokens, op.heads, op.dv), "f32", is_result=True, sizes=("", "tokens", "", "")
            ),
        ]

    def sides(self) -> dict[Any, Side]:
        op: Any = self.op

        def side(size: str, grain: int, least_tiles: int) -> Side:
            return Side(getattr(op, size), self._axes_of(size), lambda n: replace(op, **{size: n}), grain, least_tiles)

        def with_heads(kv_heads: int) -> FlashAttn:
            return replace(op, kv_heads=kv_heads, heads=kv_heads * op.group)

        return {
            "sequences": side("sequences", 1, 2),
            "heads": side("heads", 1, 2)._replace(size=op.kv_heads, resized=with_heads),
            "tokens": side("tokens", 32, 3),
            "kv": side("kv", 64, 16),
        }

    def needed(self, consulted: set[str]) -> list[Operand]:
        windows = {window.name: window for window in super().needed(consulted)}
        mask = windows.pop("mask", None)
        band = ceil_div(self.op.tokens, _BANDS)
        firsts = range(0, self.op.tokens, band)
        seen = [mask[:, :, first : first + band, : keys_seen(self.op, first)] for first in firsts] if mask else []
        return [*windows.values(), *(window.masked() for window in seen)]

    def given(self, arrays: tuple[Any, ...], options: dict[str, Any]) -> Given:
        """With no mask, nothing is hidden. With no sinks, each is minus infinity."""
        op = self.op
        a = _checked(op, arrays, options)
        mask = np.zeros((1, 1, op.tokens, op.kv), np.float16) if a.mask is None else np.array(a.mask, ndmin=4)
        softmax = Softmax(float(a.scale), a.max_bias, a.logit_softcap, mask_per_head=mask.shape[1] > 1)
        for axis, extent in enumerate((op.sequences, op.heads)):
            if 1 < mask.shape[axis] < extent:
                mask = mask.take(np.arange(extent) % mask.shape[axis], axis)
        stored = {
            "q": np.asarray(a.q, np.float32),
            "k": held(a.k),
            "v": held(a.v),
            "mask": np.broadcast_to(mask[:, :, : op.tokens], (op.sequences, op.heads, op.tokens, op.kv)),
            "sinks": np.full(op.heads, -np.inf, np.float32) if a.sinks is None else np.asarray(a.sinks, np.float32),
        }
        shape = (op.sequences, op.tokens, op.heads, op.dv)
        return Given(stored, {"y": shape[4 - a.q.ndim :]}, partial(flash_attn.flash_attn_ext, **a._asdict()), softmax)

    def examples(self, precision: Precision) -> Iterator[Example]:
        op, random = self.op, np.random.default_rng(0)
        sinks = random.standard_normal(op.heads, np.float32) if op.sinks else None

        def example(about: str, q: Any, k: Any, v: Any, mask: np.ndarray, scale: float) -> Example:
            k, v = quantize(k, op.key_type), quantize(v, op.value_type)
            given = mask.astype(np.float16) if op.mask else None
            options: Any = {"scale": scale, "max_bias": op.max_bias, "logit_softcap": op.logit_softcap, "sinks": sinks}
            expected = reference.flash_attn_ext(q, dequantize(k), dequantize(v), given, **options)
            return Example(about, self.given((q, k, v, given), options), [Expected(expected, precision.tolerance)])

        q = random.standard_normal((op.sequences, op.heads, op.tokens, op.dk), np.float32)
        k, v = (random.standard_normal((op.sequences, op.kv_heads, op.kv, size), np.float32) for size in (op.dk, op.dv))
        scale = 1.25 * op.dk**-0.5
        # With only zeros where a key is seen, a kernel could ignore the mask's values, and ALiBi, and still pass.
        biases = random.uniform(-2, 0, (op.sequences, 1, op.tokens, op.kv))
        mask = np.where(biases < -1.8, -np.inf, biases)
        mask[..., -1] = biases[..., -1]
        about = "random inputs, with a scale that is not the default"
        yield example(f"{about}, and a random mask for each sequence" if op.mask else about, q, k, v, mask, scale)

        sharp_q, sharp_k = _sharp(op, np.sign(k), random)
        sharp = example("scores that are far from 0", sharp_q, sharp_k, np.sign(v), np.zeros_like(mask), scale=0.5)
        yield sharp._replace(expected=[value_by_value(sharp.expected[0].values, WRONG_VALUE, precision)])

        if op.mask:
            # Each token sees a window of keys, so whole tiles are hidden on both sides. They differ by sequence.
            earlier = np.arange(op.sequences).reshape(-1, 1, 1, 1) % 2 * op.kv / 2
            last = np.linspace(op.kv * 0.8, op.kv, op.tokens)[:, None] - earlier
            is_seen = (np.arange(op.kv) <= last) & (np.arange(op.kv) >= last - op.kv / 4 - 1)
            window = np.where(is_seen, biases, -np.inf)
            q, k = q.copy(), k.copy()
            q[..., 0], k[..., 0] = 4, 0  # the first value then counts only in the first key
            k[..., 0, 0] = 100 / scale
            about = "a mask that hides the first keys, of which one would score highest"
            if op.tokens == 1:
                yield example(about, q, k, v, window, scale)
            window[-1, :, op.tokens // 2] = -np.inf
            yield example(f"{about}, and all of one row", q, k, v, window, scale)


def keys_seen(op: FlashAttn, token: int) -> int:
    """Under a causal mask, with the tokens at the end of the cache."""
    return min(max(op.kv - op.tokens, 0) + token + 1, op.kv)


def causal_mask(op: FlashAttn) -> np.ndarray:
    """Zeros if the op has none. Each row is the one above it moved on by a key, so all are views of one."""
    row = np.zeros(op.tokens - 1 + op.kv, np.float16)
    if op.mask:
        row[op.tokens - 1 + keys_seen(op, 0) :] = -np.inf
    return np.broadcast_to(sliding_window_view(row, op.kv)[::-1], (op.sequences, op.heads, op.tokens, op.kv))


def _checked(op: FlashAttn, arrays: tuple[Any, ...], options: dict[str, Any]) -> _Arguments:
    for name in options.keys() - _Arguments._fields[3:]:
        raise unknown("option", name, _Arguments._fields[3:])
    defaults = {"sinks": None, "scale": None, "max_bias": op.max_bias, "logit_softcap": op.logit_softcap}
    try:
        inspect.signature(flash_attn.flash_attn_ext).bind(*arrays, **options)
    except TypeError:
        raise InputError(f"FLASH_ATTN_EXT takes q, k, v and perhaps a mask, not {len(arrays)} arrays") from None
    given: dict[str, Any] = {"mask": None} | defaults | dict(zip(_Arguments._fields, arrays, strict=False)) | options
    a = _Arguments(*flash_attn.checked(**given))
    leading = (op.sequences,) * (op.sequences > 1)
    wanted = {"q": (op.heads, op.tokens, op.dk), "k": (op.kv_heads, op.kv, op.dk), "v": (op.kv_heads, op.kv, op.dv)}
    require_shapes({name: leading + shape for name, shape in wanted.items()}, a.q.shape, a.k.shape, a.v.shape)
    if a.mask is not None and not op.mask:
        raise InputError("the plan is for mask=0, and has no room for a mask")
    # Every device's attention narrows these. An infinite score could hide a key, and leave no trace in the result.
    require_range("q", a.q, np.float16)
    require_range("scale", np.asarray(a.scale), np.float16)
    if a.mask is not None:
        require_range("mask", a.mask, np.float16, logits=True)
    return a._replace(k=in_its_type(a.k, op.key_type, "k"), v=in_its_type(a.v, op.value_type, "v"))


def _sharp(op: FlashAttn, k: np.ndarray, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Queries and keys. Each query picks out one key, and every other query has all its scores far below 0.

    One half of a key is its own pattern of signs, and the other half is the same in all keys.
    """
    half = op.dk // 2
    k[..., half:] = 1
    rows = op.sequences * op.heads * op.tokens
    picked = random.integers(op.kv, size=rows)
    picked[:4] = [op.kv - 1, 0, 0, op.kv - 1][:rows]
    sequence, head, _ = np.indices((op.sequences, op.heads, op.tokens)).reshape(3, rows)
    q = 16 * k[sequence, head // op.group, picked]
    q[0::2, half:] = 0
    q[1::2, half:] = -32
    return q.reshape(op.sequences, op.heads, op.tokens, op.dk), k
