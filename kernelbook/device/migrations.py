"""What an earlier release wrote, as this one would write it. Nothing later knows that a file was old."""

import re
from collections.abc import Callable
from operator import mul
from typing import Any, NamedTuple

from kernelbook.device.backends import architecture_of, common, unit_of
from kernelbook.device.builds import FUSED, OF_THE_FIRST_RELEASE, TILES_FOR_THE_MEAN_EXPERT
from kernelbook.device.device import Chip, Device, Figure, Generation
from kernelbook.device.gpu import is_gpu
from kernelbook.device.hardware import GENERIC
from kernelbook.shapes import BLOCKS, F16, FLOATS

_OF_A_CALIBRATION = re.compile(r"Calibrated to \d+ test\(s\) of ")
_COUNTS_OF_HVX = ("key_vector_ops", "key_pair_ops", "softcap_ops", "mask_ops", "maximum_ops", "exp_ops")
_OF_HEXAGON = (*_COUNTS_OF_HVX, "chunk_vector")
_GONE_FROM_RDNA = ("l1_bandwidth", "l2_size", "infinity_bandwidth", "infinity_latency", "infinity_overflow")
# By design: the parameters that a stored file may lack, and the bundled file that has their values.
_ADDED_SINCE = {
    "rdna": ("gfx1151", ("load_bandwidth", "instruction")),
    "hexagon-vtcm": ("hexagon", _OF_HEXAGON),
    "hexagon-rx2": ("hexagon", _OF_HEXAGON),
}
# In decode, a typical dense layer and one with experts: the gaps that it once paid for, and those that a fusion spares.
_SPARED = {"norm's weight": 3, "gate and up": 1, "product's sum": 2, "rope's store": 1, "norm's rope": 1}
_GAPS_OF_A_DENSE_LAYER = 18, _SPARED
_GAPS_WITH_EXPERTS = 29, _SPARED | {"gate and up": 3, "sums": 5, "router": 2}
_USUAL_WORKERS = 40
_TYPICAL_ROWS = 5600  # of a weight of Llama-3-8B
_TILE_PARAMETERS = ("weight_bandwidth", "unpack_bandwidth", "fallback_rate")
# How many times as long reading and the rest must take, to keep the prefill of Qwen3-30B-A3B and gpt-oss-20b with
# today's routing. Late builds have tiles that fit the mean expert.
_WITH_EXPERTS = {"cuda": (5.2, 0.84), "rocm": (6.6, 0.49), "vulkan": (2.1, 0.91), "metal": (8.2, 0.93)}
_WITH_LATE_EXPERTS = _WITH_EXPERTS | {"cuda": (1.8, 1.1), "rocm": (5.9, 0.72)}
_FURTHER_TOKEN = 0.4  # of the work of the first
_INCLUDED = ("gather_bandwidth", "result_rate", "channel_bandwidth", "wide_decode_rate", "wide_attention_rate")
_QUANTISATIONS = 7  # of activations, which in CUDA and ROCm are launches too


def migrated(device: Device, figures_of: Callable[[str], dict[str, Any]]) -> Device:
    """`figures_of` gives those of a bundled file."""
    # Before there was a key for it, only the sources of its fitted figures showed that `calibrate` wrote a file.
    if "calibrated" not in device.model_fields_set and _is_fitted(device, *device.fit.figures):
        device = device.model_copy(update={"calibrated": True, "build": device.build or OF_THE_FIRST_RELEASE})

    if device.calibrated and device.backend in FUSED and not device.fit.counts_fusions:
        device = _with_gaps_for_launches(device)
    if device.calibrated and device.backend in FUSED and "result_rate" not in device.figures:
        device = _with_todays_tiles(_with_parameters_for_few_tokens(device))
    if device.calibrated and device.backend == "cpu" and "core_bandwidth" not in device.figures:
        device = device.model_copy(update={"backend": None})  # its parameters are those of a device without one
    if device.calibrated and device.build and not device.fit.builds:
        device = device.model_copy(update={"fit": device.fit.model_copy(update={"builds": (device.build,)})})
    design = device.design.lower()
    if design == "et" and "tile_bandwidth" in device.figures and "reread_bandwidth" not in device.figures:
        device = device.with_figures(_split_rate_of_tiles(device.figures["tile_bandwidth"]))
    gone = {*_GONE_FROM_RDNA} if design == "rdna" else set()
    instruction = device.figures.get("instruction")
    if "l1_bandwidth" in gone & device.figures.keys() and instruction and instruction.status == "documented":
        gone.add("instruction")  # it then priced the arithmetic alone, with no dual issue
    if is_gpu(device) and "warp_size" not in device.figures:  # guesses for the generic engines, now the architecture's
        gone |= {name for name in device.unmeasured(device.figures) if name in GENERIC}
    device = device.without(gone & device.figures.keys())
    base, names = _ADDED_SINCE.get(design, ("", ()))
    if any(name not in device.figures for name in names):
        bundled = figures_of(base)
        device = device.with_figures({name: Figure(**bundled[name]) for name in names if name not in device.figures})
    return device


def _is_fitted(device: Device, *names: str) -> bool:
    """Whether the log that it was calibrated to depended on any of these."""
    return any(_OF_A_CALIBRATION.match(device.figures[name].source) for name in names if name in device.figures)


def _has_experts(device: Device) -> bool:
    """Quantised weights with a fitted rate for products in f32 show a router."""
    is_quantised = _is_fitted(device, "fallback_rate") or not any(
        one.split()[-1] in FLOATS for one in device.fit.covers
    )
    return is_quantised and _is_fitted(device, "row_rate", "scalar_rate", "library_rate")


