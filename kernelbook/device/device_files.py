"""Finding, reading and printing device files. `docs/devices.md` gives the format."""

import os
import re
from collections import Counter
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from kernelbook import files
from kernelbook.device import datasheets
from kernelbook.device.builds import FUSED, OF_THE_FIRST_RELEASE
from kernelbook.device.device import UNITS, Device, Figure, Generation
from kernelbook.device.gpu import is_gpu
from kernelbook.device.hardware import GENERIC
from kernelbook.device.host import HOST, host_file, measured_host
from kernelbook.errors import InputError, choose, describe
from kernelbook.shapes import FLOATS
from kernelbook.structured import read_toml

FORMAT = 1
_INHERITED = ("design", "backend", "build", "chip", "sources", "figures", "fit", "generations", "extras")
_OF_A_CALIBRATION = re.compile(r"Calibrated to \d+ test\(s\) of ")
_COUNTS_OF_HVX = ("key_vector_ops", "key_pair_ops", "softcap_ops", "mask_ops", "maximum_ops", "exp_ops")
_GONE_FROM_RDNA = ("l1_bandwidth", "l2_size", "infinity_bandwidth", "infinity_latency", "infinity_overflow")
# By design: the parameters that a stored file may lack, and the bundled file that has their values.
_ADDED_SINCE = {
    "rdna": ("gfx1151", ("load_bandwidth", "instruction")),
    "hexagon-vtcm": ("hexagon", _COUNTS_OF_HVX),
    "hexagon-rx2": ("hexagon", _COUNTS_OF_HVX),
}
# In decode, a typical dense layer and one with experts: the gaps that it once paid for, and those that a fusion spares.
_SPARED = {"norm's weight": 3, "gate and up": 1, "product's sum": 2, "rope's store": 1, "norm's rope": 1}
_GAPS_OF_A_DENSE_LAYER = 18, _SPARED
_GAPS_WITH_EXPERTS = 29, _SPARED | {"gate and up": 3, "sums": 5, "router": 2}
_QUANTISATIONS = 7  # of activations, which in CUDA and ROCm are launches too


@cache
def bundled_devices() -> dict[str, Path]:
    return files.bundled("data/devices", ".toml") | datasheets.paths()


def device_file(name: str | os.PathLike[str]) -> Path:
    host = {HOST: host_file()}
    path = files.locate("device", name, bundled_devices() | host, ".toml")
    return measured_host(path) if path == host[HOST] else path


def base_file(name: object) -> Path:
    """A bundled device, or the figures that a family of them shares."""
    bases = bundled_devices() | files.bundled("data/devices/families", ".toml")
    name = choose("base", name, [*bases, HOST])
    return bases.get(name) or device_file(name)


def _table(path: Path) -> dict[str, Any]:
    """The file's keys, over those of its base."""
    if datasheets.is_datasheet(path):
        return datasheets.table_of(path.name)
    table = read_toml(path)
    version = table.get("format", FORMAT)
    if isinstance(version, int) and version > FORMAT:
        raise InputError(f"{path} has format {version}, and this kernelbook reads up to {FORMAT}: upgrade it")
    if "base" not in table:
        return table
    try:
        base = {key: value for key, value in _table(base_file(table.pop("base"))).items() if key in _INHERITED}
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    if isinstance(own := table.get("figures"), dict):
        base["figures"] = {name: _following(figure, base["figures"], own) for name, figure in base["figures"].items()}
    is_another_chip = isinstance(table.get("chip"), dict) and table["chip"].keys() & {"id", "architecture"}
    for key in ("sources", "figures") if is_another_chip else ("sources", "figures", "chip"):
        if isinstance(table.get(key), dict):
            table[key] = table[key] | {name: item for name, item in base.get(key, {}).items() if name not in table[key]}
    return base | table


