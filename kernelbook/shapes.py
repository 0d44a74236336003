"""Ops as shapes alone: their operations, their bytes, and their spelling in test-backend-ops.

A weight is `rows` x `k` and an activation `tokens` x `k`, because authors use M and N in both senses.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from math import exp, inf, lgamma, prod
from typing import Any, NamedTuple

from gguf.constants import GGML_QUANT_SIZES

from kernelbook.errors import InputError, require_count, unknown
from kernelbook.formats import FORMATS


class _NewType(NamedTuple):
    number: int  # in a GGUF file
    values: int  # in a block
    bytes: int


# The gguf package may be older than these.
_NEW_TYPES = {
    "nvfp4": _NewType(number=40, values=64, bytes=36),
    "q1_0": _NewType(number=41, values=128, bytes=18),
    "q2_0": _NewType(number=42, values=64, bytes=18),
    "f8_e4m3": _NewType(number=43, values=1, bytes=1),
}
# Type name -> (values, bytes) of one block.
BLOCKS = {kind.name.lower(): sizes for kind, sizes in GGML_QUANT_SIZES.items()}
BLOCKS |= {name: (new.values, new.bytes) for name, new in _NEW_TYPES.items()}
BLOCKS |= {name: (format.values, format.bytes) for name, format in FORMATS.items()}
TYPE_NAMES = {int(kind): kind.name.lower() for kind in GGML_QUANT_SIZES}
TYPE_NAMES |= {new.number: name for name, new in _NEW_TYPES.items()}
F32 = 4
F16 = 2
FLOATS = ("f32", "f16", "bf16")


def ceil_div(a: Any, b: Any) -> Any:
    """Of whole numbers, or of arrays of them."""
    return -(-a // b)


def round_up(a: Any, multiple: int) -> Any:
    return ceil_div(a, multiple) * multiple


def pieces(length: int, size: int) -> list[int]:
    """The lengths that `length` is cut into. Only the last may be short."""
    whole, rest = divmod(length, size)
    return [size] * whole + [rest] * (rest > 0)


def is_quantised(type_name: str) -> bool:
    values, _ = BLOCKS[type_name]
    return values > 1


def is_integer(type_name: str) -> bool:
    return type_name in ("i8", "i16", "i32", "i64")


def row_bytes(type_name: str, k: int) -> int:
    values, size = BLOCKS[type_name]
    if k % values:
        raise InputError(f"k={k} is not a whole number of {type_name} blocks, which hold {values} values each")
    return k // values * size


def _require_counts(counts: dict[str, int]) -> None:
    for name, count in counts.items():
        require_count(name, count)


class BigOp(ABC):
    """An op that a kernel can take: one of ggml's three below, or a user's `Op`."""

    @property
    @abstractmethod
    def flops(self) -> int: ...

    @property
    @abstractmethod
    def bytes(self) -> int: ...

    @property
    @abstractmethod
    def is_narrow(self) -> bool:
        """Whether it multiplies by values that are narrower than f32, as matrix units can."""


@dataclass(frozen=True)
class MulMat(BigOp):
    """ggml's MUL_MAT. The weight has `batch` slices, and the activation `repeat` times as many.

    If a backend fuses several products of one activation, `parts` has each weight's share of the rows.
    In ggml the result is f32, and both operands are contiguous along k. One that is `transposed`, "w" or "x", is
    contiguous along its rows or tokens instead. It is indexed as before.
    """

    rows: int
    k: int
    tokens: int
    weight_type: str = "f32"
    activation_type: str = "f32"
    batch: tuple[int, ...] = (1, 1)
    repeat: tuple[int, ...] = (1, 1)
    parts: tuple[int, ...] = ()
    result_type: str = "f32"
    transposed: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for count in (*self.parts, self.rows):
            require_count("m (rows)", count)
        _require_counts({"k": self.k, "n (tokens)": self.tokens})
        for count in self.batch + self.repeat:
            require_count("each of bs and nr", count)
        for type_name in (self.weight_type, self.activation_type):
            row_bytes(type_name, self.k)
        if self.result_type not in FLOATS:
            raise unknown("type of a result", self.result_type, FLOATS)
        types = {"w": self.weight_type, "x": self.activation_type}
        for name in self.transposed:
            if name not in types:
                raise unknown("operand to transpose", name, types)
            if is_quantised(types[name]):
                raise InputError(f"{name} cannot be transposed: the blocks of {types[name]} lie along k")
        object.__setattr__(self, "transposed", tuple(name for name in types if name in self.transposed))

    @property
    def is_narrow(self) -> bool:
        return self.weight_type != "f32"

    @property
    def is_as_in_ggml(self) -> bool:
        return self.result_type == "f32" and not self.transposed

    @property
    def slices(self) -> int:
        return prod(self.batch) * prod(self.repeat)

    def weight_of(self, slice: int) -> int:
        """The slice of the weight that a slice of the activation meets."""
        outer, inner = divmod(slice, self.batch[0] * self.repeat[0])
        return outer // self.repeat[1] * self.batch[0] + inner // self.repeat[0]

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
        return (
            self.weight_bytes
            + self.activation_bytes
            + self.tokens * row_bytes(self.result_type, self.rows) * self.slices
        )

    def __str__(self) -> str:
        rows = "+".join(map(str, self.parts or [self.rows]))
        text = f"type_a={self.weight_type},type_b={self.activation_type},m={rows},n={self.tokens},k={self.k}"
        if self.slices > 1:
            text += f",bs={list(self.batch)},nr={list(self.repeat)}".replace(" ", "")
        if self.result_type != "f32":
            text += f",type_d={self.result_type}"
        text += ",trans_a=1" * ("w" in self.transposed) + ",trans_b=1" * ("x" in self.transposed)
        return f"MUL_MAT({text})"


@dataclass(frozen=True)
class MulMatId(BigOp):
    """ggml's MUL_MAT_ID. Each token takes `used` of the experts, which get one `shared` activation or one each.

    `affinity` is the correlation between two tokens' choices of an expert. It is 0 for test-backend-ops' random ids.
    In a model some experts are far more popular than others, so that a few tokens touch fewer of them.
    """

    rows: int
    k: int
    tokens: int
    experts: int
    used: int
    shared: bool = False
    weight_type: str = "f32"
    activation_type: str = "f32"
    affinity: float = 0

    def __post_init__(self) -> None:
        if not 0 <= self.affinity < 1:
            raise InputError(f"affinity must be at least 0, and under 1, not {self.affinity}")
        counts = {"m (rows)": self.rows, "k": self.k, "n (tokens)": self.tokens}
        _require_counts(counts | {"n_mats": self.experts, "n_used": self.used})
        if self.used > self.experts:
            raise InputError(f"a token cannot use n_used={self.used} of n_mats={self.experts} experts")
        for type_name in (self.weight_type, self.activation_type):
            row_bytes(type_name, self.k)

    @property
    def is_narrow(self) -> bool:
        return self.weight_type != "f32"

    @property
    def inputs(self) -> int:
        """Rows of the activation."""
        return self.tokens * (1 if self.shared else self.used)

    @property
    def touched(self) -> int:
        """The experts that some token takes, on average."""
        spared = 1 - self.used / self.experts
        if not (self.affinity and spared):
            return round(self.experts * (1 - spared**self.tokens))
        evenness = 1 / self.affinity - 1  # an expert's popularity has a beta law, whose two shapes add up to this
        idle = lgamma(spared * evenness + self.tokens) - lgamma(spared * evenness)
        every = lgamma(evenness + self.tokens) - lgamma(evenness)
        return round(self.experts * (1 - exp(idle - every)))

    @property
    def flops(self) -> int:
        return 2 * self.rows * self.k * self.tokens * self.used

    @property
    def weight_bytes(self) -> int:
        return self.touched * self.rows * row_bytes(self.weight_type, self.k)

    @property
    def bytes(self) -> int:
        activation = self.inputs * row_bytes(self.activation_type, self.k)
        return self.weight_bytes + activation + self.tokens * self.used * self.rows * F32

    def __str__(self) -> str:
        experts = f"n_mats={self.experts},n_used={self.used},b={self.shared:d}"
        experts += f",affinity={self.affinity:g}" * bool(self.affinity)
        types = f"type_a={self.weight_type},type_b={self.activation_type}"
        return f"MUL_MAT_ID({types},{experts},m={self.rows},n={self.tokens},k={self.k})"


@dataclass(frozen=True)
class FlashAttn(BigOp):
    """ggml's FLASH_ATTN_EXT over a cache of `kv` positions. Masked scores count, as they do in ggml."""

    heads: int
    kv_heads: int
    tokens: int
    kv: int
    dk: int
    dv: int
    sequences: int = 1
    mask: bool = True
    sinks: bool = False
    max_bias: float = 0.0
    logit_softcap: float = 0.0
    key_type: str = "f16"
    value_type: str = "f16"

    def __post_init__(self) -> None:
        _require_counts({"nh (KV heads)": self.kv_heads, "each of nr23": min(self.heads, self.sequences)})
        _require_counts({"nb (tokens)": self.tokens, "kv": self.kv, "hsk": self.dk, "hsv": self.dv})
        if self.heads % self.kv_heads:
            raise InputError(f"the {self.heads} heads are not a multiple of the {self.kv_heads} KV heads")
        for name in ("max_bias", "logit_softcap"):
            if not 0 <= getattr(self, name) < inf:
                raise InputError(f"{name} must be a number of at least 0, not {getattr(self, name)}")
        if self.max_bias and not self.mask:
            raise InputError("max_bias needs a mask: ALiBi scales the mask, which holds the distances")
        row_bytes(self.key_type, self.dk)
        row_bytes(self.value_type, self.dv)

    @property
    def is_narrow(self) -> bool:
        return self.key_type != "f32"

    @property
    def group(self) -> int:
        """The heads that share a KV head."""
        return self.heads // self.kv_heads

    @property
    def flops(self) -> int:
        return 2 * self.sequences * self.heads * self.tokens * self.kv * (self.dk + self.dv)

    @property
    def is_latent(self) -> bool:
        """Whether its values are a part of its keys."""
        return self.kv_heads == 1 and self.dv < self.dk

    @property
    def cache_bytes(self) -> int:
        values = 0 if self.is_latent else row_bytes(self.value_type, self.dv)
        return self.sequences * self.kv_heads * self.kv * (row_bytes(self.key_type, self.dk) + values)

    @property
    def bytes(self) -> int:
        """Q, K, V and the result, once. The mask is left out, since a kernel could do without a causal one."""
        return self.sequences * self.heads * self.tokens * F32 * (self.dk + self.dv) + self.cache_bytes

    def __str__(self) -> str:
        text = f"hsk={self.dk},hsv={self.dv},nh={self.kv_heads},nr23=[{self.group},{self.sequences}]"
        text += f",kv={self.kv},nb={self.tokens}" + ",mask=0" * (not self.mask) + ",sinks=1" * self.sinks
        text += "".join(f",{name}={v:g}" for name in ("max_bias", "logit_softcap") if (v := getattr(self, name)))
        if (self.key_type, self.value_type) != ("f16", "f16"):
            text += f",type_K={self.key_type},type_V={self.value_type}"
        return f"FLASH_ATTN_EXT({text})"


