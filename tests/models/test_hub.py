"""Hugging Face names, against a server of our own that answers as the hub does."""

import json
import os
import re
import struct
import subprocess
import sys
import threading
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from typing import NamedTuple
from urllib.parse import unquote, urlparse

import pytest
from huggingface_hub import constants

import kernelbook as kb
from kernelbook.models import hub, hub_names, presets
from kernelbook.models.sources import load_model
from kernelbook.reports.grids import read_grid

TOKEN = "hf_of_the_tests"
WEIGHTS = 5 * 10**9  # bytes that follow each header, and are never held
CONFIG = presets.paths()["smollm2-135m"].read_bytes()


class Request(NamedTuple):
    path: str
    range: str | None
    token: str | None


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def answer(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in ({"Content_Length": len(body)} | headers).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command == "GET":
            self.server.sent += len(body)
            self.wfile.write(body)

    def do_GET(self):
        server = self.server
        path = unquote(urlparse(self.path).path)
        token = self.headers.get("Authorization")
        server.requests.append(Request(path, self.headers.get("Range"), token))
        listing = re.fullmatch(r"/api/models/([^/]+/[^/]+)(?:/revision/(.*))?", path)
        file = re.fullmatch(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.*)", path)
        repository, revision = (listing or file).group(1, 2) if listing or file else (None, None)
        if troubles := server.troubles["listing" if listing else "file"]:
            status, body, headers = troubles.pop(0)
            self.answer(status, body, **headers)
        elif repository not in server.repositories:
            self.answer(401, X_Error_Code="RepoNotFound")
        elif revision not in (None, "main", "v1", server.commit(repository)):
            self.answer(404, X_Error_Code="RevisionNotFound")
        elif listing:
            self.list_files(repository)
        elif repository in server.gated and token != f"Bearer {TOKEN}":
            self.answer(401, X_Error_Code="GatedRepo")
        else:
            self.send_file(repository, file[3])

    do_HEAD = do_GET

    def list_files(self, repository):
        files = [{"rfilename": name, "size": len(data)} for name, data in self.server.repositories[repository].items()]
        self.answer(
            200, json.dumps({"id": repository, "sha": self.server.commit(repository), "siblings": files}).encode()
        )

    def send_file(self, repository, name):
        data = self.server.repositories[repository][name]
        headers = {"X_Repo_Commit": self.server.commit(repository), "ETag": f'"{sha1(data).hexdigest()}"'}
        wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if not wanted or not self.server.knows_ranges:
            self.answer(200, data, **headers)
            return
        start, stop = int(wanted[1]), int(wanted[2]) + 1
        body = data[start:stop].ljust(stop - start, b"\0") if self.server.has_weights else data[start:stop]
        self.answer(206 if body else 416, body, Content_Range=f"bytes {start}-{stop - 1}/{WEIGHTS}", **headers)


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories = {}
        self.gated = set()
        self.knows_ranges = self.has_weights = True
        self.troubles = {"listing": [], "file": []}  # answers to give first: status, body and headers
        self.requests = []
        self.sent = 0

    def commit(self, repository):
        return sha1(b"".join(self.repositories[repository].values())).hexdigest()

    def stop(self):
        self.shutdown()
        self.server_close()


def new_process():
    for remembering in (hub._listing, hub._gguf, hub._config):
        remembering.cache_clear()


@pytest.fixture
def server(tmp_path, monkeypatch):
    own = Hub()
    threading.Thread(target=own.serve_forever, args=[0.01], daemon=True).start()
    monkeypatch.setattr(constants, "ENDPOINT", own.url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", own.url + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr("kernelbook.models.hub.files.cache_root", lambda: tmp_path / "cache")
    monkeypatch.delenv("HF_TOKEN", raising=False)
    monkeypatch.delenv("LLAMA_CACHE", raising=False)
    new_process()
    yield own
    own.stop()
    new_process()


@pytest.fixture
def gguf_of(write_gguf):
    return lambda kind: write_gguf(kind=kind)[0].read_bytes()


@pytest.fixture
def quants(server, gguf_of):
    """A repository as people lay them out. The files' true types tell them apart."""
    server.repositories["people/Tiny-GGUF"] = {
        "README.md": b"words",
        "mmproj-Q4_K_M.gguf": b"not a model",
        "Tiny-Q4_K_M.gguf": gguf_of("Q4_0"),
        "Tiny-UD-Q4_K_M.gguf": gguf_of("Q4_1"),
        "Tiny.q8_0.gguf": gguf_of("Q8_0"),
        "BF16/Tiny-BF16.gguf": gguf_of("BF16"),
        "Tiny-F16.gguf": gguf_of("F16"),
    }
    return server


@pytest.mark.parametrize(
    ("name", "type"),
    [
        ("people/Tiny-GGUF", "q4_0"),
        ("people/Tiny-GGUF:q4_k_m", "q4_0"),
        ("people/Tiny-GGUF:UD-Q4_K_M", "q4_1"),
        ("people/Tiny-GGUF:Q8_0", "q8_0"),
        ("people/Tiny-GGUF:F16", "f16"),
        ("hf.co/people/Tiny-GGUF:BF16", "bf16"),
        ("https://huggingface.co/people/Tiny-GGUF", "q4_0"),
        ("https://huggingface.co/people/Tiny-GGUF/blob/main/Tiny.q8_0.gguf", "q8_0"),
        ("https://huggingface.co/people/Tiny-GGUF/resolve/v1/Tiny-F16.gguf?download=true", "f16"),
        ("https://huggingface.co/people/Tiny-GGUF/tree/main/BF16", "bf16"),
        ("hf://people/Tiny-GGUF/Tiny-F16.gguf", "f16"),
    ],
)
def test_a_name_picks_its_file(quants, name, type):
    model = load_model(name)
    assert {matrix.type for matrix in model.matrices} == {type}
    assert (model.assumptions, model.path) == ((), None)


def test_only_the_start_of_a_file_is_fetched_and_only_once(quants):
    first = load_model("people/Tiny-GGUF:Q8_0")
    assert [request.range for request in quants.requests if "/resolve/" in request.path] == ["bytes=0-249999"]
    new_process()
    quants.requests.clear()
    assert load_model("people/Tiny-GGUF:Q8_0") == first
    assert not [request for request in quants.requests if "/resolve/" in request.path]


def test_a_file_that_has_changed_is_read_again(quants, gguf_of):
    load_model("people/Tiny-GGUF:Q8_0")
    new_process()
    quants.repositories["people/Tiny-GGUF"]["Tiny.q8_0.gguf"] = gguf_of("F32")
    assert load_model("people/Tiny-GGUF:Q8_0").head.type == "f32"


def test_a_list_of_quants_takes_each_file_that_there_is(quants):
    estimate = kb.estimate("people/Tiny-GGUF", "gfx1151", "Q8_0,F16,Q5_0", 0, 1)
    assert [rate.quant for rate in estimate] == ["Q8_0", "F16", "Q5_0"]
    assert [record["model"] for record in estimate.as_json()][:2] == ["Tiny.q8_0.gguf", "Tiny-F16.gguf"]
    assert len({rate.memory["weights"] for rate in estimate}) == 3


def test_a_split_file_is_read_whole_or_not_at_all(server, write_gguf, tmp_path):
    write_gguf("Tiny-Q8_0.gguf", "Q8_0", split_max_tensors=7)
    parts = {f"Q8_0/{path.name}": path.read_bytes() for path in sorted(tmp_path.glob("*.gguf"))}
    server.repositories["people/split"] = parts
    model = load_model("people/split:Q8_0")
    assert (len(model.matrices), model.name) == (15, "Tiny-Q8_0.gguf")
    parts.popitem()
    new_process()
    with pytest.raises(kb.InputError, match=r"00003-of-00003\.gguf is missing"):
        load_model("people/split:Q8_0")


def with_long_text(data, length):
    """The file with one more key, whose text has this length."""
    (keys,) = struct.unpack_from("<Q", data, 16)
    key = struct.pack("<Q", 4) + b"long" + struct.pack("<IQ", 8, length) + bytes(length)
    return data[:16] + struct.pack("<Q", keys + 1) + key + data[24:]


@pytest.mark.parametrize("knows_ranges", [True, False])
def test_a_long_header_is_read_in_steps(server, gguf_of, knows_ranges):
    server.knows_ranges = knows_ranges
    server.repositories["people/long"] = {"a.gguf": with_long_text(gguf_of("Q8_0"), 6_000_000)}
    assert len(load_model("people/long").layers) == 2
    assert server.sent < 8_010_000


def test_no_more_than_32_mb_of_a_file_is_read(server, gguf_of):
    server.repositories["people/long"] = {"a.gguf": with_long_text(gguf_of("Q8_0"), 33_000_000)}
    with pytest.raises(kb.InputError, match="longer than 32 MB"):
        load_model("people/long")
    assert server.sent < 32_001_000


@pytest.mark.parametrize("length", [20_000, 250_000])
def test_a_file_that_ends_within_its_header(server, gguf_of, length):
    server.has_weights = False
    server.repositories["people/cut"] = {"a.gguf": with_long_text(gguf_of("Q8_0"), 300_000)[:length]}
    with pytest.raises(kb.InputError, match="cut off"):
        load_model("people/cut")


def test_a_config_takes_any_quant(server):
    server.repositories["makers/Small"] = {"config.json": CONFIG, "model.safetensors": b"weights"}
    model = load_model("makers/Small:Q4_K_M")
    assert (model.name, model.layers) == ("Small", load_model("smollm2-135m", "Q4_K_M").layers)
    assert not any("safetensors" in request.path for request in server.requests)


@pytest.mark.parametrize("name", ["people/Tiny-GGUF:Q8_0", "makers/Small"])
def test_the_cache_serves_offline_and_when_the_hub_is_down(quants, monkeypatch, name):
    quants.repositories["makers/Small"] = {"config.json": CONFIG}
    model = load_model(name)
    new_process()
    quants.requests.clear()
    with monkeypatch.context() as offline:
        offline.setattr(constants, "HF_HUB_OFFLINE", True)
        assert load_model(name) == model
        for unknown in ("people/other", "people/Tiny-GGUF:F16"):
            with pytest.raises(kb.InputError, match="is not in the cache, and HF_HUB_OFFLINE is set"):
                load_model(unknown)
    assert not quants.requests
    new_process()
    quants.stop()
    with pytest.warns(UserWarning, match="taken from the cache"):
        assert load_model(name) == model
    with pytest.raises(kb.InputError, match=r"people/other is no file here and is not in the cache.*cannot be reached"):
        load_model("people/other")


@pytest.mark.parametrize("name", ["people/Tiny-GGUF", "makers/Small"])
def test_a_gated_repository_needs_the_users_token(quants, monkeypatch, name):
    quants.repositories["makers/Small"] = {"config.json": CONFIG}
    quants.gated.add(name)
    with pytest.raises(kb.InputError, match=f"{name} is gated: accept its terms.*HF_TOKEN"):
        load_model(name)
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    assert load_model(name).layers


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("people/missing", "no file here, no preset, and not found on Hugging Face"),
        ("people/Tiny-GGUF:Q2_K", "has no file in Q2_K. It has BF16, F16, Q4_K_M, UD-Q4_K_M, Q8_0"),
        ("people/two:Q8_0", "Q8_0 is ambiguous in people/two: .* a-Q8_0.gguf, b-Q8_0.gguf"),
        ("people/odd", "has several files: name one as people/odd:QUANT, from Q2_K, Q6_K"),
        ("people/empty", "neither a GGUF file of a model nor a config.json"),
        ("https://huggingface.co/people/Tiny-GGUF/blob/main/b.gguf", "has no file b.gguf"),
        ("https://huggingface.co/people/Tiny-GGUF/tree/v2", "no such branch"),
        ("https://huggingface.co/datasets/people/words", "not the URL of a model"),
    ],
)
def test_what_cannot_be_had_says_why(quants, name, cause):
    quants.repositories["people/two"] = {"a-Q8_0.gguf": b"", "b-Q8_0.gguf": b""}
    quants.repositories["people/odd"] = {"a-Q2_K.gguf": b"", "a-Q6_K.gguf": b""}
    quants.repositories["people/empty"] = {"README.md": b""}
    with pytest.raises(kb.InputError, match=cause):
        load_model(name)


