"""All that `kernelbook bd` has to say of one descriptor."""

from itertools import islice
from math import prod
from typing import Any

from kernelbook.descriptors import in_place
from kernelbook.descriptors.forms import forms
from kernelbook.descriptors.legality import WORD, Violation, out_of_bounds
from kernelbook.descriptors.pattern import Pattern
from kernelbook.descriptors.repair import Unrepairable, repair
from kernelbook.descriptors.written import Unchecked, Written

MOST_LISTED = 16  # descriptors of a repair, which is all that a shim tile can hold at once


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
    return not written.place.is_static or written.length == prod(in_place.padded_sizes(written))


def _proposal(written: Written, tile: str, elem_bytes: int) -> dict[str, Any]:
    if written.padding or written.attributes.iteration or not _sends_its_pattern(written):
        raise Unrepairable("its padding, its iteration or its len would mean something else in another pattern")
    if elem_bytes > WORD or written.buffer.address % WORD:
        raise Unrepairable("its elements are wider than a word, or its buffer does not start at one")
    total, patterns = repair(written.pattern, tile, elem_bytes, written.place.is_static)
    original = written._replace(elements=written.elements or max(written.pattern.reach[1] + 1, 1), length=None)
    return {"count": total, "descriptors": [_fields(pattern, original) for pattern in islice(patterns, MOST_LISTED)]}


def _bounds(written: Written) -> list[Violation]:
    pattern = written.pattern
    if (iteration := written.attributes.iteration) and iteration.size > 1:
        pattern = Pattern.of(pattern.offset, [(iteration.size, iteration.stride), *pattern.dimensions])
    return out_of_bounds(pattern, written.elements)


def verdict(written: Written, tile: str) -> dict[str, Any]:
    """`written` has its `elem_bytes`."""
    elem_bytes = written.elem_bytes or WORD
    broken = in_place.of_its_pattern(written, tile, elem_bytes)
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
        warnings.append(f"len is {written.length:,}, and its sizes give {prod(in_place.padded_sizes(written)):,}")
    if tile == "mem" and written.buffer.is_foreign:
        warnings.append(f"{written.buffer.name} is on another tile, which only channels 0 to 3 can reach")
    others = in_place.of_the_rest(written, tile, elem_bytes) + _bounds(written)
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
