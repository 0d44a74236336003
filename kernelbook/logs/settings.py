"""What a log's settings mean for the cost model.

A setting is used, or describes the machine, or has a value that the cost model assumes. Any other is named as ignored,
so one that llama-bench gains later cannot pass unseen.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from kernelbook.logs.pairing import DEFAULTS
from kernelbook.logs.rows import Row, Settings
from kernelbook.models import builds
from kernelbook.models.model import Model
from kernelbook.models.notes import about_the_build
from kernelbook.models.options import KV_TYPES, CacheTypes, Options
from kernelbook.models.setup import Setup
from kernelbook.shapes import is_quantised

USED = ("n_batch", "n_ubatch", "type_k", "type_v", "flash_attn")

# The work is the same whatever these are. A device stands for them, so a calibration takes them in.
_OF_THE_MACHINE = {
    *("model", "model_filename", "backend", "cpu_info", "gpu_info", "main_gpu"),
    *("n_threads", "cpu_mask", "cpu_strict", "poll", "use_mmap", "use_direct_io", "load_mode", "lazy_mode"),
    *("cuda", "opencl", "vulkan", "kompute", "metal", "sycl", "rpc", "gpu_blas", "blas"),  # backends, in old logs
    *("no_op_offload", "no_host", "fit_min_ctx", "fitc"),  # they act only together with one of `_PLACING`
}
_CPU_BACKENDS = ("cpu", "blas")
_OFF = ("0", "off", "false", "disabled")
_BUILD_NUMBER = re.compile(r"\((\d{4,9})\)")  # a shallow clone counts only its own few commits
_LISTED = 5  # values or lines that a note names

_Value = str | int


class _Assumption(NamedTuple):
    holds: Callable[[_Value, Model], bool]
    instead: str  # what is modelled where it does not hold


def _one_of(*values: _Value) -> Callable[[_Value, Model], bool]:
    return lambda value, _: str(value).lower() in map(str, values)


def _is_count(value: _Value, model: Model) -> bool:
    return isinstance(value, int) and value > 0


def _offloads_all(value: _Value, model: Model) -> bool:
    """llama.cpp counts the output matrix as one more layer."""
    if isinstance(value, int):
        return value < 0 or value > len(model.layers)
    return value.lower() == "all"


def _moves_no_experts(value: _Value, model: Model) -> bool:
    return value == 0 or not any(matrix.experts for matrix in model.matrices)


def _has_one_share(value: _Value, model: Model) -> bool:
    """Of a split such as 3.00/1.00."""
    shares = [share for share in str(value).replace(",", "/").split("/") if share.strip(" 0.")]
    return len(shares) <= 1


def _is_one_device(value: _Value, model: Model) -> bool:
    return "/" not in str(value) and str(value).lower() != "none"


_ALL_ON_THE_DEVICE = "the whole model is taken to run on this one device"
_PLACING = {
    "n_gpu_layers": _Assumption(_offloads_all, "every layer and the output are taken to run on the device"),
    "n_cpu_moe": _Assumption(_moves_no_experts, "every expert is taken to run on the device"),
    "no_kv_offload": _Assumption(_one_of(0), "the cache and attention are taken to be on the device"),
    "tensor_buft_overrides": _Assumption(_one_of("none"), _ALL_ON_THE_DEVICE),
    "tensor_split": _Assumption(_has_one_share, _ALL_ON_THE_DEVICE),
    "split_mode": _Assumption(_one_of("none", "layer"), _ALL_ON_THE_DEVICE),
    "devices": _Assumption(_is_one_device, _ALL_ON_THE_DEVICE),
    **dict.fromkeys(["fit_target", "fitt"], _Assumption(_one_of(0), _ALL_ON_THE_DEVICE)),
}
_CACHE_TYPE = _Assumption(_one_of(*KV_TYPES), f"the cache is taken as f16, since only {', '.join(KV_TYPES)} are known")
_ASSUMPTIONS = _PLACING | {
    "n_batch": _Assumption(_is_count, f"a batch is taken as {DEFAULTS['n_batch']} tokens"),
    "n_ubatch": _Assumption(_is_count, f"a micro-batch is taken as {DEFAULTS['n_ubatch']} tokens"),
    "type_k": _CACHE_TYPE,
    "type_v": _CACHE_TYPE,
    "sequences": _Assumption(_one_of(1), "the rate of all the sequences together is costed as that of one"),
    "speculative": _Assumption(_one_of(0), "each token is costed as a pass of its own"),
    "f16_kv": _Assumption(_one_of(1), "the cache is taken as f16"),
    "embeddings": _Assumption(_one_of(0), "the run is taken to make logits, for a batch's last token only"),
    "flash_attn": _Assumption(_one_of(1, -1, "on", "true", "enabled", "auto", *_OFF), "flash attention is taken as on"),
}
_UNKNOWN = _Assumption(_one_of(), "the cost model does not know this setting")


def _used(row: Row, name: str, model: Model) -> _Value:
    value = row.settings.get(name, DEFAULTS[name])
    return value if _ASSUMPTIONS[name].holds(value, model) else DEFAULTS[name]


def _build_number(row: Row) -> int | None:
    found = _BUILD_NUMBER.search(row.build or "")
    return int(found[1]) if found else None


def setup_for(row: Row, setup: Setup) -> Setup:
    """With the row's own settings and build."""
    model = setup.model
    cache = CacheTypes(str(_used(row, "type_k", model)).lower(), str(_used(row, "type_v", model)).lower())
    is_off = str(row.settings.get("flash_attn")).lower() in _OFF
    options = Options(
        ubatch=int(_used(row, "n_ubatch", model)),
        batch=int(_used(row, "n_batch", model)),
        cache=cache,
        flash_attn=not is_off or is_quantised(cache.value),  # llama.cpp cannot run such a cache without it
        build=_build_number(row) or builds.default_for(setup.device),
        restores_depth=row.format not in ("timings", "ollama", "sweep"),  # only llama-bench does
    )
    return replace(setup, options=options)


