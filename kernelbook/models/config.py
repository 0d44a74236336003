"""What a Hugging Face config.json says: its keys, under one spelling each and with their family's defaults."""

import reprlib
from pathlib import Path
from typing import Any

from kernelbook import files
from kernelbook.errors import InputError, near_matches
from kernelbook.models.families import defaults_of, known_as, model_types, refusals
from kernelbook.models.model import MOST_LAYERS
from kernelbook.structured import read_json

LARGEST_FILE = 16 * files.MIB
_LARGEST = 1 << 24
QUANT_CONFIG = "hf_quant_config.json"  # where NVIDIA's older checkpoints keep their quantization_config
# Where a model that also sees or hears keeps its language model's keys. The first holds another of them.
_NESTS = ("thinker_config", "text_config", "llm_config", "lm_config", "language_config", "lfm")

# A family's own defaults are those that differ from Llama's.
_LLAMAS_DEFAULTS = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
}
# Only a nested config leaves these out. A file that lacks them is more likely damaged than of just that size.
_ALWAYS_STATED = ("hidden_size", "num_hidden_layers")
_OTHER_SPELLINGS = {
    "dtype": ("torch_dtype",),
    "tie_word_embeddings": ("tie_embedding",),
    "full_attn_idxs": ("attn_layer_indices",),
    "layer_types": ("layers_block_type",),
    "sliding_window_pattern": ("_sliding_window_pattern",),
    "num_experts": ("num_local_experts", "n_routed_experts"),
    "num_experts_per_tok": ("top_k_experts", "experts_per_token"),
    "moe_intermediate_size": ("expert_intermediate_size",),
    "shared_expert_intermediate_size": ("shared_intermediate_size", "moe_shared_expert_intermediate_size"),
    "first_k_dense_replace": ("num_dense_layers",),
    "decoder_sparse_step": ("interleave_moe_layer_step",),
    "num_nextn_predict_layers": ("num_mtp_layers", "mtp_num_hidden_layers"),
    "conv_kernel": ("linear_conv_kernel_dim", "mamba_d_conv", "conv_L_cache"),
    "mamba_num_heads": ("mamba_n_heads",),
    "n_groups": ("mamba_n_groups",),
    "ssm_state_size": ("mamba_d_state",),
}
_TYPES = {
    **dict.fromkeys(["float32", "float", "fp32", "f32"], "f32"),
    **dict.fromkeys(["float16", "half", "fp16", "f16"], "f16"),
    **dict.fromkeys(["bfloat16", "bf16"], "bf16"),
}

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


def _levels(config: dict[str, Any]) -> list[dict[str, Any]]:
    """From the whole model's keys to its language model's."""
    levels = [config]
    for key in _NESTS:
        if isinstance(inner := levels[-1].get(key), dict):
            levels.append(inner)
    return levels


def _names(level: dict[str, Any]) -> list[str]:
    classes = level.get("architectures")
    first_class = classes[0] if isinstance(classes, list) and classes else None
    return [str(name) for name in (level.get("model_type"), first_class) if name]


def _model_type(names: list[str], file: str) -> str:
    """The first name that is known decides, but a refused model may be built on one that is read."""
    if not names:
        raise InputError(f"{file} lacks the key model_type")
    known = list(filter(None, map(known_as, names)))
    has = f"{file} has the model_type {names[0]!r:.40}"
    if architecture := next(filter(refusals().get, known), None):
        reason = refusals()[architecture]
        raise InputError(f"{has} (architecture {architecture!r}), which cannot be modelled from any source: {reason}")
    if not known:
        near = " or ".join(near_matches(names[0], model_types()))
        hint = f" The nearest that is read is {near}." if near else ""
        raise InputError(f"{has}, which is unknown. A GGUF file of it is read only if its layers are usual ones.{hint}")
    if known[0] not in model_types():
        raise InputError(
            f"{has}, which is not read from a config: name a GGUF file of it, or a repository that has one"
        )
    return known[0]


