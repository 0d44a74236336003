"""A dense transformer's shapes, from a preset or a GGUF file."""

import os
import re
import tomllib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from kernelbook import files
from kernelbook.errors import InputError
from kernelbook.models.gguf_file import open_gguf
from kernelbook.models.gguf_header import Header

_ROLES = ("attn_qkv", "attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
# Their passes are those of Llama, but for a few more small ops.
_LIKE_LLAMA = ("llama", "qwen2", "qwen3", "granite", "smollm3", "olmo", "olmo2", "phi3", "gemma")


class Matrix(NamedTuple):
    name: str  # of its tensor
    rows: int
    k: int
    type: str

    @property
    def role(self) -> str:
        return self.name.split(".")[-2] if self.name.startswith("blk.") else "output"


class Layer(NamedTuple):
    matrices: tuple[Matrix, ...]
    heads: int
    kv_heads: int
    dk: int
    dv: int


@dataclass(frozen=True)
class Model:
    name: str
    layers: tuple[Layer, ...]
    head: Matrix
    path: Path | None = None  # of the GGUF file; a preset has shapes and no weights
    assumptions: tuple[str, ...] = ()

    @property
    def matrices(self) -> list[Matrix]:
        return [*(matrix for layer in self.layers for matrix in layer.matrices), self.head]

    def as_type(self, type: str) -> "Model":
        layers = (
            layer._replace(matrices=tuple(m._replace(type=type) for m in layer.matrices)) for layer in self.layers
        )
        return replace(self, layers=tuple(layers), head=self.head._replace(type=type))


def load_model(name: str | os.PathLike[str]) -> Model:
    presets = files.bundled("data/models", ".toml")
    path = files.locate("model", name, presets, ".gguf")
    if path in presets.values():
        return _preset(path.stem, tomllib.loads(files.read_text(path)))
    return _from_gguf(path, open_gguf(path))


def _preset(name: str, sizes: dict[str, Any]) -> Model:
    width, hidden, size = sizes["width"], sizes["feed_forward"], sizes["head_size"]
    q, kv = sizes["heads"] * size, sizes["kv_heads"] * size
    shapes = {"attn_q": (q, width), "attn_k": (kv, width), "attn_v": (kv, width), "attn_output": (width, q)}
    shapes |= {"ffn_gate": (hidden, width), "ffn_up": (hidden, width), "ffn_down": (width, hidden)}
    layers = []
    for number in range(sizes["layers"]):
        matrices = tuple(Matrix(f"blk.{number}.{role}.weight", *shape, "f32") for role, shape in shapes.items())
        layers.append(Layer(matrices, sizes["heads"], sizes["kv_heads"], size, size))
    return Model(name, tuple(layers), Matrix("output.weight", sizes["vocabulary"], width, "f32"))


def _from_gguf(path: Path, header: Header) -> Model:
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
        layers.append(Layer(matrices, heads, count("attention.head_count_kv", n, heads), dk, dv))
    assumptions = []
    if architecture not in _LIKE_LLAMA:
        assumptions.append("Its architecture is not one that we know, and is taken to run the same ops as Llama.")
    if keys.get(f"{architecture}.attention.sliding_window"):
        assumptions.append("Its sliding window is costed as full attention.")
    # With tied embeddings, the look-up table is the output matrix too.
    head = matrix("output.weight" if "output.weight" in tensors else "token_embd.weight")
    return Model(path.name, tuple(layers), head, path, tuple(assumptions))