def split(write_gguf, tmp_path, name, folder=""):
    write_gguf(f"{name}.gguf", "Q8_0", split_max_tensors=7)
    return {folder + path.name: path.read_bytes() for path in sorted(tmp_path.glob(f"{name}-0*.gguf"))}


@pytest.mark.parametrize("folder", ["", "Q6_K/", "split/"])
def test_a_quant_that_is_both_split_and_merged_is_one_model(server, write_gguf, gguf_of, tmp_path, folder):
    parts = split(write_gguf, tmp_path, "Tiny-Q6_K", folder)
    server.repositories["people/both"] = parts | {"Tiny-Q6_K.gguf": gguf_of("Q8_0")}
    for model in (load_model("people/both:Q6_K"), load_model("people/both", "Q6_K")):
        assert (len(model.matrices), model.name, model.head.type) == (15, "Tiny-Q6_K.gguf", "q8_0")
    if folder != "split/":
        assert load_model("people/both") == model


@pytest.mark.parametrize(
    ("path", "is_model"),
    [
        *[(f"a-{word}-Q8_0.gguf", False) for word in ("imatrix", "mmproj", "mtp", "dflash", "eagle3", "dspark")],
        *[(path, True) for path in ("MTP-a-Q8_0.gguf", "a-IMatrix-Q8_0.gguf", "imatrix/a-Q8_0.gguf", "mtp-b/a.gguf")],
    ],
)
def test_side_files_are_told_as_llama_cpp_tells_them(path, is_model):
    assert hub_names.models_among([path]) == [path] * is_model


