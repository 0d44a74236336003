"""A dense transformer's shapes, from a GGUF file."""

import re
from pathlib import Path

from kernelbook.errors import InputError
from kernelbook.models.gguf_header import Header
from kernelbook.models.shapes import Layer, Matrix, Model

_ROLES = ("attn_qkv", "attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
# Their passes are those of Llama, but for a few more small ops.
_LIKE_LLAMA = ("llama", "qwen2", "qwen3", "granite", "smollm3", "olmo", "olmo2", "phi3", "gemma")


def from_gguf(path: Path, header: Header) -> Model:
    keys, tensors = header
    architecture = keys.get("general.architecture")
    if not isinstance(architecture, str):
        raise InputError(f"{path} is not a model: it lacks the key general.architecture")

    def count(key: str, layer: int = 0, default: int | None = None) -> int:
        value = keys.get(f"{architecture}.{key}", default)
        value = value[layer] if isinstance(value, list) and layer < len(value) else value
        if not isinstance(value, int) or value < 1:
            problem = "is missing" if value is None else f"is {value!r}"
            raise InputError(f"{path} is not a dense transformer: the key {architecture}.{key} {problem}")
        return value

    def matrix(name: str) -> Matrix:
        if name not in tensors or len(tensors[name].shape) != 2 or 0 in tensors[name].shape:
            raise InputError(f"{path} is not a whole dense transformer: it lacks the matrix {name}")
        rows, k = tensors[name].shape
        return Matrix(name, rows, k, tensors[name].type.name.lower())

    for name, tensor in tensors.items():
        role = re.fullmatch(r"blk\.\d+\.(.*?)(\.weight)?", name)
        if role and len(tensor.shape) > 1 and role[1] not in _ROLES:
            raise InputError(f"{path} ({architecture}) has the tensor {name}: only dense transformers are modelled")
    layers = []
    for n in range(count("block_count")):
        present = {role for role in _ROLES if f"blk.{n}.{role}.weight" in tensors}
        absent = {"attn_q", "attn_k", "attn_v"} if "attn_qkv" in present else {"attn_qkv"}
        absent |= {"ffn_gate"} - present
        matrices = tuple(matrix(f"blk.{n}.{role}.weight") for role in _ROLES if role not in absent)
        heads = count("attention.head_count", n)
        size = count("embedding_length") // heads
        dk, dv = (count(f"attention.{key}_length", n, size) for key in ("key", "value"))
        layers.append(
            Layer(matrices, heads, count("attention.head_count_kv", n, heads), dk, dv, gelu=architecture == "gemma")
        )
    assumptions = []
    if architecture not in _LIKE_LLAMA:
        assumptions.append("Its architecture is not one that we know, and is taken to run the same ops as Llama.")
    if keys.get(f"{architecture}.attention.sliding_window"):
        assumptions.append("Its sliding window is costed as full attention.")
    # With tied embeddings, the look-up table is the output matrix too.
    head = matrix("output.weight" if "output.weight" in tensors else "token_embd.weight")
    return Model(path.name, tuple(layers), head, path, tuple(assumptions))
