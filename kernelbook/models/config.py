"""A model's layers, from its Hugging Face config.json, as llama.cpp's converter would write them."""

import reprlib
from dataclasses import replace
from pathlib import Path

from kernelbook.errors import InputError
from kernelbook.models.config_keys import Keys
from kernelbook.models.config_layers import ATTENTION, FEED_FORWARD_KINDS, LayerBuilder, layer_kinds
from kernelbook.models.families import family_of
from kernelbook.models.layers.layer import Layer
from kernelbook.models.layers.recurrent import Recurrent
from kernelbook.models.matrix import Matrix
from kernelbook.models.model import MOST_LAYERS, Model, context_length
from kernelbook.shapes import F32

_TYPES = {
    **dict.fromkeys(["float32", "float", "fp32", "f32"], "f32"),
    **dict.fromkeys(["float16", "half", "fp16", "f16"], "f16"),
    **dict.fromkeys(["bfloat16", "bf16"], "bf16"),
}


def _stored_type(keys: Keys) -> tuple[str, list[str]]:
    """The type of the weights, and what had to be assumed."""
    stated = keys.get("dtype")
    if not stated:
        return "bf16", ["It names no dtype, so without --quant its weights are taken as BF16."]
    spelling = str(stated).strip().lower().removeprefix("torch.")
    if spelling in _TYPES:
        return _TYPES[spelling], []
    ignored = f"Its {keys.spelling('dtype')}, {reprlib.repr(stated)}, is ignored, since that is no ggml type"
    return "bf16", [f"{ignored}: without --quant its weights are taken as BF16."]


def _vector_bytes(layers: list[Layer], width: int) -> int:
    """Nearly all of them: a norm for each block and for the head, the convolutions' taps, and experts' biases."""
    values = width
    for layer in layers:
        values += len(layer.blocks) * width * (2 if layer.post_norms else 1)
        values += sum(mixer.taps * mixer.channels for mixer in layer.mixers if isinstance(mixer, Recurrent))
        if layer.biases:
            values += sum(matrix.experts * matrix.rows for matrix in layer.matrices)
    return values * F32


def _draft_head(keys: Keys, layers: int, width: int, vocabulary: int, type: str) -> list[Matrix]:
    """A multi-token head is one more layer, behind a matrix that joins the last state to the next embedding."""
    matrices: list[Matrix] = []
    for number in range(layers, layers + keys.count("num_nextn_predict_layers", 0, most=MOST_LAYERS)):
        builder = LayerBuilder(keys, number, layers, type)
        matrices += builder.layer(ATTENTION, whole=True).matrices
        matrices.append(builder.matrix("nextn.eh_proj", width, 2 * width))
        if keys.family.architecture in ("glm4moe", "deepseek2"):  # theirs has an embedding and an output of its own
            for role in ("nextn.embed_tokens", "nextn.shared_head_head"):
                matrices.append(builder.matrix(role, vocabulary, width))
    return matrices


def _assumptions(keys: Keys, layers: list[Layer]) -> list[str]:
    sentences = []
    if keys.defaulted:
        listed = ", ".join(f"{key}={value}" for key, value in keys.defaulted.items())
        sentences.append(f"It leaves these to its family's defaults: {listed}.")
    if keys.get("num_key_value_heads") is None and not keys.get("kv_lora_rank"):
        sentences.append("It lacks num_key_value_heads, so every head is taken to have its own K and V.")
    if keys.get("quantization_config") and "mxfp4_experts" not in keys.family.traits:
        sentences.append("Its quantization_config is left out, since that is no ggml type: give --quant.")
    has_a_window = any(layer.attention and layer.attention.window for layer in layers)
    if keys.get("sliding_window") and keys.get("use_sliding_window") is not False and not has_a_window:
        sentences.append("Its sliding window is left out, as llama.cpp leaves it out in this family.")
    return sentences


def from_config(keys: Keys, name: str) -> Model:
    kinds = layer_kinds(keys)
    keys.require("hidden_size", "vocab_size", "num_attention_heads")
    width = keys.count("hidden_size")
    vocabulary = keys.count("vocab_size")
    type, about_the_type = _stored_type(keys)
    builders = [LayerBuilder(keys, number, len(kinds), type) for number in range(len(kinds))]
    layers = [builder.layer(kind) for builder, kind in zip(builders, kinds, strict=True)]
    if not any(layer.mixers for layer in layers):
        raise InputError(f"{keys.name} has only layers of the kinds {' and '.join(FEED_FORWARD_KINDS)}")

    embedding = Matrix("token_embd.weight", vocabulary, width, type)
    tables = [matrix for builder in builders for matrix in builder.idle]
    if keys.get("tie_word_embeddings") is True:
        head = embedding
    else:
        head = embedding._replace(name="output.weight")
        tables.append(embedding)
    own_input = keys.count("hidden_size_per_layer_input", 0)
    if own_input:
        words = keys.count("vocab_size_per_layer_input", vocabulary)
        tables.append(Matrix("per_layer_token_embd.weight", words, own_input * len(layers), type))

    family = keys.family
    if "moe" in kinds:  # Nemotron-H with experts is an architecture of its own
        family = family_of(f"{family.architecture}_moe")
    draft = tuple(_draft_head(keys, len(layers), width, vocabulary, type))
    model = Model(
        name,
        family,
        tuple(layers),
        head,
        tables=tuple(tables),
        vector_bytes=_vector_bytes(layers, width),
        context=context_length(keys.get("max_position_embeddings")),
        assumptions=(*about_the_type, *_assumptions(keys, layers)),
    )
    return replace(model, draft=draft) if "keeps_draft_head" in family.traits else replace(model, spare_draft=draft)


def read_config(path: Path) -> Model:
    name = path.resolve().parent.name if path.name.lower() == "config.json" else path.stem
    return from_config(Keys(path, path), name)
