"""A Llama model from a GGUF file, under `jit`. It is an example of the ops, and no inference engine.

    python -m kernelbook.examples.llama my-model.gguf 1 504 3575 282 4649 314

continues those token ids. It has no tokenizer, and takes the likeliest token each time.
"""

import os
import sys
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import kernelbook as kb
from kernelbook import files
from kernelbook.models.gguf_file import open_gguf

_MATRICES = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
_NORMS = ("attn_norm", "ffn_norm")


class Llama(NamedTuple):
    embeddings: Any
    layers: list[dict[str, Any]]
    norm: jax.Array
    head: Any
    frequencies: jax.Array  # of the rotation: one for each pair of a head's values
    epsilon: float


class Cache(NamedTuple):
    """Of one layer: (KV heads, context, head size)."""

    keys: jax.Array
    values: jax.Array


def load(path: str | os.PathLike[str]) -> Llama:
    keys, tensors, _ = open_gguf(files.existing_file("GGUF", path))
    roles = {name.split(".")[-2] for name in tensors if name.endswith(".weight")}
    is_plain = roles >= {*_MATRICES, *_NORMS} and not any(name.endswith(".bias") for name in tensors)
    if (
        keys.get("general.architecture") != "llama"
        or not is_plain
        or keys.get("llama.rope.scaling.type", "none") != "none"
    ):
        raise kb.InputError(f"{path} is not a plain Llama: the example has no biases, experts or scaled rotation")

    def tensor(name: str) -> Any:
        w = kb.load_weight(path, name)
        return kb.dequantize(w) if len(w.shape) == 1 else w

    layers = [
        {role: tensor(f"blk.{number}.{role}") for role in (*_MATRICES, *_NORMS)}
        for number in range(keys["llama.block_count"])
    ]
    size = layers[0]["attn_q"].shape[0] // keys["llama.attention.head_count"]
    frequencies = keys.get("llama.rope.freq_base", 10000) ** -jnp.arange(0, 1, 2 / size)
    if "rope_freqs.weight" in tensors:  # Llama 3.1 slows the lowest down
        frequencies /= tensor("rope_freqs")
    embeddings = tensor("token_embd")
    head = tensor("output") if "output.weight" in tensors else embeddings
    epsilon = keys["llama.attention.layer_norm_rms_epsilon"]
    return Llama(embeddings, layers, tensor("output_norm"), head, frequencies, epsilon)


def empty_caches(model: Llama, context: int) -> list[Cache]:
    size = 2 * len(model.frequencies)
    shape = model.layers[0]["attn_k"].shape[0] // size, context, size
    return [Cache(jnp.zeros(shape, jnp.float16), jnp.zeros(shape, jnp.float16)) for _ in model.layers]


def _normed(x: jax.Array, gain: jax.Array, epsilon: float) -> jax.Array:
    return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + epsilon) * gain


def _in_heads(x: jax.Array, size: int) -> jax.Array:
    """(tokens, heads x size) -> (heads, tokens, size)."""
    return x.reshape(len(x), -1, size).swapaxes(0, 1)


def _rotated(x: jax.Array, cos: jax.Array, sin: jax.Array) -> jax.Array:
    even, odd = x[..., 0::2], x[..., 1::2]
    return jnp.stack([even * cos - odd * sin, even * sin + odd * cos], axis=-1).reshape(x.shape)


@partial(jax.jit, donate_argnames="caches")
def forward(model: Llama, caches: list[Cache], tokens: jax.Array, first: Any) -> tuple[jax.Array, list[Cache]]:
    """The logits after `tokens`, which start at the position `first`, and the caches with those tokens in them."""
    _, context, size = caches[0].keys.shape
    positions = first + jnp.arange(len(tokens))
    angles = positions[:, None] * model.frequencies
    # Without the barrier, XLA would work these out again for every head of every layer.
    cos, sin = jax.lax.optimization_barrier((jnp.cos(angles), jnp.sin(angles)))
    mask = jnp.where(jnp.arange(context) <= positions[:, None], 0, -jnp.inf).astype(jnp.float16)

    x = kb.dequantize(model.embeddings, tokens)
    filled = []
    for layer, cache in zip(model.layers, caches, strict=True):
        h = _normed(x, layer["attn_norm"], model.epsilon)
        q, k, v = (_in_heads(kb.mul_mat(layer[role], h), size) for role in ("attn_q", "attn_k", "attn_v"))
        keys = jax.lax.dynamic_update_slice_in_dim(cache.keys, _rotated(k, cos, sin).astype(jnp.float16), first, 1)
        values = jax.lax.dynamic_update_slice_in_dim(cache.values, v.astype(jnp.float16), first, 1)
        filled.append(Cache(keys, values))
        attended = kb.flash_attn_ext(_rotated(q, cos, sin), keys, values, mask)
        x += kb.mul_mat(layer["attn_output"], attended.reshape(len(x), -1))

        if layer is model.layers[-1]:  # only the last token needs logits
            x = x[-1:]
        h = _normed(x, layer["ffn_norm"], model.epsilon)
        gated = jax.nn.silu(kb.mul_mat(layer["ffn_gate"], h)) * kb.mul_mat(layer["ffn_up"], h)
        x += kb.mul_mat(layer["ffn_down"], gated)
    return kb.mul_mat(model.head, _normed(x, model.norm, model.epsilon))[0], filled


@partial(jax.jit, static_argnames="count")
def generate(
    model: Llama, caches: list[Cache], logits: jax.Array, first: Any, count: int
) -> tuple[jax.Array, jax.Array]:
    """`count` tokens from the position `first` on, and the logits after them.

    The loop is inside `jit`, since handing it the model's arrays takes a twentieth as long as a token does.
    """

    def step(state: Any, position: jax.Array) -> Any:
        logits, caches = state
        # XLA's argmax is not vectorised.
        token = jnp.where(logits == logits.max(), jnp.arange(len(logits)), len(logits) - 1).min()
        return forward(model, caches, token[None], position), token

    (logits, _), tokens = jax.lax.scan(step, (logits, caches), first + jnp.arange(count))
    return tokens, logits


def continued(model: Llama, prompt: list[int], count: int) -> list[int]:
    logits, caches = forward(model, empty_caches(model, len(prompt) + count), np.array(prompt), 0)
    return generate(model, caches, logits, len(prompt), count)[0].tolist()


if __name__ == "__main__":
    print(*continued(load(sys.argv[1]), [int(word) for word in sys.argv[2:]], 32))
