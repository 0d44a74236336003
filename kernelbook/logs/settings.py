"""What a log's settings mean for the cost model.

A setting is used, or describes the machine, or has a value that the cost model assumes. Another value is refused. An
unknown setting is named as ignored, so one that llama-bench gains later cannot pass unseen.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from kernelbook.device import builds
from kernelbook.device.backends import GPU_BACKENDS, in_build
from kernelbook.device.cpu import has_cores, with_threads
from kernelbook.device.device import Device
from kernelbook.device.hardware import RESERVE
from kernelbook.errors import InputError
from kernelbook.logs.machines import backends_of_row, gpus_of_row
from kernelbook.logs.naming import QUANT_COLUMNS
from kernelbook.logs.rows import BENCH_FORMATS, DEFAULTS, Row, Settings, names_in, one_of_each
from kernelbook.models.model import Model
from kernelbook.models.notes import about_the_build
from kernelbook.models.options import KV_TYPES, CacheTypes, Options
from kernelbook.models.setup import Setup
from kernelbook.shapes import is_quantised
from kernelbook.text import Kind, Note, binary_size, listed, noted

USED = ("n_batch", "n_ubatch", "type_k", "type_v", "flash_attn", "sequences", "is_pp_shared", "is_tg_separate")

# The work is the same whatever these are. A device stands for them, so a calibration takes them in.
_OF_THE_MACHINE = {
    *("model", "model_filename", "backend", "cpu_info", "gpu_info", "main_gpu", "repack", *QUANT_COLUMNS),
    *("n_threads", "cpu_mask", "cpu_strict", "poll", "use_mmap", "use_direct_io", "load_mode", "lazy_mode"),
    *("cuda", "opencl", "vulkan", "kompute", "metal", "sycl", "rpc", "gpu_blas", "blas"),  # backends, in old logs
    *("no_op_offload", "no_host"),  # they act only together with one of `_PLACING`
}
_OFF = ("0", "disabled")
_LISTED = 5  # values or lines that a note names

_Value = str | int


class _Assumption(NamedTuple):
    holds: Callable[[_Value, Model], bool]
    otherwise: str  # why another value is refused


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
    """Hexagon's sessions HTP0 and HTP1 share one NPU."""
    names = re.split("[/,]", str(value).upper())
    return all(name.startswith("HTP") for name in names) or (len(names) == 1 and not names[0].startswith("RPC"))


_SPLIT = "the model is split between devices"
_PARTIAL = "some layers or the output are on the CPU"
_EXPERTS = "some experts are on the CPU"
# llama-bench then moves to the CPU what the free memory cannot hold, and still prints the ngl that it was given.
_NOT_FITTED = _Assumption(_one_of(0), "the log does not say which layers were moved")
_PLACING = {
    "n_gpu_layers": _Assumption(_offloads_all, _PARTIAL),
    "offloaded": _Assumption(lambda value, _: len(set(str(value).split("/"))) == 1, _PARTIAL),
    "n_cpu_moe": _Assumption(_moves_no_experts, _EXPERTS),
    "cpu_moe": _Assumption(_moves_no_experts, _EXPERTS),
    "no_kv_offload": _Assumption(_one_of(0), "the cache and attention are on the CPU"),
    "tensor_buft_overrides": _Assumption(_one_of("none"), "some tensors are placed by hand"),
    "tensor_split": _Assumption(_has_one_share, _SPLIT),
    "split_mode": _Assumption(_one_of("none", "layer"), f"{_SPLIT}, unless a banner shows only one"),
    "devices": _Assumption(_is_one_device, _SPLIT),
    "rpc_servers": _Assumption(_one_of("none"), "the model is on other machines"),
    **dict.fromkeys(["fit_target", "fitt", "fit_min_ctx", "fitc"], _NOT_FITTED),
}
_CACHE_TYPE = _Assumption(_one_of(*KV_TYPES), f"the known types of cache are {', '.join(KV_TYPES)}")
_ASSUMPTIONS = _PLACING | {
    **dict.fromkeys(["n_batch", "n_ubatch", "sequences"], _Assumption(_is_count, "it is not a count")),
    "type_k": _CACHE_TYPE,
    "type_v": _CACHE_TYPE,
    "shared_cache": _Assumption(_one_of(0), "the sequences read one cached prompt, as with -pps"),
    "speculative": _Assumption(_one_of(0), "the rate depends on how many drafts were kept"),
    "f16_kv": _Assumption(_one_of(1), "the cache is not f16, and its type is not given"),
    "embeddings": _Assumption(_one_of(0), "the run makes embeddings, and no logits"),
    "flash_attn": _Assumption(_one_of(1, -1, "enabled", *_OFF), "it is neither on, off nor auto"),
}


