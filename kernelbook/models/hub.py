"""A model on Hugging Face, from its config or from the start of its GGUF file. No weights are fetched."""

import json
import os
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from hashlib import sha256
from io import BytesIO
from pathlib import Path
from typing import NamedTuple, TypeVar

import huggingface_hub
from huggingface_hub import constants, errors
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status
from pydantic import TypeAdapter

from kernelbook import files
from kernelbook.errors import InputError
from kernelbook.models import hub_names
from kernelbook.models.config import LARGEST_FILE, QUANT_CONFIG, Config, read_config
from kernelbook.models.converter import from_config
from kernelbook.models.gguf_file import PART, whole_header
from kernelbook.models.gguf_header import CutOffError, Header, parse_header, read_header
from kernelbook.models.gguf_model import from_gguf
from kernelbook.models.hub_names import CONFIG, Address
from kernelbook.models.model import Model
from kernelbook.structured import parse_json
from kernelbook.text import without_secrets

# A header's length is known only once it is read. Most of it is the tokenizer, which a later part of a file lacks.
_READ_UP_TO = (250_000, 4_000_000, 8_000_000, 16_000_000, 32_000_000)
_TIMEOUT = 30  # seconds
_PAUSES = (0.5, 1, 2, 4)  # seconds before each retry
_FULL_SIZE = 1 << 62  # the hub does not hold half a file
_COMMIT_AND_SIZES = TypeAdapter(tuple[str, dict[str, int | None]])  # the client checks no types
T = TypeVar("T")


class _UnreachableError(InputError):
    """The hub gave no answer, so a cache may stand in for it."""


@dataclass(frozen=True, eq=False)
class _Listing:
    repository: str
    commit: str
    sizes: dict[str, int | None]  # by path
    is_cached: bool = False
    folder: Path | None = None  # that holds these files whole. The repository may have others


def _unreachable(repository: str, cause: str) -> _UnreachableError:
    missing = f"{repository} is no file here and is not in the cache"
    return _UnreachableError(without_secrets(f"{missing}, and {constants.ENDPOINT} cannot be reached: {cause}"))


@contextmanager
def _asking_about(repository: str) -> Iterator[None]:
    log_in = "log in with `hf auth login`, or set HF_TOKEN"
    try:
        yield
    except errors.GatedRepoError:
        raise InputError(f"{repository} is gated: accept its terms on Hugging Face, and {log_in}") from None
    except errors.RepositoryNotFoundError:
        neither = f"{repository} is no file here, no preset, and not found on Hugging Face"
        raise InputError(f"{neither}. If it is private, {log_in}") from None
    except errors.RevisionNotFoundError:
        raise InputError(f"{repository} has no such branch, tag or commit") from None
    except errors.HFValidationError as error:
        raise InputError(f"{repository} is no file here, and no name of a repository: {error}") from None
    except errors.OfflineModeIsEnabled:
        raise _UnreachableError(f"{repository} is not in the cache, and HF_HUB_OFFLINE is set") from None
    except errors.HfHubHTTPError as error:
        status = error.response.status_code
        answer = f"Hugging Face answers {status} ({error.response.reason_phrase}) for {repository}"
        if status in (401, 403):
            raise InputError(f"{answer}. If it is private or gated, {log_in}") from None
        raise _UnreachableError(answer) from None
    except errors.HTTPError as error:
        raise _unreachable(repository, str(error).partition("\n")[0] or type(error).__name__) from None


def _ask(repository: str, request: Callable[[], T]) -> T:
    """A busy or failing hub is asked again. huggingface_hub's own retry would wait for as long as it is told to."""
    with _asking_about(repository):
        for pause in _PAUSES:
            try:
                return request()
            except errors.HfHubHTTPError as error:
                status, retry_after = error.response.status_code, error.response.headers.get("Retry-After", "")
                wanted = int(retry_after) if retry_after.isdecimal() else 0
                if (status != 429 and status < 500) or wanted > _TIMEOUT:
                    raise
                time.sleep(max(pause, wanted))
        return request()


def _cached(*key: str) -> Path:
    """Names are a server's, so none of them becomes a path."""
    return files.cache_root() / "hub" / sha256("\0".join([constants.ENDPOINT, *key]).encode()).hexdigest()


def _keep(path: Path, data: bytes) -> None:
    with suppress(OSError, InputError):  # a cache that cannot be written only costs time
        path.parent.mkdir(parents=True, exist_ok=True)
        files.write_files({path: data})


