"""The types that a config's `quantization_config` gives a model's matrices.

llama.cpp's converter keeps NVFP4, and FP8 with one scale for a tensor. It expands any other scheme to floats.
"""

import re
from collections.abc import Iterator
from typing import Any

from kernelbook.models.matrix import Matrix
from kernelbook.models.model import Model
from kernelbook.models.quants import can_be_converted

_ALGORITHMS = {"NVFP4": "nvfp4", "W4A16_NVFP4": "nvfp4", "nvfp4-pack-quantized": "nvfp4", "FP8": "f8_e4m3"}
_EVERY_LAYER = "Linear"
_ABOVE_EVERY_MODULE = {"re", "model", "language_model", "backbone", "layers", "mixer", "weight"}
# The words of a matrix's path in a checkpoint, by what its role contains.
_PATHS = {
    r"^attn_(?!qkv|gate)": "self_attn",
    r"^attn_qkv": "self_attn qkv_proj linear_attn in_proj_qkv in_proj_qkvz",
    r"^attn_gate": "linear_attn in_proj_z in_proj_qkvz",
    r"^ssm_": "linear_attn mamba",
    r"^ffn_": "mlp feed_forward block_sparse_moe",
    r"_exps$": "experts",
    r"_shexp$": "shared_expert shared_experts",
    r"^output$": "lm_head",
    **{f"^attn_{part}$": f"{part}_proj" for part in ("q", "k", "v", "q_a", "q_b")},
    **{f"^ffn_{part}": f"{part}_proj" for part in ("gate", "up", "down")},
    r"^attn_output": "o_proj",
    r"^attn_kv_a": "kv_a_proj_with_mqa",
    r"ssm_in|in_proj": "in_proj",
    r"ssm_out|out_proj": "out_proj",
    r"^ssm_(alpha|beta|ba)": "in_proj_a in_proj_b in_proj_ba",
}


def _words(pattern: object) -> frozenset[str]:
    """Of a path, a glob or a regular expression, with its layer's number. It is a stranger's, so it is never run."""
    text = str(pattern).replace("\\.", ".")
    words = re.findall(r"(?<![\w\\])[A-Za-z]\w*|(?<=layers\.)\d+", text)
    return frozenset(words) - _ABOVE_EVERY_MODULE


def _path(matrix: Matrix) -> set[str]:
    words = {word for role, path in _PATHS.items() if re.search(role, matrix.role) for word in path.split()}
    return words | {_EVERY_LAYER, matrix.name.split(".")[1]} if matrix.name.startswith("blk.") else words


def _entries(stated: dict[str, Any], key: str) -> list[tuple[str, dict[str, Any]]]:
    table = stated.get(key)
    return [(name, one) for name, one in table.items() if isinstance(one, dict)] if isinstance(table, dict) else []


def _listed(stated: dict[str, Any], *keys: str) -> list[object]:
    return [one for key in keys if isinstance(stated.get(key), list) for one in stated[key]]


def _type_of(scheme: dict[str, Any]) -> str | None:
    match scheme:
        case {"weights": {"type": "float", "num_bits": 4, "group_size": 16}}:
            return "nvfp4"
        case {"weights": {"type": "float", "num_bits": 8, "strategy": "tensor"}}:
            return "f8_e4m3"
        case {"quant_method": "fp8"} if not scheme.get("weight_block_size"):
            return "f8_e4m3"
    return _ALGORITHMS.get(str(scheme.get("quant_algo") or scheme.get("format")))


def _rules(stated: dict[str, Any]) -> Iterator[tuple[object, str | None]]:
    """Modules and their type, or None for the config's dtype. The first that names a matrix holds."""
    for module in _listed(stated, "ignore", "exclude_modules", "ignored_layers", "modules_to_not_convert"):
        yield module, None
    for module, scheme in _entries(stated, "quantized_layers"):
        yield module, _type_of(scheme)
    groups = [group for _, group in _entries(stated, "config_groups")]
    for group in groups or [stated]:
        for module in _listed(group, "targets") or [_EVERY_LAYER]:
            yield module, _type_of(group) or _type_of(stated)


def in_checkpoints_types(model: Model, stated: object) -> Model:
    rules = dict.fromkeys((_words(module), type) for module, type in _rules(stated if isinstance(stated, dict) else {}))

    def type_of(matrix: Matrix) -> str:
        path = _path(matrix)
        type = next((type for words, type in rules if words and words <= path), None)
        return type if type and can_be_converted(matrix, type) else matrix.type

    result = model.retyped(type_of)
    if result == model:
        return model.assuming("Its quantization_config is left out, since that is no ggml type: give --quant.")
    return result.assuming("Its own types are those that llama.cpp's converter keeps of its quantization_config.")
