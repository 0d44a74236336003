"""What a Hugging Face name or URL stands for: a repository, and then one of its files."""

import os
import re
from collections.abc import Callable, Iterable
from difflib import get_close_matches
from glob import glob
from typing import NamedTuple

from kernelbook.errors import InputError
from kernelbook.models.gguf_file import PART
from kernelbook.text import listed, without_secrets

CONFIG = "config.json"
_REPOSITORY = re.compile(r"(?:(?:hf|huggingface)\.co/)?(\w[\w.-]*/\w[\w.-]*)(?::([\w.+-]+))?", re.ASCII)
_URL = re.compile(r"[a-z]+://|(?:hf|huggingface)\.co/", re.IGNORECASE)
_TAGGED = re.compile(r"(.*/[^/:]+):([\w.+-]+)")
_FILE = re.compile(r"\.(?:gguf|json|safetensors|bin)$", re.IGNORECASE)
_SIDE_FILE = re.compile(r"(?:imatrix|mmproj|mtp-|dflash-|eagle3-|dspark-)[^/]*$")  # as llama.cpp tells one
_ANY_QUANT = r"(?:UD-)?(?:[IT]?Q\d\w*|B?F16|F32|F8_E4M3|[A-Z]{2}FP4\w*)"
_QUANT = re.compile(rf"{_ANY_QUANT}(?=\.gguf$)", re.IGNORECASE)
USUAL_QUANTS = ("Q4_K_M", "Q8_0")  # in the order in which llama.cpp looks for them
_LISTED = 40


class Address(NamedTuple):
    repository: str
    revision: str = "main"
    path: str = ""  # of a file or a folder in it
    quant: str | None = None


def has_the_form_of_a_name(name: str) -> bool:
    """owner/repo, with or without a quant, and not ending like a file."""
    return bool(_REPOSITORY.fullmatch(name)) and not _FILE.search(name.partition(":")[0])


def is_remote(name: str, folder: str | os.PathLike[str] = ".") -> bool:
    """A name that may be a slip in a path from `folder` is not, so that it is sent nowhere."""
    if _URL.match(name):
        return True
    if not has_the_form_of_a_name(name):
        return False
    owner, repository = name.partition(":")[0].split("/")
    holders = [os.path.dirname(path).lower() for path in glob(f"*/{repository}", root_dir=folder)]
    is_misspelt_folder = get_close_matches(owner.lower(), holders, cutoff=0.8)
    folders = [os.path.dirname(path).lower() for path in glob("*/", root_dir=folder)]
    is_here = owner.lower() in folders or os.path.lexists(os.path.join(folder, owner))
    return not is_misspelt_folder and not is_here


def address_of(name: str) -> Address:
    found = _REPOSITORY.fullmatch(name)
    if found:
        return Address(found[1], quant=found[2])
    from huggingface_hub import constants, errors, parse_hf_uri  # slow to import

    tagged = _TAGGED.fullmatch(name)
    url, quant = tagged.groups() if tagged else (name, None)
    try:
        parsed = parse_hf_uri(url if "://" in url else f"https://{url}", endpoint=constants.ENDPOINT)
    except (errors.HfUriError, ValueError):
        parsed = None
    if parsed is None or parsed.type != "model":
        shown = without_secrets(name.partition("?")[0])
        raise InputError(f"{shown} is not the URL of a model on Hugging Face. Download any other file, and name that")
    return Address(parsed.id, parsed.revision or "main", parsed.path_in_repo.strip("/"), quant)


def _first_by(key: Callable[[str], object], paths: Iterable[str]) -> list[str]:
    firsts: dict[object, str] = {}
    for path in paths:
        firsts.setdefault(key(path), path)
    return list(firsts.values())


def _model_name(path: str) -> str:
    """Without the quant, the number of the part and the punctuation, but for that of a number such as 1.5B."""
    return re.sub(rf"{_ANY_QUANT}|[-_/]|(?<!\d)\.|\.(?!\d)", "", PART.sub("", path), flags=re.IGNORECASE).lower()


def one_of_each_name(models: list[str]) -> list[str]:
    return _first_by(_model_name, models)


def models_among(paths: Iterable[str]) -> list[str]:
    """The GGUF files that hold a language model. A split one is its first part, unless it is there whole too."""
    ggufs = sorted(path for path in paths if path.lower().endswith(".gguf") and not _SIDE_FILE.search(path))
    whole = [path for path in ggufs if not PART.search(path)]
    first_parts = [path for path in ggufs if (part := PART.search(path)) and part[0].startswith("-00001")]

    def file_of(path: str) -> tuple[str, str]:
        return _model_name(path), PART.sub("", os.path.basename(path)).lower()

    return sorted(_first_by(file_of, whole + first_parts))


def matching(models: list[str], quant: str) -> list[str]:
    """The name must be whole: F16 is not in BF16, and Q4_K_M is in UD-Q4_K_M only if nothing else has it."""
    spellings = "MXFP4(?:_MOE)?" if quant.upper().startswith("MXFP4") else re.escape(quant)
    whole = rf"(?:^|[-./_]){spellings}(?:\.|-|/)"
    found = [path for path in models if re.search(whole, path, re.IGNORECASE)]
    plain = [path for path in found if not re.search(rf"UD-{spellings}", path, re.IGNORECASE)]
    return plain or found


def some(names: Iterable[str]) -> str:
    return listed(dict.fromkeys(names), _LISTED)


def quant_of(path: str) -> str | None:
    found = _QUANT.search(PART.sub("", path))
    return found[0].upper() if found else None


def quants_of(models: list[str]) -> str:
    return some(quant_of(path) or path for path in models)
