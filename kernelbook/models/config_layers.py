"""One layer, from the keys of a config and the traits of its family."""

import reprlib
from typing import Any

from kernelbook.errors import InputError
from kernelbook.models.config_keys import Keys
from kernelbook.models.layers.attention import Attention, LatentAttention
from kernelbook.models.layers.block import Block
from kernelbook.models.layers.feed_forward import Experts, FeedForward, OwnInput
from kernelbook.models.layers.layer import Layer
from kernelbook.models.layers.recurrent import DeltaNet, Mamba, ShortConvolution
from kernelbook.models.matrix import Matrix
from kernelbook.models.model import MOST_LAYERS
from kernelbook.shapes import round_up

ATTENTION = "attention"
WINDOWED = "windowed"
RECURRENT = "recurrent"
FEED_FORWARD_KINDS = ("mlp", "moe")  # Nemotron-H's layers that have no mixer
_KINDS = {
    **dict.fromkeys(["full_attention", "attention", "*"], ATTENTION),
    **dict.fromkeys(["sliding_attention", "chunked_attention"], WINDOWED),
    **dict.fromkeys(["linear_attention", "mamba", "conv", "M"], RECURRENT),
    **dict.fromkeys(["mlp", "-"], "mlp"),
    **dict.fromkeys(["moe", "E"], "moe"),
}


def _listed_kinds(keys: Keys, listed: list[Any]) -> list[str]:
    possible = {ATTENTION, WINDOWED}
    if keys.family.recurrent:
        possible.add(RECURRENT)
    if keys.family.partial_layers:
        possible.update(FEED_FORWARD_KINDS)
    for name in listed:
        if _KINDS.get(str(name)) not in possible:
            raise InputError(f"{keys.name}: its family has no layer of the type {reprlib.repr(name)}")
    # Nemotron-H's list alone gives its length.
    is_counted = keys.spelling("num_hidden_layers") and keys.get("num_hidden_layers") is not None
    count = keys.count("num_hidden_layers", most=MOST_LAYERS) if is_counted else min(len(listed), MOST_LAYERS)
    if len(listed) < count:
        raise InputError(f"{keys.name} has {count} layers, and gives the types of only {len(listed)}")
    return [_KINDS[name] for name in listed[:count]]


def layer_kinds(keys: Keys) -> list[str]:
    """Of each layer. A config lists them, or gives a period, or leaves them to the family."""
    listed = keys.listed("layer_types") or list(str(keys.get("hybrid_override_pattern") or ""))
    if listed:
        return _listed_kinds(keys, listed)
    if keys.family.recurrent == "mamba":
        keys.require("layer_types")
    numbers = range(keys.count("num_hidden_layers", most=MOST_LAYERS))
    attending = keys.listed("full_attn_idxs")
    if keys.family.recurrent == "convolution" and attending is not None:
        return [ATTENTION if number in attending else RECURRENT for number in numbers]
    if keys.family.recurrent == "delta net":
        interval = keys.count("full_attention_interval")
        return [RECURRENT if (number + 1) % interval else ATTENTION for number in numbers]
    window = keys.family.window
    period = keys.count("sliding_window_pattern") if type(keys.get("sliding_window_pattern")) is int else None
    return [WINDOWED if window and window.covers(number, period) else ATTENTION for number in numbers]


