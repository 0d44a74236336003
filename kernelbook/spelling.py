"""Reading an op as llama.cpp's test-backend-ops spells it."""

import re
import warnings
from collections.abc import Callable
from typing import NamedTuple

from kernelbook.errors import InputError, choose, near_matches, unknown
from kernelbook.shapes import BLOCKS, AnyOp, FlashAttn, MulMat, MulMatId


class _Given(dict[str, str]):
    """An op's parameters as text."""

    def integers(self, key: str, count: int) -> tuple[int, ...]:
        parts = self[key].strip("[]").split(",")
        if len(parts) != count or not all(re.fullmatch(r"-?[0-9]{1,18}", part) for part in parts):
            wanted = "a whole number" if count == 1 else f"a list of {count} whole numbers"
            raise InputError(f"{key} must be {wanted}, not {self[key]!r}")
        return tuple(map(int, parts))

    def integer(self, key: str) -> int:
        return self.integers(key, 1)[0]

    def number(self, key: str) -> float:
        try:
            return float(self[key])
        except ValueError:
            raise InputError(f"{key} must be a number, not {self[key]!r}") from None

    def switch(self, key: str) -> bool:
        if self[key] not in ("0", "1", "false", "true"):
            raise InputError(f"{key} must be 0 or 1, not {self[key]!r}")
        return self[key] in ("1", "true")

    def type(self, key: str) -> str:
        return choose("type", self[key], BLOCKS)


def _mul_mat(given: _Given) -> MulMat:
    parts = tuple(_Given(m=part).integer("m") for part in given["m"].split("+"))
    sizes = sum(parts), given.integer("k"), given.integer("n")
    batch, repeat = given.integers("bs", 2), given.integers("nr", 2)
    types = given.type("type_a"), given.type("type_b")
    transposed = ("w",) * given.switch("trans_a") + ("x",) * given.switch("trans_b")
    return MulMat(*sizes, *types, batch, repeat, parts if len(parts) > 1 else (), given.type("type_d"), transposed)


def _mul_mat_id(given: _Given) -> MulMatId:
    rows, k, tokens, experts, used = map(given.integer, ["m", "k", "n", "n_mats", "n_used"])
    types = given.type("type_a"), given.type("type_b")
    return MulMatId(rows, k, tokens, experts, used, given.switch("b"), *types, given.number("affinity"))


def _flash_attn(given: _Given) -> FlashAttn:
    if given["hsv"] == "hsk":
        given["hsv"] = given["hsk"]
    kv_heads, tokens, kv, dk, dv = map(given.integer, ["nh", "nb", "kv", "hsk", "hsv"])
    kv = min(kv, given.integer("n_kv_max") or kv)  # sparse attention reads only so many positions for a token
    group, sequences = given.integers("nr23", 2)
    flags = given.switch("mask"), given.switch("sinks"), given.number("max_bias"), given.number("logit_softcap")
    types = given.type("type_k"), given.type("type_v")
    return FlashAttn(kv_heads * group, kv_heads, tokens, kv, dk, dv, sequences, *flags, *types)


class _Form(NamedTuple):
    build: Callable[[_Given], AnyOp]
    example: str  # it has the keys that are required
    hint: str
    optional: dict[str, str]  # keys, each with its usual value
    layout: dict[str, str]  # the same, for keys whose other values are not modelled


_TYPES = {"type_a": "f32", "type_b": "f32"}
_BEYOND_GGML = {"type_d": "f32", "trans_a": "0", "trans_b": "0"}  # the result's type, and the transposed operands
_NEWER_LAYOUTS = dict.fromkeys(["m_v", "pad", "offset_a", "weights", "ids_offset", "skip"], "0")
_FORMS = {
    "MUL_MAT": _Form(
        _mul_mat,
        "m=8192,n=1,k=2048",
        "m is rows, n is tokens",
        _TYPES | {"bs": "[1,1]", "nr": "[1,1]"} | _BEYOND_GGML,
        {"per": "[0,1,2,3]", "v": "0", "k_v": "0", "o": "1", "src_overlap": "0"} | _NEWER_LAYOUTS,
    ),
    "MUL_MAT_ID": _Form(
        _mul_mat_id,
        "n_mats=32,n_used=4,m=2880,n=1,k=2880",
        "m is an expert's rows, n is tokens",
        _TYPES | {"b": "0", "affinity": "0"},
        {"o": "1"} | _NEWER_LAYOUTS,
    ),
    "FLASH_ATTN_EXT": _Form(
        _flash_attn,
        "hsk=64,nh=8,kv=4096,nb=1",
        "nh is KV heads, nb is tokens",
        {"nr23": "[1,1]", "mask": "1", "sinks": "0", "max_bias": "0", "logit_softcap": "0"}
        | {"type_k": "f16", "type_v": "f16", "n_kv_max": "0", "prec": "f32", "kv_view": "1", "hsv": "hsk"},
        {"permute": "[0,1,2,3]", "v_is_view_of_k": "0", "q_head_padding": "0", "mask_heads": "1"},
    ),
}
# Keys of older versions of the tool, and those that replaced them.
_RENAMED = {"hs": ("hsk", "hsv"), "type_kv": ("type_k", "type_v"), "nr": ("nr23",)}
_SIZE_KEYS = {"m", "n", "k", "bs", "nr", "n_used", "hsk", "hsv", "nh", "nr23", "nb", "kv", "n_kv_max"}
OP_NAMES = tuple(_FORMS)
_ALWAYS_SHOWN = {"type_a", "type_b", "type_k", "type_v", "b", "hsv"}
_USUAL = {
    key: r"0(?:\.0+)?" if value == "0" else re.escape(value)
    for form in _FORMS.values()
    for key, value in (form.optional | form.layout).items()
    if key not in _ALWAYS_SHOWN
}
_AT_ITS_USUAL = re.compile("|".join(f",{key}={value}(?=,|$)" for key, value in _USUAL.items()))


