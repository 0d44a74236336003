"""A model on Hugging Face, from its config or from the start of its GGUF file. No weights are fetched."""

import json
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import lru_cache
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

import huggingface_hub
from huggingface_hub import constants, errors
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

from kernelbook import files
from kernelbook.errors import InputError
from kernelbook.models import hub_names
from kernelbook.models.config import from_config
from kernelbook.models.config_keys import LARGEST_FILE, Keys
from kernelbook.models.gguf_file import PART, whole_header
from kernelbook.models.gguf_header import CutOffError, Header, parse_header
from kernelbook.models.gguf_model import from_gguf
from kernelbook.models.hub_names import CONFIG, Address
from kernelbook.models.model import Model

# A header's length is known only once it is read. Most of it is the tokenizer, which a later part of a file lacks.
_READ_UP_TO = (250_000, 4_000_000, 8_000_000, 16_000_000, 32_000_000)
_TIMEOUT = 30  # seconds
_FULL_SIZE = 1 << 62  # the hub does not hold half a file


class _UnreachableError(InputError):
    pass


class _Listing(NamedTuple):
    commit: str
    sizes: dict[str, int | None]  # by path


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
    except (errors.HTTPError, errors.LocalEntryNotFoundError, errors.FileMetadataError) as error:
        cause = str(error).partition("\n")[0] or type(error).__name__
        missing = f"{repository} is no file here and is not in the cache"
        raise _UnreachableError(f"{missing}, and {constants.ENDPOINT} cannot be reached: {cause}") from None


def _cached(*key: str) -> Path:
    """Names are a server's, so none of them becomes a path."""
    return files.cache_root() / "hub" / sha256("\0".join([constants.ENDPOINT, *key]).encode()).hexdigest()


def _keep(path: Path, data: bytes) -> None:
    with suppress(OSError, InputError):  # a cache that cannot be written only costs time
        path.parent.mkdir(parents=True, exist_ok=True)
        files.write_files({path: data})


def _listing_without_the_hub(repository: str, revision: str) -> _Listing | None:
    with suppress(OSError, ValueError, TypeError):
        return _Listing(*json.loads(_cached(repository, revision).read_text()))
    config = huggingface_hub.try_to_load_from_cache(repository, CONFIG, revision=revision)  # another program's
    return _Listing(Path(config).parent.name, {CONFIG: None}) if isinstance(config, str) else None


@lru_cache(maxsize=32)
def _listing(repository: str, revision: str) -> _Listing:
    """The hub is asked once in a process, since a branch may have moved."""
    try:
        with _asking_about(repository):
            at = None if revision == "main" else revision
            api = huggingface_hub.HfApi(library_name="kernelbook")
            found = api.model_info(repository, revision=at, files_metadata=True, timeout=_TIMEOUT)
    except _UnreachableError:
        earlier = _listing_without_the_hub(repository, revision)
        if earlier is None:
            raise
        if not constants.HF_HUB_OFFLINE:
            warnings.warn(f"Hugging Face cannot be reached, so {repository} is taken from the cache", stacklevel=1)
        return earlier
    listing = _Listing(found.sha or revision, {file.rfilename: file.size for file in found.siblings or ()})
    _keep(_cached(repository, revision), json.dumps(listing).encode())
    return listing


def _read_range(repository: str, url: str, start: int, stop: int) -> bytes:
    headers = build_hf_headers(library_name="kernelbook") | {"Range": f"bytes={start}-{stop - 1}"}
    headers["Accept-Encoding"] = "identity"  # or the range would be of compressed bytes
    data = bytearray()
    with (
        _asking_about(repository),
        huggingface_hub.get_session().stream(
            "GET", url, headers=headers, follow_redirects=True, timeout=_TIMEOUT
        ) as response,
    ):
        if response.status_code == 416:  # the file ended with the last range
            return b""
        hf_raise_for_status(response)
        is_whole_file = response.status_code != 206
        wanted = _READ_UP_TO[-1] if is_whole_file else stop - start  # a server that knows no ranges is asked only once
        for chunk in response.iter_bytes():
            data += chunk
            if len(data) >= wanted:
                break
    return bytes(data[start:wanted] if is_whole_file else data[:wanted])


def _header(repository: str, commit: str, path: str) -> Header:
    name = Path(repository, path)
    kept = _cached(repository, commit, path)
    with suppress(OSError, InputError):
        return parse_header(name, kept.read_bytes(), _FULL_SIZE)
    url = huggingface_hub.hf_hub_url(repository, path, revision=commit)
    start = b""
    for stop in _READ_UP_TO:
        if len(start) < stop:
            start += _read_range(repository, url, len(start), stop)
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
def _gguf(repository: str, revision: str, path: str) -> Model:
    listing = _listing(repository, revision)

    def within(name: Path) -> str:
        return name.relative_to(repository).as_posix()

    name = Path(repository, path)
    header = whole_header(
        name,
        read=lambda part: _header(repository, listing.commit, within(part)),
        exists=lambda part: within(part) in listing.sizes,
    )
    return replace(from_gguf(name, header), name=PART.sub("", name.name))


@lru_cache(maxsize=16)
def _config(repository: str, revision: str, path: str) -> Model:
    listing = _listing(repository, revision)
    if (listing.sizes[path] or 0) > LARGEST_FILE:
        raise InputError(f"{repository}/{path} is larger than {LARGEST_FILE // files.MIB} MiB, which no config is")
    with _asking_about(repository), huggingface_hub.utils.disable_progress_bars():
        saved = huggingface_hub.hf_hub_download(repository, path, revision=listing.commit, etag_timeout=_TIMEOUT)
    return from_config(Keys(Path(saved), f"{repository}/{path}"), repository.partition("/")[2])


class Found(NamedTuple):
    model: Model
    quant: str | None  # that it has still to be given


def find(name: str, quant: str | None) -> Found:
    """`quant` picks a file too, unless the name already does."""
    address = hub_names.address_of(name)
    path, quant = _choose(address, quant)
    read = _config if path.lower().endswith(".json") else _gguf
    model = read(address.repository, address.revision, path)
    return Found(replace(model, quant=hub_names.quant_of(path)), quant)


def _choose(address: Address, quant: str | None) -> tuple[str, str | None]:
    """The path of the file, and the quant that it has still to be given."""
    repository = address.repository
    paths = _listing(repository, address.revision).sizes
    if address.path in paths:
        return address.path, quant or address.quant
    folder = f"{address.path}/".lstrip("/")
    inside = [path for path in paths if path.startswith(folder)]
    if address.path and not inside:
        raise InputError(f"{repository} has no file {address.path}")
    models = hub_names.models_among(inside)
    has_config = folder + CONFIG in paths
    named = address.quant or quant
    own_file = named and hub_names.file_for(repository, models, named)
    if own_file:
        return own_file, quant if address.quant else None
    if address.quant and models:
        raise hub_names.lacking(repository, models, address.quant)
    if named and has_config:
        return folder + CONFIG, quant or address.quant
    if named and models:  # any of them gives the shapes
        return models[0], quant
    usual = hub_names.usual_file(repository, models, has_config)
    return folder + CONFIG if usual == CONFIG else usual, None
