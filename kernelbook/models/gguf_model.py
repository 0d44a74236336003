"""A model's layers, from the header of its GGUF file."""

import re
from functools import cached_property
from math import inf, prod
from pathlib import Path
from typing import Any

from kernelbook.errors import InputError
from kernelbook.models.families import Window, family_of
from kernelbook.models.gguf_header import Header, Tensor
from kernelbook.models.layers.attention import Attention, LatentAttention
from kernelbook.models.layers.block import Block
from kernelbook.models.layers.feed_forward import Experts, FeedForward, OwnInput
from kernelbook.models.layers.recurrent import DeltaNet, Mamba, ShortConvolution
from kernelbook.models.matrix import Matrix
from kernelbook.models.model import MOST_LAYERS, Layer, Model

_LARGEST = 1 << 24  # of any extent or count
_ALIBI_BIAS = 8.0
_IN_A_LAYER = re.compile(r"blk\.(\d{1,6})\.(.*)\.weight")
# These may have two dimensions, and are neither multiplied nor quantised.
_LIKE_A_VECTOR = re.compile(r"(_norm|ssm_conv1d|shortconv\.conv|position_embd|token_types)\.weight$")
_KNOWN_ROLES = {
    *("attn_qkv", "attn_q", "attn_k", "attn_v", "attn_gate", "attn_output"),
    *("attn_q_a", "attn_q_b", "attn_kv_a_mqa", "attn_kv_b", "attn_k_b", "attn_v_b"),
    *("ssm_in", "ssm_x", "ssm_dt", "ssm_alpha", "ssm_beta", "ssm_ba", "ssm_beta_alpha", "attn_qkv_gate", "ssm_out"),
    *("shortconv.in_proj", "shortconv.out_proj", "inp_gate", "proj"),
    *(f"ffn_{part}{kind}" for kind in ("", "_shexp", "_exps") for part in ("gate", "up", "down")),
    *("ffn_gate_up_exps", "ffn_gate_inp", "ffn_latent_down", "ffn_latent_up"),
}
# A layer may hold these and not run them.
_MAY_BE_IDLE = {"attn_k", "attn_v", "attn_kv_b", "ssm_in", "ffn_gate", "ffn_up", "ffn_down"}


def _is_matrix(name: str, tensor: Tensor) -> bool:
    long_sides = sum(extent > 1 for extent in tensor.shape)
    return long_sides > 1 and name.endswith(".weight") and not _LIKE_A_VECTOR.search(name)


