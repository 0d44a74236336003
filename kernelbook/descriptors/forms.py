"""Writing a pattern so that it can be pasted where a descriptor stood."""

from math import prod

from kernelbook.descriptors.legality import WORD
from kernelbook.descriptors.pattern import Pattern
from kernelbook.descriptors.written import Written

_TYPES = {1: "i8", 2: "bf16", 4: "i32"}


def as_static(pattern: Pattern) -> Pattern | None:
    """The dimensions that a static descriptor would list, or None if it needs none.

    It cannot list an unused one, since every stride must be positive.
    """
    used = Pattern.of(pattern.offset, [(size, stride) for size, stride in pattern.dimensions if size != 1])
    return None if used.strides in ((), (1,)) else used


def _memref(original: Written, elements: int) -> str:
    return original.buffer.memref or f"memref<{elements}x{_TYPES[original.elem_bytes or WORD]}>"


def _dma_bds(offset: int, length: int, listed: Pattern | None, original: Written, elements: int) -> dict[str, str]:
    start = f"aie.dma_bd({original.buffer.name} : {_memref(original, elements)}"
    positional = f"{start}, {offset}, {length}"
    named = f"{start} offset = {offset} len = {length}"
    if listed:
        pairs = ", ".join(f"<size = {size}, stride = {stride}>" for size, stride in listed.dimensions)
        positional += f", [{pairs}]"
        named += f" sizes = {list(listed.sizes)} strides = {list(listed.strides)}"
    if original.padding:
        ends = ", ".join(f"<const_pad_before = {p.before}, const_pad_after = {p.after}>" for p in original.padding)
        positional += f", [{ends}]"
        named += f" pad [{ends}]"
    has_own = original.attributes.text and original.syntax != "dma_memcpy_nd"
    attributes = f" {{{original.attributes.text}}}" if has_own else ""
    return {"dma_bd": f"{positional}){attributes}", "dma_bd_keywords": f"{named}){attributes}"}


def _memcpy_offsets(pattern: Pattern) -> list[int] | None:
    """dma_memcpy_nd has no offset of its own: it starts at a sum of multiples of the strides, if there is one."""
    strides = pattern.strides
    longest_first = sorted(range(len(strides)), key=lambda place: -strides[place])
    offsets = [0] * len(strides)
    rest = pattern.offset
    for place in [-1] if strides[-1] == 1 else longest_first:
        if strides[place] > 0:
            offsets[place], rest = divmod(rest, strides[place])
    return None if rest else offsets


def forms(pattern: Pattern, original: Written) -> dict[str, str]:
    """The pattern in each syntax that is valid in the place of `original`, with its buffer and its attributes."""
    elements = original.elements or max(pattern.reach[1] + 1, 1)
    if pattern == original.pattern and original.length and (original.place.is_static or original.padding):
        listed = pattern if original.lists_dimensions else None
        return _dma_bds(pattern.offset, original.length, listed, original, elements)
    if original.place.is_static:
        return _dma_bds(pattern.offset, pattern.count, as_static(pattern), original, elements)

    pattern = pattern.padded()  # the Python wrapper miscounts three dimensions
    sizes, strides = list(pattern.sizes), list(pattern.strides)
    found = _dma_bds(pattern.offset, prod(sizes[1:]), pattern, original, elements)
    fields = f"tensor_dims=({elements},), offset={pattern.offset}, sizes={sizes}, strides={strides}"
    found["python"] = f"TensorAccessPattern({fields})"
    offsets = _memcpy_offsets(pattern)
    if offsets and (original.elem_bytes or WORD) <= WORD:
        own = original.attributes.text if original.syntax == "dma_memcpy_nd" else ""
        attributes = own or "id = 0 : i64, metadata = @channel"
        call = f"aiex.npu.dma_memcpy_nd({original.buffer.name}{offsets}{sizes}{strides})"
        found["dma_memcpy_nd"] = f"{call} {{{attributes}}} : {_memref(original, elements)}"
    return found
