"""Finding every descriptor in some MLIR or Python."""

import re
from math import prod

from kernelbook.descriptors import mlir
from kernelbook.descriptors.pattern import Pattern
from kernelbook.descriptors.scopes import Scope, descriptors_in
from kernelbook.descriptors.written import KnownAtRunTime, Unchecked, Written, keywords, number, numbers
from kernelbook.errors import InputError

LONGEST_TEXT = 1 << 20
_LONGEST_DESCRIPTOR = 4096
# A Python comment may lack the space after its mark, and an MLIR attribute starts with that mark too.
_COMMENT = re.compile(r"(//|#\s|#(?=[\w. =]*TensorAccessPattern)).*")
_TO_THE_CLOSING_BRACKET = re.compile(r"(?:[^()]|\([^()]*\))*\)")


def _tensor_access_pattern(inside: str, after: str, scope: Scope) -> Written:
    names = ("tensor_dims", "offset", "sizes", "strides")
    before_keywords = re.split(r"\b\w+\s*=", inside, maxsplit=1)[0]
    positional = re.findall(r"\[[^\]]*\]|\([^)]*\)|[^\s,]+", before_keywords)
    given = dict(zip(names, positional, strict=False)) | keywords(inside, names)
    if missing := [name for name in names if name not in given]:
        raise InputError(f"it lacks {' and '.join(missing)}")
    extents, sizes, strides = (numbers(given[name], name) for name in names if name != "offset")
    return Written(Pattern(number(given["offset"], "offset"), sizes, strides), elements=prod(extents))


_READERS = {"dma_bd": mlir.dma_bd, "dma_memcpy_nd": mlir.dma_memcpy_nd, "TensorAccessPattern": _tensor_access_pattern}


def _descriptor(name: str, rest: str, scope: Scope, line: int) -> Written | Unchecked:
    """`rest` is the text after its opening bracket."""
    closed = _TO_THE_CLOSING_BRACKET.match(rest)
    if not closed:
        return Unchecked(name, line, "its bracket is never closed", is_dynamic=False)
    try:
        return _READERS[name](closed[0][:-1], rest[closed.end() :], scope)._replace(line=line)
    except InputError as error:
        return Unchecked(name, line, str(error), is_dynamic=isinstance(error, KnownAtRunTime))


def read(text: str) -> list[Written | Unchecked]:
    if len(text) > LONGEST_TEXT:
        raise InputError(f"the text has {len(text):,} characters, and at most {LONGEST_TEXT:,} are read")
    text = _COMMENT.sub("", "\n".join(text.splitlines()).replace("\xa0", " "))
    found = []
    line, counted = 1, 0
    for start, scope in descriptors_in(text):
        line += text.count("\n", counted, start.start())
        counted = start.start()
        rest = text[start.end() : start.end() + _LONGEST_DESCRIPTOR]
        found.append(_descriptor(start["descriptor"], rest, scope, line))
    if not found:
        raise InputError("the text has no aie.dma_bd, aiex.npu.dma_memcpy_nd or TensorAccessPattern")
    return found
