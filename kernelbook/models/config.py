"""A model's shapes, from its Hugging Face config.json."""

import reprlib
from pathlib import Path
from typing import Any

from kernelbook import files
from kernelbook.errors import InputError
from kernelbook.models.presets import from_sizes
from kernelbook.models.shapes import MOST_LAYERS, Model
from kernelbook.structured import read_json

FAMILIES = ("llama", "mistral", "mistral3", "ministral3", "mixtral", "qwen2", "qwen3", "qwen3_moe")
_TYPES = {
    **dict.fromkeys(["float32", "float", "fp32", "f32"], "f32"),
    **dict.fromkeys(["float16", "half", "fp16", "f16"], "f16"),
    **dict.fromkeys(["bfloat16", "bf16"], "bf16"),
}
_TYPE_KEYS = ("dtype", "torch_dtype")  # the newer name wins, as in transformers
_LARGEST = 1 << 24
_LARGEST_FILE = 16 * files.MIB


def _table(path: Path) -> dict[str, Any]:
    config = read_json(path, _LARGEST_FILE)
    if not isinstance(config, dict):
        raise InputError(f"{path} is not a model's config: it holds no JSON object")
    inner = config.get("text_config")
    if not isinstance(inner, dict):
        return config
    unset = [key for key in _TYPE_KEYS if inner.get(key) is None]  # transformers writes null, and means the outer one
    return config | {key: value for key, value in inner.items() if key not in unset}


def _stored_type(config: dict[str, Any]) -> tuple[str, list[str]]:
    """The type of the weights, and what had to be assumed."""
    key = next((key for key in _TYPE_KEYS if config.get(key)), None)
    if key is None:
        return "bf16", ["It names no dtype, so without --quant its weights are taken as BF16."]
    spelling = str(config[key]).strip().lower().removeprefix("torch.")
    if spelling in _TYPES:
        return _TYPES[spelling], []
    ignored = f"Its {key}, {reprlib.repr(config[key])}, is ignored, since that is no ggml type"
    return "bf16", [f"{ignored}: without --quant its weights are taken as BF16."]


def read_config(path: Path) -> Model:
    config = _table(path)
    if "model_type" not in config:
        raise InputError(f"{path} lacks the key model_type")
    if (family := str(config["model_type"]).lower()) not in FAMILIES:
        known = ", ".join(FAMILIES)
        raise InputError(
            f"{path} has the model_type {family!r:.40}, and only {known} are read from a config: give a GGUF file"
        )
    needed = ["num_hidden_layers", "hidden_size", "num_attention_heads", "vocab_size"]
    if "num_local_experts" in config or family == "mixtral":
        experts = "num_local_experts"
    else:
        experts = "num_experts" if family == "qwen3_moe" else ""
    needed += [experts, "num_experts_per_tok"] * bool(experts)
    needed += ["moe_intermediate_size" if family == "qwen3_moe" else "intermediate_size"]
    if missing := [key for key in needed if config.get(key) is None]:
        raise InputError(f"{path} lacks the key{'s' * (len(missing) > 1)} {', '.join(missing)}")

    def count(key: str, default: int | None = None, most: int = _LARGEST) -> int:
        value = default if config.get(key) is None else config[key]
        if type(value) not in (int, float) or not 0 < value <= most or value % 1:  # type: ignore[operator]
            raise InputError(f"{path}: {key} must be a whole number from 1 to {most:,}, not {reprlib.repr(value)}")
        return int(value)  # type: ignore[arg-type]

    width, heads, layers = (
        count("hidden_size"),
        count("num_attention_heads"),
        count("num_hidden_layers", most=MOST_LAYERS),
    )
    kv_heads = count("num_key_value_heads", heads)
    if heads % kv_heads:
        raise InputError(f"{path}: num_attention_heads, {heads}, is not a multiple of num_key_value_heads, {kv_heads}")
    stored, assumptions = _stored_type(config)
    sizes: dict[str, Any] = {"type": stored, "head_type": stored, "layers": layers, "width": width, "heads": heads}
    sizes |= {"kv_heads": kv_heads, "head_size": count("head_dim", 128 if family == "qwen3" else width // heads)}
    sizes |= {"vocabulary": count("vocab_size"), "tied": config.get("tie_word_embeddings") is True}
    sizes["context"] = config.get("max_position_embeddings")
    sizes |= {"head_norms": family.startswith("qwen3"), "assumptions": assumptions}
    if experts:
        sizes |= {"experts": count(experts), "experts_used": count("num_experts_per_tok", most=count(experts))}
        sizes["expert_feed_forward"] = count(needed[-1])
        listed, step = config.get("mlp_only_layers"), count("decoder_sparse_step", 1)
        if dense := [n for n in range(layers) if (n + 1) % step or (isinstance(listed, list) and n in listed)]:
            sizes["run"] = [{"only": dense, "experts": 0, "feed_forward": count("intermediate_size")}]
    else:
        sizes["feed_forward"] = count("intermediate_size")
    if config.get("num_key_value_heads") is None:
        sizes["assumptions"].append("It lacks num_key_value_heads, so every head is taken to have its own K and V.")
    if config.get("quantization_config"):
        sizes["assumptions"].append("Its quantization_config is left out, since that is no ggml type: give --quant.")
    if config.get("sliding_window") and config.get("use_sliding_window", True):
        sizes["assumptions"].append("Its sliding window is left out, as llama.cpp leaves it out in this family.")
    return from_sizes(path.resolve().parent.name if path.name.lower() == "config.json" else path.stem, sizes)
