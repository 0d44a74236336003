"""Pallas kernels for NVIDIA GPUs, in full f32 precision: which products they take, and on which backend."""

from importlib import import_module
from importlib.util import find_spec

import jax

from kernelbook.ops.weights import Weight

_FEW_TOKENS, _FEW_ROWS = 8, 256
_MOST_ELEMENTS = 2**31  # offsets are 32 bits


def backend() -> str:
    """Triton where this JAX still has it, since it masks ragged edges and runs on older cards."""
    return "triton" if find_spec("jax.experimental.pallas.triton") else "mosaic"


def platform_refusal() -> str | None:
    device = jax.devices()[0]
    if jax.default_backend() != "gpu" or "nvidia" not in device.device_kind.lower():
        return f"it needs an NVIDIA GPU, and JAX's default device is {device.device_kind}"
    if backend() == "mosaic" and float(device.compute_capability) < 9:
        return f"JAX {jax.__version__} lacks Triton, and its Mosaic GPU needs Hopper or later. JAX 0.10.2 has Triton"
    return None


def refusal(w: Weight, x: jax.Array) -> str | None:
    """Why there is no kernel for (batch, rows, k) times (batch, tokens, k), if there is none."""
    few_tokens = x.shape[1] <= _FEW_TOKENS
    if not ((w.type == "f32" and (few_tokens or w.shape[1] <= _FEW_ROWS)) or (w.type == "q4_0" and few_tokens)):
        return f"it takes up to {_FEW_TOKENS} tokens with f32 or q4_0 weights, or any with up to {_FEW_ROWS} f32 rows"
    if max(w.stored.size, x.size) >= _MOST_ELEMENTS:
        return f"an operand may have at most {_MOST_ELEMENTS:,} elements"
    return platform_refusal()


def mul_mat(w: Weight, x: jax.Array, interpret: bool = False) -> jax.Array:
    """(batch, rows, k), (batch, tokens, k) -> (batch, tokens, rows). No axis is empty."""
    return import_module(f"kernelbook.ops.gpu.{backend()}").mul_mat(w, x, interpret=interpret)
