"""`kb.flash_attn_ext`: attention in blocks, with a running softmax, so that memory does not grow with the context."""

import sys
from functools import partial
from math import log2
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from kernelbook.errors import InputError
from kernelbook.ops.arguments import as_array, as_numbers
from kernelbook.ops.choice import cpu_kernels, differentiable, implementation_of
from kernelbook.ops.weights import DTYPES, Weight, as_weight, rows_of

TOKEN_BLOCK, KEY_BLOCK = 128, 512
_TUNED = (*DTYPES, "q8_0", "q4_0")
_EXACT = jax.lax.Precision.HIGHEST
# A soft cap beyond these does what they do, but dividing by it would leave f32's range.
_LOWEST_CAP, _HIGHEST_CAP = 1e-30, 1e30


class _Settings(NamedTuple):
    scale: Any
    slopes: np.ndarray
    softcap: float


def flash_attn_ext(
    q: Any,
    k: Any,
    v: Any,
    mask: Any = None,
    *,
    scale: Any = None,
    max_bias: float = 0.0,
    logit_softcap: float = 0.0,
    sinks: Any = None,
    implementation: str = "auto",
) -> jax.Array:
    """(heads, tokens, dk), (kv_heads, kv, dk), (kv_heads, kv, dv) -> (tokens, heads, dv), as ggml's FLASH_ATTN_EXT.

    All three may have a leading axis of sequences. `mask` is added to the scores, and has shape (tokens, kv),
    with up to two leading axes that repeat over heads and sequences. `scale` defaults to 1 / sqrt(dk). `max_bias`
    turns on ALiBi. `sinks` gives each head a logit that has no value. A row masked everywhere gives zeros.
    """
    implementation = implementation_of("flash_attn_ext", implementation)
    return _attend(*checked(q, k, v, mask, sinks, scale, max_bias, logit_softcap), implementation)


def checked(
    q: Any, k: Any, v: Any, mask: Any, sinks: Any, scale: Any, max_bias: float, logit_softcap: float
) -> tuple[Any, ...]:
    """The same arguments as arrays, weights and numbers."""
    q = as_array("q", q)
    k, v = (a if isinstance(a, Weight) else as_numbers(name, a) for name, a in (("k", k), ("v", v)))
    mask, sinks = (a if a is None else as_array(name, a, logits=True) for name, a in (("mask", mask), ("sinks", sinks)))
    _check_operands(q.shape, k.shape, v.shape)
    if mask is not None:
        _check_mask(mask, q.shape, k.shape[-2])
    if sinks is not None and sinks.shape != (q.shape[-3],):
        raise InputError(f"sinks has one value for each of {q.shape[-3]} heads, not shape {sinks.shape}")
    max_bias = _plain_number("max_bias", max_bias)
    softcap = _plain_number("logit_softcap", logit_softcap)
    if softcap:
        softcap = min(max(softcap, _LOWEST_CAP), _HIGHEST_CAP)
    if max_bias and mask is None:
        raise InputError("max_bias needs a mask: ALiBi scales the mask, which holds the distances")
    scale = max(q.shape[-1], 1) ** -0.5 if scale is None else as_array("scale", scale)
    if np.ndim(scale):
        raise InputError(f"scale is one number, not an array of shape {np.shape(scale)}")
    return q, as_weight(k, "k"), as_weight(v, "v"), mask, sinks, scale, max_bias, softcap


def _plain_number(name: str, value: Any) -> float:
    if isinstance(value, int) and abs(value) > sys.float_info.max:
        raise InputError(f"{name} is too large for a float")
    if not isinstance(value, int | float | np.integer | np.floating) or not 0 <= float(value) < np.inf:
        raise InputError(f"{name} must be a plain number of at least 0, not {value!r}")
    return float(value)


def _check_operands(q: tuple[int, ...], k: tuple[int, ...], v: tuple[int, ...]) -> None:
    shapes = f"q {q}, k {k} and v {v}"
    if not len(q) == len(k) == len(v) in (3, 4):
        raise InputError(f"q, k and v all have 3 axes, or all have 4 with sequences first, unlike {shapes}")
    if q[-1] != k[-1]:
        raise InputError(f"q and k must have the same head size, unlike {shapes}")
    if k[:-1] != v[:-1]:
        raise InputError(f"k and v may differ only in their head size, unlike {shapes}")
    for name, ours, shared in zip(("heads", "sequences"), q[-3::-1], k[-3::-1], strict=False):
        if not shared or ours % shared:
            raise InputError(f"the {ours} {name} of q are not a multiple of the {shared} of k and v")


def _check_mask(mask: Any, q: tuple[int, ...], kv: int) -> None:
    if mask.dtype == bool:
        raise InputError("the mask is added to the scores, so it is not boolean: pass jnp.where(keep, 0, -jnp.inf)")
    # llama.cpp pads its masks with further rows.
    if not 2 <= mask.ndim <= 4 or mask.shape[-2] < q[-2] or mask.shape[-1] != kv:
        raise InputError(f"the mask must end in (tokens, kv) = {(q[-2], kv)}, and has shape {mask.shape}")
    for name, ours, own in zip(("heads", "sequences"), (1, *q)[-3::-1], mask.shape[-3::-1], strict=False):
        if not own or ours % own:
            raise InputError(f"the {ours} {name} of q are not a multiple of the mask's {own}")


