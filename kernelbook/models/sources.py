"""Finding the model that a name stands for."""

import os
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

from kernelbook import files
from kernelbook.errors import InputError
from kernelbook.models import hub_names, presets
from kernelbook.models.config import read_config
from kernelbook.models.converter import from_config
from kernelbook.models.gguf_file import open_gguf
from kernelbook.models.gguf_model import from_gguf
from kernelbook.models.model import Model
from kernelbook.models.sizing import of_mix, of_size, size_in_bytes

ModelLike = Model | str | os.PathLike[str]

_WORTH_KEEPING = 1 << 20  # bytes; a smaller file is quick to read, and could change within one tick of its clock


def load_model(name: ModelLike, quant: str | None = None, size: float | str | None = None) -> Model:
    """`quant` replaces the model's types with the mix of that name, and `size` adjusts them to a file's size."""
    wanted_bytes = None if size is None else size_in_bytes(size)
    if isinstance(name, Model):
        return _in_types(name, quant, wanted_bytes)
    given = os.path.expanduser(name).strip() if isinstance(name, str | os.PathLike) else ""
    bundled = presets.paths()
    preset, _, own_quant = given.lower().partition(":")
    if preset in bundled and not os.path.isfile(os.path.join(given, "config.json")):
        quant = quant or own_quant
        if quant or wanted_bytes:
            return _in_types(presets.converted(bundled[preset]), quant, wanted_bytes)
        return presets.in_its_own_types(bundled[preset])
    if isinstance(name, str) and not os.path.exists(given) and hub_names.is_remote(given):
        from kernelbook.models import hub  # slow to import

        found = hub.find(given, quant)
        return _in_types(found.model, found.quant, wanted_bytes)
    return _in_types(_from_file(_file_named(name, given)), quant, wanted_bytes)


def _file_named(name: str | os.PathLike[str], given: str) -> Path:
    config = Path(given, "config.json")
    if given and os.path.isfile(config):
        return config
    if os.path.isdir(given):
        models = hub_names.models_among(path.name for path in Path(given).glob("*"))
        advice = f": name a GGUF file in it, such as {models[0]}" if models else ", and no GGUF file of a model"
        raise InputError(f"model {given!r} is a folder with no config.json{advice}")
    suffix = ".json" if given.lower().endswith(".json") else ".gguf"
    hint = "So does a Hugging Face name, such as owner/repo:Q4_K_M."
    if hub_names.has_the_form_of_a_name(given) and not os.path.exists(given):
        raise files.missing("model", Path(given), f"For the repository on Hugging Face, write hf.co/{given}")
    return files.locate("model", name, presets.paths(), suffix, hint)


@lru_cache(maxsize=128)
def _in_types(model: Model, quant: str | None, size: int | None) -> Model:
    if size:
        return of_size(model, quant, size)
    return of_mix(model, quant) if quant else model


def _from_file(path: Path) -> Model:
    if path.stat().st_size < _WORTH_KEEPING:
        return _read(path)
    # The other parts of a split file may come or go, which the folder's own time shows.
    version = tuple((status.st_ino, status.st_size, status.st_ctime_ns) for status in (path.stat(), path.parent.stat()))
    return _read_once(path, version)


def _read(path: Path) -> Model:
    if path.suffix.lower() == ".json":
        name = path.resolve().parent.name if path.name.lower() == "config.json" else path.stem
        return from_config(read_config(path), name)
    return replace(from_gguf(path, open_gguf(path)), path=path)


@lru_cache(maxsize=8)
def _read_once(path: Path, version: object) -> Model:
    return _read(path)
