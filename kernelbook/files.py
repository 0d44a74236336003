"""Finding the bundled files, and reading and writing the user's."""

import codecs
import os
from collections.abc import Mapping
from pathlib import Path

from kernelbook.errors import InputError, choose, near_matches

_PACKAGE = Path(__file__).parent
# A wheel carries data/, docs/ and notebooks/ inside the package; a checkout has them beside it.
ROOT = _PACKAGE if (_PACKAGE / "data").is_dir() else _PACKAGE.parent


def bundled(folder: str, suffix: str) -> dict[str, Path]:
    """The bundled files of one kind, by name."""
    return {path.stem: path for path in sorted((ROOT / folder).glob(f"*{suffix}"))}


def locate(what: str, name: str | os.PathLike[str], known: dict[str, Path], suffix: str) -> Path:
    """The file that `name` stands for: one of `known`, or a path."""
    if not isinstance(name, str | os.PathLike):
        raise InputError(f"a {what} is a name or a path, not {name!r}")
    text = os.fspath(name).strip()
    is_path = os.path.isfile(text) or os.sep in text or text.lower().endswith(suffix)
    if is_path and text.lower() not in known:
        return existing_file(what, text)
    return known[choose(what, text, known, f"The path of a {suffix} file works too.")]


def existing_file(what: str, name: str | os.PathLike[str]) -> Path:
    """`name` as a path, or an error that offers the files beside it with similar names."""
    if not isinstance(name, str | os.PathLike):
        raise InputError(f"a {what} file is given by its path, not {name!r}")
    path = Path(os.path.expanduser(name))
    if os.path.isfile(path):
        return path
    if os.path.isdir(path):
        raise InputError(f"{what} {str(path)!r} is a folder, not a file")
    siblings = os.listdir(path.parent) if os.path.isdir(path.parent) else []
    near = " or ".join(repr(str(path.with_name(n))) for n in near_matches(path.name, siblings))
    raise InputError(f"{what} file {str(path)!r} does not exist." + (f" Did you mean {near}?" if near else ""))


def read_text(path: Path) -> str:
    """The text of a file as editors save it: any byte-order mark, UTF-16, Windows-1252, any line ending."""
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    return decode(raw, str(path))


def decode(raw: bytes, name: str) -> str:
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encodings = ["utf-16"]
    elif 0 in raw[:2]:
        encodings = ["utf-16-le" if raw[0] else "utf-16-be"]
    else:
        encodings = ["utf-8-sig", "cp1252"]
    for encoding in encodings:
        try:
            text = raw.decode(encoding)
        except UnicodeError:
            continue
        if "\0" not in text:
            return text.replace("\r\n", "\n").replace("\r", "\n")
    raise InputError(f"{name} is not a text file")


def write_texts(texts: Mapping[Path, str]) -> None:
    """Write every file in full before any is replaced, so that a failure leaves the earlier ones whole."""
    drafts = {path: path.parent / f".{path.name}.{os.getpid()}.part" for path in texts}
    try:
        for path, text in texts.items():
            if path.is_dir():
                raise InputError(f"cannot write {path}: it is a folder")
            drafts[path].write_text(text, encoding="utf-8", errors="replace")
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