def _from_the_hub(repository: str, revision: str) -> _Listing:
    api = huggingface_hub.HfApi(library_name="kernelbook")
    at = None if revision == "main" else revision
    try:
        found = _ask(repository, lambda: api.model_info(repository, revision=at, files_metadata=True, timeout=_TIMEOUT))
        stated = found.sha or revision, {file.rfilename: file.size for file in found.siblings or ()}
        listing = _Listing(repository, *_COMMIT_AND_SIZES.validate_python(stated))
    except InputError:
        raise
    except Exception:  # the client has no common class for an answer, or an address, that it cannot parse
        raise _unreachable(repository, "it gives no list of files, as when a web page answers in its place") from None
    _keep(_cached(repository, revision), json.dumps([listing.commit, listing.sizes]).encode())
    return listing


def _from_our_cache(repository: str, revision: str) -> Iterator[_Listing]:
    with suppress(OSError, ValueError):
        commit, sizes = _COMMIT_AND_SIZES.validate_json(_cached(repository, revision).read_bytes())
        yield _Listing(repository, commit, sizes, is_cached=True)


def _downloaded(repository: str, revision: str) -> Iterator[_Listing]:
    """What llama.cpp's -hf and huggingface_hub have fetched. They lay out their caches alike."""
    for cache in filter(None, [os.environ.get("LLAMA_CACHE"), constants.HF_HUB_CACHE]):
        root = Path(cache, f"models--{repository.replace('/', '--')}")
        commit = revision
        with suppress(OSError, ValueError):
            commit = (root / "refs" / revision).read_text().strip()
        folder = root / "snapshots" / commit
        if os.path.isdir(folder):
            paths = (path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
            yield _Listing(repository, commit, dict.fromkeys(paths), is_cached=True, folder=folder)


@lru_cache(maxsize=32)
def _listing(repository: str, revision: str) -> list[_Listing]:
    """From each place that has one, best first. The hub is asked once in a process, since a branch may have moved."""
    downloaded = list(_downloaded(repository, revision))
    try:
        return [_from_the_hub(repository, revision), *downloaded]
    except _UnreachableError:
        if cached := [*_from_our_cache(repository, revision), *downloaded]:
            return cached
        raise


def _fetch(listing: _Listing, path: str, span: range | None = None) -> bytes:
    """The file from the start of `span` to its end at least, or the whole of a small one."""
    url = huggingface_hub.hf_hub_url(listing.repository, path, revision=listing.commit)
    headers = build_hf_headers(library_name="kernelbook")
    headers["Accept-Encoding"] = "identity"  # or the range would be of compressed bytes
    if span:
        headers["Range"] = f"bytes={span.start}-{span.stop - 1}"

    def request() -> bytes:
        session, data = huggingface_hub.get_session(), bytearray()
        with session.stream("GET", url, headers=headers, follow_redirects=True, timeout=_TIMEOUT) as response:
            if response.status_code == 416:  # the file ended with the last range
                return b""
            hf_raise_for_status(response)
            is_range = span and response.status_code == 206
            wanted = len(span) if span and is_range else _READ_UP_TO[-1]  # a server with no ranges is asked only once
            for chunk in response.iter_bytes():
                data += chunk
                if len(data) >= wanted:
                    break
        if is_range:
            return bytes(data[:wanted])
        if files.decode(bytes(data[:1000]), path).lstrip().startswith("<"):
            raise _unreachable(listing.repository, f"it gives a web page for {path}")
        return bytes(data[span.start if span else 0 : wanted])

    return _ask(listing.repository, request)


def _header(listing: _Listing, path: str) -> Header:
    if listing.folder:
        return read_header(listing.folder / path)
    name = Path(listing.repository, path)
    kept = _cached(listing.repository, listing.commit, path)
    with suppress(OSError, InputError):
        return parse_header(name, kept.read_bytes(), _FULL_SIZE)
    start = b""
    for stop in _READ_UP_TO:
        if len(start) < stop:
            start += _fetch(listing, path, range(len(start), stop))
        try:
            header = parse_header(name, start, _FULL_SIZE)
        except CutOffError:
            if len(start) < stop:  # that was all of it
                raise
        else:
            _keep(kept, start)
            return header
    raise InputError(f"the header of {name} is longer than {len(start) // 10**6} MB: download the file, and name that")


@lru_cache(maxsize=16)
def _gguf(listing: _Listing, path: str) -> Model:
    def within(name: Path) -> str:
        return name.relative_to(listing.repository).as_posix()

    name = Path(listing.repository, path)
    header = whole_header(
        name,
        read=lambda part: _header(listing, within(part)),
        exists=lambda part: within(part) in listing.sizes,
    )
    return replace(from_gguf(name, header), name=PART.sub("", name.name))


def _json(listing: _Listing, path: str) -> object:
    name = f"{listing.repository}/{path}"

    def parsed(data: bytes) -> object:
        return parse_json(files.read_stream(BytesIO(data), name, LARGEST_FILE), name)

    if (listing.sizes[path] or 0) > LARGEST_FILE:
        raise InputError(f"{name} is larger than {LARGEST_FILE // files.MIB} MiB, which no config is")
    kept = _cached(listing.repository, listing.commit, path)
    with suppress(OSError, InputError):
        return parsed(kept.read_bytes())
    data = _fetch(listing, path)
    _keep(kept, data)
    return parsed(data)


@lru_cache(maxsize=16)
def _config(listing: _Listing, path: str) -> Model:
    title = listing.repository.partition("/")[2]
    if listing.folder:
        return from_config(read_config(listing.folder / path), title)
    beside = path.removesuffix(CONFIG) + QUANT_CONFIG
    quant_config = _json(listing, beside) if beside in listing.sizes else None
    return from_config(Config(_json(listing, path), f"{listing.repository}/{path}", quant_config), title)


class Found(NamedTuple):
    model: Model
    quant: str | None  # that it has still to be given


def find(name: str, quant: str | None) -> Found:
    """`quant` picks a file too, unless the name already does."""
    address = hub_names.address_of(name)
    for listing in _listing(address.repository, address.revision):
        try:
            found = _choose(listing, address, quant)
        except _UnreachableError as error:
            failure: InputError = error
        except InputError as error:
            if not listing.folder:
                raise
            failure = InputError(f"Hugging Face is offline or out of reach. Going by the cached files, {error}")
        else:
            if listing.is_cached and not constants.HF_HUB_OFFLINE:
                warning = f"Hugging Face cannot be reached, so {address.repository} is taken from the cache"
                warnings.warn(warning, stacklevel=1)
            return found
    raise failure


def _read(listing: _Listing, path: str) -> Model:
    read = _config if path.lower().endswith(".json") else _gguf
    return replace(read(listing, path), quant=hub_names.quant_of(path))


def _choose(listing: _Listing, address: Address, quant: str | None) -> Found:
    repository, paths = listing.repository, listing.sizes
    if address.path in paths:
        return Found(_read(listing, address.path), quant or address.quant)
    folder = f"{address.path}/".lstrip("/")
    inside = [path for path in paths if path.startswith(folder)]
    if address.path and not inside:
        raise InputError(f"{repository} has no file {address.path}")
    models = hub_names.models_among(inside)
    named = address.quant or quant
    for wanted in [named] if named else hub_names.USUAL_QUANTS:
        if matching := hub_names.matching(models, wanted):
            model = _first_of(listing, matching, f"{wanted} is ambiguous in {repository}")
            return Found(model, quant if address.quant else None)
    if models and address.quant:
        raise InputError(f"{repository} has no file in {address.quant}. It has {hub_names.quants_of(models)}")
    if folder + CONFIG in paths and (named or not models):
        try:
            return Found(_read(listing, folder + CONFIG), quant or address.quant)
        except InputError:
            if not models:  # which give the shapes just as well
                raise
    if not models:
        raise InputError(f"{repository} has neither a GGUF file of a model nor a {CONFIG}")
    if named:
        model = _first_of(listing, models, f"{repository} has no file in {named}, and its files' models differ")
        return Found(model.assuming(f"No file in {named} was found, so the shapes are those of {models[0]}."), quant)
    if len(models) > 1:
        choices = hub_names.quants_of(models)
        raise InputError(f"{repository} has several files: name one as {repository}:QUANT, from {choices}")
    return Found(_read(listing, models[0]), None)


def _first_of(listing: _Listing, paths: list[str], refusal: str) -> Model:
    """Any of them will do only if they are one model. Files whose names differ in more than the quant are compared."""
    distinct = hub_names.one_of_each_name(paths)
    if len(distinct) > 1 and not _have_one_shape(listing, distinct):
        raise InputError(f"{refusal}: give the URL of one of {hub_names.some(distinct)}")
    return _read(listing, paths[0])


def _have_one_shape(listing: _Listing, paths: list[str]) -> bool:
    models = (_gguf(listing, path).as_type("f32") for path in paths)
    try:
        first = next(models)
        return all((model.layers, model.head.rows) == (first.layers, first.head.rows) for model in models)
    except _UnreachableError:
        raise
    except InputError:  # such as an adapter, which is no model at all
        return False
