"""The Llama example against llama-bench, on a Q4_K_M file of random weights in the shape of Llama-3.2-1B."""

import json
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import gguf
import jax
import numpy as np

import kernelbook as kb
from kernelbook.bench.ggml_builds import Build
from kernelbook.errors import InputError
from kernelbook.examples import llama
from kernelbook.models.model import Model
from kernelbook.models.sources import load_model
from kernelbook.ops.cpu import bridge
from kernelbook.ops.weights import stored_rows

PRESET, QUANT = "llama-3.2-1b", "Q4_K_M"
GENERATED = 32  # tokens in a test of decode
_POOL = 509  # distinct rows in a matrix


def write_random(model: Model, path: Path) -> None:
    """Of a model with tied embeddings. llama.cpp runs the file, though it has no tokenizer."""
    attention = model.layers[0].attention
    assert attention
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(len(model.layers))
    writer.add_context_length(4096)
    writer.add_embedding_length(model.head.k)
    writer.add_feed_forward_length(model.layers[0].matrices[-1].k)
    writer.add_head_count(attention.heads)
    writer.add_head_count_kv(attention.kv_heads)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_vocab_size(model.head.rows)
    writer.add_tokenizer_model("no_vocab")
    random = np.random.default_rng(0)

    @cache
    def pool(type: str, k: int) -> np.ndarray:
        return stored_rows(kb.quantize(random.standard_normal((_POOL, k)) / k**0.5, type))

    for matrix in model.matrices:
        rows = pool(matrix.type, matrix.k)[random.integers(0, _POOL, matrix.rows)]
        writer.add_tensor(matrix.name, rows, raw_dtype=gguf.GGMLQuantizationType[matrix.type.upper()])
    layers = range(len(model.layers))
    for name in ["output_norm", *(f"blk.{number}.{kind}_norm" for number in layers for kind in ("attn", "ffn"))]:
        writer.add_tensor(f"{name}.weight", random.uniform(0.5, 1.5, model.head.k).astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class _Loaded(NamedTuple):
    folder: tempfile.TemporaryDirectory[str]  # which is deleted with this
    path: Path
    model: llama.Llama


@cache
def _loaded() -> _Loaded:
    folder = tempfile.TemporaryDirectory()
    path = Path(folder.name, "random.gguf")
    write_random(load_model(PRESET, QUANT), path)
    return _Loaded(folder, path, llama.load(path))


def _ours(tokens: int) -> float:
    """As llama-bench times it: after a warm-up, and one pass after another. Ours also clears its cache."""
    model = _loaded().model
    ids = np.random.default_rng(0).integers(0, model.head.shape[0], tokens, np.int32)
    passes = GENERATED if tokens == 1 else 1

    def run() -> jax.Array:
        caches = llama.empty_caches(model, max(tokens, 256))
        if tokens == 1:
            return llama.generate(model, caches, np.zeros(model.head.shape[0], np.float32), 0, passes)[1]
        return llama.forward(model, caches, ids, 0)[0]

    run().block_until_ready()
    start = time.perf_counter()
    logits = run().block_until_ready()
    seconds = (time.perf_counter() - start) / passes
    if not np.isfinite(logits).all():
        raise ArithmeticError("the example's logits are not finite")
    return seconds


def _theirs(build: Build, tokens: int) -> float:
    counts = ["-p", "0", "-n", str(GENERATED)] if tokens == 1 else ["-p", str(tokens), "-n", "0"]
    command = [str(build.llama_bench), "-m", str(_loaded().path), "-t", str(bridge.cores()), "-ngl", "0", "-fa", "1"]
    repacking = ["-rtr", "1"] if build.is_ik else []
    done = subprocess.run([*command, *counts, *repacking, "-r", "1", "-o", "json"], capture_output=True, text=True)
    if done.returncode:
        raise InputError(f"{build.llama_bench} failed: {done.stderr[-300:]}")
    (result,) = json.loads(done.stdout[done.stdout.index("[") :])
    return tokens / result["avg_ts"]


def timers(tokens: int, builds: Sequence[Build]) -> tuple[Callable[[], float], Mapping[str, Callable[[], float]]]:
    """Ours, and those of the builds that have llama-bench. Each gives the seconds of one pass of so many tokens."""
    theirs = {build.name: partial(_theirs, build, tokens) for build in builds if build.llama_bench}
    return partial(_ours, tokens), theirs