class Outline(NamedTuple):
    """An op's arithmetic. A matmul also has its sizes, and its weight's type as that was spelt."""

    flops: int
    weight_type: str | None = None
    rows: int | None = None
    tokens: int | None = None
    k: int | None = None


def kind_of(op: str) -> str:
    """Of an op in a profile, which may be fused: MUL_MAT+ADD and MUL_MAT_NX are both a MUL_MAT."""
    return op.partition("+")[0].removesuffix("_NX")


def without_the_usual(parameters: str) -> str:
    """The tool's versions differ in which parameters they print at their usual values."""
    return _AT_ITS_USUAL.sub("", parameters)


def parse_op(text: str) -> AnyOp:
    """The op in a line of test-backend-ops output. Colour codes and the figures after it are passed over."""
    found = re.search(r"(\w+)\s*\(([^()]*)\)", re.sub(r"\x1b\[[0-9;]*m", "", text))
    if not found:
        example = f"MUL_MAT(type_a=f32,type_b=f32,{_FORMS['MUL_MAT'].example})"
        raise InputError(f"{text!r} is not an op. Write it as test-backend-ops does: {example}")
    name = choose("op", found[1], _FORMS)
    form = _FORMS[name]
    given, required = _parameters(found[2], form), _parameters(form.example, form)
    keys = [*required, *form.optional, *form.layout]
    if missing := [key for key in required if key not in given]:
        raise InputError(f"the op lacks {' and '.join(missing)} ({form.hint}), as in {name}({form.example})")
    for key, value in given.items():
        if key not in keys and (len(key) == 1 or near_matches(key, keys)):
            raise unknown("op parameter", key, keys)
        # The tool gains keys every few months, so a new one must not stop a pasted line.
        if key not in keys or form.layout.get(key, value) != value:
            warnings.warn(f"{key}={value} is not modelled: costing one plain, contiguous op", stacklevel=2)
    return form.build(_Given(form.optional | given))


def outline(name: str, text: str) -> Outline:
    """What a log needs of an op, from the text between its brackets.

    A log may have types and keys that `parse_op` refuses, so only the keys that set the op's sizes are read.
    """
    form = _FORMS[name]
    spelt = {key: value for key, equals, value in _items(text) if equals}
    given = _Given(form.optional)
    for key, value in spelt.items():
        given.update(pair for pair in _modern(key, value, form) if pair[0] in _SIZE_KEYS)
    # The experts that no token takes add no arithmetic.
    given["n_mats"] = given.setdefault("n_used", "1")
    try:
        op = form.build(given)
    except KeyError as error:
        raise InputError(f"the op lacks {error.args[0]}") from None
    if isinstance(op, MulMat | MulMatId):
        return Outline(op.flops, spelt.get("type_a"), op.rows, op.tokens, op.k)
    return Outline(op.flops)


def _items(text: str) -> list[tuple[str, str, str]]:
    """Each parameter, partitioned at its equals sign. A comma inside square brackets does not end it."""
    items = re.split(r",(?![^\[]*\])", re.sub(r"\s", "", text))
    return [item.partition("=") for item in items if item]


def _modern(key: str, value: str, form: _Form) -> list[tuple[str, str]]:
    """The parameters that today's tool prints in place of this one."""
    keys = _RENAMED.get(key, (key,)) if form.build is _flash_attn else (key,)
    if keys == ("nr23",) and "," not in value:
        value = f"[{value},1]"
    return [(new_key, value) for new_key in keys]


def _parameters(text: str, form: _Form) -> dict[str, str]:
    given: dict[str, str] = {}
    for spelt_key, equals, spelt_value in _items(text.lower()):
        if not equals:
            raise InputError(f"expected key=value in the op, found {spelt_key!r}")
        for key, value in _modern(spelt_key, spelt_value, form):
            if key in given:
                raise InputError(f"the op gives {key} twice")
            given[key] = value
    return given