def used(row: Row) -> Settings:
    """Those of `USED` that the log gives, or that have a default."""
    told = {**DEFAULTS, **row.told}
    return {name: told[name] for name in USED if name in told}


def with_its_threads(row: Row, device: Device) -> Device:
    """They count only on a CPU whose cores are known. Elsewhere the device stands for them."""
    threads = row.told.get("n_threads")
    counts = device.backend == "cpu" and has_cores(device) and isinstance(threads, int) and threads > 0
    return with_threads(device, int(threads or 0)) if counts else device


def setup_for(row: Row, setup: Setup) -> Setup:
    """With the row's own settings and build. The row has passed `require_modelled`."""
    own = used(row)
    cache = CacheTypes(str(own["type_k"]).lower(), str(own["type_v"]).lower())
    is_off = str(own.get("flash_attn")).lower() in _OFF
    one_at_a_time = own.get("is_pp_shared" if row.kind == "pp" else "is_tg_separate")
    options = Options(
        ubatch=int(own["n_ubatch"]),
        batch=int(own["n_batch"]),
        cache=cache,
        flash_attn=not is_off or is_quantised(cache.value),  # llama.cpp cannot run such a cache without it
        parallel=1 if one_at_a_time else int(own.get("sequences", 1)),
        restores_depth=row.format in BENCH_FORMATS,  # only llama-bench does
    )
    return replace(setup, device=in_build(with_its_threads(row, setup.device), row.build_number), options=options)


def about_builds(rows: Sequence[Row], setup: Setup) -> list[str]:
    rates = [row for row in rows if row.level == "model"]
    by_build = {row.build_number: row for row in rates}
    notes = [note for row in by_build.values() for note in about_the_build(setup_for(row, setup))]
    could_differ = setup.model.sharing_layers and builds.DROPPED_TOKENS.is_in(setup.build)
    if could_differ and None in by_build:
        notes.append(
            f"The log names no build, so it is taken as {setup.build}, which {builds.DROPPED_TOKENS.effect}. "
            "An older one does far more in prefill: keep llama-bench's line 'build: COMMIT (NUMBER)' in the log."
        )
    if any(not setup_for(row, setup).options.flash_attn for row in one_of_each(rates)):
        notes.append(
            "A run is costed without flash attention, as an estimate is with -fa 0. "
            f"That was llama-bench's default before build {builds.AUTO_FLASH_ATTN}."
        )
    return list(dict.fromkeys(notes))


def require_modelled(rows: Sequence[Row], setup: Setup) -> None:
    """Of a whole model's rows."""
    model, device = setup.model, setup.device
    weights = sum(matrix.bytes for matrix in model.matrices)
    is_a_card = device.backend in GPU_BACKENDS and RESERVE not in device.figures
    for row in one_of_each(row for row in rows if row.level == "model"):
        has_only_cpu = backends_of_row(row) == ["cpu"]
        for name, value in row.told.items():
            if name not in _ASSUMPTIONS or (name in _PLACING and has_only_cpu):
                continue
            if name == "split_mode" and len(gpus_of_row(row)) == 1:
                continue
            if not _ASSUMPTIONS[name].holds(value, model):
                cause = f"{name}={value!s:.60}, which is not modelled: {_ASSUMPTIONS[name].otherwise}"
                raise InputError(f"the log's line {row.line} has {cause}")
        if is_a_card and weights > device.size("dram_size"):
            sizes = f"{model.name} has {binary_size(weights)} of weights, and {device.name} holds"
            raise InputError(
                f"the log's line {row.line} cannot have run on the device alone: "
                f"{sizes} {binary_size(device.size('dram_size'))}. Check --quant and the device's dram_size"
            )


def _some(items: Sequence[_Value]) -> str:
    return listed((f"{item!s:.60}" for item in dict.fromkeys(items)), _LISTED)


def ignored_settings(rows: Sequence[Row]) -> list[Note]:
    """A note for each column of a whole model's rows that may be a setting, and is not known."""
    rates = [row for row in rows if row.level == "model"]
    notes = []
    for name in names_in(rates):
        if name not in _OF_THE_MACHINE and name not in _ASSUMPTIONS:
            own = [row for row in rates if name in row.settings]
            values = _some([row.settings[name] for row in own])
            lines = _some(sorted(row.line for row in own))
            notes.append(f"The log's {name}={values} is ignored, in line(s) {lines}: it is no known setting.")
    return noted(Kind.IGNORED, notes)
