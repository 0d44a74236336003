"""llama.cpp's settings, each with its spellings in tables and in commands, and with llama-bench's default."""

import re
from collections.abc import Container
from functools import lru_cache
from typing import Any, NamedTuple

from kernelbook.logs import values
from kernelbook.logs.rows import DEFAULTS, Settings
from kernelbook.text import plain

AUTO = -1


class Setting(NamedTuple):
    columns: str = ""  # its other headings, with commas between them
    flags: str = ""  # with spaces between them. Only a setting that matters against a device has these
    default: str | int | None = None  # at which llama-bench's table leaves it out
    is_a_switch: bool = False  # its flag may stand without a value


# By their names in llama-bench's JSON.
SETTINGS = {
    "model": Setting("model_type"),
    "model_filename": Setting("file", "-m --model -hf --hf-repo"),
    "backend": Setting("backends, backend_name"),
    "cpu_info": Setting("cpu"),
    "gpu_info": Setting("gpu"),
    "n_threads": Setting("threads"),
    "n_batch": Setting("batch size, batch", "-b --batch-size", DEFAULTS["n_batch"]),
    "n_ubatch": Setting("microbatch size, ubatch, ub", "-ub --ubatch-size", DEFAULTS["n_ubatch"]),
    "type_k": Setting("k type", "-ctk --cache-type-k", DEFAULTS["type_k"]),
    "type_v": Setting("v type", "-ctv --cache-type-v", DEFAULTS["type_v"]),
    "flash_attn": Setting("fa, flashattention", "-fa --flash-attn", AUTO, is_a_switch=True),
    "n_gpu_layers": Setting("ngl, gpu layers", "-ngl --n-gpu-layers --gpu-layers"),
    "n_cpu_moe": Setting("ncmoe", "-ncmoe --n-cpu-moe", 0),
    "cpu_moe": Setting(flags="-cmoe --cpu-moe", is_a_switch=True),
    "no_kv_offload": Setting("nkvo", "-nkvo --no-kv-offload", 0, is_a_switch=True),
    "no_op_offload": Setting("nopo", "-nopo --no-op-offload", 0, is_a_switch=True),
    "tensor_buft_overrides": Setting("ot, tensor overrides", "-ot --override-tensor", "none"),
    "tensor_split": Setting("ts, tensor split", "-ts --tensor-split", 0),
    "split_mode": Setting("sm, split mode", "-sm --split-mode", "layer"),
    "main_gpu": Setting("mg, main gpu", "-mg --main-gpu", 0),
    "devices": Setting("dev, device", "-dev --device", AUTO),
    "rpc_servers": Setting(flags="-rpc --rpc"),
    "is_pp_shared": Setting(flags="-pps", is_a_switch=True),
    "is_tg_separate": Setting(flags="-tgs", is_a_switch=True),
    "embeddings": Setting("embd", default=0),
    "use_mmap": Setting("mmap, use mmap", default=1),
    "use_direct_io": Setting("dio", default=0),
    "no_host": Setting("noh", default=0),
    "load_mode": Setting("lm", default=AUTO),
    "lazy_mode": Setting(default=AUTO),
    "fit_target": Setting(default=0),
    "fit_min_ctx": Setting(default=0),
    "poll": Setting(default=50),
    "cpu_mask": Setting(default="0x0"),
    "cpu_strict": Setting(default=0),
}
HIDDEN_AT = {name: setting.default for name, setting in SETTINGS.items() if setting.default is not None}
_HEADINGS = {name: setting.columns for name, setting in SETTINGS.items()} | {
    "size": "model_size, model size",
    "params": "model_n_params, num. of par.",
    "test": "stage, phase",
    "n_depth": "depth",
    "op_name": "ggml op, op",
    "op_params": "op parameters",
    "build": "commit",
}
KNOWN = {*_HEADINGS, "n_prompt", "n_gen"}
_NAMES = {spelt: name for name, spellings in _HEADINGS.items() for spelt in [name, *spellings.split(", ")] if spelt}
_WORDS = {"true": 1, "yes": 1, "on": 1, "false": 0, "no": 0, "off": 0, "auto": AUTO}


def setting_name(heading: str, others: Container[str] = ()) -> str:
    """As llama-bench's JSON spells it, or as one of `others` is spelt."""
    text = heading.lower()
    joined = text.replace(" ", "_")
    return _NAMES.get(text) or _NAMES.get(joined) or (joined if joined in others else text)


def setting_value(name: str, value: Any) -> str | int:
    text = plain(str(value))[:300]
    if re.fullmatch(r"-?\d{1,15}(\.0+)?", text):
        return int(float(text))
    if name.startswith("n_") and re.fullmatch(r"\d{1,3}[,.]\d{3}", text):
        return values.count(text)
    if name == "model":
        return text.replace(" mostly ", " ").replace(" all F32", " F32")
    return _WORDS.get(text.lower(), text)


@lru_cache(maxsize=1024)
def settings_and_details(texts: tuple[tuple[str, str], ...]) -> tuple[Settings, Settings]:
    """Of names with their texts. Most rows repeat an earlier one's, and then share them."""
    settings = {name: setting_value(name, text) for name, text in texts if text}
    return settings, {name: settings.pop(name) for name in ("size", "params") if name in settings}
