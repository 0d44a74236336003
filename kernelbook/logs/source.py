"""From a file, standard input or a string to clean text."""

import os
import re
import sys
from pathlib import Path

from kernelbook import files
from kernelbook.errors import InputError
from kernelbook.text import UNPRINTABLE

Source = str | bytes | os.PathLike[str]

LARGEST = 256 * 2**20  # 100,000 results in llama-bench's JSON, the wordiest format, take about 140 MiB
_SQLITE = b"SQLite format 3\0"
_PACKED = {b"\x1f\x8b": "gzip", b"PK\x03\x04": "zip or Excel", b"%PDF": "PDF", b"\x89PNG": "PNG", b"GGUF": "GGUF"}
_COLOURS = re.compile(r"(?:\x1b|\^\[|\u241b|\u2190)\[[0-9;?]{0,30}[A-Za-z]|\[[01](?:;3\d)?m|\x1b\][^\a\n]{0,200}\a")
_PREFIXES = re.compile(r"\n(?: {0,8}>)++ ?|\n\d{4}-\d\d-\d\dT[\d:.]{8,20}Z ")  # of a quoted reply, and of a CI log
_APPENDED_PLUS_MINUS = ",%\ufffd%"  # what is left of ± after PowerShell's >> took it through code page 437 to UTF-16
_PLAINER = str.maketrans("\xa0│", " |")
_CONTROLS = dict.fromkeys([*range(9), *range(11, 32), 127])


def _require_small(size: int, name: str) -> None:
    if size > LARGEST:
        raise InputError(f"{name} is larger than {LARGEST // 2**20} MiB, the limit for a log: cut out the results")


def load(source: Source) -> tuple[str, str | bytes | Path]:
    """A name for messages, and the text. A SQLite database comes as its path or its bytes."""
    if isinstance(source, bytes):
        return "the log", _content(source, "the log")
    if source == "-":
        return "standard input", _content(sys.stdin.buffer.read(LARGEST + 1), "standard input")
    if isinstance(source, str) and not os.path.exists(source) and re.search(r"[\n|{=±]|t/s|^$", source):
        _require_small(len(source), "the log")
        return "the log", clean(source)
    # A pipe, as from the shell's <(...), is not a file.
    is_pipe = isinstance(source, str | os.PathLike) and os.path.exists(source) and not os.path.isdir(source)
    path = Path(source) if is_pipe else files.existing_file("log", source)
    try:
        _require_small(path.stat().st_size, str(path))
        with path.open("rb") as file:
            content = _content(file.read(LARGEST + 1), str(path))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    return str(path), path if isinstance(content, bytes) and path.is_file() else content


def _content(raw: bytes, name: str) -> str | bytes:
    _require_small(len(raw), name)
    for magic, kind in _PACKED.items():
        if raw.startswith(magic):
            raise InputError(f"{name} is a {kind} file, and not text: unpack it, or save it as text")
    if raw.startswith(_SQLITE):
        return raw
    text = files.without_nuls(files.decode(raw, name), name)
    return clean(text.replace(_APPENDED_PLUS_MINUS, "±"))


def clean(text: str) -> str:
    if "\r" in text:
        text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    if "\x1b" in text or "[0m" in text:
        text = _COLOURS.sub("", text)
    text = text.translate(_CONTROLS) if text.isascii() else UNPRINTABLE.sub("", text).translate(_PLAINER)
    return _PREFIXES.sub("\n", f"\n{text}")[1:] if ">" in text or "Z " in text else text
