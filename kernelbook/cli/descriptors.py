"""What `kernelbook bd` reads and prints."""

import os
import re
import sys
from typing import Any

from kernelbook import files
from kernelbook.cli.printing import print_json
from kernelbook.descriptors import text
from kernelbook.descriptors.legality import MLIR_AIE, TILES
from kernelbook.descriptors.pattern import Pattern
from kernelbook.descriptors.verdict import no_verdict, verdict
from kernelbook.descriptors.written import Unchecked, Written, numbers
from kernelbook.errors import InputError, choose

_LARGEST = 4 * text.LONGEST_TEXT  # bytes, of which a character has up to four


def _require_npu(device: str) -> None:
    if device.lower() not in ("npu1", "npu2"):
        from kernelbook.catalogue import load_device  # slow to import, and the bundled two need no checking

        if (loaded := load_device(device)).design.lower() != "aie":
            raise InputError(f"{loaded.name} has no buffer descriptors: the devices that do are npu1 and npu2")


def _given(source: str | None, offset: int | None, sizes: str | None, strides: str | None) -> list[Written | Unchecked]:
    if source is None:
        if sizes is None or strides is None:
            raise InputError("give --sizes and --strides, or a descriptor as text, a file, or - for standard input")
        return [Written(Pattern(offset or 0, numbers(sizes, "--sizes"), numbers(strides, "--strides")))]
    if (offset, sizes, strides) != (None, None, None):
        raise InputError("give a descriptor either as text or with --offset, --sizes and --strides, and not both")
    if source == "-":
        return text.read(files.read_stream(sys.stdin.buffer, "standard input", _LARGEST))
    is_file = os.path.isfile(source) or re.fullmatch(r"[^\s()]+", source)
    return text.read(files.read_text(files.existing_file("descriptor", source), _LARGEST) if is_file else source)


def _print_forms(descriptors: list[dict[str, Any]], syntax: str) -> None:
    """One descriptor in every syntax, or several in that of the original."""
    for one in descriptors:
        forms = one["forms"]
        for form in forms.values() if len(descriptors) == 1 else [forms.get(syntax, forms["dma_bd_keywords"])]:
            print(f"  {form}")
        if one["repeat_count"]:
            print(f"  (its task needs repeat_count = {one['repeat_count']})")


def _print(result: dict[str, Any]) -> None:
    if result["not_checked"]:
        print(f"NOT CHECKED, line {result['line']}: {result['not_checked']}")
        return
    word = "LEGAL" if result["legal"] else "ILLEGAL"
    where = f"{word} on a {result['tile']} tile, for {result['elem_bytes']}-byte elements"
    shape = "offset {offset:,}, sizes {sizes}, strides {strides}".format_map(result)
    kind = "static" if result["static"] else "in a task"
    print(f"{where}: {shape} (line {result['line']}, {kind})" if result["line"] else f"{where}: {shape}")
    for violation in result["violations"]:
        print("  {rule}: {message}".format_map(violation))
    for warning in result["warnings"]:
        print(f"  note: {warning}")
    if result["legal"]:
        _print_forms([result], result["syntax"])
    elif proposal := result["repair"]:
        shown = proposal["descriptors"]
        listed = f", of which these are the first {len(shown)}" if len(shown) < proposal["count"] else ""
        print(f"The same addresses, in the same order, in {proposal['count']:,} legal descriptor(s){listed}:")
        _print_forms(shown, result["syntax"])


def _judged(written: Written, tile: str | None, elem_bytes: int | None, buffer_size: int | None) -> dict[str, Any]:
    if not (written.elem_bytes or elem_bytes):
        raise InputError("the size of an element is not given: add --elem-bytes (2 for bf16)")
    if written.elem_bytes and elem_bytes and written.elem_bytes != elem_bytes:
        raise InputError(f"the text's elements have {written.elem_bytes} bytes, and --elem-bytes says {elem_bytes}")
    written = written._replace(elem_bytes=written.elem_bytes or elem_bytes, elements=buffer_size or written.elements)
    return verdict(written, tile or written.place.tile or "shim")


def main(
    source: str | None,
    device: str,
    tile: str | None,
    elem_bytes: int | None,
    buffer_size: int | None,
    as_json: bool,
    **pattern: Any,
) -> bool:
    """Whether every descriptor is legal, of those whose operands are constants."""
    _require_npu(device)
    tile = tile and choose("tile", tile, TILES)
    if elem_bytes not in (None, 1, 2, 4):
        raise InputError(f"--elem-bytes is 1, 2 or 4, not {elem_bytes}")
    if buffer_size is not None and buffer_size < 1:
        raise InputError(f"--buffer-size is at least 1 element, not {buffer_size}")
    found = _given(source, **pattern)
    unchecked = [one for one in found if isinstance(one, Unchecked)]
    if len(unchecked) == len(found):
        raise InputError(f"the text is not checked. {unchecked[0]}")
    results = [
        no_verdict(one) if isinstance(one, Unchecked) else _judged(one, tile, elem_bytes, buffer_size) for one in found
    ]
    violations = [violation for result in results for violation in result["violations"]]
    unread = [one for one in unchecked if not one.is_dynamic]
    is_open = unread and not violations
    if as_json:
        legal = None if is_open else not violations
        print_json({"legal": legal, "violations": violations, "descriptors": results, "mlir_aie": MLIR_AIE})
    else:
        for result in results:
            _print(result)
        print(f"These are the rules of mlir-aie {MLIR_AIE}.")
    if is_open:
        raise InputError(f"{len(unread):,} of {len(found):,} descriptors are not checked. The first is {unread[0]}")
    return not violations
