"""The bundled models. Each is a config, whose keys that start with an underscore say where it is from.

Some also have `_types`, those of the file that a pull request measured, and `_assumptions` about them.
"""

from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from kernelbook import files
from kernelbook.models.config import read_config
from kernelbook.models.converter import from_config
from kernelbook.models.matrix import Matrix
from kernelbook.models.model import Model
from kernelbook.models.quants import quantised

USUAL_QUANT = "Q4_K_M"  # as llama.cpp picks from a repository


class _Types(NamedTuple):
    layers: str
    output: str
    decay: str | None = None  # a delta net's two small matrices


def paths() -> dict[str, Path]:
    return files.bundled("data/models", ".json")


@lru_cache(maxsize=64)
def converted(path: Path) -> Model:
    """In the types that the converter gives it, to be quantised."""
    return replace(from_config(read_config(path), path.stem), assumptions=())


@lru_cache(maxsize=64)
def in_its_own_types(path: Path) -> Model:
    config = read_config(path)
    model = converted(path)
    if not config.get("_types"):
        quant = "MXFP4" if model.has_mxfp4_experts else USUAL_QUANT  # such a model is published in MXFP4
        return quantised(model, quant).assuming(f"It is taken as {quant}, since no --quant is given.")
    types = _Types(**config.get("_types"))

    def type_of(matrix: Matrix) -> str:
        if matrix.type == "f32":
            return matrix.type
        if matrix == model.head:
            return types.output
        if matrix.role in ("ssm_alpha", "ssm_beta"):
            return types.decay or types.layers
        return types.layers

    return model.retyped(type_of).assuming(*config.get("_assumptions") or ())
