"""`kb.mul_mat`: checks the shapes, applies ggml's broadcasting and picks an implementation."""

from functools import partial
from math import prod
from typing import Any

import jax
import jax.numpy as jnp

from kernelbook.errors import InputError
from kernelbook.ops import gpu, xla
from kernelbook.ops.arguments import as_array
from kernelbook.ops.choice import cpu_kernels, differentiable, implementation_of
from kernelbook.ops.weights import Weight, as_weight, reshaped


def mul_mat(w: Any, x: Any, *, implementation: str = "auto") -> jax.Array:
    """(..., rows, k), (..., tokens, k) -> (..., tokens, rows) in f32, as ggml's MUL_MAT.

    `w` is an array or the result of `quantize`. Each leading axis of `x` is a multiple of that of `w`,
    and neighbouring slices of `x` share a slice of `w`. `implementation` is "auto", "xla", "cpu" or "gpu".
    """
    implementation = implementation_of("mul_mat", implementation, has_gpu=True)
    return _mul_mat(as_weight(w), as_array("the activation", x), implementation)


@partial(jax.jit, static_argnums=2)
def _mul_mat(w: Weight, x: jax.Array, implementation: str) -> jax.Array:
    shared, repeats = _broadcast(w.shape, x.shape)
    (rows, k), tokens, axes = w.shape[-2:], x.shape[-2], len(shared)
    # Slices of x that share a weight become more tokens, so that the weight is read once.
    split = [extent for pair in zip(shared, repeats, strict=True) for extent in pair]
    order = [*range(0, 2 * axes, 2), *range(1, 2 * axes, 2), 2 * axes, 2 * axes + 1]
    x = x.astype(jnp.float32).reshape(*split, tokens, k).transpose(order)
    x = x.reshape(prod(shared), prod(repeats) * tokens, k)
    y = _product(reshaped(w, (prod(shared),)), x, implementation)
    y = y.reshape(*shared, *repeats, tokens, rows).transpose([order.index(i) for i in range(len(order))])
    return y.reshape(*(s * r for s, r in zip(shared, repeats, strict=True)), tokens, rows)


def _broadcast(w: tuple[int, ...], x: tuple[int, ...]) -> tuple[list[int], list[int]]:
    """For each leading axis: the slices of the weight, and the slices of the activation that share each."""
    if len(x) < 2:
        raise InputError(f"an activation has shape (..., tokens, k), not {x}; for one token, pass x[None]")
    if w[-1] != x[-1]:
        raise InputError(f"the weight {w} has k={w[-1]}, but the activation {x} has k={x[-1]}")
    rank = max(len(w), len(x))
    shared, slices = ([1] * (rank - len(shape)) + list(shape[:-2]) for shape in (w, x))
    repeats = [b // max(a, 1) for a, b in zip(shared, slices, strict=True)]
    if [a * r for a, r in zip(shared, repeats, strict=True)] != slices:
        raise InputError(f"each leading axis of the activation {x} must be a multiple of the weight's {w}")
    return shared, repeats


def _product(w: Weight, x: jax.Array, implementation: str) -> jax.Array:
    is_empty = not (w.stored.size and x.size)
    if implementation == "gpu":  # `auto` never takes these: they were tuned on one card, and lose there on some shapes
        if refusal := gpu.refusal(w, x):
            raise InputError(f'implementation="gpu" cannot take this product: {refusal}')
        if not is_empty:
            return differentiable(lambda w, x: gpu.mul_mat(w, x), xla.mul_mat)(w, x)
    elif (cpu := cpu_kernels(implementation)) and not is_empty:
        return differentiable(cpu.mul_mat, xla.mul_mat)(w, x)
    return xla.mul_mat(w, x)