class Config:
    """A key that is left out has its family's default. One that is null is turned off, or follows from others."""

    def __init__(self, config: Any, name: str, quant_config: Any = None) -> None:
        """From the parsed JSON, and that of any `QUANT_CONFIG` beside it. Messages call its file `name`."""
        self.name = name
        if not isinstance(config, dict):
            raise InputError(f"{name} is not a model's config: it holds no JSON object")
        levels = _levels(config)
        self._stated: dict[str, Any] = {}
        for level in levels:  # transformers writes null in an inner one, and means the outer one
            self._stated |= {key: value for key, value in level.items() if value is not None or key not in self._stated}
        if isinstance(quant_config, dict) and quant_config.get("quantization"):
            self._stated["quantization_config"] = quant_config["quantization"]
        names = [one for level in reversed(levels) for one in _names(level)]
        model_type = _model_type(names, name)
        self.guessed_type = None if known_as(names[0]) else model_type
        self.family = model_types()[model_type]
        self._defaults = _LLAMAS_DEFAULTS | defaults_of(model_type)
        self.defaulted: dict[str, int] = {}  # the counts that were asked for, and left to the defaults
        if len(levels) == 1:
            self._defaults = {key: value for key, value in self._defaults.items() if key not in _ALWAYS_STATED}

    def spelling(self, key: str) -> str | None:
        """How the file spells the key, if it has it."""
        stated = [name for name in (key, *_OTHER_SPELLINGS.get(key, ())) if name in self._stated]
        with_a_value = [name for name in stated if self._stated[name] is not None]
        return next(iter(with_a_value + stated), None)

    def get(self, key: str) -> Any:
        spelling = self.spelling(key)
        return self._stated[spelling] if spelling else self._defaults.get(key)

    def require(self, *keys: str) -> None:
        missing = [self.spelling(key) or key for key in keys if self.get(key) is None]
        if missing:
            noun = "keys" if len(missing) > 1 else "key"
            raise InputError(f"{self.name} lacks the {noun} {', '.join(missing)}")

    def count(self, key: str, default: int | None = None, most: int = _LARGEST) -> int:
        """It can be 0 only if that is its `default`."""
        value = self.get(key)
        if value is None and default is not None:
            return default
        self.require(key)
        count = self.whole_number(self.spelling(key) or key, value, 0 if default == 0 else 1, most)
        if not self.spelling(key):
            self.defaulted[key] = count
        return count

    def whole_number(self, key: str, value: Any, least: int = 1, most: int = _LARGEST) -> int:
        if type(value) not in (int, float) or not least <= value <= most or value % 1:
            limits = f"from {least} to {most:,}"
            raise InputError(f"{self.name}: {key} must be a whole number {limits}, not {reprlib.repr(value)}")
        return int(value)

    def listed(self, key: str) -> list[Any] | None:
        value = self.get(key)
        if not isinstance(value, list | None):
            raise InputError(f"{self.name}: {self.spelling(key)} must be a list, not {reprlib.repr(value)}")
        return value


def read_config(path: Path) -> Config:
    beside = path.with_name(QUANT_CONFIG)
    quant_config = read_json(beside, LARGEST_FILE) if path.name == "config.json" and beside.is_file() else None
    return Config(read_json(path, LARGEST_FILE), str(path), quant_config)


def stored_type(config: Config) -> tuple[str, list[str]]:
    """The type of the weights, and what had to be assumed."""
    stated = config.get("dtype")
    if not stated:
        return "bf16", ["It names no dtype, so without --quant its weights are taken as BF16."]
    spelling = str(stated).strip().lower().removeprefix("torch.")
    if spelling in _TYPES:
        return _TYPES[spelling], []
    ignored = f"Its {config.spelling('dtype')}, {reprlib.repr(stated)}, is ignored"
    return "bf16", [f"{ignored}: without --quant its weights are taken as BF16."]


def _listed_kinds(config: Config, listed: list[Any]) -> list[str]:
    possible = {ATTENTION, WINDOWED}
    if config.family.recurrent:
        possible.add(RECURRENT)
    if config.family.partial_layers:
        possible.update(FEED_FORWARD_KINDS)
    for name in listed:
        if _KINDS.get(str(name)) not in possible:
            raise InputError(f"{config.name}: its family has no layer of the type {reprlib.repr(name)}")
    # Nemotron-H's list alone gives its length.
    is_counted = config.spelling("num_hidden_layers") and config.get("num_hidden_layers") is not None
    count = config.count("num_hidden_layers", most=MOST_LAYERS) if is_counted else min(len(listed), MOST_LAYERS)
    if len(listed) < count:
        raise InputError(f"{config.name} has {count} layers, and gives the types of only {len(listed)}")
    return [_KINDS[name] for name in listed[:count]]


def layer_kinds(config: Config) -> list[str]:
    """Of each layer. A config lists them, or gives a period, or leaves them to the family."""
    listed = config.listed("layer_types") or list(str(config.get("hybrid_override_pattern") or ""))
    if listed:
        return _listed_kinds(config, listed)
    attending = config.listed("full_attn_idxs")
    if config.family.recurrent == "mamba" and attending is None:
        config.require("layer_types")
    numbers = range(config.count("num_hidden_layers", most=MOST_LAYERS))
    if config.family.recurrent and attending is not None:
        return [ATTENTION if number in attending else RECURRENT for number in numbers]
    if config.family.recurrent == "delta net":
        interval = config.count("full_attention_interval")
        return [RECURRENT if (number + 1) % interval else ATTENTION for number in numbers]
    window = config.family.window
    period = config.count("sliding_window_pattern") if type(config.get("sliding_window_pattern")) is int else None
    return [WINDOWED if window and window.covers(number, period) else ATTENTION for number in numbers]
