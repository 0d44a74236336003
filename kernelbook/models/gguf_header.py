"""The header of one GGUF file.

`gguf.GGUFReader` takes seconds to parse the tokenizer, which is of no use here, and trusts every count.
"""

import mmap
import struct
from contextlib import suppress
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

from gguf.constants import GGUF_DEFAULT_ALIGNMENT, GGUFValueType

from kernelbook.errors import InputError
from kernelbook.shapes import BLOCKS, TYPE_NAMES

_CODES = {
    GGUFValueType[name]: code
    for name, code in zip(
        ["UINT8", "INT8", "UINT16", "INT16", "UINT32", "INT32", "UINT64", "INT64", "FLOAT32", "FLOAT64", "BOOL"],
        "BbHhIiQqfd?",
        strict=True,
    )
}
_LONGEST_KEPT = 4096  # arrays with one value for each layer are kept, and the tokenizer's are not
_MOST_ENTRIES = 1 << 17  # tensors or keys. Models have far fewer
_MOST_VALUES = 1 << 22  # that are read one by one
_LENGTH = struct.Struct("<Q")


class Tensor(NamedTuple):
    path: Path
    shape: tuple[int, ...]  # in NumPy's order, the reverse of the file's
    type: str
    start: int
    size: int


class Header(NamedTuple):
    keys: dict[str, Any]
    tensors: dict[str, Tensor]
    missing: int = 0  # bytes of the tensors' data


class CutOffError(InputError):
    """The bytes at hand end before the header does."""


class _Cursor:
    def __init__(self, path: Path, data: mmap.mmap | bytes) -> None:
        self.path = path
        self.data = data
        self.at = 0
        self.values = 0

    def need(self, size: int) -> None:
        if self.at + size > len(self.data):
            ends = f"its header needs at least {self.at + size:,} bytes, and the file has {len(self.data):,}"
            raise CutOffError(f"{self.path} is cut off or damaged: {ends}")

    def skip(self, size: int) -> int:
        self.need(size)
        self.at += size
        return self.at - size

    def number(self, code: str) -> Any:
        return struct.unpack_from(f"<{code}", self.data, self.skip(struct.calcsize(code)))[0]

    def text(self) -> str:
        start = self.skip(self.number("Q"))
        return self.data[start : min(self.at, start + _LONGEST_KEPT)].decode(errors="replace")

    def value(self, kind: int, depth: int = 0) -> Any:
        if kind in _CODES:
            return self.number(_CODES[GGUFValueType(kind)])
        if kind == GGUFValueType.STRING:
            return self.text()
        if kind != GGUFValueType.ARRAY or depth > 8:
            raise InputError(f"{self.path} is damaged: no value of type {kind} can stand at byte {self.at:,}")
        kind, count = self.number("I"), self.number("Q")
        if kind in _CODES and count > _LONGEST_KEPT:
            self.skip(count * struct.calcsize(_CODES[kind]))
            return None
        self.need(count)
        self.values += count if kind == GGUFValueType.STRING and count > _LONGEST_KEPT else 16 * count
        if self.values > _MOST_VALUES:
            raise InputError(f"{self.path} is damaged: no model has arrays as long as its header claims ({count:,})")
        if kind != GGUFValueType.STRING or count <= _LONGEST_KEPT:
            return [self.value(kind, depth + 1) for _ in range(count)]
        at, data, length = self.at, self.data, _LENGTH.unpack_from
        with suppress(struct.error, OverflowError):  # past the end, which the next line reports
            for _ in range(count):
                at += 8 + length(data, at)[0]
        self.skip(at - self.at)
        return None


def read_header(path: Path) -> Header:
    try:
        with path.open("rb") as file:
            if not file.peek(1):
                raise InputError(f"{path} is not a GGUF file: it is empty")
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                return parse_header(path, data, len(data))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def _instead(start: bytes) -> str:
    if start.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer, so run `git lfs pull` to fetch the model"
    return f"it starts with {start[:8]!r}, not b'GGUF'"


def parse_header(path: Path, start: mmap.mmap | bytes, file_size: int) -> Header:
    """From the `start` of a file. Messages call it `path`."""
    if start[:4] != b"GGUF":
        raise InputError(f"{path} is not a GGUF file: {_instead(start[:64])}")
    cursor = _Cursor(path, start)
    cursor.skip(4)
    if (version := cursor.number("I")) not in (2, 3):
        problem = "is big-endian" if version in (2 << 24, 3 << 24) else f"has GGUF version {version}"
        raise InputError(f"{path} {problem}; little-endian versions 2 and 3 can be read")
    tensor_count, key_count = cursor.number("Q"), cursor.number("Q")
    cursor.need(24 * tensor_count + 13 * key_count)  # the least that they could take
    if max(tensor_count, key_count) > _MOST_ENTRIES:
        raise InputError(f"{path} is damaged: its header claims {tensor_count:,} tensors and {key_count:,} keys")
    keys = {cursor.text(): cursor.value(cursor.number("I")) for _ in range(key_count)}
    tensors = {cursor.text(): _tensor(cursor) for _ in range(tensor_count)}
    alignment = keys.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
    if not isinstance(alignment, int) or alignment < 1:
        raise InputError(f"{path} is damaged: general.alignment is {alignment!r}")
    data = cursor.at + -cursor.at % alignment
    tensors = {name: tensor._replace(start=data + tensor.start) for name, tensor in tensors.items()}
    end = max((tensor.start + tensor.size for tensor in tensors.values()), default=0)
    return Header(keys, tensors, max(end - file_size, 0))


def _tensor(cursor: _Cursor) -> Tensor:
    if not 1 <= (rank := cursor.number("I")) <= 4:
        raise InputError(f"{cursor.path} is damaged: a tensor has {rank} dimensions")
    shape = tuple(reversed([cursor.number("Q") for _ in range(rank)]))
    if prod(shape) > 1 << 42:
        raise InputError(f"{cursor.path} is damaged: no model has a tensor of shape {shape}")
    kind, offset = cursor.number("I"), cursor.number("Q")
    if kind not in TYPE_NAMES:
        raise InputError(f"{cursor.path} has a tensor of type {kind}, which is a fork's, or newer than kernelbook")
    values, size = BLOCKS[TYPE_NAMES[kind]]
    if shape[-1] % values:
        raise InputError(f"{cursor.path} is damaged: a row of {shape[-1]} is not made of blocks of {values}")
    return Tensor(cursor.path, shape, TYPE_NAMES[kind], offset, prod(shape) // values * size)
