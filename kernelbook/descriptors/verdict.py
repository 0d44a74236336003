"""All that `kernelbook bd` has to say of one descriptor."""

from itertools import islice
from math import prod
from typing import Any

from kernelbook.descriptors import text
from kernelbook.descriptors.legality import WORD, Violation, out_of_bounds, violations
from kernelbook.descriptors.pattern import Pattern
from kernelbook.descriptors.repair import Unrepairable, repair

MOST_LISTED = 16  # descriptors of a repair, which is all that a shim tile can hold at once


def _fields(pattern: Pattern, elem_bytes: int, elements: int | None) -> dict[str, Any]:
    pattern = pattern.padded()
    numbers = {"offset": pattern.offset, "sizes": list(pattern.sizes), "strides": list(pattern.strides)}
    return numbers | {"repeat_count": pattern.sizes[0] - 1, "forms": text.forms(pattern, elem_bytes, elements)}


def verdict(written: text.Written, tile: str) -> dict[str, Any]:
    """`written` has its `elem_bytes`."""
    pattern, elem_bytes, elements = written.pattern.padded(), written.elem_bytes or WORD, written.elements
    broken, warnings, proposal = violations(pattern, tile, elem_bytes), [], None
    if broken:
        try:
            (total, patterns), whole = repair(pattern, tile, elem_bytes), elements or max(pattern.reach[1] + 1, 1)
            proposal = {
                "count": total,
                "descriptors": [_fields(p, elem_bytes, whole) for p in islice(patterns, MOST_LISTED)],
            }
        except Unrepairable as reason:
            warnings.append(f"no descriptors can do this: {reason}")
    elif elem_bytes < WORD and pattern.strides[-1] > 1:
        warnings.append("D0 steps whole words, so the DMA moves the elements of each word together, and not these")
    if written.length not in (None, inner := prod(pattern.sizes[1:])):
        broken.append(Violation("length_mismatch", f"len is {written.length:,}, and must be D2 x D1 x D0 = {inner:,}"))
    broken += out_of_bounds(pattern, elements)
    return {
        "legal": not broken,
        "violations": [violation._asdict() for violation in broken],
        "warnings": warnings,
        "tile": tile,
        "elem_bytes": elem_bytes,
        **_fields(pattern, elem_bytes, elements),
        "repair": proposal,
    }
