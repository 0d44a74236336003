"""What `kernelbook bd` reads and prints."""

import os
import re
import sys
from typing import Any

from kernelbook import files
from kernelbook.cli.printing import print_json
from kernelbook.descriptors import text
from kernelbook.descriptors.legality import TILES
from kernelbook.descriptors.pattern import Pattern
from kernelbook.descriptors.verdict import verdict
from kernelbook.errors import InputError, choose

_LARGEST = 4 * text.LONGEST_TEXT  # bytes, of which a character has up to four


def _require_npu(device: str) -> None:
    if device.lower() not in ("npu1", "npu2"):
        from kernelbook.design.catalogue import load_device  # slow to import, and the bundled two need no checking

        if (loaded := load_device(device)).design.lower() != "aie":
            raise InputError(f"{loaded.name} has no buffer descriptors: the devices that do are npu1 and npu2")


def _given(source: str | None, offset: int | None, sizes: str | None, strides: str | None) -> list[text.Written]:
    if source is None:
        if sizes is None or strides is None:
            raise InputError("give --sizes and --strides, or a descriptor as text, a file, or - for standard input")
        return [text.Written(Pattern(offset or 0, text.numbers(sizes, "--sizes"), text.numbers(strides, "--strides")))]
    if (offset, sizes, strides) != (None, None, None):
        raise InputError("give a descriptor either as text or with --offset, --sizes and --strides, and not both")
    if source == "-":
        return text.read(files.read_stream(sys.stdin.buffer, "standard input", _LARGEST))
    is_file = os.path.isfile(source) or re.fullmatch(r"[^\s()]+", source)
    return text.read(files.read_text(files.existing_file("descriptor", source), _LARGEST) if is_file else source)


def _print(result: dict[str, Any]) -> None:
    shape = "offset {offset:,}, sizes {sizes}, strides {strides}".format_map(result)
    word = "LEGAL" if result["legal"] else "ILLEGAL"
    print(f"{word} on a {result['tile']} tile, for {result['elem_bytes']}-byte elements: {shape}")
    for violation in result["violations"]:
        print("  {rule}: {message}".format_map(violation))
    for warning in result["warnings"]:
        print(f"  note: {warning}")
    shown = [result] * result["legal"]
    if proposal := result["repair"]:
        shown = proposal["descriptors"]
        listed = f", of which these are the first {len(shown)}" * (len(shown) < proposal["count"])
        print(f"The same addresses, in the same order, in {proposal['count']:,} legal descriptor(s){listed}:")
    for one in shown:
        print(
            *(f"  {form}" for form in (one["forms"].values() if len(shown) == 1 else [one["forms"]["python"]])),
            sep="\n",
        )
        if one["repeat_count"]:
            print(f"  (its task needs repeat_count = {one['repeat_count']})")


def main(
    source: str | None,
    device: str,
    tile: str | None,
    elem_bytes: int | None,
    buffer_size: int | None,
    as_json: bool,
    **numbers: Any,
) -> bool:
    """Whether every descriptor is legal."""
    _require_npu(device)
    tile, results = tile and choose("tile", tile, TILES), []
    if elem_bytes not in (None, 1, 2, 4):
        raise InputError(f"--elem-bytes is 1, 2 or 4, not {elem_bytes}")
    if buffer_size is not None and buffer_size < 1:
        raise InputError(f"--buffer-size is at least 1 element, not {buffer_size}")
    for written in _given(source, **numbers):
        if len(own := {written.elem_bytes, elem_bytes} - {None}) != 1:
            clash = f"the text's elements have {written.elem_bytes} bytes, and --elem-bytes says {elem_bytes}"
            raise InputError(clash if own else "the size of an element is not given: add --elem-bytes (2 for bf16)")
        written = written._replace(elem_bytes=own.pop(), elements=buffer_size or written.elements)
        results.append(verdict(written, tile or written.tile or "shim"))
    legal = all(result["legal"] for result in results)
    if as_json:
        found = [violation for result in results for violation in result["violations"]]
        print_json({"legal": legal, "violations": found, "descriptors": results})
    else:
        for result in results:
            _print(result)
    return legal