def as_stored(name: str, tensor: Tensor) -> Matrix:
    """A matrix that is never multiplied, so that only its size and its kind matter."""
    experts = tensor.shape[0] if name.endswith("_exps.weight") else 0
    return Matrix(name, prod(tensor.shape[:-1]) // max(experts, 1), tensor.shape[-1], tensor.type, experts)


class _File:
    def __init__(self, path: Path, header: Header) -> None:
        self.path = path
        self.keys = header.keys
        self.tensors = header.tensors
        architecture = self.keys.get("general.architecture")
        if not isinstance(architecture, str):
            raise InputError(f"{path} is not a model: it lacks the key general.architecture")
        self.family = family_of(architecture)

    def refusal(self, problem: str) -> InputError:
        architecture = self.family.architecture
        return InputError(f"{self.path} (architecture {architecture!r:.40}) cannot be modelled: {problem}")

    def key(self, name: str) -> Any:
        return self.keys.get(f"{self.family.architecture}.{name}")

    def count(self, name: str, layer: int = 0, default: int | None = None) -> int:
        """A key that may have a value for each layer. It can be 0 only if that is its default."""
        value = self.key(name)
        if isinstance(value, list) and layer < len(value):
            value = value[layer]
        if value is None and default is None:
            raise self.refusal(f"its key {name} is missing")
        value = default if value is None else value
        least = 0 if default == 0 else 1
        if not isinstance(value, int) or not least <= value <= _LARGEST:
            raise self.refusal(f"its key {name} is {value!r:.40}")
        return value

    def number(self, name: str, default: float) -> float:
        value = default if self.key(name) is None else self.key(name)
        if not isinstance(value, int | float) or not 0 <= value <= _LARGEST:
            raise self.refusal(f"its key {name} is {value!r:.40}")
        return float(value)

    def matrix(self, name: str, layer: int = 0) -> Matrix:
        tensor = self.tensors.get(name)
        is_routed = name.endswith("_exps.weight")
        is_by_head = name.endswith(("attn_k_b.weight", "attn_v_b.weight"))
        if tensor is None or 0 in tensor.shape or len(tensor.shape) > (3 if is_routed or is_by_head else 2):
            raise self.refusal(f"it lacks the matrix {name}")
        if max(tensor.shape) > _LARGEST:
            raise self.refusal(f"no model has a {name} of shape {tensor.shape}")
        slices, rows, k = (1, 1, *tensor.shape)[-3:]  # a file leaves out leading extents of 1
        if not is_routed:
            return Matrix(name, rows, k, tensor.type, heads=slices)
        used = self.count("expert_used_count", layer)
        if used > slices:
            raise self.refusal(f"it uses {used} of {slices} experts")
        return Matrix(name, rows, k, tensor.type, experts=slices, used=used)

    @cached_property
    def layers(self) -> int:
        """Those that decode runs. A multi-token head comes after them."""
        count = self.count("block_count") - self.count("nextn_predict_layers", default=0)
        if not 0 < count <= MOST_LAYERS:
            raise self.refusal(f"it claims {count:,} layers")
        return count

    def stated_window(self, layer: int = 0) -> int | None:
        key = "attention.sliding_window"
        return None if self.key(key) is None else self.count(key, layer, default=0)

    def window(self, layer: int) -> int:
        pattern = self.key("attention.sliding_window_pattern")
        rule = self.family.window
        if rule is None and not self.family.is_checked and pattern:
            rule = Window()
        if rule is None:
            return 0
        if isinstance(pattern, list):
            has_it = layer < len(pattern) and bool(pattern[layer])
        else:
            has_it = rule.covers(layer, pattern if isinstance(pattern, int) else None)
        return rule.size_for(self.stated_window(layer), self.layers) if has_it else 0


class _LayerReader:
    """A layer's tensors say which blocks it has. This is the one place that tells them apart."""

    def __init__(self, file: _File, number: int) -> None:
        self.file = file
        self.number = number

    def has(self, role: str) -> bool:
        name = f"blk.{self.number}.{role}"
        return name in self.file.tensors or f"{name}.weight" in self.file.tensors

    def needed(self, *roles: str) -> tuple[Matrix, ...]:
        return tuple(self.file.matrix(f"blk.{self.number}.{role}.weight", self.number) for role in roles)

    def optional(self, *roles: str) -> tuple[Matrix, ...]:
        return self.needed(*filter(self.has, roles))

    def count(self, key: str, default: int | None = None) -> int:
        return self.file.count(key, self.number, default)

    def layer(self) -> Layer:
        return Layer(
            self._mixers(),
            self._feed_forward(),
            self._own_input(),
            post_norms=self.has("post_ffw_norm"),
            biases=self.has("attn_output.bias"),
        )

    def _mixers(self) -> tuple[Block, ...]:
        mixers: list[Block] = []
        if any(map(self.has, ("ssm_beta", "ssm_ba", "ssm_beta_alpha"))):
            mixers.append(self._delta_net())
        elif self.has("ssm_in") or self.has("ssm_out"):
            mixers.append(self._mamba())
        elif self.has("shortconv.in_proj") or self.has("shortconv.out_proj"):
            mixers.append(self._short_convolution())
        if self.has("attn_kv_a_mqa"):
            mixers.append(self._latent_attention())
        elif self.has("attn_output") or self.has("attn_q") or not (mixers or self.file.family.partial_layers):
            mixers.append(self._attention())
        return tuple(mixers)

    def _attention_sizes(self) -> dict[str, Any]:
        window = self.file.window(self.number)
        heads = self.count("attention.head_count")
        kv_heads = self.count("attention.head_count_kv", heads)
        if heads % kv_heads:
            raise self.file.refusal(f"its {heads} heads are not a multiple of its {kv_heads} KV heads")
        sizes = {"heads": heads, "kv_heads": kv_heads, "window": window}
        for name, key in (("dk", "attention.key_length"), ("dv", "attention.value_length")):
            size = self.count(key, max(self.count("embedding_length") // heads, 1))
            sizes[name] = self.count(f"{key}_swa", size) if window else size
        return sizes

    def _attention(self) -> Attention:
        file = self.file
        family = file.family
        shares_cache = self.number >= file.layers - self.count("attention.shared_kv_layers", 0)
        if self.has("attn_qkv"):
            inputs = self.needed("attn_qkv")
        elif shares_cache:
            inputs = self.needed("attn_q")
        elif family.architecture == "gemma4":  # its keys may serve as its values
            inputs = self.needed("attn_q", "attn_k") + self.optional("attn_v")
        else:
            inputs = self.needed("attn_q", "attn_k", "attn_v")
        max_bias = _ALIBI_BIAS if family.alibi == "always" else 0.0
        if family.alibi == "stated":
            max_bias = file.number("attention.max_alibi_bias", 0.0)
        return Attention(
            inputs + self.optional("attn_gate") + self.needed("attn_output"),
            **self._attention_sizes(),
            chunked=bool(family.window and family.window.chunked),
            shares_cache=shares_cache,
            head_norms=self.has("attn_q_norm"),
            sinks=self.has("attn_sinks"),
            softcap=file.number("attn_logit_softcapping", family.softcap) if family.softcap else 0.0,
            max_bias=max_bias,
        )

    def _latent_attention(self) -> LatentAttention:
        query = self.needed("attn_q_a", "attn_q_b") if self.has("attn_q_a") else self.needed("attn_q")
        expanding = self.needed("attn_k_b", "attn_v_b") if self.has("attn_k_b") else self.needed("attn_kv_b")
        output = self.optional("attn_gate") + self.needed("attn_output")
        return LatentAttention(query + self.needed("attn_kv_a_mqa") + expanding + output, **self._attention_sizes())

    def _convolution(self, role: str) -> tuple[int, int]:
        """Its taps and its channels."""
        (kernel,) = self.needed(role)
        return kernel.k, kernel.rows

    def _delta_net(self) -> DeltaNet:
        """The first files and the newest have one matrix where the others have two."""
        joined = () if self.has("attn_qkv") else self.optional("ssm_in", "attn_qkv_gate")
        inputs = joined or self.needed("attn_qkv", "attn_gate")
        gates = self.optional("ssm_ba", "ssm_beta_alpha") or self.needed("ssm_alpha", "ssm_beta")
        return DeltaNet(
            inputs + gates + self.needed("ssm_out"),
            *self._convolution("ssm_conv1d"),
            heads=self.count("ssm.time_step_rank"),
            key_heads=self.count("ssm.group_count"),
            size=self.count("ssm.state_size"),
        )

    def _mamba(self) -> Mamba:
        inner = self.count("ssm.inner_size")
        heads = inner if self.has("ssm_x") else self.count("ssm.time_step_rank")
        return Mamba(
            self.needed("ssm_in") + self.optional("ssm_x", "ssm_dt") + self.needed("ssm_out"),
            *self._convolution("ssm_conv1d"),
            heads=heads,
            size=max(inner // heads, 1),
            state_size=self.count("ssm.state_size"),
        )

    def _short_convolution(self) -> ShortConvolution:
        matrices = self.needed("shortconv.in_proj", "shortconv.out_proj")
        return ShortConvolution(matrices, *self._convolution("shortconv.conv"))

    def _dense(self, suffix: str = "") -> tuple[Matrix, ...]:
        return self.optional(f"ffn_gate{suffix}") + self.needed(f"ffn_up{suffix}", f"ffn_down{suffix}")

    def _has_dense(self, suffix: str = "") -> bool:
        return any(self.has(f"ffn_{part}{suffix}") for part in ("gate", "up", "down"))

    def _feed_forward(self) -> FeedForward | None:
        family = self.file.family
        if self._has_dense("_exps"):
            return self._experts()
        if self._has_dense() or not family.partial_layers:
            return FeedForward(self._dense(), family.gelu)
        return None

    def _experts(self) -> Experts:
        family = self.file.family
        if (self.number + 1) % max(self.count("interleave_moe_layer_step", 0), 1):
            raise self.file.refusal(f"its layer {self.number} has experts, and its interleave_moe_layer_step says not")
        matrices = self._dense() if family.dense_beside_experts and self._has_dense() else ()
        if self._has_dense("_shexp"):
            matrices += self._dense("_shexp") + self.optional("ffn_gate_inp_shexp")
        matrices += self.needed("ffn_gate_inp") + self.optional("ffn_latent_down", "ffn_latent_up")
        if self.has("ffn_gate_up_exps"):
            matrices += self.needed("ffn_gate_up_exps", "ffn_down_exps")
        else:
            matrices += self._dense("_exps")
        return Experts(matrices, family.gelu, biases=self.has("ffn_down_exps.bias"))

    def _own_input(self) -> OwnInput | None:
        if not (self.has("inp_gate") or self.has("proj")):
            return None
        matrices = self.needed("inp_gate", "proj")
        if self.number == 0:
            matrices += (self.file.matrix("per_layer_model_proj.weight"),)
        return OwnInput(matrices)


def _require_known_tensors(file: _File) -> None:
    """This comes first, since a tensor of another kind says more than the lack of a usual one."""
    layers = file.layers
    for name, tensor in file.tensors.items():
        found = _IN_A_LAYER.fullmatch(name)
        if found and int(found[1]) < layers and _is_matrix(name, tensor) and found[2] not in _KNOWN_ROLES:
            raise file.refusal(f"no op is known for its tensor {name!r:.80}")


def _assumptions(file: _File, header: Header, tables: list[Matrix]) -> list[str]:
    sentences = []
    strange = [matrix.name for matrix in tables if not matrix.name.startswith("blk.") and "embd" not in matrix.name]
    if strange:
        sentences.append(f"Its tensor {strange[0]!r:.80} belongs to no layer, and is taken never to be multiplied.")
    if not file.family.is_checked:
        sentences.append(
            f"Its architecture, {file.family.architecture!r:.40}, is not checked against llama.cpp: each of its "
            "matrices is taken to run once, in the same ops as in the usual models."
        )
        if file.stated_window() and not file.key("attention.sliding_window_pattern"):
            sentences.append("It has a sliding window and does not say in which layers, so all attend in full.")
    if header.missing:
        short = f"The file is cut off, {header.missing:,} bytes short"
        sentences.append(f"{short}. Its header is whole, and gives its shapes.")
    return sentences


def _context_length(stated: object) -> int | None:
    """No shape depends on it, so a model whose source states nonsense is still read."""
    return int(stated) if isinstance(stated, int | float) and 1 <= stated < inf else None


def from_gguf(path: Path, header: Header) -> Model:
    file = _File(path, header)
    if file.key("attention.causal") is False:
        raise file.refusal("its attention is not causal, so it does not generate token by token")
    _require_known_tensors(file)
    layers = tuple(_LayerReader(file, number).layer() for number in range(file.layers))
    # With tied embeddings, the look-up table is the output matrix too.
    head = file.matrix("output.weight" if "output.weight" in file.tensors else "token_embd.weight")

    multiplied = {matrix.name for layer in layers for matrix in layer.matrices} | {head.name}
    tables, draft = [], []
    vector_bytes = 0
    for name, tensor in file.tensors.items():
        if name in multiplied:
            continue
        if not _is_matrix(name, tensor):
            vector_bytes += tensor.size
            continue
        found = _IN_A_LAYER.fullmatch(name)
        if found and int(found[1]) >= len(layers):
            draft.append(as_stored(name, tensor))
        elif found and found[2] not in _MAY_BE_IDLE:
            raise file.refusal(f"no op is known for its tensor {name!r:.80} in such a layer")
        else:
            tables.append(as_stored(name, tensor))
    return Model(
        path.name,
        file.family,
        layers,
        head,
        tables=tuple(tables),
        draft=tuple(draft),
        vector_bytes=vector_bytes,
        context=_context_length(file.key("context_length")),
        is_file=True,
        assumptions=tuple(_assumptions(file, header, tables)),
    )