def test_a_quant_with_no_file_names_the_file_that_gives_its_shapes(quants):
    model = load_model("people/Tiny-GGUF", "Q5_0")
    assert model.assumptions[0] == "No file in Q5_0 was found, so the shapes are those of BF16/Tiny-BF16.gguf."
    assert model.layers[0].matrices[0].type == "q5_0"
    assert len([request for request in quants.requests if request.range]) == 1


@pytest.mark.parametrize("names", [("Big", "Small"), ("7b/a", "8b/a"), ("a-1.5B", "a-15B")])
def test_of_several_files_the_first_is_taken_only_if_they_are_one_model(server, write_gguf, gguf_of, names):
    paths = [f"{name}-Q8_0.gguf" for name in names]
    server.repositories["people/same"] = dict(zip(paths, [gguf_of("Q8_0"), gguf_of("F16")], strict=True))
    assert load_model("people/same:Q8_0").head.type == "q8_0"
    assert paths[0] in load_model("people/same", "Q5_0").assumptions[0]
    wider = write_gguf(kind="Q8_0", width=128)[0].read_bytes()
    server.repositories["people/two"] = dict(zip(paths, [wider, gguf_of("Q8_0")], strict=True))
    for quant, cause in {"Q5_0": "its files' models differ", "Q8_0": "is ambiguous", None: "is ambiguous"}.items():
        with pytest.raises(kb.InputError, match=f"{cause}.*{paths[0]}, {paths[1]}"):
            load_model("people/two", quant)


