"""Finding, reading and printing device files. `docs/devices.md` gives the format."""

import os
from collections import Counter
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from kernelbook import files
from kernelbook.device import datasheets
from kernelbook.device.device import UNITS, Device, Figure
from kernelbook.device.host import HOST, host_file, measured_host
from kernelbook.device.migrations import migrated
from kernelbook.errors import InputError, choose, describe
from kernelbook.structured import read_toml

FORMAT = 1
_INHERITED = ("design", "backend", "build", "threads", "chip", "sources", "figures", "fit", "generations", "extras")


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
        return datasheets.table_of(path)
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


def base_figures(name: str) -> dict[str, Any]:
    return _table(base_file(name))["figures"]


def read_device(path: Path) -> Device:
    table = _table(path)
    if stray := [key for key in table if key.endswith(("_bandwidth", "_rate", "_size")) or key in ("clock", "launch")]:
        raise InputError(f"{path}: {stray[0]} is a figure, so it belongs below a line that says [figures]")
    try:
        return migrated(Device.model_validate({"name": path.stem} | table), base_figures)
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
