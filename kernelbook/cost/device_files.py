"""Finding, reading and printing device files. `docs/devices.md` gives the format."""

import os
import tomllib
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from kernelbook import files
from kernelbook.cost.device import Device
from kernelbook.errors import InputError, choose, describe

FORMAT = 1
_INHERITED = ("design", "sources", "figures", "fit")


def device_file(name: str | os.PathLike[str]) -> Path:
    return files.locate("device", name, files.bundled("data/devices", ".toml"), ".toml")


def base_file(name: object) -> Path:
    """A bundled device, or the figures that a family of them shares."""
    bases = files.bundled("data/devices", ".toml") | files.bundled("data/devices/families", ".toml")
    return bases[choose("base", name, bases)]


def _table(path: Path) -> dict[str, Any]:
    """The file's keys, over those of its base."""
    try:
        table = tomllib.loads(files.read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}") from None
    version = table.get("format", FORMAT)
    if isinstance(version, int) and version > FORMAT:
        raise InputError(f"{path} has format {version}, and this kernelbook reads up to {FORMAT}: upgrade it")
    if "base" not in table:
        return table
    try:
        base = {key: value for key, value in _table(base_file(table.pop("base"))).items() if key in _INHERITED}
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    for key in ("sources", "figures"):
        if isinstance(table.get(key), dict):
            table[key] = table[key] | {name: item for name, item in base[key].items() if name not in table[key]}
    return base | table


def base_figures(name: str) -> list[str]:
    return list(_table(base_file(name))["figures"])


def read_device(path: Path) -> Device:
    try:
        return Device.model_validate({"name": path.stem} | _table(path))
    except ValidationError as error:
        raise InputError(f"{path}: {describe(error)}") from None


def standalone_text(path: Path) -> str:
    """The file as TOML that needs no base, so that every figure can be edited and none moves with a release."""
    import tomlkit  # only printing needs it

    text = files.read_text(path)
    if "base" not in tomllib.loads(text):
        return text
    table = _table(path)
    return tomlkit.dumps(dict(sorted(table.items(), key=lambda item: isinstance(item[1], dict))))
