"""A model's shapes, from the header of its GGUF file."""

import re
from math import prod
from pathlib import Path
from typing import Any

from kernelbook.errors import InputError
from kernelbook.models.gguf_header import Header
from kernelbook.models.shapes import MOST_LAYERS, Layer, Matrix, Model, context_length

_ATTENTION = ["attn_qkv", "attn_q", "attn_k", "attn_v", "attn_output"]
_LINEAR = ["attn_gate", "ssm_alpha", "ssm_beta", "ssm_ba", "ssm_out", "shortconv.in_proj", "shortconv.out_proj"]
_FEED_FORWARD = [f"ffn_{part}{kind}" for kind in ("", "_shexp", "_exps") for part in ("gate", "up", "down")]
_ROLES = [*_ATTENTION, *_LINEAR, *_FEED_FORWARD, "ffn_gate_up_exps", "ffn_gate_inp", "inp_gate", "proj"]
_NOT_PRODUCTS = ("ssm_conv1d", "shortconv.conv")
_KNOWN = {
    *("llama", "mistral3", "phi3", "granite", "granitemoe", "smollm3", "olmo", "olmo2", "olmoe", "seed_oss", "glm4"),
    *("qwen2", "qwen2moe", "qwen2vl", "qwen3", "qwen3moe", "qwen3vl", "qwen3vlmoe", "qwen3next", "qwen35", "qwen35moe"),
    *("gemma", "gemma2", "gemma3", "gemma4", "gpt-oss", "glm4moe", "minimax-m2", "lfm2", "lfm2moe"),
}
_PERIODS = {"gemma2": 2, "gpt-oss": 2, "gemma3": 6}  # of full attention, which llama.cpp has in its code
_LARGEST = 1 << 24  # of any extent or count