def about_builds(rows: Sequence[Row], setup: Setup) -> list[str]:
    rates = [row for row in rows if row.level == "model"]
    by_build = {row.build: row for row in rates}
    notes = [note for row in by_build.values() for note in about_the_build(setup.model, setup_for(row, setup).options)]
    assumed = builds.default_for(setup.device)
    could_differ = setup.model.sharing_layers and builds.DROPPED_TOKENS.is_in(assumed)
    if could_differ and not all(map(_build_number, by_build.values())):
        notes.append(
            f"The log names no build, so it is taken as {assumed}, which {builds.DROPPED_TOKENS.effect}. "
            "An older one does far more in prefill: keep llama-bench's line 'build: COMMIT (NUMBER)' in the log."
        )
    return list(dict.fromkeys(notes))


def _ignored(settings: Settings, model: Model) -> list[str]:
    has_only_cpu = str(settings.get("backend")).lower() in _CPU_BACKENDS
    names = []
    for name, value in settings.items():
        if name in _OF_THE_MACHINE or (name in _PLACING and has_only_cpu):
            continue
        if not _ASSUMPTIONS.get(name, _UNKNOWN).holds(value, model):
            names.append(name)
    return names


def _some(items: Sequence[_Value]) -> str:
    distinct = list(dict.fromkeys(items))
    listed = ", ".join(f"{item!s:.60}" for item in distinct[:_LISTED])
    return listed if len(distinct) <= _LISTED else f"{listed} and {len(distinct) - _LISTED:,} more"


def ignored_settings(rows: Sequence[Row], model: Model) -> list[str]:
    """A note for each setting of a whole model's rows that may change the rate, and is not modelled."""
    by_settings: dict[int, list[Row]] = {}  # most rows share theirs with others
    for row in rows:
        if row.level == "model":
            by_settings.setdefault(id(row.settings), []).append(row)
    affected: dict[str, list[Row]] = {}
    for alike in by_settings.values():
        for name in _ignored(alike[0].settings, model):
            affected.setdefault(name, []).extend(alike)
    notes = []
    for name, own in affected.items():
        values = _some([row.settings[name] for row in own])
        lines = _some(sorted(row.line for row in own))
        instead = _ASSUMPTIONS.get(name, _UNKNOWN).instead
        notes.append(f"The log's {name}={values} is ignored, in line(s) {lines}: {instead}.")
    return notes
