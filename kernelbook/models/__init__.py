"""From a GGUF file, a config.json or a preset to the ops of a pass, and from those to its time."""

import os
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

from kernelbook import files
from kernelbook.errors import InputError
from kernelbook.models.config import read_config
from kernelbook.models.gguf_file import open_gguf
from kernelbook.models.gguf_model import from_gguf
from kernelbook.models.presets import read_preset
from kernelbook.models.quants import quantised
from kernelbook.models.shapes import Model

ModelLike = Model | str | os.PathLike[str]

_WORTH_KEEPING = 1 << 20  # bytes; a smaller file is quick to read, and could change within one tick of its clock


def load_model(name: ModelLike, quant: str | None = None) -> Model:
    """`quant` replaces the model's types with the mix of that name."""
    if isinstance(name, Model):
        return quantised(name, quant) if quant else name
    presets = files.bundled("data/models", ".toml")
    given = os.path.expanduser(name) if isinstance(name, str | os.PathLike) else ""
    if os.path.isfile(config := os.path.join(given, "config.json")) and given:
        path = Path(config)
    elif os.path.isdir(given) and given.lower() not in presets:
        raise InputError(f"model {given!r} is a folder with no config.json: name a GGUF file in it")
    else:
        path = files.locate("model", name, presets, ".json" if given.lower().endswith(".json") else ".gguf")
    if path in presets.values():
        return _preset(path, quant)
    if path.stat().st_size < _WORTH_KEEPING:
        return _file.__wrapped__(path, quant)
    # The other parts of a split file may come or go, which the folder's own time shows.
    return _file(path, quant, *((s.st_ino, s.st_size, s.st_ctime_ns) for s in (path.stat(), path.parent.stat())))


@lru_cache(maxsize=32)
def _preset(path: Path, quant: str | None) -> Model:
    model = read_preset(path)
    return quantised(replace(model, assumptions=()), quant) if quant else model  # what a preset assumes is its types


@lru_cache(maxsize=8)
def _file(path: Path, quant: str | None, *version: object) -> Model:
    model = read_config(path) if path.suffix.lower() == ".json" else from_gguf(path, open_gguf(path))
    return quantised(model, quant) if quant else model