class _File:
    def __init__(self, path: Path, header: Header) -> None:
        self.path, self.keys, self.tensors = path, header.keys, header.tensors
        if not isinstance(architecture := self.keys.get("general.architecture"), str):
            raise InputError(f"{path} is not a model: it lacks the key general.architecture")
        self.architecture = architecture

    def refusal(self, problem: str) -> InputError:
        return InputError(f"{self.path} (architecture {self.architecture!r:.40}) cannot be modelled: {problem}")

    def key(self, name: str, layer: int = 0) -> Any:
        value = self.keys.get(f"{self.architecture}.{name}")
        return value[layer] if isinstance(value, list) and layer < len(value) else value

    def count(self, name: str, layer: int = 0, default: int | None = None) -> int:
        value = default if self.key(name, layer) is None else self.key(name, layer)
        if not isinstance(value, int) or not (default != 0) <= value <= _LARGEST:
            raise self.refusal(f"its key {name} " + ("is missing" if value is None else f"is {value!r:.40}"))
        return value

    def matrix(self, name: str) -> Matrix:
        routed, tensor = name.endswith("_exps.weight"), self.tensors.get(name)
        if tensor is None or len(tensor.shape) != 2 + routed or 0 in tensor.shape:
            raise self.refusal(f"it lacks the matrix {name}")
        if max(tensor.shape) > _LARGEST:
            raise self.refusal(f"no model has a {name} of shape {tensor.shape}")
        *experts, rows, k = tensor.shape
        if routed and self.count("expert_used_count") > experts[0]:
            raise self.refusal(f"it uses {self.count('expert_used_count')} of {experts[0]} experts")
        return Matrix(
            name, rows, k, tensor.type.name.lower(), *experts, *[self.count("expert_used_count") for _ in experts]
        )

    def has(self, layer: int, *roles: str) -> bool:
        return any(
            f"blk.{layer}.{role}" in self.tensors or f"blk.{layer}.{role}.weight" in self.tensors for role in roles
        )

    def slides(self, layer: int) -> bool | None:
        """None if the file has a window and does not say where."""
        if not self.count("attention.sliding_window", default=0):
            return False
        pattern = self.keys.get(
            f"{self.architecture}.attention.sliding_window_pattern", _PERIODS.get(self.architecture)
        )
        if isinstance(pattern, list):
            return bool(self.key("attention.sliding_window_pattern", layer))
        return (layer + 1) % pattern != 0 if isinstance(pattern, int) and pattern > 0 else None

    def roles(self, n: int, layers: int) -> list[str]:
        """Those that the layer has, and those that it then must have."""
        roles = {role for role in _ROLES if self.has(n, role)}
        if "ssm_out" in roles:
            roles |= {"attn_qkv"}
        elif "shortconv.in_proj" in roles:
            roles |= {"shortconv.out_proj"}
        elif n >= layers - self.count("attention.shared_kv_layers", default=0):
            roles = roles - {"attn_k", "attn_v"} | {"attn_q", "attn_output"}
        else:
            apart = {"attn_q", "attn_k"} | ({"attn_v"} if self.architecture != "gemma4" else set())
            roles |= {"attn_output"} | (set() if "attn_qkv" in roles else apart)
        if routed := any(role.endswith("_exps") for role in roles):
            roles |= {"ffn_gate_inp", "ffn_down_exps"} | ({"ffn_up_exps"} if "ffn_gate_up_exps" not in roles else set())
        for kind in ("", "_shexp"):
            if roles & {f"ffn_{part}{kind}" for part in ("gate", "up", "down")} or not (routed or kind):
                roles |= {f"ffn_up{kind}", f"ffn_down{kind}"}
        roles |= {"inp_gate", "proj"} if roles & {"inp_gate", "proj"} else set()
        return [role for role in _ROLES if role in roles]

    def layer(self, n: int, layers: int) -> Layer:
        roles = self.roles(n, layers)
        matrices = [self.matrix(f"blk.{n}.{role}.weight") for role in roles]
        if self.has(n, "ffn_gate_inp_shexp"):  # a vector in the file
            matrices.append(Matrix(f"blk.{n}.ffn_gate_inp_shexp.weight", 1, matrices[0].k, "f32"))
        if n == 0 and "per_layer_model_proj.weight" in self.tensors:
            matrices.append(self.matrix("per_layer_model_proj.weight"))
        if "ssm_out" in roles:
            sizes = [self.count(f"ssm.{key}") for key in ("time_step_rank", "group_count", "state_size", "state_size")]
        elif "shortconv.in_proj" in roles:
            sizes = [1] * 4
        else:
            heads, suffix = self.count("attention.head_count", n), "_swa" * bool(self.slides(n))
            sizes = [heads, self.count("attention.head_count_kv", n, heads)]
            if heads % sizes[1]:
                raise self.refusal(f"its {heads} heads are not a multiple of its {sizes[1]} KV heads")
            for key in ("attention.key_length", "attention.value_length"):
                usual = self.count(key, n, max(self.count("embedding_length") // heads, 1))
                sizes.append(self.count(key + suffix, n, usual))
        heads, kv_heads, dk, dv = sizes
        return Layer(
            tuple(matrices),
            heads,
            kv_heads,
            dk,
            dv,
            window=self.count("attention.sliding_window") if self.slides(n) else 0,
            sinks=self.has(n, "attn_sinks"),
            head_norms=self.has(n, "attn_q_norm"),
            post_norms=self.has(n, "post_ffw_norm"),
            biases=self.has(n, "attn_output.bias"),
            gelu=self.architecture.startswith("gemma"),
        )


def from_gguf(path: Path, header: Header) -> Model:
    file, tensors = _File(path, header), header.tensors
    if file.key("attention.kv_lora_rank"):
        raise file.refusal("it has latent attention")
    if file.key("attention.causal") is False:
        raise file.refusal("it is an encoder, which generates no tokens")
    count = file.count("block_count") - file.count("nextn_predict_layers", default=0)  # a draft head is idle
    if not 0 < count <= MOST_LAYERS:
        raise file.refusal(f"it claims {count:,} layers")
    for name, tensor in tensors.items():
        found = re.fullmatch(r"blk\.(\d{1,6})\.(.*?)\.weight", name)
        is_matrix = sum(extent > 1 for extent in tensor.shape) > 1
        if found and int(found[1]) < count and is_matrix and found[2] not in (*_ROLES, *_NOT_PRODUCTS):
            raise file.refusal(f"no op is known for its tensor {name!r:.80}")
    layers = tuple(file.layer(n, count) for n in range(count))
    # With tied embeddings, the look-up table is the output matrix too.
    head = file.matrix("output.weight" if "output.weight" in tensors else "token_embd.weight")

    used = {matrix.name for layer in layers for matrix in layer.matrices} | {head.name}
    idle = {name: tensor for name, tensor in tensors.items() if name not in used}
    tables = tuple(
        Matrix(name, prod(tensor.shape[:-1]), tensor.shape[-1], tensor.type.name.lower())
        for name, tensor in idle.items()
        if len(tensor.shape) > 1 and name.endswith(".weight")
    )
    vectors = sum(tensor.size for tensor in idle.values()) - sum(table.bytes for table in tables)
    assumptions = []
    if file.architecture not in _KNOWN:
        unknown = f"Its architecture, {file.architecture!r:.40}, is not one that we know"
        assumptions.append(f"{unknown}: its matrices are taken to run the same ops as in those that we do.")
    if file.slides(0) is None:
        assumptions.append("It has a sliding window and does not say in which layers, so all attend in full.")
    if header.missing:
        assumptions.append(
            f"The file is cut off, {header.missing:,} bytes short. Its header is whole, and gives its shapes."
        )
    context = context_length(file.key("context_length"))
    return Model(path.name, layers, head, path, tuple(assumptions), tables, vectors, context)