def _with_gaps_for_launches(device: Device) -> Device:
    """Its `enqueue` was fitted to the gaps of a graph with hardly any fusion. This keeps a typical layer's time."""
    has_experts = _has_experts(device)
    fusions = FUSED[str(device.backend)]
    edges = sorted({*fusions.values()})

    def factor(build: int) -> float:
        names = [name for name, since in fusions.items() if since <= build]
        old, spared = _GAPS_WITH_EXPERTS if has_experts else _GAPS_OF_A_DENSE_LAYER
        if "gate and up" in fusions:  # CUDA or ROCm
            old += _QUANTISATIONS
        if "gate and up" in names and not has_experts:  # that join was modelled already, and spared two gaps
            old -= 2
        unfused = old + spared["norm's weight"]  # a norm's mul was never counted
        return old / (unfused - sum(spared.get(name, 0) for name in names))

    periods = zip([None, *edges], [*edges, None], strict=True)
    added = [Generation(since=since, before=stop, slower={"enqueue": factor(since or 0)}) for since, stop in periods]
    fit = device.fit.model_copy(update={"counts_fusions": True})
    return device.model_copy(update={"generations": (*(device.generations or ()), *added), "fit": fit})


def _with_parameters_for_few_tokens(device: Device) -> Device:
    """Its `vector_rate` once priced further tokens too, and its other parameters all that the newer ones do."""
    source = "Converted from an earlier release's parameters, which include it."
    facts = architecture_of(device.chip or Chip())
    further = device.figures["vector_rate"].scaled(1 / _FURTHER_TOKEN / facts.integer_lanes)
    like = {"further_rate": further, "reload_bandwidth": device.figures["weight_bandwidth"]}
    figures = {name: figure.model_copy(update={"source": source}) for name, figure in like.items()}
    figures |= {name: Figure(value=1e9, unit=unit_of(name), status="derived", source=source) for name in _INCLUDED}
    return device.with_figures(figures)


class _Tile(NamedTuple):
    """Seconds for one value of a weight."""

    read: float
    unpack: float  # for each tile of tokens
    multiply: float  # for each token


def _dense_tile(device: Device, old: _Tile) -> _Tile:
    """Today's costs that keep a typical weight's time at 64 and at 512 tokens."""
    constants = common().constants
    workers = device.size("workers") if "workers" in device.figures else _USUAL_WORKERS
    idle = constants.empty_wave * workers * constants.tile_rows / _TYPICAL_ROWS  # in tiles
    if device.backend == "cuda":  # it no longer pays for an idle last wave
        return _Tile(old.read + idle * (old.unpack + 55 * old.multiply), old.unpack, old.multiply * (1 + idle / 7))
    # Its tiles have doubled, so what it paid for every 64 tokens goes into the arithmetic.
    for_a_token = old.multiply + (old.unpack + old.read / 4) / 64
    multiply = for_a_token * (8 + idle) / (8 + 2 * idle)
    return _Tile(old.read * 3 / 4 + 64 * (1 + idle) * (for_a_token - multiply), old.unpack / 1000, multiply)


def _with_todays_tiles(device: Device) -> Device:
    chip = device.chip or Chip()
    types = {kind.split()[-1] for kind in device.fit.covers}  # with those of its chip's published rates
    type = min(types) if len(types) == 1 else "q4_k"
    values, size = BLOCKS[type]
    amounts = size / values, F16 * common().decoding.get(type, 1), 2

    def tile_of(device: Device) -> _Tile:
        costs = (device.cost(name) * device.slowdowns[device.columns[name]] for name in _TILE_PARAMETERS)
        return _Tile(*map(mul, costs, amounts))

    new = tile_of(device)
    if not _has_experts(device) and device.backend != "metal" and chip.architecture not in ("pascal", "gcn5"):
        new = _dense_tile(device, new)
    if device.backend in ("cuda", "rocm"):
        new = new._replace(multiply=new.multiply * architecture_of(chip).integer_gain)
    device = device.model_copy(update={"generations": tuple(map(_with_todays_names, device.generations or ()))})
    changes = zip(_TILE_PARAMETERS, tile_of(device), new, strict=True)
    device = device.with_figures({name: device.figures[name].scaled(was / now) for name, was, now in changes})
    return _with_todays_routing(device) if _has_experts(device) else device


def _with_todays_names(old: Generation) -> Generation:
    """Reading a tile now stands for some of its arithmetic too."""
    heirs = {"further_rate": "vector_rate", "reload_bandwidth": "weight_bandwidth", "weight_bandwidth": "fallback_rate"}
    slower = old.slower | {heir: old.slower.get(name, 1) for heir, name in heirs.items()}
    return old.model_copy(update={"slower": slower})


def _with_todays_routing(device: Device) -> Device:
    def slower(by_backend: dict[str, tuple[float, float]]) -> dict[str, float]:
        reading, rest = by_backend[str(device.backend)]
        return dict(zip(_TILE_PARAMETERS, (reading, rest, rest), strict=True))

    early = Generation(before=TILES_FOR_THE_MEAN_EXPERT, slower=slower(_WITH_EXPERTS))
    late = Generation(since=TILES_FOR_THE_MEAN_EXPERT, slower=slower(_WITH_LATE_EXPERTS))
    return device.model_copy(update={"generations": (*(device.generations or ()), early, late)})


def _split_rate_of_tiles(old: Figure) -> dict[str, Figure]:
    """ET's serial GEMM once had one rate for every tile that missed L3, and now has one for first reads and one for
    rereads. These factors keep its prefill rates on Llama-3.2-1B, which that rate was fitted to, within 5%.
    """
    source = "Converted from an earlier release's tile_bandwidth."
    factors = {"tile_bandwidth": 0.925, "reread_bandwidth": 5.55}
    return {name: old.scaled(factor).model_copy(update={"source": source}) for name, factor in factors.items()}