def slopes(heads: int, max_bias: float) -> np.ndarray:
    """ALiBi's: a geometric series over the largest power of two of heads, and its midpoints for the rest."""
    whole, head = 2 ** int(log2(heads)), np.arange(heads)
    return np.exp2(-max_bias * np.where(head < whole, head + 1, head - whole + 0.5) / whole).astype(np.float32)


def _block(number: jax.Array, size: int, total: int) -> jax.Array:
    """Where a block starts. The last one overlaps its neighbour, because padding would copy the whole array."""
    return jnp.minimum(number * size, total - size)


@partial(jax.jit, static_argnums=(6, 7, 8))
def _attend(
    q: jax.Array, k: Weight, v: Weight, mask: Any, sinks: Any, scale: Any, max_bias: float, softcap: float, choice: str
) -> jax.Array:
    shape = *q.shape[:-3], q.shape[-2], q.shape[-3], v.shape[-1]
    refusal = None if {k.type, v.type} <= {*_TUNED} else f"K and V must each be one of {', '.join(_TUNED)}"
    cpu = cpu_kernels(choice, refusal)
    if 0 in (*shape, k.shape[-2]):
        return jnp.zeros(shape, jnp.float32)
    q, mask = _with_four_axes((q, mask))
    constants = slopes(q.shape[1], max_bias), softcap
    function: Any = partial(_in_blocks, *constants)
    if cpu and q.size:
        function = differentiable(partial(cpu.flash_attn, *constants), function)
    return function(q, k, v, mask, sinks, jnp.asarray(scale, jnp.float32)).reshape(shape)


def _with_four_axes(operands: Any) -> Any:
    return jax.tree.map(lambda a: a.reshape((1,) * (4 - a.ndim) + a.shape), operands)


def _in_blocks(slopes: Any, softcap: float, q: Any, k: Weight, v: Weight, mask: Any, sinks: Any, scale: Any) -> Any:
    k, v = _with_four_axes((k, v))
    (sequences, heads, tokens, _), settings = q.shape, _Settings(scale, slopes, softcap)
    size = min(TOKEN_BLOCK, tokens)

    def fill(number: jax.Array, out: jax.Array) -> jax.Array:
        first = _block(number, size, tokens)
        result = _token_block(jax.lax.dynamic_slice_in_dim(q, first, size, 2), k, v, mask, first, sinks, settings)
        return jax.lax.dynamic_update_slice_in_dim(out, result.swapaxes(1, 2), first, 1)

    return jax.lax.fori_loop(
        0, -(-tokens // size), fill, jnp.zeros((sequences, tokens, heads, v.shape[-1]), jnp.float32)
    )


def _token_block(
    q: jax.Array, k: Weight, v: Weight, mask: Any, first_token: jax.Array, sinks: Any, settings: _Settings
) -> jax.Array:
    """(sequences, heads, tokens, dk) -> (sequences, heads, tokens, dv), walking the keys a block at a time."""
    (sequences, heads, tokens, _), (kv_sequences, kv_heads, kv, dv) = q.shape, v.shape
    rows, size = (sequences, heads, tokens), min(KEY_BLOCK, kv)
    # Neighbouring sequences and heads share keys: axes s and h are the shared ones, r and g their repeats.
    grouped = (kv_sequences, sequences // kv_sequences, kv_heads, heads // kv_heads, tokens)
    q = (q.astype(jnp.float32) * settings.scale).reshape(*grouped, -1)

    def add_keys(number: jax.Array, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        largest, total, values = state
        first = _block(number, size, kv)
        keys = rows_of(k, first, size)
        scores = jnp.einsum("srhgtd,shkd->srhgtk", q, keys, precision=_EXACT).reshape(*rows, size)
        if settings.softcap:
            scores = settings.softcap * jnp.tanh(scores / settings.softcap)
        hidden = first + jnp.arange(size) < number * size  # the neighbouring block counted these
        if mask is not None:
            bias = jax.lax.dynamic_slice_in_dim(mask, first, size, 3)
            bias = jax.lax.dynamic_slice_in_dim(bias, first_token, tokens, 2).astype(jnp.float32)
            bias = jnp.tile(bias, (sequences // mask.shape[0], heads // mask.shape[1], 1, 1))
            scores = scores + settings.slopes[:, None, None] * bias
            hidden = hidden | (bias == -np.inf)
        scores = jnp.where(hidden, -np.inf, scores)
        now = jnp.maximum(largest, scores.max(axis=-1, keepdims=True))
        base = jnp.where(now == -np.inf, 0, now)  # nothing is visible yet
        weights, fade = jnp.exp(scores - base), jnp.exp(largest - base)
        # As in ggml, a position that no token sees is skipped, so stale NaN in the cache does no harm.
        unseen = jnp.broadcast_to(hidden, scores.shape).reshape(*grouped, size).all(axis=(1, 3, 4))
        block = jnp.where(unseen[..., None], 0, rows_of(v, first, size))
        added = jnp.einsum("srhgtk,shkd->srhgtd", weights.reshape(*grouped, size), block, precision=_EXACT)
        return now, total * fade + weights.sum(axis=-1, keepdims=True), values * fade + added.reshape(*rows, dv)

    # A sink is a first key whose value is zero.
    logit = -np.inf if sinks is None else sinks.astype(jnp.float32)[:, None, None]
    largest = jnp.full((*rows, 1), logit, jnp.float32)
    start = largest, (largest > -np.inf).astype(jnp.float32), jnp.zeros((*rows, dv), jnp.float32)
    _, total, values = jax.lax.fori_loop(0, -(-kv // size), add_keys, start)
    return jnp.where(total == 0, 0, values / jnp.where(total == 0, 1, total))
