"""The profiles of two backends: Hexagon's has a line for each call of an op, and Vulkan's one for each kind of call."""

import re
from typing import NamedTuple

from kernelbook.logs import values
from kernelbook.logs.found import Found
from kernelbook.logs.rows import Call, Row, Settings
from kernelbook.logs.values import NUMBER, Unreadable

_HEXAGON_OP = re.compile(r"(?:profile-op |ggml-hex: (?:HTP\d+(?::\d+)? )?+)([A-Z][A-Z0-9_+]{1,80}+) ?[|:]")
_USEC = re.compile(r"(?<![\w])(?:op-)?usec (\d{1,12}) (?:op-)?cyc")
_DIMS = re.compile(r"(?:\d{1,12}(?::\d{1,12}){0,3}!?(?: x | -> |$))++")
_KERNEL = re.compile(r"\|([\w-]{1,30})(?: nhvx \d+)? vtcm (\d{1,12})")
_UNDER_ONE = 0.5  # the clock counts whole microseconds

_NAME = r"[A-Z][A-Z0-9_]{1,60}+"
_VULKAN_LINE = re.compile(
    rf"\b(?:(?P<fusion>{_NAME}) (?=[A-Z][A-Z0-9_]++(?! m=)))?(?P<op>{_NAME})(?P<about>[ (][^:]{{0,300}}+)?: "
    rf"(?P<calls>\d{{1,9}}) x (?P<time>{NUMBER}) us"
)
_PRODUCT = re.compile(
    r"(?:(?P<type>\w+) )?m=(?P<m>\d+) n=(?P<n>\d+) k=(?P<k>\d+)"
    r"(?: n_expert=(?P<experts>\d+))?(?: batch=(?P<batch>\d+))?"
)
_TENSOR = re.compile(r"\b([qkv])\(([1-9]\d{0,11}(?:,[1-9]\d{0,11}){3})\)")
_FRAME = re.compile(r"\s*(Vulkan Timings:|Total time: \S+ us\.?)\s*")


class _Tensor(NamedTuple):
    type: str | None
    shape: tuple[int, ...]  # four extents, innermost first


def _call(op: str, **parameters: object) -> Call:
    """As test-backend-ops would spell it, so that the two compare. None is what the profile does not say."""
    return values.call(op, ",".join(f"{key}={value}" for key, value in parameters.items() if value is not None))