class LayerBuilder:
    def __init__(self, keys: Keys, number: int, layers: int, type: str) -> None:
        self.keys = keys
        self.family = keys.family
        self.traits = keys.family.traits
        self.number = number
        self.layers = layers
        self.type = type
        self.width = keys.count("hidden_size")
        self.shares_cache = layers - keys.count("num_kv_shared_layers", 0, most=layers - 1) <= number < layers
        self.idle: list[Matrix] = []  # that the file holds, and the layer does not multiply

    def matrix(self, role: str, rows: int, k: int, **more: Any) -> Matrix:
        return Matrix(f"blk.{self.number}.{role}.weight", rows, k, self.type)._replace(**more)

    def layer(self, kind: str, whole: bool = False) -> Layer:
        """`whole` gives both blocks even in a family whose layers have only one."""
        mixers = () if kind in FEED_FORWARD_KINDS else (self._mixer(kind),)
        feed_forward: FeedForward | None = None
        if not self.family.partial_layers or whole:
            feed_forward = self._experts() if self._has_experts() else self._dense_block()
        elif not mixers:
            feed_forward = self._experts() if kind == "moe" else self._dense_block()
        return Layer(mixers, feed_forward, self._own_input(), "post_norms" in self.traits, "biases" in self.traits)

    def _mixer(self, kind: str) -> Block:
        if kind != RECURRENT:
            return self._latent_attention() if self.keys.get("kv_lora_rank") else self._attention(kind)
        if self.family.recurrent == "delta net":
            return self._delta_net()
        return self._mamba() if self.family.recurrent == "mamba" else self._short_convolution()

    def _window(self, kind: str) -> int:
        rule = self.family.window
        if rule is None or (kind != WINDOWED and rule.period):
            return 0
        stated = self.keys.count("attention_chunk_size" if rule.chunked else "sliding_window", 0)
        return rule.size_for(stated, self.layers)

    def _heads(self, kind: str) -> tuple[int, int, int]:
        """Their number, that of the KV heads, and their size."""
        keys = self.keys
        heads = keys.count("num_attention_heads")
        kv_heads = keys.count("num_key_value_heads", heads)
        size = keys.count("head_dim", max(self.width // heads, 1))
        if kind == ATTENTION:  # Gemma 4's layers without a window have fewer and larger heads
            size = keys.count("global_head_dim", size)
            if keys.get("attention_k_eq_v"):
                kv_heads = keys.count("num_global_key_value_heads", kv_heads)
        by_layer = keys.get("per_layer_config")
        for number, own in by_layer.items() if isinstance(by_layer, dict) else ():
            if number.lstrip("0") == str(self.number).lstrip("0") and isinstance(own, dict):
                size = keys.whole_number("head_dim", own.get("head_dim") or size)
                kv_heads = keys.whole_number("num_key_value_heads", own.get("num_key_value_heads") or kv_heads)
        if heads % kv_heads:
            problem = f"num_attention_heads, {heads}, is not a multiple of num_key_value_heads, {kv_heads}"
            raise InputError(f"{keys.name}: {problem}")
        return heads, kv_heads, size

    def _attention(self, kind: str) -> Attention:
        heads, kv_heads, size = self._heads(kind)
        query_rows = heads * size * (2 if "gated_attention" in self.traits else 1)
        keys_are_values = kind == ATTENTION and self.keys.get("attention_k_eq_v")
        roles = ["attn_k"] if keys_are_values else ["attn_k", "attn_v"]
        for_the_cache = [self.matrix(role, kv_heads * size, self.width) for role in roles]
        if "joined_qkv" in self.traits:
            inputs = [self.matrix("attn_qkv", query_rows + 2 * kv_heads * size, self.width)]
        elif self.shares_cache:
            inputs = [self.matrix("attn_q", query_rows, self.width)]
            self.idle += for_the_cache
        else:
            inputs = [self.matrix("attn_q", query_rows, self.width), *for_the_cache]
        return Attention(
            (*inputs, self.matrix("attn_output", self.width, heads * size)),
            heads,
            kv_heads,
            size,
            size,
            window=self._window(kind),
            chunked=bool(self.family.window and self.family.window.chunked),
            shares_cache=self.shares_cache,
            head_norms="head_norms" in self.traits or self.keys.get("use_qk_norm") is True,
            sinks="sinks" in self.traits,
            softcap=self.family.softcap,
        )

    def _latent_attention(self) -> LatentAttention:
        keys = self.keys
        heads = keys.count("num_attention_heads")
        latent = keys.count("kv_lora_rank")
        rotated = keys.count("qk_rope_head_dim")
        unrotated = keys.count("qk_nope_head_dim")
        value = keys.count("v_head_dim")
        query_rows = heads * (unrotated + rotated)
        query_rank = keys.count("q_lora_rank", 0)
        query = [self.matrix("attn_q", query_rows, self.width)]
        if query_rank:
            query = [self.matrix("attn_q_a", query_rank, self.width), self.matrix("attn_q_b", query_rows, query_rank)]
        matrices = (
            *query,
            self.matrix("attn_kv_a_mqa", latent + rotated, self.width),
            self.matrix("attn_k_b", latent, unrotated, heads=heads),
            self.matrix("attn_v_b", value, latent, heads=heads),
            self.matrix("attn_output", self.width, heads * value),
        )
        return LatentAttention(matrices, heads, kv_heads=1, dk=latent + rotated, dv=latent)

    def _delta_net(self) -> DeltaNet:
        heads = self.keys.count("linear_num_value_heads")
        key_heads = self.keys.count("linear_num_key_heads")
        size = self.keys.count("linear_key_head_dim")
        if self.keys.count("linear_value_head_dim", size) != size:
            raise InputError(f"{self.keys.name}: llama.cpp needs linear_key_head_dim and linear_value_head_dim equal")
        channels = (2 * key_heads + heads) * size
        gates = [self.matrix(role, heads, self.width) for role in ("ssm_alpha", "ssm_beta")]
        if "joined_beta_and_alpha" in self.traits:
            gates = [self.matrix("ssm_ba", 2 * heads, self.width)]
        matrices = (
            self.matrix("attn_qkv", channels, self.width),
            self.matrix("attn_gate", heads * size, self.width),
            *gates,
            self.matrix("ssm_out", self.width, heads * size),
        )
        return DeltaNet(matrices, self.keys.count("conv_kernel"), channels, heads, key_heads, size)

    def _mamba(self) -> Mamba:
        keys = self.keys
        heads = keys.count("mamba_num_heads")
        size = keys.count("mamba_head_dim", max(keys.count("mamba_expand", 2) * self.width // heads, 1))
        state_size = keys.count("ssm_state_size")
        inner = heads * size
        channels = inner + 2 * keys.count("n_groups") * state_size  # the input, and each group's key and query
        matrices = (
            self.matrix("ssm_in", inner + channels + heads, self.width),  # with the gate and the step sizes
            self.matrix("ssm_out", self.width, inner),
        )
        return Mamba(matrices, keys.count("conv_kernel"), channels, heads, size, state_size)

    def _short_convolution(self) -> ShortConvolution:
        matrices = (
            self.matrix("shortconv.in_proj", 3 * self.width, self.width),
            self.matrix("shortconv.out_proj", self.width, self.width),
        )
        return ShortConvolution(matrices, self.keys.count("conv_kernel"), self.width)

    def _up_and_down(self, suffix: str, hidden: int, width: int, **more: Any) -> list[Matrix]:
        if "joined_gate_and_up" in self.traits:
            rows = {"ffn_up": 2 * hidden}
        elif "no_gate" in self.traits:
            rows = {"ffn_up": hidden}
        else:
            rows = {"ffn_gate": hidden, "ffn_up": hidden}
        inputs = [self.matrix(role + suffix, count, width, **more) for role, count in rows.items()]
        return [*inputs, self.matrix(f"ffn_down{suffix}", width, hidden, **more)]

    def _dense_size(self) -> int:
        keys = self.keys
        if self.family.architecture == "granitehybrid":  # without experts, it is the shared one that is left
            return keys.count("shared_expert_intermediate_size")
        own_key = next((key for key in ("intermediate_size_mlp", "block_ff_dim") if keys.get(key)), None)
        hidden = keys.count(own_key or "intermediate_size")
        if keys.get("block_auto_adjust_ff_dim"):  # LFM2 states the size that it would have without a gate
            multiplier = keys.get("block_ffn_dim_multiplier")
            scaled = 2 * hidden // 3 * (multiplier if isinstance(multiplier, int | float) else 1)
            hidden = keys.whole_number("its feed-forward size", round_up(scaled // 1, keys.count("block_multiple_of")))
        return 2 * hidden if self.shares_cache and keys.get("use_double_wide_mlp") else hidden

    def _dense_block(self) -> FeedForward:
        return FeedForward(tuple(self._up_and_down("", self._dense_size(), self.width)), self.family.gelu)

    def _has_experts(self) -> bool:
        keys = self.keys
        if self.family.dense_beside_experts and not keys.get("enable_moe_block"):
            return False
        if not keys.count("num_experts", 0):
            return False
        by_layer = keys.listed("mlp_layer_types") or []
        if self.number < len(by_layer):
            return by_layer[self.number] != "dense"
        is_leading = self.number < keys.count("first_k_dense_replace", 0)
        is_between = (self.number + 1) % keys.count("decoder_sparse_step", 1) != 0
        return not (is_leading or is_between or self.number in (keys.listed("mlp_only_layers") or []))

    def _experts(self) -> Experts:
        keys = self.keys
        experts = keys.count("num_experts")
        hidden = keys.count("moe_intermediate_size" if keys.get("moe_intermediate_size") else "intermediate_size")
        matrices = list(self._dense_block().matrices) if self.family.dense_beside_experts else []
        shared = keys.count("shared_expert_intermediate_size", 0) or keys.count("n_shared_experts", 0) * hidden
        if shared:
            matrices += self._up_and_down("_shexp", shared, self.width)
            if "gated_shared_expert" in self.traits:
                matrices.append(self.matrix("ffn_gate_inp_shexp", 1, self.width, type="f32"))
        matrices.append(self.matrix("ffn_gate_inp", experts, self.width, type="f32"))
        latent = keys.count("moe_latent_size", 0)
        if latent:
            matrices.append(self.matrix("ffn_latent_down", latent, self.width))
            matrices.append(self.matrix("ffn_latent_up", self.width, latent))
        type = "mxfp4" if "mxfp4_experts" in self.traits and self.width % 32 == hidden % 32 == 0 else self.type
        used = keys.count("num_experts_per_tok", most=experts)
        matrices += self._up_and_down("_exps", hidden, latent or self.width, type=type, experts=experts, used=used)
        return Experts(tuple(matrices), self.family.gelu, biases="biases" in self.traits)

    def _own_input(self) -> OwnInput | None:
        size = self.keys.count("hidden_size_per_layer_input", 0)
        if not size:
            return None
        matrices = [self.matrix("inp_gate", size, self.width), self.matrix("proj", self.width, size)]
        if self.number == 0:
            matrices.append(Matrix("per_layer_model_proj.weight", size * self.layers, self.width, self.type))
        return OwnInput(tuple(matrices))
