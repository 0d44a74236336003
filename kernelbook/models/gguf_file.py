"""A GGUF model in one file or several, and `kb.load_weight`."""

import os
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import gguf
import numpy as np

from kernelbook import files
from kernelbook.errors import InputError, near_matches, unknown
from kernelbook.models.gguf_header import Header, read_header

if TYPE_CHECKING:
    from kernelbook.ops.weights import Weight


PART = re.compile(r"-\d{5}-of-\d{5}(?=\.gguf$)", re.IGNORECASE)


def whole_header(path: Path, read: Callable[[Path], Header], exists: Callable[[Path], bool]) -> Header:
    """The keys and all the tensors. One part of a split file alone would pass for a smaller model."""
    header = read(path)
    count = header.keys.get("split.count", 1)
    if not isinstance(count, int) or count <= 1:
        return header
    if not PART.search(path.name):
        raise InputError(f"{path} is one of {count} parts, but is not named like NAME-00001-of-{count:05}.gguf")
    parts = []
    for number in range(1, count + 1):
        part = path.with_name(PART.sub(f"-{number:05}-of-{count:05}", path.name))
        if not exists(part):
            raise InputError(f"{path} is one of {count} parts, and {part.name} is missing")
        parts.append(header if part == path else read(part))
    tensors = {name: tensor for part in parts for name, tensor in part.tensors.items()}
    expected = parts[0].keys.get("split.tensors.count", len(tensors))
    if len(tensors) != expected:
        raise InputError(f"the parts of {path} hold {len(tensors)} tensors, and should hold {expected}")
    return Header(parts[0].keys, tensors, sum(part.missing for part in parts))


def open_gguf(path: Path) -> Header:
    return whole_header(path, read_header, Path.is_file)


def load_weight(gguf_path: str | os.PathLike[str], name: str) -> "Weight":
    """One tensor of a GGUF file. A type that the ops lack is dequantised to f32, and the result says so."""
    from kernelbook.ops.weights import DTYPES, TYPES, from_bytes  # needs JAX, which reading shapes does not

    _, tensors, missing = open_gguf(files.existing_file("GGUF", gguf_path))
    if missing:
        raise InputError(f"{gguf_path} is cut off: its tensors need {missing:,} more bytes")
    name, by_lower = str(name), {key.lower(): tensor for key, tensor in tensors.items()}
    tensor = by_lower.get(name.lower()) or by_lower.get(f"{name.lower()}.weight")
    if tensor is None:
        raise unknown("tensor", name, near_matches(name, tensors) or list(tensors)[:12], f"({len(tensors)} in all.)")
    raw = np.fromfile(tensor.path, np.uint8, tensor.size, offset=tensor.start)
    kind = tensor.type
    if kind in (TYPES if len(tensor.shape) > 1 else DTYPES):
        return from_bytes(raw, kind, tensor.shape)
    try:
        values = gguf.dequantize(raw.reshape(*tensor.shape[:-1], -1), gguf.GGMLQuantizationType[kind.upper()])
    except (KeyError, NotImplementedError):
        raise InputError(f"{name} has type {kind}, which the gguf package cannot dequantise") from None
    return replace(from_bytes(values.view(np.uint8), "f32", tensor.shape), note=f"dequantised from {kind}")