def _attention(op: str, q: _Tensor, k: _Tensor, v: _Tensor) -> Call:
    key_size, tokens, heads, sequences = q.shape
    _, positions, kv_heads, _ = k.shape
    sizes = {"hsk": key_size, "hsv": v.shape[0], "nh": kv_heads, "nr23": [heads // kv_heads, sequences]}
    return _call(op, **sizes, kv=positions, nb=tokens, type_K=k.type, type_V=v.type)


def _inputs(dims: str, types: str) -> list[_Tensor]:
    """None of them, unless each has a type and a size."""
    listed = [one.rstrip("!") for one in dims.partition(" -> ")[0].split(" x ") if one]
    shapes = [(*map(int, one.split(":")), 1, 1, 1)[:4] for one in listed]
    kinds = types.partition(" -> ")[0].split(" x ")
    if len(shapes) != len(kinds) or not all(map(all, shapes)):
        return []
    return [_Tensor(kind, shape) for kind, shape in zip(kinds, shapes, strict=True)]


def _product(op: str, weights: list[_Tensor], activation: _Tensor) -> Call:
    k, _, *batch = weights[0].shape
    _, tokens, *slices = activation.shape
    rows = "+".join(str(weight.shape[1]) for weight in weights)
    repeat = [own // shared for own, shared in zip(slices, batch, strict=True)]
    return _call(op, type_a=weights[0].type, type_b=activation.type, m=rows, n=tokens, k=k, bs=batch, nr=repeat)


def _experts(op: str, weights: list[_Tensor], activation: _Tensor, ids: _Tensor) -> Call:
    k, _, experts, _ = weights[0].shape
    used, tokens, _, _ = ids.shape
    rows = sum(weight.shape[1] for weight in weights)
    shares_its_input = activation.shape[1] < used
    types = {"type_a": weights[0].type, "type_b": activation.type}
    return _call(op, **types, n_mats=experts, n_used=used, b=int(shares_its_input), m=rows, n=tokens, k=k)


def _hexagon_call(op: str, dims: str, types: str) -> Call:
    """A chain such as MUL_MAT+MUL_MAT lists its activation second. The NX ops list all their weights first."""
    inputs = _inputs(dims, types)
    chain = op.split("+")
    products = chain.count("MUL_MAT")
    if chain[0] == "MUL_MAT" and len(inputs) > products:
        return _product(op, [inputs[0], *inputs[2 : products + 1]], inputs[1])
    if chain[0] == "MUL_MAT_NX" and len(inputs) > 1:
        return _product(op, inputs[:-1], inputs[-1])
    if (op == "MUL_MAT_ID" and len(inputs) == 3) or (op == "MUL_MAT_ID_NX" and len(inputs) > 2):
        return _experts(op, inputs[:-2], inputs[-2], inputs[-1])
    if op == "FLASH_ATTN_EXT" and len(inputs) > 2:
        return _attention(op, *inputs[:3])
    return Call(op, f"{dims}, {types}"[:300])


def read_hexagon(line: str, found: Found) -> bool:
    if "usec" not in line and "profile-op" not in line:
        return False
    if not (op := _HEXAGON_OP.search(line)):
        if "profile-op" in line:
            raise Unreadable("its profile is cut off or damaged")
        return False
    if op[1] == "OPBATCH":  # a total of other lines
        return True
    fields = [field.strip() for field in re.split(r"\|| : ", line[op.end() :])]
    place = next((place for place, field in enumerate(fields[:-1]) if _DIMS.fullmatch(field)), None)
    time = _USEC.search(line)
    if not time or place is None:
        raise Unreadable("its profile is cut off or damaged")
    kernel = _KERNEL.search(line)
    details: Settings = {"kernel": kernel[1], "vtcm_bytes": int(kernel[2])} if kernel else {}
    test = _hexagon_call(op[1], fields[place], fields[place + 1])
    found.describe("backend", "HTP")
    found.add("profile", Row(test, int(time[1]) or _UNDER_ONE, "us", details=details))
    return True


def _vulkan_call(fusion: str | None, kernel: str, about: str) -> Call:
    """A fusion is named after all its ops, and followed by the one whose sizes are given."""
    first = kernel.removesuffix("_VEC") if kernel.startswith("MUL_MAT") else kernel
    op = f"{first}+{fusion.removeprefix(f'{first}_')}" if fusion else first
    if first in ("MUL_MAT", "MUL_MAT_ID") and (sizes := _PRODUCT.fullmatch(about)):
        type, m, n, k, experts, batch = sizes.groups()
        if not op.startswith("MUL_MAT_ID"):
            return _call(op, type_a=type, m=m, n=n, k=k, bs=f"[{batch or 1},1]")
        # Here n is the experts that a token uses, and the batch is the tokens.
        return _call(op, type_a=type, n_mats=experts, n_used=n, m=m, n=batch or 1, k=k)
    tensors = {name: _Tensor(None, tuple(map(int, shape.split(",")))) for name, shape in _TENSOR.findall(about)}
    if first == "FLASH_ATTN_EXT" and len(tensors) == 3:
        return _attention(op, **tensors)
    return Call(op, about[1:-1] if about.startswith("(") else ",".join(about.split()))


def read_vulkan(line: str, found: Found) -> bool:
    """Its lines are like `NAME: N x T us`."""
    if "us/run" in line or (" us" not in line and "Vulkan T" not in line):
        return False
    if not (timed := _VULKAN_LINE.search(line)):
        return bool(_FRAME.fullmatch(line))
    test = _vulkan_call(timed["fusion"], timed["op"], (timed["about"] or "").strip())
    time = values.measurement(timed["time"], ".")
    found.describe("backend", "Vulkan")
    found.add("profile", Row(test, time, "us", details={"calls": int(timed["calls"]) or 1}))
    return True
