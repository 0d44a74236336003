"""From a GGUF file or a preset to the ops of a pass, and from those to its time."""

import os

from kernelbook import files
from kernelbook.models.dense import from_gguf
from kernelbook.models.gguf_file import open_gguf
from kernelbook.models.presets import read_preset
from kernelbook.models.shapes import Model


def load_model(name: str | os.PathLike[str]) -> Model:
    presets = files.bundled("data/models", ".toml")
    path = files.locate("model", name, presets, ".gguf")
    return read_preset(path) if path in presets.values() else from_gguf(path, open_gguf(path))