@dataclass(frozen=True)
class Recurrence:
    """Each token in turn fades each head's f32 state of `size` x `key_size`, adds to it and reads it.

    A gated delta net `corrects`: it also reads the state first, to add only what is missing. Mamba's scan does not.
    """

    tokens: int
    heads: int  # of all the sequences
    size: int
    key_size: int
    corrects: bool = True

    @property
    def flops(self) -> int:
        for_each_value = 7 if self.corrects else 5
        return for_each_value * self.tokens * self.heads * self.size * self.key_size

    @property
    def bytes(self) -> int:
        """The inputs and the result, and the state in and out. Mamba's heads share their keys, which are few."""
        vectors = 4 if self.corrects else 2
        return self.heads * self.size * F32 * (vectors * self.tokens + 2 * self.key_size)


@dataclass(frozen=True)
class SmallOp:
    """A norm, rotation, sum or copy, whose arithmetic is small beside the bytes that it moves."""

    bytes: int
    rows: int = 1  # that threads can share out
    gated: int = 0  # values that go through a sigmoid, or through `gelu`
    gelu: bool = False
    flops: int = 0

    def __str__(self) -> str:
        return f"a small op of {self.bytes:,} B"


@dataclass(frozen=True)
class HostWork:
    """The CPU's part in one pass on an accelerator: it describes `ops` ops, and maps `weights` bytes for them."""

    ops: int
    weights: int
    bytes: int = 0
    flops: int = 0


AnyOp = BigOp | Recurrence | SmallOp | HostWork