def download(cache, repository, contents):
    """As llama.cpp's -hf leaves them."""
    root, commit = cache / f"models--{repository.replace('/', '--')}", "c" * 40
    for folder in ("refs", "blobs"):
        (root / folder).mkdir(parents=True)
    (root / "refs" / "main").write_text(commit)
    for path, data in contents.items():
        blob, link = root / "blobs" / sha1(data).hexdigest(), root / "snapshots" / commit / path
        blob.write_bytes(data)
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(blob)


@pytest.mark.parametrize("cache", ["hub", "llama"])
@pytest.mark.parametrize("was_online", [False, True])
def test_what_llama_cpp_has_cached_serves_offline(quants, write_gguf, tmp_path, monkeypatch, cache, was_online):
    if was_online:  # at another commit, and for another file
        load_model("people/Tiny-GGUF:F16")
        new_process()
        quants.requests.clear()
    monkeypatch.setenv("LLAMA_CACHE", str(tmp_path / "llama"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    download(tmp_path / cache, "people/Tiny-GGUF", split(write_gguf, tmp_path, "Tiny-Q8_0", "Q8_0/"))
    download(tmp_path / cache, "makers/Small", {"config.json": CONFIG})
    for name in ("people/Tiny-GGUF:Q8_0", "people/Tiny-GGUF"):
        model = load_model(name)
        assert (len(model.matrices), model.name, model.quant, model.path) == (15, "Tiny-Q8_0.gguf", "Q8_0", None)
    assert load_model("makers/Small:Q4_0").layers == load_model("smollm2-135m:Q4_0").layers
    with pytest.raises(kb.InputError, match=r"Going by the cached files, .* has no file in BF16\. It has Q8_0"):
        load_model("people/Tiny-GGUF:BF16")
    assert not quants.requests


@pytest.fixture
def pauses(monkeypatch):
    taken = []
    monkeypatch.setattr(hub, "time", SimpleNamespace(sleep=taken.append))
    return taken


@pytest.mark.parametrize("name", ["people/Tiny-GGUF", "makers/Small"])
@pytest.mark.parametrize("request_for", ["listing", "file"])
def test_a_busy_hub_is_asked_again(quants, pauses, name, request_for):
    quants.repositories["makers/Small"] = {"config.json": CONFIG}
    quants.troubles[request_for] += [(429, b"", {"Retry_After": 7}), (503, b"", {}), (520, b"", {})]
    assert load_model(name).layers
    assert pauses == [7, 1, 2]


@pytest.mark.parametrize(
    ("status", "headers", "tries"), [(500, {}, 5), (429, {}, 5), (429, {"Retry_After": 3600}, 1), (400, {}, 1)]
)
def test_but_not_for_ever(quants, pauses, status, headers, tries):
    quants.troubles["listing"] += [(status, b"", headers)] * 9
    with pytest.raises(kb.InputError, match=f"Hugging Face answers {status}"):
        load_model("people/Tiny-GGUF")
    assert len(quants.requests) == len(pauses) + 1 == tries


PAGE = (200, b"\xef\xbb\xbf\n<!DOCTYPE html><title>Log in</title>", {"Content_Type": "text/html"})


@pytest.mark.parametrize("name", ["people/Tiny-GGUF", "makers/Small"])
@pytest.mark.parametrize(
    ("request_for", "answer"), [("listing", PAGE), ("file", PAGE), ("listing", (200, b"[]", {}))], ids=str
)
def test_a_web_page_is_no_answer_and_is_not_kept(quants, name, request_for, answer):
    quants.repositories["makers/Small"] = {"config.json": CONFIG}
    quants.troubles[request_for].append(answer)
    with pytest.raises(kb.InputError, match=r"cannot be reached: .* a web page"):
        load_model(name)
    model = load_model(name)
    new_process()
    quants.troubles["listing"].append(answer)
    with pytest.warns(UserWarning, match="taken from the cache"):
        assert load_model(name) == model


@pytest.mark.parametrize("password", ["hunter2", "hun@ter2", "hun%2Fter2"])
def test_no_message_has_a_password_or_a_token(server, monkeypatch, password):
    endpoint = server.url.replace("//", f"//me:{password}@")
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    server.stop()
    for name in ("people/any", f"{endpoint}/a.gguf?sig=ter2"):
        with pytest.raises(kb.InputError, match=server.url) as error:
            load_model(name)
        assert "ter2" not in str(error.value)


def test_files_presets_and_slips_in_paths_stay_off_the_network(quants, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "makers" / "Small").mkdir(parents=True)
    (tmp_path / "makers" / "Small" / "config.json").write_bytes(CONFIG)
    (tmp_path / "unmounted").symlink_to("nowhere")
    assert load_model("makers/Small", "Q4_0").layers == load_model("smollm2-135m:Q4_0").layers
    slips = ["makers/tiny.gguf", "makers/config.json", "./makers/Smal", "makers/Small/more", "lama", "makers/Smal:Q4_0"]
    slips += ["makers/Small:Q4_0", "makres/Small", "Makers/Small", "unmounted/a", "b/a.gguf:Q4_0", "b/a.safetensors"]
    for name in slips:
        with pytest.raises(kb.InputError):
            load_model(name)
    with pytest.raises(kb.InputError, match=r"Did you mean 'makers/Small'\? .* write hf\.co/makers/Smal$"):
        load_model("makers/Smal")
    assert not quants.requests
    (tmp_path / "models" / "Tiny-GGUF").mkdir(parents=True)
    assert load_model("people/Tiny-GGUF").layers
    (tmp_path / "people").mkdir()
    assert load_model("hf.co/people/Tiny-GGUF").layers


def test_so_does_a_slip_in_a_path_beside_a_grid(tmp_path):
    (tmp_path / "makers").mkdir()
    (tmp_path / "grid.yaml").write_text("model: [makers/Smal, people/Tiny-GGUF]")
    assert read_grid(tmp_path / "grid.yaml")[1] == {"model": [str(tmp_path / "makers/Smal"), "people/Tiny-GGUF"]}


def test_the_command(quants, tmp_path):
    settings = {"HF_ENDPOINT": quants.url, "HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "0"}
    environment = os.environ | settings | {"KERNELBOOK_CACHE": str(tmp_path)}
    command = [sys.executable, "-m", "kernelbook", "estimate", "people/Tiny-GGUF:Q4_K_M", "--device", "s26+", "--json"]
    printed = subprocess.run(command, env=environment, capture_output=True, check=True).stdout
    assert [(rate["model"], rate["quant"]) for rate in json.loads(printed)] == [("Tiny-Q4_K_M.gguf", "Q4_K_M")] * 2


@pytest.mark.parametrize(
    "odd", [{"siblings": [{"rfilename": 7}]}, {"siblings": [{"rfilename": "config.json", "size": "big"}]}, {"sha": 7}]
)
def test_a_listing_with_a_value_of_the_wrong_type_is_no_answer(server, odd):
    listing = {"id": "makers/Small", "sha": "abc", "siblings": [{"rfilename": "config.json"}]} | odd
    server.troubles["listing"].append((200, json.dumps(listing).encode(), {}))
    with pytest.raises(kb.InputError, match="gives no list of files"):
        load_model("makers/Small")


@pytest.mark.parametrize("config", [b"{broken", b"\x01\x02\x03", b"[" * 200 + b"]" * 200])
def test_a_broken_config_is_called_by_its_name(server, config):
    server.repositories["makers/Small"] = {"config.json": config}
    with pytest.raises(kb.InputError, match=r"^makers/Small/config\.json is "):
        load_model("makers/Small")


def test_a_folder_in_another_case_is_sent_nowhere(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models").mkdir()
    with pytest.raises(kb.InputError, match=r"write hf\.co/Models/my-modle"):
        load_model("Models/my-modle")
    assert server.requests == []


def test_a_config_that_is_not_read_gives_way_to_the_files_beside_it(quants):
    quants.repositories["people/Tiny-GGUF"]["config.json"] = b'{"model_type": "falcon_h1"}'
    assert load_model("people/Tiny-GGUF", "Q5_0").quant == "Q5_0"


def test_a_checkpoints_types_may_be_beside_its_config(server):
    beside = b'{"quantization": {"quant_algo": "NVFP4"}}'
    server.repositories["makers/Small"] = {"config.json": CONFIG, "hf_quant_config.json": beside}
    assert load_model("makers/Small").matrices[0].type == "nvfp4"
