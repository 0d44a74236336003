"""All that `kernelbook bd` has to say of one descriptor, with text that can be pasted where it stood."""

from itertools import islice
from math import prod
from typing import Any

from kernelbook.descriptors.legality import WORD, of_its_pattern, of_the_rest, padded_sizes
from kernelbook.descriptors.pattern import Pattern
from kernelbook.descriptors.repair import Unrepairable, as_static, repair
from kernelbook.descriptors.written import Unchecked, Written

MOST_LISTED = 16  # descriptors of a repair, which is all that a shim tile can hold at once
_TYPES = {1: "i8", 2: "bf16", 4: "i32"}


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


def _fields(pattern: Pattern, original: Written) -> dict[str, Any]:
    whole = pattern.padded()
    return {
        "offset": whole.offset,
        "sizes": list(whole.sizes),
        "strides": list(whole.strides),
        "repeat_count": 0 if original.place.is_static else whole.sizes[0] - 1,
        "forms": forms(pattern, original),
    }


def _sends_its_pattern(written: Written) -> bool:
    """A static descriptor goes on until its len is reached, whatever its sizes say."""
    return not written.place.is_static or written.length == prod(padded_sizes(written))


def _proposal(written: Written, tile: str, elem_bytes: int) -> dict[str, Any]:
    if written.padding or written.attributes.iteration or not _sends_its_pattern(written):
        raise Unrepairable("its padding, its iteration or its len would mean something else in another pattern")
    if elem_bytes > WORD or written.buffer.address % WORD:
        raise Unrepairable("its elements are wider than a word, or its buffer does not start at one")
    total, patterns = repair(written.pattern, tile, elem_bytes, written.place.is_static)
    original = written._replace(elements=written.elements or max(written.pattern.reach[1] + 1, 1), length=None)
    return {"count": total, "descriptors": [_fields(pattern, original) for pattern in islice(patterns, MOST_LISTED)]}


def verdict(written: Written, tile: str) -> dict[str, Any]:
    """`written` has its `elem_bytes`."""
    elem_bytes = written.elem_bytes or WORD
    broken = of_its_pattern(written, tile, elem_bytes)
    warnings = []
    proposal = None
    if any(one.rule not in ("foreign_buffer", "unranked_buffer") for one in broken):
        try:
            proposal = _proposal(written, tile, elem_bytes)
        except Unrepairable as reason:
            warnings.append(f"no repair is proposed: {reason}")
    elif elem_bytes < WORD and written.pattern.strides[-1] > 1:
        warnings.append("D0 steps whole words, so the DMA moves the elements of each word together, and not these")
    if not _sends_its_pattern(written):
        warnings.append(f"len is {written.length:,}, and its sizes give {prod(padded_sizes(written)):,}")
    if tile == "mem" and written.buffer.is_foreign:
        warnings.append(f"{written.buffer.name} is on another tile, which only channels 0 to 3 can reach")
    others = of_the_rest(written, tile, elem_bytes)
    if proposal and (kept := [one.rule for one in others if one.rule != "length_mismatch"]):
        warnings.append(f"the repair is of the pattern alone, and does not mend {', '.join(kept)}")
    if proposal and proposal["count"] > 1 and (written.place.is_static or "id =" in written.attributes.text):
        warnings.append("each descriptor of the repair needs an id of its own, and in a chain a block of its own")
    return {
        "legal": not (broken or others),
        "violations": [violation._asdict() for violation in broken + others],
        "warnings": warnings,
        "not_checked": None,
        "line": written.line,
        "tile": tile,
        "static": written.place.is_static,
        "syntax": written.syntax,
        "elem_bytes": elem_bytes,
        **_fields(written.pattern, written),
        "repair": proposal,
    }


def no_verdict(unchecked: Unchecked) -> dict[str, Any]:
    return {"legal": None, "violations": [], "warnings": [], "not_checked": unchecked.reason, "line": unchecked.line}
