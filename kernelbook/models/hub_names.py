"""What a Hugging Face name or URL stands for: a repository, and then one of its files."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from kernelbook.errors import InputError
from kernelbook.models.gguf_file import PART

CONFIG = "config.json"
_REPOSITORY = re.compile(r"(?:(?:hf|huggingface)\.co/)?(\w[\w.-]*/\w[\w.-]*)(?::([\w.+-]+))?", re.ASCII)
_URL = re.compile(r"[a-z]+://|(?:hf|huggingface)\.co/", re.IGNORECASE)
_TAGGED = re.compile(r"(.*/[^/:]+):([\w.+-]+)")
_NOT_A_MODEL = re.compile(r"mmproj|imatrix|(?:^|/)(?:mtp|dflash|eagle3|dspark)-", re.IGNORECASE)
_QUANT = re.compile(r"(?:UD-)?(?:[IT]?Q\d\w*|B?F16|F32|[A-Z]{2}FP4\w*)(?=\.gguf$)", re.IGNORECASE)
_USUAL_QUANTS = ("Q4_K_M", "Q8_0")  # in the order in which llama.cpp looks for them
_LISTED = 40


class Address(NamedTuple):
    repository: str
    revision: str = "main"
    path: str = ""  # of a file or a folder in it
    quant: str | None = None


def is_remote(name: str) -> bool:
    """A name that ends like a file is a path, so that a slip in one is not sent anywhere."""
    if _URL.match(name):
        return True
    return bool(_REPOSITORY.fullmatch(name)) and not name.lower().endswith((".gguf", ".json"))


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
        raise InputError(f"{name} is not the URL of a model on Hugging Face. Download any other file, and name that")
    return Address(parsed.id, parsed.revision or "main", parsed.path_in_repo.strip("/"), quant)


def models_among(paths: Iterable[str]) -> list[str]:
    """The GGUF files that hold a language model, with a split one as its first part."""
    models = []
    for path in sorted(paths):
        part = PART.search(path)
        is_first = not part or part[0].startswith("-00001")
        if path.lower().endswith(".gguf") and is_first and not _NOT_A_MODEL.search(path):
            models.append(path)
    return models


def _matching(models: list[str], quant: str) -> list[str]:
    """The name must be whole: F16 is not in BF16, and Q4_K_M is in UD-Q4_K_M only if nothing else has it."""
    spellings = "MXFP4(?:_MOE)?" if quant.upper().startswith("MXFP4") else re.escape(quant)
    whole = rf"(?:^|[-./_]){spellings}(?:\.|-|/)"
    found = [path for path in models if re.search(whole, path, re.IGNORECASE)]
    plain = [path for path in found if not re.search(rf"UD-{spellings}", path, re.IGNORECASE)]
    return plain or found


def _listing(names: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(names))
    more = f" and {len(distinct) - _LISTED} more" if len(distinct) > _LISTED else ""
    return ", ".join(distinct[:_LISTED]) + more


def quant_of(path: str) -> str | None:
    found = _QUANT.search(PART.sub("", path))
    return found[0].upper() if found else None


def _quants_of(models: list[str]) -> str:
    return _listing(quant_of(path) or path for path in models)


def file_for(repository: str, models: list[str], quant: str) -> str | None:
    """The one that has this quant, if any has."""
    found = _matching(models, quant)
    if len(found) > 1:
        raise InputError(f"{quant} is ambiguous in {repository}: give the URL of one of {_listing(found)}")
    return found[0] if found else None


def lacking(repository: str, models: list[str], quant: str) -> InputError:
    return InputError(f"{repository} has no file in {quant}. It has {_quants_of(models)}")


def usual_file(repository: str, models: list[str], has_config: bool) -> str:
    """The one that is meant when no quant is named."""
    for quant in _USUAL_QUANTS:
        found = file_for(repository, models, quant)
        if found:
            return found
    if len(models) == 1:
        return models[0]
    if models:
        raise InputError(f"{repository} has several files: name one as {repository}:QUANT, from {_quants_of(models)}")
    if not has_config:
        raise InputError(f"{repository} has neither a GGUF file of a model nor a {CONFIG}")
    return CONFIG
