"""Finding the bundled files, and reading and writing the user's."""

import mmap
import os
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO
from uuid import uuid4

import webencodings

from kernelbook.errors import InputError, choose, near_matches

_PACKAGE = Path(__file__).parent
# A wheel carries data/, docs/ and notebooks/ inside the package; a checkout has them beside it.
ROOT = _PACKAGE if (_PACKAGE / "data").is_dir() else _PACKAGE.parent

MIB = 2**20
_BINARY = re.compile(r"\0\0|[\x01-\x06]")
_ASCII_WORDS = re.compile(rb" [ -~\r\n]{20}")  # in UTF-16, every other byte of such words would be 0


def bundled(folder: str, suffix: str) -> dict[str, Path]:
    """The bundled files of one kind, by name."""
    return {path.stem: path for path in sorted((ROOT / folder).glob(f"*{suffix}"))}


def locate(what: str, name: str | os.PathLike[str], known: dict[str, Path], suffix: str, hint: str = "") -> Path:
    """The file that `name` stands for: one of `known`, or a path."""
    if not isinstance(name, str | os.PathLike):
        raise InputError(f"a {what} is a name or a path, not {name!r}")
    text = os.fspath(name).strip()
    is_path = os.path.isfile(text) or os.sep in text or text.lower().endswith(suffix)
    if is_path and text.lower() not in known:
        return existing_file(what, text)
    return known[choose(what, text, known, f"The path of a {suffix} file works too. {hint}".strip())]


def existing_file(what: str, name: str | os.PathLike[str]) -> Path:
    """`name` as a path, or an error that offers the files beside it with similar names."""
    if not isinstance(name, str | os.PathLike):
        raise InputError(f"a {what} file is given by its path, not {name!r}")
    path = Path(os.path.expanduser(name))
    if os.path.isfile(path):
        return path
    if os.path.isdir(path):
        raise InputError(f"{what} {str(path)!r} is a folder, not a file")
    raise missing(what, path)


def missing(what: str, path: Path, hint: str = "") -> InputError:
    siblings = os.listdir(path.parent) if os.path.isdir(path.parent) else []
    near = " or ".join(repr(str(path.with_name(n))) for n in near_matches(path.name, siblings))
    guess = f" Did you mean {near}?" if near else ""
    return InputError(f"{what} file {str(path)!r} does not exist.{guess} {hint}".strip())


def decode(raw: bytes, name: str) -> str:
    """UTF-8, or UTF-16 with a byte-order mark. Nothing is guessed, and a bad byte costs one character.

    A detector would take a log in which llama.cpp printed half a character for another encoding, and garble all of it.
    """
    text, encoding = webencodings.decode(raw, "utf-8", errors="replace")
    if encoding.name != "utf-8" and _ASCII_WORDS.search(raw):
        raise InputError(f"{name} starts as UTF-16 and goes on in another encoding: save the two parts as UTF-8")
    return text


def without_nuls(text: str, name: str) -> str:
    """Without them, the ASCII in UTF-16 that has no mark reads as it was meant. PowerShell's >> appends such text."""
    if "\0" in text:
        _warn(f"{name} has NUL bytes. If it is UTF-16 without a byte-order mark, only its ASCII is read: use UTF-8")
    return text.replace("\0", "")


def read_text(path: Path, largest: int = MIB) -> str:
    """The text of a file of at most `largest` bytes, as editors save it."""
    try:
        with path.open("rb") as file:
            return read_stream(file, str(path), largest)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def read_stream(file: BinaryIO, name: str, largest: int) -> str:
    raw = file.read(largest + 1)
    if len(raw) > largest:
        raise InputError(f"{name} is larger than {largest // MIB} MiB, the limit for its kind: is it the right file?")
    text = decode(raw, name)
    if _BINARY.search(text):
        raise InputError(f"{name} is not a text file in UTF-8, or in UTF-16 with a byte-order mark")
    text = without_nuls(text, name).replace("\r\n", "\n").replace("\r", "\n")
    if "\ufffd" in text:
        line = text.count("\n", 0, text.index("\ufffd")) + 1
        _warn(f"{name}, line {line}: a character cannot be read, and becomes \ufffd. Save the file as UTF-8")
    return text


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=1)  # from this one place, so that a file that is read twice is warned of once


def has_mark(path: Path, mark: bytes) -> bool:
    """Whether it is a plain file, and no link, in which the regular expression `mark` is found."""
    if os.path.islink(path) or not os.path.isfile(path) or not os.path.getsize(path):
        return False
    try:
        # Mapped and not read, since a file of the user's may have any size.
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            return re.search(mark, content, re.DOTALL) is not None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def require_replaceable(path: Path, what: str, mark: bytes) -> None:
    """A command replaces only what it wrote earlier, which it knows by its `mark`."""
    require_plain(path)
    if os.path.exists(path) and not has_mark(path, mark):
        raise InputError(f"{path} exists, and is not {what} that kernelbook wrote: move it, or give another name")


def require_plain(path: Path) -> None:
    """Writing would take the place of a link, a pipe or a device."""
    if os.path.islink(path):
        raise InputError(f"cannot write {path}: it is a link")
    if os.path.isdir(path):
        raise InputError(f"cannot write {path}: it is a folder")
    if os.path.exists(path) and not os.path.isfile(path):
        raise InputError(f"cannot write {path}: it is a pipe or a device")


def write_texts(texts: Mapping[Path, str]) -> None:
    write_files({path: text.encode(errors="replace") for path, text in texts.items()})


def write_files(contents: Mapping[Path, bytes]) -> None:
    """Write every file in full before any is replaced, so that a failure leaves the earlier ones whole."""
    drafts = {path: path.parent / f".{uuid4().hex}.part" for path in contents}
    try:
        for path, content in contents.items():
            require_plain(path)
            drafts[path].write_bytes(content)
        for path, draft in drafts.items():
            draft.replace(path)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
    finally:
        for draft in filter(os.path.exists, drafts.values()):
            draft.unlink()


def cache_root() -> Path:
    import platformdirs  # few commands need it

    return Path(os.environ.get("KERNELBOOK_CACHE") or platformdirs.user_cache_dir("kernelbook"))
