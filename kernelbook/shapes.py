"""Ops as shapes alone: their operations, their bytes, and their spelling in test-backend-ops.

A weight is `rows` x `k` and an activation `tokens` x `k`, because authors use M and N in both senses.
"""

import re
import warnings
from dataclasses import dataclass
from math import prod

from gguf.constants import GGML_QUANT_SIZES

from kernelbook.errors import InputError, choose, near_matches, require_count, unknown

# Type name -> (values, bytes) of one block.
BLOCKS = {kind.name.lower(): sizes for kind, sizes in GGML_QUANT_SIZES.items()}
F32 = 4
F16 = 2


def row_bytes(type_name: str, k: int) -> int:
    values, size = BLOCKS[type_name]
    if k % values:
        raise InputError(f"k={k} is not a whole number of {type_name} blocks, which hold {values} values each")
    return k // values * size


@dataclass(frozen=True)
class MulMat:
    """ggml's MUL_MAT. The weight has `batch` slices, and the activation `repeat` times as many."""

    rows: int
    k: int
    tokens: int
    weight_type: str = "f32"
    activation_type: str = "f32"
    batch: tuple[int, ...] = (1, 1)
    repeat: tuple[int, ...] = (1, 1)

    def __post_init__(self) -> None:
        for name, count in (("m (rows)", self.rows), ("k", self.k), ("n (tokens)", self.tokens)):
            require_count(name, count)
        for count in self.batch + self.repeat:
            require_count("each of bs and nr", count)
        for type_name in (self.weight_type, self.activation_type):
            row_bytes(type_name, self.k)

    @property
    def slices(self) -> int:
        return prod(self.batch) * prod(self.repeat)

    @property
    def flops(self) -> int:
        return 2 * self.rows * self.k * self.tokens * self.slices

    @property
    def weight_bytes(self) -> int:
        return self.rows * row_bytes(self.weight_type, self.k) * prod(self.batch)

    @property
    def activation_bytes(self) -> int:
        return self.tokens * row_bytes(self.activation_type, self.k) * self.slices

    @property
    def bytes(self) -> int:
        """Each operand and the result, once."""
        return self.weight_bytes + self.activation_bytes + self.tokens * self.rows * F32 * self.slices

    def __str__(self) -> str:
        text = f"type_a={self.weight_type},type_b={self.activation_type},m={self.rows},n={self.tokens},k={self.k}"
        if self.slices > 1:
            text += f",bs={list(self.batch)},nr={list(self.repeat)}".replace(" ", "")
        return f"MUL_MAT({text})"


@dataclass(frozen=True)
class FlashAttn:
    """ggml's FLASH_ATTN_EXT over an f16 cache of `kv` positions. Masked scores count, as they do in ggml."""

    heads: int
    kv_heads: int
    tokens: int
    kv: int
    dk: int
    dv: int

    @property
    def flops(self) -> int:
        return 2 * self.heads * self.tokens * self.kv * (self.dk + self.dv)

    @property
    def bytes(self) -> int:
        return (self.heads * self.tokens * F32 + self.kv_heads * self.kv * F16) * (self.dk + self.dv)


@dataclass(frozen=True)
class SmallOp:
    """A norm, rotation, sum or copy, whose arithmetic is small beside the bytes that it moves."""

    bytes: int
    flops: int = 0


Op = MulMat | FlashAttn | SmallOp

_EXAMPLE = "MUL_MAT(type_a=f32,type_b=f32,m=8192,n=1,k=2048)"
# Keys that change the layout or repeat the op, with the value at which they do neither.
_PLAIN = {"per": "[0,1,2,3]", "v": "0", "k_v": "0", "o": "1", "src_overlap": "0"}
_USUAL = {"type_a": "f32", "type_b": "f32", "bs": "[1,1]", "nr": "[1,1]"}


def parse_op(text: str) -> MulMat:
    """The op in a line of test-backend-ops output. Colour codes and the figures after it are passed over."""
    found = re.search(r"(\w+)\s*\(([^()]*)\)", re.sub(r"\x1b\[[0-9;]*m", "", text))
    if not found:
        raise InputError(f"{text!r} is not an op. Write it as test-backend-ops does: {_EXAMPLE}")
    choose("op", found[1], ["MUL_MAT"])
    given = _parameters(found[2])
    if missing := [key for key in "mnk" if key not in given]:
        raise InputError(f"the op lacks {' and '.join(missing)} (m is rows, n is tokens), as in {_EXAMPLE}")
    keys = [*_USUAL, *"mnk", *_PLAIN]
    for key, value in given.items():
        if key not in keys and (len(key) == 1 or near_matches(key, keys)):
            raise unknown("op parameter", key, keys)
        # The tool gains keys every few months, so a new one must not stop a pasted line.
        if key not in keys or _PLAIN.get(key, value) != value:
            warnings.warn(f"{key}={value} is not modelled: costing one plain, contiguous product", stacklevel=2)
    given = _USUAL | given
    rows, tokens, k = (_integers(key, given[key], 1)[0] for key in "mnk")
    type_a, type_b = (choose("type", given[key], BLOCKS) for key in ("type_a", "type_b"))
    batch, repeat = (_integers(key, given[key], 2) for key in ("bs", "nr"))
    return MulMat(rows, k, tokens, type_a, type_b, batch, repeat)


def _parameters(text: str) -> dict[str, str]:
    given: dict[str, str] = {}
    # Split on the commas outside brackets.
    for item in filter(None, re.split(r",(?![^\[]*\])", re.sub(r"\s", "", text).lower())):
        key, equals, value = item.partition("=")
        if not equals:
            raise InputError(f"expected key=value in the op, found {item!r}")
        if key in given:
            raise InputError(f"the op gives {key} twice")
        given[key] = value
    return given


def _integers(key: str, text: str, count: int) -> tuple[int, ...]:
    parts = text.strip("[]").split(",")
    if len(parts) != count or not all(re.fullmatch(r"-?[0-9]{1,18}", part) for part in parts):
        wanted = "a whole number" if count == 1 else f"a list of {count} whole numbers"
        raise InputError(f"{key} must be {wanted}, not {text!r}")
    return tuple(map(int, parts))