def _following(figure: dict[str, Any], base: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    """A figure of the base keeps its share of a peak that the file changes."""
    if (peak := figure.get("follows")) not in own.keys() & base.keys():
        return figure
    try:
        new, old = (Figure.model_validate(figures[peak]) for figures in (own, base))
        if UNITS[new.unit].clocked != UNITS[old.unit].clocked:
            return figure
        return Figure.model_validate(figure).scaled(new.base / old.base).model_dump(mode="json", exclude_none=True)
    except ValidationError:
        return figure  # reading the whole file names the fault


def base_figures(name: str) -> list[str]:
    return list(_table(base_file(name))["figures"])


def _migrated(device: Device) -> Device:
    """What an earlier release wrote, as this one would. Nothing later knows that a file was old."""
    # Before there was a key for it, only the sources of its fitted figures showed that `calibrate` wrote a file.
    sources = [device.figures[name].source for name in device.fit.figures if name in device.figures]
    if "calibrated" not in device.model_fields_set and any(map(_OF_A_CALIBRATION.match, sources)):
        device = device.model_copy(update={"calibrated": True, "build": device.build or OF_THE_FIRST_RELEASE})

    if device.calibrated and device.backend in FUSED and not device.fit.counts_fusions:
        device = _with_gaps_for_launches(device)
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
        bundled = _table(base_file(base))["figures"]
        device = device.with_figures({name: Figure(**bundled[name]) for name in names if name not in device.figures})
    return device


def _with_gaps_for_launches(device: Device) -> Device:
    """Its `enqueue` was fitted to the gaps of a graph with hardly any fusion. It keeps the time of a typical layer's.

    Quantised weights with a fitted rate for products in f32 show a router, and so a model with experts.
    """
    is_quantised = not any(kind.split()[-1] in FLOATS for kind in device.fit.covers)
    sources = [device.figures[name].source for name in ("row_rate", "scalar_rate") if name in device.figures]
    has_experts = is_quantised and any(map(_OF_A_CALIBRATION.match, sources))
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


def _split_rate_of_tiles(old: Figure) -> dict[str, Figure]:
    """ET's serial GEMM once had one rate for every tile that missed L3, and now has one for first reads and one for
    rereads. These factors keep its prefill rates on Llama-3.2-1B, which that rate was fitted to, within 5%.
    """
    source = "Converted from an earlier release's tile_bandwidth."
    factors = {"tile_bandwidth": 0.925, "reread_bandwidth": 5.55}
    return {name: old.scaled(factor).model_copy(update={"source": source}) for name, factor in factors.items()}


def read_device(path: Path) -> Device:
    table = _table(path)
    if stray := [key for key in table if key.endswith(("_bandwidth", "_rate", "_size")) or key in ("clock", "launch")]:
        raise InputError(f"{path}: {stray[0]} is a figure, so it belongs below a line that says [figures]")
    try:
        return _migrated(Device.model_validate({"name": path.stem} | table))
    except ValidationError as error:
        raise InputError(f"{path}: {describe(error)}") from None


def told_apart(devices: Mapping[Path | Device, Device]) -> list[Device]:
    """Each under a name of its own, to stand in one table. A key is the device's file, or the device if it has none."""
    names = Counter(device.name for device in devices.values())
    bundled = bundled_devices().values()
    paths = [key for key in devices if isinstance(key, Path)]
    renamed = []
    for number, (key, device) in enumerate(devices.items(), 1):
        if names[device.name] > 1 and key not in bundled:
            name = _shortest_end(key, paths) if isinstance(key, Path) else f"{device.name} ({number})"
            device = device.model_copy(update={"name": name})
        renamed.append(device)
    return renamed


def _shortest_end(path: Path, paths: list[Path]) -> str:
    """That no other path has. The folders above it stay private."""
    count = 1
    while any(other != path and other.parts[-count:] == path.parts[-count:] for other in paths):
        count += 1
    return Path(*path.parts[-count:]).as_posix()


def standalone_text(path: Path) -> str:
    """The file as TOML that needs no base, so that every figure can be edited and none moves with a release."""
    is_whole = not datasheets.is_datasheet(path) and "base" not in read_toml(path)
    return files.read_text(path) if is_whole else as_toml(_table(path))


def text_of(device: Device) -> str:
    return as_toml(device.model_dump(mode="json", exclude_none=True))


def as_toml(table: dict[str, Any]) -> str:
    import tomlkit  # only writing needs it

    return tomlkit.dumps(dict(sorted(table.items(), key=lambda item: isinstance(item[1], dict | list))))
