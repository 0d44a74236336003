"""A config as the GGUF header that llama.cpp's converter would write. The model is then read as from any file.

As in most published files, an expert's gate and up stay apart, and so do a delta net's inputs. The newest converter
joins some of them.
"""

from dataclasses import replace
from math import prod
from pathlib import Path
from typing import Any

from kernelbook.errors import InputError
from kernelbook.models.checkpoints import in_checkpoints_types
from kernelbook.models.config import (
    ATTENTION,
    FEED_FORWARD_KINDS,
    RECURRENT,
    WINDOWED,
    Config,
    layer_kinds,
    stored_type,
)
from kernelbook.models.gguf_header import Header, Tensor
from kernelbook.models.gguf_model import as_stored, from_gguf
from kernelbook.models.model import MOST_LAYERS, Model
from kernelbook.shapes import round_up, row_bytes

_UNCOUNTED = 0  # the length given to a vector whose presence matters, and whose few bytes do not


def _tensor(type: str, *shape: int) -> Tensor:
    return Tensor(Path(), shape, type, 0, prod(shape[:-1]) * row_bytes(type, shape[-1]))


class _LayerWriter:
    """The tensors and keys of one layer, from the config and the traits of its family."""

    def __init__(self, config: Config, number: int, layers: int, type: str) -> None:
        self.config = config
        self.family = config.family
        self.traits = config.family.traits
        self.number = number
        self.type = type
        self.width = config.count("hidden_size")
        self.shares_cache = layers - config.count("num_kv_shared_layers", 0, most=layers - 1) <= number < layers
        self.matrices: dict[str, Tensor] = {}
        self.vectors: dict[str, Tensor] = {}
        self.keys: dict[str, int] = {}

    def matrix(self, role: str, *shape: int, type: str | None = None) -> None:
        self.matrices[f"blk.{self.number}.{role}.weight"] = _tensor(type or self.type, *shape)

    def vector(self, name: str, *shape: int) -> None:
        self.vectors[f"blk.{self.number}.{name}"] = _tensor("f32", *shape)

    def write(self, kind: str, whole: bool = False) -> None:
        """`whole` gives both blocks even in a family whose layers have only one."""
        if kind not in FEED_FORWARD_KINDS:
            self._mixer(kind)
        if not self.family.partial_layers or whole:
            self._feed_forward(self._has_experts())
        elif kind in FEED_FORWARD_KINDS:
            self._feed_forward(kind == "moe")
        if own_input := self.config.count("hidden_size_per_layer_input", 0):
            self._norms("input")
            self.matrix("inp_gate", own_input, self.width)
            self.matrix("proj", self.width, own_input)
        if "biases" in self.traits:
            self.vector("attn_output.bias", _UNCOUNTED)

    def _norms(self, block: str) -> None:
        self.vector(f"{block}_norm.weight", self.width)
        if "post_norms" in self.traits:
            self.vector(f"post_{block}_norm.weight", self.width)

    def _mixer(self, kind: str) -> None:
        self._norms("attn")
        if kind == RECURRENT:
            mixers = {"delta net": self._delta_net, "mamba": self._mamba, "convolution": self._short_convolution}
            mixers[str(self.family.recurrent)]()
        elif self.config.get("kv_lora_rank"):
            self._latent_attention()
        else:
            self._attention(kind)

    def _window(self, kind: str) -> int:
        rule = self.family.window
        if rule is None or (kind != WINDOWED and rule.period):
            return 0
        return self.config.count("attention_chunk_size" if rule.chunked else "sliding_window", 0)

    def _heads(self, kind: str) -> tuple[int, int, int]:
        """Their number, that of the KV heads, and their size."""
        config = self.config
        heads = config.count("num_attention_heads")
        kv_heads = config.count("num_key_value_heads", heads)
        size = config.count("head_dim", max(self.width // heads, 1))
        if kind == ATTENTION:  # Gemma 4's layers without a window have fewer and larger heads
            size = config.count("global_head_dim", size)
            if config.get("attention_k_eq_v"):
                kv_heads = config.count("num_global_key_value_heads", kv_heads)
        by_layer = config.get("per_layer_config")
        for number, own in by_layer.items() if isinstance(by_layer, dict) else ():
            if number.lstrip("0") == str(self.number).lstrip("0") and isinstance(own, dict):
                size = config.whole_number("head_dim", own.get("head_dim") or size)
                kv_heads = config.whole_number("num_key_value_heads", own.get("num_key_value_heads") or kv_heads)
        if heads % kv_heads:
            problem = f"num_attention_heads, {heads}, is not a multiple of num_key_value_heads, {kv_heads}"
            raise InputError(f"{config.name}: {problem}")
        return heads, kv_heads, size

    def _attends(self, heads: int, kv_heads: int, dk: int, dv: int, window: int) -> None:
        self.keys |= {"attention.head_count": heads, "attention.head_count_kv": kv_heads}
        self.keys |= {"attention.key_length": dk, "attention.value_length": dv}
        self.keys |= {"attention.sliding_window": window, "attention.sliding_window_pattern": window > 0}

    def _attention(self, kind: str) -> None:
        heads, kv_heads, size = self._heads(kind)
        self._attends(heads, kv_heads, size, size, self._window(kind))
        query_rows = heads * size * (2 if "gated_attention" in self.traits else 1)
        if "joined_qkv" in self.traits:
            self.matrix("attn_qkv", query_rows + 2 * kv_heads * size, self.width)
        else:
            self.matrix("attn_q", query_rows, self.width)
            self.matrix("attn_k", kv_heads * size, self.width)
            if not (kind == ATTENTION and self.config.get("attention_k_eq_v")):
                self.matrix("attn_v", kv_heads * size, self.width)
        self.matrix("attn_output", self.width, heads * size)
        if "head_norms" in self.traits or self.config.get("use_qk_norm") is True:
            self.vector("attn_q_norm.weight", _UNCOUNTED)
        if "sinks" in self.traits:
            self.vector("attn_sinks.weight", _UNCOUNTED)

    def _latent_attention(self) -> None:
        config = self.config
        heads = config.count("num_attention_heads")
        latent = config.count("kv_lora_rank")
        rotated = config.count("qk_rope_head_dim")
        unrotated = config.count("qk_nope_head_dim")
        value = config.count("v_head_dim")
        self._attends(heads, kv_heads=1, dk=latent + rotated, dv=latent, window=0)
        if query_rank := config.count("q_lora_rank", 0):
            self.matrix("attn_q_a", query_rank, self.width)
            self.matrix("attn_q_b", heads * (unrotated + rotated), query_rank)
        else:
            self.matrix("attn_q", heads * (unrotated + rotated), self.width)
        self.matrix("attn_kv_a_mqa", latent + rotated, self.width)
        self.matrix("attn_k_b", heads, latent, unrotated)
        self.matrix("attn_v_b", heads, value, latent)
        self.matrix("attn_output", self.width, heads * value)

    def _delta_net(self) -> None:
        config = self.config
        heads = config.count("linear_num_value_heads")
        key_heads = config.count("linear_num_key_heads")
        size = config.count("linear_key_head_dim")
        if config.count("linear_value_head_dim", size) != size:
            raise InputError(f"{config.name}: llama.cpp needs linear_key_head_dim and linear_value_head_dim equal")
        self.keys |= {"ssm.time_step_rank": heads, "ssm.group_count": key_heads, "ssm.state_size": size}
        channels = (2 * key_heads + heads) * size
        self.matrix("attn_qkv", channels, self.width)
        self.matrix("attn_gate", heads * size, self.width)
        if "joined_beta_and_alpha" in self.traits:
            self.matrix("ssm_ba", 2 * heads, self.width)
        else:
            self.matrix("ssm_alpha", heads, self.width)
            self.matrix("ssm_beta", heads, self.width)
        self.vector("ssm_conv1d.weight", channels, config.count("conv_kernel"))
        self.matrix("ssm_out", self.width, heads * size)

    def _mamba(self) -> None:
        config = self.config
        heads = config.count("mamba_num_heads")
        inner = heads * config.count("mamba_head_dim", max(config.count("mamba_expand", 2) * self.width // heads, 1))
        state_size = config.count("ssm_state_size")
        self.keys |= {"ssm.time_step_rank": heads, "ssm.inner_size": inner, "ssm.state_size": state_size}
        channels = inner + 2 * config.count("n_groups") * state_size  # the input, and each group's key and query
        self.matrix("ssm_in", inner + channels + heads, self.width)  # with the gate and the step sizes
        self.vector("ssm_conv1d.weight", channels, config.count("conv_kernel"))
        self.matrix("ssm_out", self.width, inner)

    def _short_convolution(self) -> None:
        self.matrix("shortconv.in_proj", 3 * self.width, self.width)
        self.vector("shortconv.conv.weight", self.width, self.config.count("conv_kernel"))
        self.matrix("shortconv.out_proj", self.width, self.width)

    def _feed_forward(self, has_experts: bool) -> None:
        self._norms("ffw")
        if has_experts:
            self._experts()
        else:
            self._up_and_down("", self._dense_size(), self.width)

    def _up_and_down(self, suffix: str, hidden: int, width: int, experts: int = 1, type: str | None = None) -> None:
        if "joined_gate_and_up" in self.traits:
            shapes = {"ffn_up": (2 * hidden, width)}
        elif "no_gate" in self.traits:
            shapes = {"ffn_up": (hidden, width)}
        else:
            shapes = {"ffn_gate": (hidden, width), "ffn_up": (hidden, width)}
        for role, (rows, k) in (shapes | {"ffn_down": (width, hidden)}).items():
            if suffix != "_exps":
                self.matrix(role + suffix, rows, k)
                continue
            self.matrix(role + suffix, experts, rows, k, type=type)
            if "biases" in self.traits:
                self.vector(f"{role}{suffix}.bias", experts, rows)

    def _dense_size(self) -> int:
        config = self.config
        if self.family.architecture == "granitehybrid" and config.get("shared_expert_intermediate_size"):
            return config.count("shared_expert_intermediate_size")  # without experts, the shared one is left
        own_key = next((key for key in ("intermediate_size_mlp", "block_ff_dim") if config.get(key)), None)
        hidden = config.count(own_key or "intermediate_size")
        if config.get("block_auto_adjust_ff_dim"):  # LFM2 states the size that it would have without a gate
            multiplier = config.get("block_ffn_dim_multiplier")
            scaled = 2 * hidden // 3 * (multiplier if isinstance(multiplier, int | float) else 1)
            hidden = config.whole_number(
                "its feed-forward size", round_up(scaled // 1, config.count("block_multiple_of"))
            )
        return 2 * hidden if self.shares_cache and config.get("use_double_wide_mlp") else hidden

    def _has_experts(self) -> bool:
        config = self.config
        if self.family.dense_beside_experts and not config.get("enable_moe_block"):
            return False
        if not config.count("num_experts", 0):
            return False
        by_layer = config.listed("mlp_layer_types") or []
        if self.number < len(by_layer):
            return by_layer[self.number] != "dense"
        is_leading = self.number < config.count("first_k_dense_replace", 0)
        is_between = (self.number + 1) % config.count("decoder_sparse_step", 1) != 0
        return not (is_leading or is_between or self.number in (config.listed("mlp_only_layers") or []))

    def _experts(self) -> None:
        config = self.config
        experts = config.count("num_experts")
        hidden = config.count("moe_intermediate_size" if config.get("moe_intermediate_size") else "intermediate_size")
        if self.family.dense_beside_experts:
            self._up_and_down("", self._dense_size(), self.width)
        if shared := config.count("shared_expert_intermediate_size", 0) or config.count("n_shared_experts", 0) * hidden:
            self._up_and_down("_shexp", shared, self.width)
            if "gated_shared_expert" in self.traits:
                self.matrix("ffn_gate_inp_shexp", 1, self.width, type="f32")
        self.matrix("ffn_gate_inp", experts, self.width, type="f32")
        if latent := config.count("moe_latent_size", 0):
            self.matrix("ffn_latent_down", latent, self.width)
            self.matrix("ffn_latent_up", self.width, latent)
        is_mxfp4 = "mxfp4_experts" in self.traits and self.width % 32 == hidden % 32 == 0
        self.keys["expert_used_count"] = config.count("num_experts_per_tok", most=experts)
        self._up_and_down("_exps", hidden, latent or self.width, experts, "mxfp4" if is_mxfp4 else None)


def _header(config: Config, kinds: list[str], type: str) -> Header:
    """Of the model without its multi-token head."""
    width = config.count("hidden_size")
    vocabulary = config.count("vocab_size")
    writers = [_LayerWriter(config, number, len(kinds), type) for number in range(len(kinds))]
    tensors: dict[str, Tensor] = {}
    keys: dict[str, Any] = {}
    for writer, kind in zip(writers, kinds, strict=True):
        writer.write(kind)
        tensors |= writer.matrices | writer.vectors
        for name, value in writer.keys.items():
            keys.setdefault(name, [None] * len(kinds))[writer.number] = value

    tensors["token_embd.weight"] = _tensor(type, vocabulary, width)
    tensors["output_norm.weight"] = _tensor("f32", width)
    if config.get("tie_word_embeddings") is not True:
        tensors["output.weight"] = tensors["token_embd.weight"]
    if own_inputs := config.count("hidden_size_per_layer_input", 0) * len(kinds):
        words = config.count("vocab_size_per_layer_input", vocabulary)
        tensors["per_layer_token_embd.weight"] = _tensor(type, words, own_inputs)
        tensors["per_layer_model_proj.weight"] = _tensor(type, own_inputs, width)

    keys["block_count"] = len(kinds)
    keys["embedding_length"] = width
    keys["context_length"] = config.get("max_position_embeddings")
    keys["attention.shared_kv_layers"] = sum(writer.shares_cache for writer in writers)
    architecture = config.family.architecture
    if "moe" in kinds:  # Nemotron-H with experts is an architecture of its own
        architecture += "_moe"
    keys = {f"{architecture}.{name}": value for name, value in keys.items()}
    return Header(keys | {"general.architecture": architecture}, tensors)


def _draft_head(config: Config, model: Model, type: str) -> dict[str, Tensor]:
    """A multi-token head is one more layer, behind a matrix that joins the last state to the next embedding."""
    layers = len(model.layers)
    matrices: dict[str, Tensor] = {}
    for number in range(layers, layers + config.count("num_nextn_predict_layers", 0, most=MOST_LAYERS)):
        writer = _LayerWriter(config, number, layers, type)
        writer.write(ATTENTION, whole=True)
        writer.matrix("nextn.eh_proj", model.width, 2 * model.width)
        if config.family.architecture in ("glm4moe", "deepseek2"):  # theirs has an embedding and an output of its own
            writer.matrix("nextn.embed_tokens", model.head.rows, model.width)
            writer.matrix("nextn.shared_head_head", model.head.rows, model.width)
        matrices |= writer.matrices
    return matrices


def _assumptions(config: Config, model: Model) -> list[str]:
    sentences = []
    if config.guessed_type:
        sentences.append(f"Its model_type is unknown. By its other names, it is taken as {config.guessed_type}.")
    if config.defaulted:
        listed = ", ".join(f"{key}={value}" for key, value in config.defaulted.items())
        sentences.append(f"It leaves these to its family's defaults: {listed}.")
    if config.get("num_key_value_heads") is None and not config.get("kv_lora_rank"):
        sentences.append("It lacks num_key_value_heads, so every head is taken to have its own K and V.")
    has_a_window = any(layer.attention and layer.attention.window for layer in model.layers)
    if config.get("sliding_window") and config.get("use_sliding_window") is not False and not has_a_window:
        sentences.append("Its sliding window is left out, as llama.cpp leaves it out in this family.")
    return sentences


def from_config(config: Config, name: str) -> Model:
    kinds = layer_kinds(config)
    config.require("hidden_size", "vocab_size", "num_attention_heads")
    if set(kinds) <= set(FEED_FORWARD_KINDS):
        raise InputError(f"{config.name} has only layers of the kinds {' and '.join(FEED_FORWARD_KINDS)}")
    type, about_the_type = stored_type(config)
    model = from_gguf(Path(config.name), _header(config, kinds, type))
    draft = tuple(as_stored(*named) for named in _draft_head(config, model, type).items())
    model = (
        replace(model, draft=draft) if "keeps_draft_head" in config.family.traits else replace(model, spare_draft=draft)
    )
    if config.get("quantization_config") and "mxfp4_experts" not in config.family.traits:
        model = in_checkpoints_types(model, config.get("quantization_config"))
    return replace(model, name=name, is_file=False).assuming(*about_the_type, *_assumptions(config, model))
